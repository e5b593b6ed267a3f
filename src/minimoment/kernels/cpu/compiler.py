"""Compile a function with Numba, through a cache on disk. All of Numba's private API is here.

Numba's own cache does not notice a change in a function that is called from another file, cannot
read a folder that it cannot write, and lets processes race on its index. Ours keeps each function
in one file, named by all that it depends on and written atomically.
"""

import hashlib
import os
import pickle
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba

from minimoment.kernels.cpu.lanes import Processor

try:
    from numba.core.ccallback import CFunc
    from numba.core.compiler import CompileResult
    from numba.core.serialize import dumps

    _rebuild, _reduce = CompileResult._rebuild, CompileResult._reduce
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"minimoment's CPU kernels do not know the internals of Numba {numba.__version__} "
        f'({error}). Install an earlier Numba, or pass backend="portable".'
    ) from error

#: Compiled functions are called by address, so they must never be collected.
_compiled: list[Any] = []


def compile_function(name: str, function: Callable[[int], None], cached: bool = True) -> Any:
    """A C function of one address, with `address` and `ctypes`. The name must be unique."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError('NUMBA_DISABLE_JIT is set. Unset it, or pass backend="portable".')
    function.__name__ = function.__qualname__ = name
    signature = ((numba.int64,), numba.void)
    compiled: Any = CFunc(function, signature, locals={}, options={"error_model": "numpy"})
    if cached:
        compiled._cache = _DiskCache(name)
    compiled.compile()
    _compiled.append(compiled)
    return compiled


def processor(context: Any) -> Processor:
    triple, name, features = context.codegen().magic_tuple()
    converts_half = "+f16c" in features.split(",") or triple.startswith(("aarch64", "arm64"))
    # Measured on a Zen 4, whose own prefetcher does best with little help, and on a Skylake Xeon.
    distances = (512, 0) if name.startswith("znver") else (1024, 2048)
    return Processor(converts_half, *distances)


def cache_folders() -> list[Path]:
    """Where kernels are looked for. New ones go to the first folder that can be written."""
    if chosen := os.environ.get("MINIMOMENT_CACHE_DIR"):
        return [Path(chosen)]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(home) / "minimoment", Path(__file__).parent / "__pycache__"]


@cache
def _source_digest() -> str:
    kernels = Path(__file__).parents[1]
    sources = set(kernels.rglob("*.py")) - set(kernels.glob("gpu/*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()


def _clear_drafts(folder: Path) -> None:
    """Delete what killed processes have left: drafts of finished files, and any an hour old."""
    for draft in folder.glob("*.bin.*.draft"):
        with suppress(OSError):
            finished = folder / draft.name.rsplit(".", 2)[0]
            if finished.exists() or time.time() - draft.stat().st_mtime > 3600:
                draft.unlink()


class _DiskCache:
    """The two methods that a `CFunc` calls on its cache."""

    def __init__(self, name: str) -> None:
        self._name = name

    def load_overload(self, signature: Any, context: Any) -> Any:
        for folder in cache_folders():
            with suppress(OSError):
                stored = (folder / self._file_name(context.codegen())).read_bytes()
                # A damaged file is compiled again, and replaced.
                if stored[:32] == hashlib.sha256(stored[32:]).digest():
                    _clear_drafts(folder)
                    context.refresh()
                    return _rebuild(context, *pickle.loads(stored[32:]))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        payload = dumps(_reduce(result))
        for folder in cache_folders():
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                name = self._file_name(result.codegen)
                with tempfile.NamedTemporaryFile(
                    prefix=f"{name}.", suffix=".draft", dir=folder, delete=False
                ) as draft:
                    draft.write(hashlib.sha256(payload).digest() + payload)
                with suppress(FileNotFoundError):  # another rank was first, and has cleared ours
                    os.chmod(draft.name, 0o644)
                    os.replace(draft.name, folder / name)
                _clear_drafts(folder)
                return
        warnings.warn(
            f"minimoment cannot write to {cache_folders()[0]}, so it compiles its CPU kernels at "
            "every start. Set MINIMOMENT_CACHE_DIR to a folder that can be written.",
            stacklevel=1,
        )

    def _file_name(self, codegen: Any) -> str:
        inputs = (_source_digest(), numba.__version__, sys.version_info[:2], codegen.magic_tuple())
        return f"{self._name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.bin"
