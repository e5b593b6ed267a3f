"""Read and write torch's files through memory maps, and run none of the code in their pickles."""

import mmap
import os
import pickle
import pickletools
import pkgutil
import shutil
import struct
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, serialization

from minimoment.core.algorithms import NAMES
from minimoment.core.errors import InputError, some_of
from minimoment.tools.hf.models import brief
from minimoment.torch.engines import deepspeed

_LARGEST_ARGUMENTS = 64 << 20


def read(file: Path) -> Any:
    """A file of tensors and plain data. The tensors stay on the disk until they are used."""
    try:
        names = serialization.get_unsafe_globals_in_checkpoint(file)
        unsafe = sorted(repr(name) for name in names if not deepspeed.is_plain_data(name))
        if not unsafe:
            with serialization.safe_globals([*map(pkgutil.resolve_name, names)]):
                return torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    except ImportError as error:
        raise InputError(f"{file} needs the DeepSpeed that saved it: {brief(error)}") from error
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{file} is damaged or not torch's: {brief(error)!r}") from error
    raise InputError(
        f"{file} holds objects ({some_of(unsafe)}) whose loading could run code. If you trust it, "
        "load it into its optimizer and use optimizer.export_state_dict()."
    )


def blank(shape: tuple[int, ...]) -> Tensor:
    """A place for fp32 values in `write`. It takes no memory, since it is never touched."""
    return torch.empty(shape, dtype=torch.float32)


def write(value: Any, blanks: Collection[Tensor], file: Path) -> Any:
    """Save a value, and return it as a map of the file, through which `blanks` are then filled."""
    tensors, unset = list(_tensors(value)), set(map(id, blanks))
    needed = sum({t.untyped_storage().data_ptr(): t.nbytes for t in tensors}.values())
    if needed > (free := shutil.disk_usage(file.parent).free):
        raise InputError(f"{file.name} needs {needed:,} bytes, and the disk has {free:,} free.")
    with serialization.skip_data(), file.open("wb") as stream:
        torch.save(value, stream)
        # The file is sparse. Written through a map, it would meet a full disk with a bus error.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(stream.fileno(), 0, stream.tell())
    with serialization.set_default_mmap_options(mmap.MAP_SHARED):
        mapped = read(file)
    for tensor, place in zip(tensors, _tensors(mapped), strict=True):
        if id(tensor) not in unset:
            place.detach().copy_(tensor.detach())
    return mapped


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
    elif deepspeed.is_plain_data(f"{type(value).__module__}.{type(value).__name__}"):
        yield from _tensors([*vars(value).values()])


def rewrite_arguments(source: Path, target: Path, optim: str) -> None:
    """Copy `training_args.bin` with another `optim` and no `optim_args`, without unpickling it."""
    try:
        with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
            if sum(item.file_size for item in old.infolist()) > _LARGEST_ARGUMENTS:
                raise ValueError(f"it is larger than {_LARGEST_ARGUMENTS >> 20} MiB")
            for name in old.namelist():
                data = old.read(name)
                new.writestr(name, _with_optim(data, optim) if name.endswith("/data.pkl") else data)
    except (zipfile.BadZipFile, ValueError) as error:
        raise InputError(f"{source} is not a Trainer's arguments: {brief(error)}") from error


def _with_optim(data: bytes, optim: str) -> bytes:
    operations = list(pickletools.genops(data))
    ends = [start for _, _, start in operations[1:]] + [None]
    parts, key = [], None
    for (code, argument, start), end in zip(operations, ends, strict=True):
        part = data[start:end]
        if code.name == "BINUNICODE":
            if key == "optim" and argument in NAMES:
                part = pickle.BINUNICODE + struct.pack("<I", len(optim)) + optim.encode()
            elif key == "optim_args":
                part = pickle.NONE
            key = argument
        elif key == "optim_args" and not code.name.endswith("BINPUT"):
            key = None
        parts.append(part)
    return b"".join(parts)
