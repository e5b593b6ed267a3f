"""Compile and launch the kernels. All that we assume of Triton's runtime is in this file.

Each variant gets an entry point whose arguments are all int64, and is compiled ahead of its first
launch. So Triton never specialises on a value, and the tests compile exactly what a GPU runs.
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
from minimoment.kernels.gpu import factors, records, tiles, tracing

#: Triton decides this when a kernel is defined, from TRITON_INTERPRET.
INTERPRETED = not isinstance(tiles.apply, triton.JITFunction)
#: The kind of device whose memory the kernels reach.
DEVICE_KIND = "cpu" if INTERPRETED else "cuda"

#: Every operation rounds as written and keeps its subnormals, and integers wrap.
OPTIONS = {
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
    "allow_flush_denorm": False,
    "sanitize_overflow": False,
    "num_stages": 1,
}

#: ptxas rejects the kernels' cache hints before this compute capability.
OLDEST_CARD = 70

#: The registers of a thread at which an NVIDIA multiprocessor holds 16, 12 and 8 warps.
_REGISTER_LIMITS = (128, 168, 255)

_WORDS: dict[str | None, str] = {dtype: f"tl.int{8 * n}" for dtype, n in ITEM_BYTES.items()}
_WORDS |= {"float32": "tl.float32", "int4": "tl.uint8", None: "None"}
_GRADIENTS = {**_WORDS, "float16": "tl.float16"}

Launch = Callable[..., None]


class Variant(NamedTuple):
    """A kernel's name and what is compiled into it. Those of `factors` have only a name."""

    kernel: str
    sharing: Sharing | None = None
    access: int = records.WIDE
    gradient: str | None = None
    formula: Formula | None = None


PREPARE, COLLECT, SCALE = Variant("prepare"), Variant("collect"), Variant("scale")


def compile_for(
    variant: Variant, target: Any, spills: Callable[[Any], int], inline_ptx: bool = True
) -> Any:
    """The compiled kernel for a `GPUTarget`, which need not be present.

    Left to itself, ptxas now and then spills a register to make room for more warps. Such a
    kernel is compiled again with the least limit under which it `spills` none. Any limit makes
    ptxas take more registers, so the other kernels get none.
    """
    function = _entry_point(variant, inline_ptx and _takes_inline_ptx(variant.formula, target))
    signature = dict.fromkeys(function.arg_names, "i64")
    # Without vector accesses each element needs its own addresses, so a thread gets fewer.
    threads = 128 if variant.sharing and variant.access == records.WIDE else 256
    options = {**OPTIONS, "num_warps": threads // target.warp_size}
    source = triton.compiler.ASTSource(function, signature)
    compiled = triton.compile(source, target, options)
    if target.backend == "cuda" and spills(compiled):
        for limit in _REGISTER_LIMITS:
            limited = triton.compile(source, target, {**options, "maxnreg": limit})
            if not spills(limited):
                return limited
    return compiled


def _takes_inline_ptx(formula: Formula | None, target: Any) -> bool:
    return target.backend == "cuda" and formula is not None and formula.form.moments != "fp32"


def _target(ops: DeviceOps) -> Any:
    with ops.current():
        return _driver().get_current_target()


def check_card(ops: DeviceOps) -> None:
    target = None if INTERPRETED else _target(ops)
    if target and target.backend == "cuda" and target.arch < OLDEST_CARD:
        raise InputError(
            f"its kernels need a card of compute capability {OLDEST_CARD / 10} or more, and this "
            f"one has {target.arch / 10}"
        )


def give_up_inline_ptx(formula: Formula, ops: DeviceOps) -> bool:
    """Compile plain Triton for this GPU from now on. Returns whether that changes the formula."""
    index = ops.device_index
    if INTERPRETED or index in _plain or not _takes_inline_ptx(formula, _target(ops)):
        return False
    _plain.add(index)
    return True


def _driver() -> Any:
    """Triton asks any torch that is imported for the GPU, even one that is built without."""
    torch = sys.modules.get("torch")
    if torch is None or torch.cuda.is_available():
        return triton.runtime.driver.active
    del sys.modules["torch"]  # The tensors are Paddle's. Triton keeps the driver that it finds.
    try:
        return triton.runtime.driver.active
    finally:
        sys.modules["torch"] = torch


def _load(compiled: Any) -> Any:
    compiled[1, 1, 1]  # loads the code on the current device, once, without launching it
    return compiled


_loaded: dict[tuple[int, Variant, bool], Any] = {}
#: The GPUs on which our inline PTX has failed.
_plain: set[int] = set()


def launcher(variant: Variant, ops: DeviceOps) -> Launch:
    """A function of (programs, stream, *arguments), for use while the device is current."""
    if INTERPRETED:
        return lambda programs, stream, *arguments: _interpret(variant, programs, arguments)
    inline_ptx = ops.device_index not in _plain
    key = ops.device_index, variant, inline_ptx
    if key not in _loaded:
        with ops.current():
            compiled = compile_for(variant, _target(ops), lambda x: _load(x).n_spills, inline_ptx)
            _loaded[key] = _load(compiled)
    kernel = _loaded[key]
    return lambda programs, stream, *arguments: kernel[programs, 1, 1](*arguments, stream=stream)


def _interpret(variant: Variant, programs: int, arguments: tuple[int, ...]) -> None:
    with np.errstate(all="ignore"):
        _entry_point(variant)[(programs,)](*arguments)


@cache
def _entry_point(variant: Variant, inline_ptx: bool = False) -> Any:
    kernel = getattr(tiles if variant.sharing else factors, variant.kernel)
    scope, constants, label = {"kernel": kernel}, [], ["minimoment", variant.kernel]
    if variant.sharing:
        constants += [repr(variant.sharing), str(variant.access), _GRADIENTS[variant.gradient]]
        label += [variant.sharing, records.ACCESSES[variant.access]]
    if variant.formula:
        scope["update"] = tracing.traced_step(variant.formula, str(variant.gradient), inline_ptx)
        constants += [*(_WORDS[dtype] for dtype in variant.formula.dtypes), "update"]
        constants.append(str(variant.formula.form.relative))
    arguments = kernel.arg_names[: len(kernel.arg_names) - len(constants)]
    # Triton's cache on disk is keyed by source text, and does not see values read from modules.
    outside = [value for key, value in vars(records).items() if key.isupper()]
    outside.append(second_moment.OVERFLOW)
    call = f"kernel({', '.join([*arguments, *constants])})  # {zlib.crc32(repr(outside).encode())}"
    return tracing.define("_".join(label), arguments, [call], scope)
