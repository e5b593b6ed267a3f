"""Register the device with torch. All of torch's private API that it needs is in this package.

https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/backend_registration.py
"""

import os
from contextlib import nullcontext
from functools import cache, partial
from types import ModuleType

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from minimoment.torch.layerwise import pinned
from tests.simulation.device import errors, memory, operations, streams
from tests.simulation.device.memory import NAME, counters
from tests.simulation.device.operations import aten

DEVICE = f"{NAME}:0"
_OF_ANY_ACCELERATOR = (
    *("current_stream", "set_stream", "synchronize"),
    *("empty_cache", "memory_allocated", "max_memory_allocated"),
)


@cache
def install():
    """From now on `torch.sim` is to the device what `torch.cuda` is to a GPU."""
    module, guard = _module(), errors.Guard()
    _setup_privateuseone_for_python_backend(NAME, module, device_guard=guard)
    errors.raise_in_the_caller()
    streams.Stream()
    os.environ["USE_HUB_KERNELS"] = "0"  # transformers has none for this device, and would raise.
    for name in _OF_ANY_ACCELERATOR:
        setattr(torch.accelerator, name, getattr(module, name))
    _serve_storages()
    fallback, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(operations.run, "PrivateUse1")
    own = {
        aten.empty.memory_format: operations.empty(aten.empty.memory_format),
        aten.empty_strided.default: operations.empty(aten.empty_strided.default),
        aten.resize_.default: operations.resize,
        aten._to_copy.default: operations.to_copy,
        aten._copy_from.default: lambda source, target, *more: operations.copy(
            target, source, *more
        ),
        aten.histc.default: operations.histc,
        aten.record_stream.default: operations.record_stream,
    }
    # On a device that torch does not know, convolutions raise, norms round more often in bf16, and
    # the others take twice as long.
    whole = ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm")
    for operation in (*(getattr(aten, name).default for name in whole), *_structured()):
        own[operation] = partial(operations.run, operation)
    for operation, function in own.items():
        library.impl(operation, function, "PrivateUse1")
    # As on a GPU, `.data` may cross devices. Otherwise `Module.to` would untie tied weights.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl(aten._has_compatible_shallow_copy_type.default, lambda old, new: True, key)
    for key in ("Negative", "Conjugate"):
        library.impl(aten._copy_from.default, torch.library.fallthrough_kernel, key)
    library.impl(aten._pin_memory.default, operations.pin_memory, "CPU")
    library.impl(aten.is_pinned.default, operations.is_pinned, "CPU")
    pinned._pin = operations.pin_in_place
    return guard, fallback, library  # The cache keeps them, and so what they have registered.


def _structured():
    """The operations that torch would split into an allocation and their `out=` form."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key
    for name in set(names("CompositeExplicitAutogradNonFunctional")) & set(names("CPU")):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        yield getattr(getattr(aten, packet), overload or "default")


def _module():
    module = ModuleType(f"torch.{NAME}")
    shared = ("Stream", "Event", "stream", "current_stream", "set_stream", "synchronize")
    vars(module).update(
        {name: getattr(streams, name) for name in shared},
        default_stream=lambda device=None: streams.streams[0],
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: nullcontext(),
        empty_cache=lambda: None,
        memory_allocated=lambda device=None: counters.allocated,
        memory_reserved=lambda device=None: counters.allocated,
        max_memory_allocated=lambda device=None: counters.peak,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        # Its random numbers are the CPU's.
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
        __getattr__=_only_with_a_limit,
    )
    return module


def _only_with_a_limit(name):
    """Without a limit the device does not tell its size, and so nothing stays on it for speed."""
    if name != "mem_get_info" or counters.limit == float("inf"):
        raise AttributeError(name)
    return lambda device=None: (counters.limit - counters.allocated, counters.limit)


def _serve_storages():
    """`torch.load` and `copy.deepcopy` make storages without tensors, through a C++ allocator."""

    def uploaded(storage):
        values = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return values.to(DEVICE, copy=True).untyped_storage()

    def clone(storage, original=torch.UntypedStorage.clone):
        return uploaded(storage) if storage.device.type == memory.NAME else original(storage)

    torch.UntypedStorage.clone = clone
    torch.serialization.register_package(
        5,
        lambda storage: None,
        lambda storage, place: uploaded(storage) if place.startswith(NAME) else None,
    )
