"""Compiles the driver and the inner loops, and caches their machine code on disk.

Numba's own cache is not used. It does not notice a change in a function that is called from another
file, it cannot read a folder that it cannot write, and processes race on its index file. See
`get_source_stamp`, `ensure_cache_path` and `IndexDataCacheFile` in
https://github.com/numba/numba/blob/0.68.1/numba/core/caching.py#L185

The cache here keeps each function in one file, which is written atomically. The file's name has a
hash of everything that the code depends on. Only this module uses Numba's private compiler API.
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

#: Compiled functions are called by address, so they must never be garbage collected.
_compiled: list[Any] = []
#: A file in the cache begins with the SHA-256 of the rest.
_CHECKSUM_BYTES = 32

#: `trace(ops, address)` emits the body of a C function whose only argument is an address.
Trace = Callable[[Emitter, Lanes], None]


class Target(NamedTuple):
    """A processor, as LLVM names it."""

    triple: str
    name: str
    features: str


class Loop(NamedTuple):
    """A loaded inner loop. Its `engine` owns the machine code."""

    address: int
    engine: Any
    cache_hits: int


def host() -> Target:
    """This processor, or the one that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES describe."""
    return Target(*cpu_target.target_context.codegen().magic_tuple())


def processor(target: Target) -> Processor:
    """The settings with which the loops are emitted for a target."""
    features = {feature[1:] for feature in target.features.split(",") if feature.startswith("+")}
    has_avx512 = "avx512bw" in features
    # The prefetch distances were measured on a Zen 4 and on a Skylake Xeon. The Zen's hardware
    # prefetcher does best with little help. With AVX2, an Ice Lake Xeon gains by a third stage.
    is_zen = target.name.startswith("znver")
    return Processor(
        converts_half="f16c" in features or target.triple.startswith(("aarch64", "arm64")),
        width=32 if has_avx512 else 16,
        stages=3 if has_avx512 or ("avx2" in features and not is_zen) else 2,
        update_prefetch=512 if is_zen else 1024,
        square_prefetch=0 if is_zen else 2048,
    )


def compile_function(name: str, function: Callable[[int], None]) -> Any:
    """Compile a function of one address with Numba. `name` must be unique.

    The result is a `numba.cfunc`, which has the attributes `address` and `ctypes`.
    """
    if numba.config.DISABLE_JIT:
        raise RuntimeError('NUMBA_DISABLE_JIT is set. Unset it, or pass backend="portable".')
    function.__name__ = function.__qualname__ = name
    signature = ((numba.int64,), numba.void)
    compiled: Any = CFunc(function, signature, locals={}, options={"error_model": "numpy"})
    compiled._cache = _NumbaCache(name)
    compiled.compile()
    _compiled.append(compiled)
    return compiled


def compile_loop(name: str, trace: Trace, use_cache: bool = True) -> int:
    """Compile a traced function with LLVM, and return its address. `name` must be unique."""
    machine = _target_machine(host())
    code = _read_cache(name) if use_cache else None
    cache_hits = int(code is not None)
    if code is None:
        code = machine.emit_object(_optimized_module(trace, host(), machine))
        if use_cache:
            _write_cache(name, code)
    # llvmlite's own memory manager keeps the constants near the code.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    loop = Loop(engine.get_function_address("loop"), engine, cache_hits)
    _compiled.append(loop)
    return loop.address


def assembly(trace: Trace, target: Target) -> str:
    """A traced function's machine code as text, for a processor that need not be this one."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = _target_machine(target)
    return machine.emit_assembly(_optimized_module(trace, target, machine))


def _target_machine(target: Target) -> Any:
    """An LLVM target machine with the small code model.

    Numba's own would spend an instruction and a register on the address of each constant. See
    `JITCPUCodegen._customize_tm_options`:
    https://github.com/numba/numba/blob/0.68.1/numba/core/codegen.py#L1386
    """
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.name, target.features, opt=3, reloc="pic", codemodel="small", jit=True
    )


def _optimized_module(trace: Trace, target: Target, machine: Any) -> Any:
    source = ir.Module()
    source.triple, source.data_layout = target.triple, str(machine.target_data)
    function = ir.Function(source, ir.FunctionType(ir.VoidType(), [INT64]), "loop")
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    trace(Emitter(builder, processor(target)), Lanes(builder, function.args[0]))
    builder.ret_void()
    module = llvm.parse_assembly(str(source))
    # The trace has chosen the vectors and the order already.
    tuning = llvm.create_pipeline_tuning_options(2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def cache_folders() -> list[Path]:
    """Where kernels are looked for. New ones go to the first folder that can be written."""
    chosen = os.environ.get("MINIMOMENT_CACHE_DIR")
    if chosen:
        return [Path(chosen)]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(home) / "minimoment", Path(__file__).parent / "__pycache__"]


@cache
def _source_digest() -> str:
    """A hash of all the source files that compiled code can come from."""
    kernels = Path(__file__).parents[1]
    sources = set(kernels.rglob("*.py")) - set(kernels.glob("gpu/*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()


def _clear_drafts(folder: Path) -> None:
    """Delete killed processes' temporary files: those of finished files, and any an hour old."""
    for draft in folder.glob("*.bin.*.draft"):
        with suppress(OSError):
            finished = folder / draft.name.rsplit(".", 2)[0]
            if finished.exists() or time.time() - draft.stat().st_mtime > 3600:
                draft.unlink()


def _file_name(name: str) -> str:
    versions = numba.__version__, llvm.llvm_version_info, sys.version_info[:2]
    inputs = repr((_source_digest(), versions, host())).encode()
    return f"{name}-{hashlib.sha256(inputs).hexdigest()[:16]}.bin"


def _read_cache(name: str) -> bytes | None:
    for folder in cache_folders():
        with suppress(OSError):
            stored = (folder / _file_name(name)).read_bytes()
            checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            # A damaged file is compiled again, and replaced.
            if checksum == hashlib.sha256(payload).digest():
                _clear_drafts(folder)
                return payload
    return None


def _write_cache(name: str, payload: bytes) -> None:
    name = _file_name(name)
    for folder in cache_folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(
                prefix=f"{name}.", suffix=".draft", dir=folder, delete=False
            ) as draft:
                draft.write(hashlib.sha256(payload).digest() + payload)
            with suppress(FileNotFoundError):  # A faster rank has deleted this draft.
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
    """Replaces the cache of a `CFunc`. These are the two methods that `CFunc.compile` calls.

    https://github.com/numba/numba/blob/0.68.1/numba/core/ccallback.py#L63
    """

    name: str

    def load_overload(self, signature: Any, context: Any) -> Any:
        stored = _read_cache(self.name)
        if stored is None:
            return None
        context.refresh()
        return _rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, result: Any) -> None:
        _write_cache(self.name, dumps(_reduce(result)))
