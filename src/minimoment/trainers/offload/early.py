"""Keeps a model off the GPU between `from_pretrained` and the Trainer.

Scripts and frameworks put a model on the GPU long before they say which of their models is to be
trained. So once offload is asked for, a model that is sent there is offloaded instead, and works as
usual under `no_grad`. The Trainer then *claims* its own models. When training begins, each of the
others is *released*: it moves to the GPU whole, as the script wanted.

Under `minimoment run --fit` every model waits in this way, until `train()` shows what fits.
"""

import gc
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.step.recipes import asks_for_offload
from minimoment.trainers import request
from minimoment.trainers.patching import require_attribute, temporary_attribute, wrap

Original = Callable[..., Any]
#: The values of `device_map` that leave the choice of GPUs to Accelerate.
AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass
class Expectation:
    """What the next Trainer will do. None means that only `minimoment run` could tell.

    Attributes:
        offload: It will offload.
        undecided: It may, since `minimoment run --fit` has yet to choose.
    """

    offload: bool | None = None
    undecided: bool | None = None


expectation = Expectation()
#: The models that we have offloaded. One that the script has offloaded itself is in neither.
_unclaimed, _claimed = weakref.WeakSet[Any](), weakref.WeakSet[Any]()


def expect(optim: str, optim_args: str | None) -> None:
    """Note the optimizer of the latest training arguments, or of a framework's config."""
    optim, optim_args = request.resolve_optimizer(optim, optim_args)
    expectation.offload = optim in OPTIM_NAMES and asks_for_offload(optim_args)


def is_expected() -> bool:
    if expectation.offload is None:
        return asks_for_offload((request.current() or request.Request()).optim_args)
    return expectation.offload


def _is_undecided() -> bool:
    if expectation.undecided is None:
        return bool((request.current() or request.Request()).fit)
    return expectation.undecided


@contextmanager
def _placing_as_asked() -> Iterator[None]:
    with (
        temporary_attribute(expectation, "offload", False),
        temporary_attribute(expectation, "undecided", False),
    ):
        yield


def patch_models(module: ModuleType) -> None:
    """Catch a `device_map`, and `.to()` or `.cuda()` on a model or on a wrapper such as PEFT's.

    Those methods all call `_apply` on each module:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/modules/module.py#L930
    """
    wrap(require_attribute(module, "PreTrainedModel"), "from_pretrained", _load)
    wrap(module.PreTrainedModel, "_apply", _convert)
    wrap(module.PreTrainedModel, "save_pretrained", _save)


def _save(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A script may save without the Trainer."""
    if not is_expected():
        return original(*args, **kwargs)
    from minimoment.trainers.offload.layouts import save_from_views

    return save_from_views(original, *args, **kwargs)


def _load(original: Original, *args: Any, **kwargs: Any) -> Any:
    is_quantised = kwargs.get("quantization_config") is not None
    device_map = kwargs.get("device_map")
    waits = is_expected() or (_is_undecided() and not _splits_layers(device_map))
    gpu = _gpu_of(device_map) if waits and not is_quantised else None
    if gpu is None:
        return original(*args, **kwargs)
    loaded = original(*args, **{**kwargs, "device_map": None})
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    if model.device.type == "cpu":  # A checkpoint that is quantised may have placed itself.
        model.to(gpu)
    return loaded


def _splits_layers(device_map: Any) -> bool:
    """Whether a `device_map` may use more than one device, on which the run may well fit."""
    import torch

    if isinstance(device_map, Mapping):
        return len(set(device_map.values())) > 1
    return device_map in AUTOMATIC_MAPS and torch.accelerator.device_count() > 1


def _gpu_of(device_map: Any) -> Any:
    """The first GPU that a `device_map` would use, or None."""
    import torch

    if device_map in AUTOMATIC_MAPS:
        has_gpu = torch.accelerator.is_available()
        device_map = torch.accelerator.current_accelerator() if has_gpu else None
    places = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    for place in map(torch.device, (each for each in places if each not in (None, "disk"))):
        if place.type not in ("cpu", "meta"):
            local_rank = int(os.environ.get("LOCAL_RANK", "0"))
            return torch.device(place.type, local_rank) if place.index is None else place
    return None


def _convert(original: Original, model: Any, convert: Original, *args: Any, **kwargs: Any) -> Any:
    if is_expected() or _is_undecided():
        import torch

        _offload_early(model, convert(torch.empty(0, device="cpu")).device)
    return original(model, convert, *args, **kwargs)


def move_later(move: Original, model: Any, device: Any) -> None:
    """Wraps a trainer's own move of its model, which need not be one of transformers."""
    _offload_early(model, device)
    move(model, device)


def _offload_early(model: Any, device: Any) -> None:
    from minimoment.torch.layerwise.offload import offload

    if device.type not in ("cpu", "meta") and _can_offload(model):
        offload(model, device)
        _unclaimed.add(model)


def _can_offload(model: Any) -> bool:
    """Whether the model has ordinary blocks, which are still on the host."""
    from minimoment.torch.dispatch import is_plain
    from minimoment.torch.layerwise.blocks import find_blocks
    from minimoment.torch.layerwise.offload import offload_of

    if offload_of(model) or getattr(model, "is_quantized", False):
        return False
    weights = [each for block in find_blocks(model).values() for each in block.parameters()]
    return bool(weights) and all(
        w.is_cpu and w.is_floating_point() and is_plain(w) for w in weights
    )


def claim(model: Any, device: Any) -> None:
    """Offload a model for good. It may have been wrapped since it was offloaded early."""
    from minimoment.torch.layerwise.offload import offload, offload_of

    return_to_host(model)
    is_new = offload_of(model) is None
    offload(model, device)
    if is_new:
        _claimed.add(model)


def return_to_host(model: Any) -> None:
    """Undo the early offload of a model or of its parts, as FSDP2 needs."""
    for module in _unclaimed & set(model.modules()):
        _remove_offload(module)


def release(model: Any) -> None:
    """If we have offloaded a model, move it to its GPU whole."""
    if model in _unclaimed or model in _claimed:
        with _placing_as_asked():
            model.to(_remove_offload(model))


def release_unclaimed() -> None:
    if _unclaimed:
        gc.collect()  # An offloaded model that the script has dropped is in a reference cycle.
    for model in list(_unclaimed):
        release(model)


@contextmanager
def others_released() -> Iterator[None]:
    """Release each unclaimed model. The body, too, may put models on the GPU."""
    release_unclaimed()
    with _placing_as_asked():
        yield


def _remove_offload(model: Any) -> Any:
    """Leave an ordinary model on the host, and return the device that it was sent to."""
    from minimoment.torch.layerwise.offload import offload_of

    handle: Any = offload_of(model)
    handle.remove()
    _unclaimed.discard(model)
    _claimed.discard(model)
    return handle.device
