"""Read and write the files of `torch.save` through memory maps, without running pickled code."""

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

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.errors import InputError, some_of
from minimoment.tools.hf.models import summarize_error
from minimoment.torch.engines import deepspeed

_MAX_ARGUMENTS_BYTES = 64 << 20


def read(file: Path) -> Any:
    """Load a file of tensors and plain data. The tensors stay on the disk until they are used."""
    try:
        names = serialization.get_unsafe_globals_in_checkpoint(file)
        unsafe = sorted(repr(name) for name in names if not deepspeed.is_plain_data(name))
        if not unsafe:
            with serialization.safe_globals([pkgutil.resolve_name(name) for name in names]):
                return torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    except ImportError as error:
        raise InputError(
            f"{file} needs the DeepSpeed that saved it: {summarize_error(error)}"
        ) from error
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(f"{file} is damaged or not torch's: {summarize_error(error)!r}") from error
    raise InputError(
        f"{file} holds objects ({some_of(unsafe)}) whose loading could run code. If you trust it, "
        "load it into its optimizer and use optimizer.export_state_dict()."
    )


def placeholder(shape: tuple[int, ...]) -> Tensor:
    """An fp32 tensor that only reserves space in `write`. Its pages are never touched."""
    return torch.empty(shape, dtype=torch.float32)


def write(value: Any, placeholders: Collection[Tensor], file: Path) -> Any:
    """Save `value` without the data of its placeholders, and return a memory-mapped copy of it.

    The caller fills the placeholders of that copy, which writes their data into the file.
    """
    tensors = list(_tensors_in(value))
    bytes_by_storage = {tensor.untyped_storage().data_ptr(): tensor.nbytes for tensor in tensors}
    needed, free = sum(bytes_by_storage.values()), shutil.disk_usage(file.parent).free
    if needed > free:
        raise InputError(f"{file.name} needs {needed:,} bytes, and the disk has {free:,} free.")
    with serialization.skip_data(), file.open("wb") as stream:
        torch.save(value, stream)
        # The file is sparse so far. Reserve its space, because a full disk ends a process that
        # writes through a memory map with SIGBUS and no error message.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(stream.fileno(), 0, stream.tell())
    with serialization.set_default_mmap_options(mmap.MAP_SHARED):
        mapped = read(file)
    placeholder_ids = {id(tensor) for tensor in placeholders}
    for tensor, mapped_tensor in zip(tensors, _tensors_in(mapped), strict=True):
        if id(tensor) not in placeholder_ids:
            mapped_tensor.detach().copy_(tensor.detach())
    return mapped


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
    elif deepspeed.is_plain_data(f"{type(value).__module__}.{type(value).__name__}"):
        yield from _tensors_in(vars(value))


def rewrite_arguments(source: Path, target: Path, optim: str) -> None:
    """Copy `training_args.bin` with another `optim` and no `optim_args`, without unpickling it."""
    try:
        with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
            if sum(item.file_size for item in old.infolist()) > _MAX_ARGUMENTS_BYTES:
                raise ValueError(f"it is larger than {_MAX_ARGUMENTS_BYTES >> 20} MiB")
            for name in old.namelist():
                data = old.read(name)
                if name.endswith("/data.pkl"):
                    data = _replace_optim_in_pickle(data, optim)
                new.writestr(name, data)
    except (zipfile.BadZipFile, ValueError) as error:
        raise InputError(
            f"{source} is not a Trainer's arguments: {summarize_error(error)}"
        ) from error


def _replace_optim_in_pickle(data: bytes, optim: str) -> bytes:
    """Copy a pickle opcode by opcode, and replace the strings after "optim" and "optim_args"."""
    operations = list(pickletools.genops(data))
    ends = [start for _, _, start in operations[1:]] + [None]
    chunks, previous_string = [], None
    for (opcode, argument, start), end in zip(operations, ends, strict=True):
        chunk = data[start:end]
        if opcode.name == "BINUNICODE":
            if previous_string == "optim" and argument in OPTIM_NAMES:
                chunk = pickle.BINUNICODE + struct.pack("<I", len(optim)) + optim.encode()
            elif previous_string == "optim_args":
                chunk = pickle.NONE
            previous_string = argument
        elif previous_string == "optim_args" and not opcode.name.endswith("BINPUT"):
            previous_string = None  # Its value is not a string, so the next string is another key.
        chunks.append(chunk)
    return b"".join(chunks)
