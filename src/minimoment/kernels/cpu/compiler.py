"""Compile the driver and the inner loops, through a cache on disk. Numba's private API is here.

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
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numba
from llvmlite import ir

from minimoment.kernels.cpu.lanes import INT64, Emitter, Lanes, Processor

try:
    from numba.core.ccallback import CFunc
    from numba.core.compiler import CompileResult
    from numba.core.registry import cpu_target
    from numba.core.serialize import dumps

    _rebuild, _reduce = CompileResult._rebuild, CompileResult._reduce
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"minimoment's CPU kernels do not know the internals of Numba {numba.__version__} "
        f'({error}). Install an earlier Numba, or pass backend="portable".'
    ) from error

#: Compiled functions are called by address, so they must never be collected.
_compiled: list[Any] = []


#: Writes the body of a function of one address.
Trace = Callable[[Emitter, Lanes], None]


class Target(NamedTuple):
    """A processor, in LLVM's words."""

    triple: str
    name: str
    features: str


class Loop(NamedTuple):
    """A loaded C function of one address. Its engine owns the code."""

    address: int
    engine: Any
    cache_hits: int


def host() -> Target:
    """This processor, or the one that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES describe."""
    return Target(*cpu_target.target_context.codegen().magic_tuple())


def processor(target: Target) -> Processor:
    has = {feature[1:] for feature in target.features.split(",") if feature.startswith("+")}
    converts_half = "f16c" in has or target.triple.startswith(("aarch64", "arm64"))
    # Measured on a Zen 4, whose own prefetcher does best with little help, and on a Skylake Xeon.
    distances = (512, 0) if target.name.startswith("znver") else (1024, 2048)
    return Processor(converts_half, *((32, 3) if "avx512bw" in has else (16, 2)), *distances)


def compile_function(name: str, function: Callable[[int], None]) -> Any:
    """Numba's C function of one address, with `address` and `ctypes`. The name must be unique."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError('NUMBA_DISABLE_JIT is set. Unset it, or pass backend="portable".')
    function.__name__ = function.__qualname__ = name
    signature = ((numba.int64,), numba.void)
    compiled: Any = CFunc(function, signature, locals={}, options={"error_model": "numpy"})
    compiled._cache = _NumbaCache(name)
    compiled.compile()
    _compiled.append(compiled)
    return compiled


def compile_loop(name: str, trace: Trace, cached: bool = True) -> int:
    """The address of a traced function. The name must be unique."""
    machine = _machine(host())
    code = stored = _read(name) if cached else None
    if code is None:
        code = machine.emit_object(_optimized(trace, host(), machine))
        if cached:
            _write(name, code)
    # llvmlite's own memory manager keeps the constants near the code.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _compiled.append(Loop(engine.get_function_address("loop"), engine, stored is not None))
    return _compiled[-1].address


def assembly(trace: Trace, target: Target) -> str:
    """A traced function's machine code as text, for a processor that need not be this one."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = _machine(target)
    return machine.emit_assembly(_optimized(trace, target, machine))


def _machine(target: Target) -> Any:
    """Numba's would spend an instruction and a register on the address of each constant."""
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.name, target.features, opt=3, reloc="pic", codemodel="small", jit=True
    )


def _optimized(trace: Trace, target: Target, machine: Any) -> Any:
    source = ir.Module()
    source.triple, source.data_layout = target.triple, str(machine.target_data)
    function = ir.Function(source, ir.FunctionType(ir.VoidType(), [INT64]), "loop")
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    trace(Emitter(builder, processor(target)), Lanes(builder, function.args[0]))
    builder.ret_void()
    module, tuning = llvm.parse_assembly(str(source)), llvm.create_pipeline_tuning_options(2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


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


def _file_name(name: str) -> str:
    versions = numba.__version__, llvm.llvm_version_info, sys.version_info[:2]
    inputs = repr((_source_digest(), versions, host())).encode()
    return f"{name}-{hashlib.sha256(inputs).hexdigest()[:16]}.bin"


def _read(name: str) -> bytes | None:
    for folder in cache_folders():
        with suppress(OSError):
            stored = (folder / _file_name(name)).read_bytes()
            # A damaged file is compiled again, and replaced.
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                _clear_drafts(folder)
                return stored[32:]
    return None


def _write(name: str, payload: bytes) -> None:
    name = _file_name(name)
    for folder in cache_folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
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


class _NumbaCache(NamedTuple):
    """The two methods that a `CFunc` calls on its cache."""

    name: str

    def load_overload(self, signature: Any, context: Any) -> Any:
        if (stored := _read(self.name)) is None:
            return None
        context.refresh()
        return _rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, result: Any) -> None:
        _write(self.name, dumps(_reduce(result)))
