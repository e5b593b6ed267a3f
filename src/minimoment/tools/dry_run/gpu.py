"""Tells a script that it has the GPUs that it is planned for.

Scripts choose their dtype, attention and batch size by what they find. The libraries below them are
told that there is no GPU, so that they never use one, even on a machine that has some.
"""

import os
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from minimoment.core.introspection import direct_caller
from minimoment.tools.cards import Card, find_card
from minimoment.tools.dry_run import supervisor

_DEFAULT_CARD = "A100-80GB"
_LIBRARIES = (
    *("torch", "torchvision", "torchaudio", "torchao", "triton", "transformers", "accelerate"),
    *("peft", "deepspeed", "bitsandbytes", "kernels", "liger_kernel", "xformers", "apex", "fla"),
    *("lightning", "lightning_fabric", "pytorch_lightning", "diffusers", "minimoment"),
)
#: These count the GPUs only to start a process for each.
_LAUNCHERS = ("accelerate.commands", "torch.distributed.run")
#: Functions of `torch.cuda` that do nothing here, and those that count bytes.
_ACTIONS = (
    *("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats", "init"),
    *("ipc_collect", "set_per_process_memory_fraction", "reset_max_memory_allocated"),
)
_COUNTERS = (
    *("current_device", "memory_allocated", "memory_reserved", "max_memory_allocated"),
    "max_memory_reserved",
)


def visible_gpus() -> int:
    """Those of `CUDA_VISIBLE_DEVICES`, or of `--gpus`, or one for each rank on this machine."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return len([each for each in listed.split(",") if each.strip() not in ("", "-1")])
    options = supervisor.current() or supervisor.Options()
    return options.gpus or int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def card() -> Card:
    options = supervisor.current() or supervisor.Options()
    return find_card(options.gpu or _DEFAULT_CARD)


def _for_scripts(owner: Any, name: str, answer: Callable[[], Any], otherwise: Any = None) -> None:
    """Give scripts this answer. A library gets `otherwise`, or else the original function."""
    original: Any = getattr(owner, name, None)

    def function(*args: Any, **kwargs: Any) -> Any:
        caller = direct_caller().module
        if caller.partition(".")[0] not in _LIBRARIES or caller.startswith(_LAUNCHERS):
            return answer()
        return original(*args, **kwargs) if otherwise is None else otherwise

    if original:
        function.__name__ = function.__qualname__ = name
        setattr(owner, name, function)


def _capability() -> tuple[int, int]:
    return divmod(round(card().capability * 10), 10)


def _properties() -> SimpleNamespace:
    major, minor = _capability()
    return SimpleNamespace(name=card().name, total_memory=card().memory, major=major, minor=minor)


def patch_torch(torch: ModuleType) -> None:
    cuda = torch.cuda
    _for_scripts(cuda, "is_available", lambda: visible_gpus() > 0, otherwise=False)
    _for_scripts(cuda, "device_count", visible_gpus, otherwise=0)
    _for_scripts(torch.accelerator, "is_available", lambda: False, otherwise=False)
    _for_scripts(torch.backends.mps, "is_available", lambda: False, otherwise=False)
    answers: dict[str, Callable[[], Any]] = {
        **dict.fromkeys(_ACTIONS, lambda: None),
        **dict.fromkeys(_COUNTERS, int),
        "is_bf16_supported": lambda: card().bf16,
        "get_device_name": lambda: card().name,
        "get_device_capability": _capability,
        "get_device_properties": _properties,
        "mem_get_info": lambda: (card().memory, card().memory),
    }
    for name, answer in answers.items():
        _for_scripts(cuda, name, answer)


def patch_transformers(import_utils: ModuleType) -> None:
    """Frameworks ask these in the place of torch."""
    _for_scripts(import_utils, "is_torch_cuda_available", lambda: visible_gpus() > 0)
    _for_scripts(import_utils, "is_torch_bf16_gpu_available", lambda: card().bf16)
    _for_scripts(import_utils, "is_flash_attn_2_available", lambda: card().flash_attention)
