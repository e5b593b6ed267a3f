"""Choose and describe the device of a benchmark, check its memory, and time a call on it."""

import os
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from minimoment import __version__
from minimoment.core.dtypes import dtype_name
from minimoment.core.errors import InputError, check_choice

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parse_dtype(name: str, allowed: tuple[str, ...] = tuple(_DTYPES)) -> torch.dtype:
    """Read `--dtype`, in either spelling: bf16 or bfloat16."""
    short_names = {dtype_name(_DTYPES[short]): short for short in allowed}
    name = short_names.get(name, name)
    check_choice("dtype", name, allowed)
    return _DTYPES[name]


def parse_device(name: str) -> torch.device:
    """Read `--device`. "auto" is a CUDA GPU if there is one, and else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    check_choice("device", name.partition(":")[0], ("auto", "cpu", "cuda", "mps", "xpu"))
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"device={name!r} is not known. Write it as cuda or cuda:1.") from None
    module = torch.get_device_module(device)
    count = module.device_count() if module.is_available() else 0
    if (device.index or 0) >= count:
        raise InputError(
            f"--device {name} is not available: torch {torch.__version__} sees {count} "
            f"{device.type} device(s). Choose another, such as --device cpu."
        )
    return device


def check_memory(device: torch.device, needed: int, *, task: str, fix: str) -> None:
    """Refuse a task that needs more bytes than the device has, before the system kills it."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif device.type == "cpu" and hasattr(os, "sysconf"):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if needed > total:
        raise InputError(
            f"{task} needs at least {needed / 2**30:.1f} GiB, and the {device.type} device has "
            f"{total / 2**30:.1f} GiB. {fix}"
        )


def describe_machine(device: torch.device) -> dict[str, Any]:
    """The hardware and the versions that are reported with every timing."""
    return {
        "device": str(device),
        "name": _device_name(device),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "minimoment": __version__,
    }


def _device_name(device: torch.device) -> str:
    module = torch.get_device_module(device)
    if hasattr(module, "get_device_name"):
        return str(module.get_device_name(device))
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            label, _, value = line.partition(":")
            if label.startswith("model name"):
                return value.strip()
    return platform.processor() or platform.machine()


def time_call(function: Callable[[], object], device: torch.device) -> float:
    """Wait until the device is idle, call the function once, and return the seconds it took."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            start = torch.cuda.Event(enable_timing=True)
            end = torch.cuda.Event(enable_timing=True)
            torch.cuda.synchronize()
            start.record()
            function()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1000
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start_time = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start_time
