"""Compiles and launches the kernels. Only this module depends on the details of Triton's runtime.

Each variant gets an entry point whose arguments are all int64, and is compiled before its first
launch. So Triton never specializes a kernel on a value, and the tests can compile, without a GPU,
exactly the code that a GPU runs.
"""

import sys
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import triton

from minimoment.core.blocks import Sharing
from minimoment.core.dtypes import ITEM_BYTES
from minimoment.core.errors import InputError
from minimoment.kernels import second_moment
from minimoment.kernels.device_ops import DeviceOps
from minimoment.kernels.formula import Formula
from minimoment.kernels.gpu import elementwise, prepare, records, shared_v, tracing

#: Whether the kernels run in Triton's interpreter. TRITON_INTERPRET decides that at import.
INTERPRETED = not isinstance(elementwise.apply, triton.JITFunction)
#: The kind of device whose tensors the kernels can step.
DEVICE_KIND = "cpu" if INTERPRETED else "cuda"

#: With these options each operation rounds as written and keeps subnormals, and integers wrap.
OPTIONS = {
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
    "allow_flush_denorm": False,
    "sanitize_overflow": False,
    "num_stages": 1,
}

#: ptxas rejects the kernels' cache hints before this compute capability.
MIN_COMPUTE_CAPABILITY = 70

#: The registers per thread with which an NVIDIA multiprocessor holds 16, 12 and 8 warps.
_REGISTER_LIMITS = (128, 168, 255)

#: The Triton type in which each dtype is loaded, as source text. Narrow floats are integers.
_WORD_TYPES: dict[str | None, str] = {dtype: f"tl.int{8 * n}" for dtype, n in ITEM_BYTES.items()}
_WORD_TYPES |= {"float32": "tl.float32", "int4": "tl.uint8", None: "None"}
_GRADIENT_TYPES = {**_WORD_TYPES, "float16": "tl.float16"}

#: `launch(programs, stream, *arguments)` queues a kernel.
Launch = Callable[..., None]


class Variant(NamedTuple):
    """A kernel's name, and the choices that are compiled into it.

    Only the kernels of `elementwise.py` have any choices. `gradient` is the gradient's dtype.
    """

    kernel: str
    sharing: Sharing | None = None
    access: int = records.WIDE
    gradient: str | None = None
    formula: Formula | None = None


PREPARE, COLLECT, ADVANCE_V = Variant("prepare"), Variant("collect"), Variant("advance_v")

_KERNELS = {
    "prepare": prepare.prepare,
    "reduce": elementwise.reduce,
    "fuse": elementwise.fuse,
    "collect": shared_v.collect,
    "advance_v": shared_v.advance_v,
    "apply": elementwise.apply,
}

#: The compiled kernels, by GPU, variant and whether they have inline PTX.
_loaded: dict[tuple[int, Variant, bool], Any] = {}
#: The GPUs on which inline PTX has failed, so that their kernels are compiled from plain Triton.
_plain: set[int] = set()


def compile_for(
    variant: Variant, target: Any, count_spills: Callable[[Any], int], inline_ptx: bool = True
) -> Any:
    """Compile a variant for a `GPUTarget`. That GPU need not be present.

    ptxas sometimes spills a register to make room for more warps. If `count_spills(kernel)` says
    that it did, the kernel is compiled again with the lowest register limit that avoids spills. Any
    limit makes ptxas use more registers, so other kernels get none.
    """
    function = _entry_point(variant, inline_ptx and _can_use_inline_ptx(variant.formula, target))
    signature = dict.fromkeys(function.arg_names, "i64")
    # Without wide accesses each element needs its own addresses, so a thread gets fewer elements.
    threads = 128 if variant.sharing and variant.access == records.WIDE else 256
    options = {**OPTIONS, "num_warps": threads // target.warp_size}
    source = triton.compiler.ASTSource(function, signature)
    compiled = triton.compile(source, target, options)
    if target.backend == "cuda" and count_spills(compiled):
        for limit in _REGISTER_LIMITS:
            limited = triton.compile(source, target, {**options, "maxnreg": limit})
            if not count_spills(limited):
                return limited
    return compiled


def _can_use_inline_ptx(formula: Formula | None, target: Any) -> bool:
    return target.backend == "cuda" and formula is not None and formula.format.moments != "fp32"


def _target(ops: DeviceOps) -> Any:
    with ops.current():
        return _driver().get_current_target()


def check_compute_capability(ops: DeviceOps) -> None:
    """Raise an `InputError` if the GPU is an NVIDIA card that is too old for the kernels."""
    if INTERPRETED:
        return
    target = _target(ops)
    if target.backend == "cuda" and target.arch < MIN_COMPUTE_CAPABILITY:
        raise InputError(
            f"its kernels need a card of compute capability {MIN_COMPUTE_CAPABILITY / 10} or "
            f"more, and this one has {target.arch / 10}"
        )


def give_up_inline_ptx(formula: Formula, ops: DeviceOps) -> bool:
    """Compile plain Triton for this GPU from now on, if this formula has been using inline PTX.

    Returns whether it has, and so whether trying again can help.
    """
    index = ops.device_index
    if INTERPRETED or index in _plain or not _can_use_inline_ptx(formula, _target(ops)):
        return False
    _plain.add(index)
    return True


def _driver() -> Any:
    """Triton's driver for the GPU.

    If torch is imported, Triton asks torch whether there is a GPU. That fails when Paddle owns the
    GPU and torch is a CPU build, so torch is then hidden. See `CudaDriver.is_active`:
    https://github.com/triton-lang/triton/blob/v3.9.0/third_party/nvidia/backend/driver.py#L389
    """
    torch = sys.modules.get("torch")
    if torch is None or torch.cuda.is_available():
        return triton.runtime.driver.active
    del sys.modules["torch"]  # Triton caches the driver, so hiding torch once is enough.
    try:
        return triton.runtime.driver.active
    finally:
        sys.modules["torch"] = torch


def _load(compiled: Any) -> Any:
    compiled[1, 1, 1]  # loads the code on the current device, once, without launching it
    return compiled


def launcher(variant: Variant, ops: DeviceOps) -> Launch:
    """Compile and load a variant. Call the result only while the device of `ops` is current."""
    if INTERPRETED:
        return lambda programs, stream, *arguments: _interpret(variant, programs, arguments)
    inline_ptx = ops.device_index not in _plain
    key = ops.device_index, variant, inline_ptx
    if key not in _loaded:
        with ops.current():
            compiled = compile_for(variant, _target(ops), _load_and_count_spills, inline_ptx)
            _loaded[key] = _load(compiled)
    kernel = _loaded[key]
    return lambda programs, stream, *arguments: kernel[programs, 1, 1](*arguments, stream=stream)


def _load_and_count_spills(compiled: Any) -> int:
    return _load(compiled).n_spills


def _interpret(variant: Variant, programs: int, arguments: tuple[int, ...]) -> None:
    with np.errstate(all="ignore"):
        _entry_point(variant)[(programs,)](*arguments)


@cache
def _entry_point(variant: Variant, inline_ptx: bool = False) -> Any:
    """A Triton function that calls the variant's kernel with its `tl.constexpr` arguments fixed."""
    kernel = _KERNELS[variant.kernel]
    scope = {"kernel": kernel}
    constants: list[str] = []  # as source text, in the order of the kernel's last arguments
    name_parts = ["minimoment", variant.kernel]
    if variant.sharing:
        constants += [repr(variant.sharing), str(variant.access), _GRADIENT_TYPES[variant.gradient]]
        name_parts += [variant.sharing, records.ACCESSES[variant.access]]
    if variant.formula:
        scope["update"] = tracing.traced_step(variant.formula, str(variant.gradient), inline_ptx)
        constants += [_WORD_TYPES[dtype] for dtype in variant.formula.dtypes]
        constants += ["update", str(variant.formula.format.relative)]
    arguments = kernel.arg_names[: len(kernel.arg_names) - len(constants)]
    call = f"kernel({', '.join([*arguments, *constants])})  # {_module_constants_checksum()}"
    return tracing.define("_".join(name_parts), arguments, [call], scope)


def _module_constants_checksum() -> int:
    """A checksum of the constants that the kernels read as attributes of other modules.

    Triton's cache on disk is keyed by source text, and does not see those values. So each entry
    point has this checksum in a comment. See `DependenciesFinder`:
    https://github.com/triton-lang/triton/blob/v3.9.0/python/triton/runtime/jit.py#L39
    """
    constants = [value for name, value in vars(records).items() if name.isupper()]
    return zlib.crc32(repr([*constants, second_moment.OVERFLOW]).encode())
