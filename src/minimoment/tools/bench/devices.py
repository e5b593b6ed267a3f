"""The device of a benchmark: choosing it, naming it and timing work on it."""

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


def parse_dtype(name: str, known: tuple[str, ...] = tuple(_DTYPES)) -> torch.dtype:
    """Read `--dtype`, in either spelling: bf16 or bfloat16."""
    short = {dtype_name(_DTYPES[key]): key for key in known}.get(name, name)
    check_choice("dtype", short, known)
    return _DTYPES[short]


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


def check_room(device: torch.device, needed: int, what: str, remedy: str) -> None:
    """Refuse work that cannot fit, before the system ends the process for it."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif device.type == "cpu" and hasattr(os, "sysconf"):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if needed > total:
        raise InputError(
            f"{what} needs at least {needed / 2**30:.1f} GiB, and the {device.type} device has "
            f"{total / 2**30:.1f} GiB. {remedy}"
        )


def describe_machine(device: torch.device) -> dict[str, Any]:
    """What a reader needs in order to place a timing."""
    return {
        "device": str(device),
        "name": _name(device),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "minimoment": __version__,
    }


def _name(device: torch.device) -> str:
    module = torch.get_device_module(device)
    if hasattr(module, "get_device_name"):
        return str(module.get_device_name(device))
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """Run `work` once on an idle device and time it: by device events on CUDA."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.synchronize()
            start.record()
            work()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1000
    wait = torch.get_device_module(device).synchronize
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began
