"""How much memory the host and the GPU have left."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

#: What is optional fills no more than this share of the free memory, on the GPU or on the host.
USABLE = 0.85

#: The control groups of Linux, by which a container or a cluster's job is limited.
_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


class _GroupFiles(NamedTuple):
    """Where one version of control groups keeps its figures. `cache` has keys of memory.stat."""

    folder: str
    limit: str
    used: str
    cache: tuple[str, ...]


#: By the controllers that a line of `_OWN_GROUPS` names: none in version 2, and one in version 1.
_VERSIONS = {
    "": _GroupFiles("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _GroupFiles(
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def free_on_host() -> int:
    """The bytes that each rank on this machine can still take. Swap does not count."""
    free = min([psutil.virtual_memory().available, *(free for _, free in _limits())])
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def this_machines_memory() -> int:
    """All of it, or as much as a container or a cluster's job allows."""
    return int(min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())]))


def host_has_room(size: int) -> bool:
    return size <= USABLE * free_on_host()


def _limits() -> Iterator[tuple[int, int]]:
    """Each limit on this process, and what is free under it. Cached files count as free."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, own = line.split(":", 2)
        if files := _VERSIONS.get(controllers):
            relative = Path(own.lstrip("/"))
            for group in (_GROUPS / files.folder / each for each in (relative, *relative.parents)):
                if (group / files.limit).exists():
                    yield from _limit_of(group, files)


def _limit_of(group: Path, files: _GroupFiles) -> Iterator[tuple[int, int]]:
    if (limit := (group / files.limit).read_text().strip()).isdigit():
        stat = group / "memory.stat"
        rows = map(str.split, stat.read_text().splitlines() if stat.exists() else ())
        cache = sum(int(size) for key, size in rows if key in files.cache)
        yield int(limit), int(limit) - int((group / files.used).read_text()) + cache


def for_tensors(device: torch.device) -> int | None:
    """The bytes that this process's tensors have on a GPU, and those that are free. Or unknown."""
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return None
    free, total = module.mem_get_info(device)
    allowed = getattr(module, "get_per_process_memory_fraction", lambda _: 1)(device) * total
    return min(free + module.memory_reserved(device), int(allowed))
