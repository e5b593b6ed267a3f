"""Compile and launch the kernels. All that we assume of Triton's runtime is in this file.

Each variant gets an entry point whose arguments are all int64, and is compiled ahead of its first
launch. So Triton never specialises on a value, and the tests compile exactly what a GPU runs.
"""

import linecache
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from minimoment.core.blocks import Rule
from minimoment.core.formats import Format
from minimoment.kernels import formula
from minimoment.kernels.arrays import Arrays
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

#: The registers of a thread at which an NVIDIA multiprocessor holds 16, 12 and 8 warps.
_REGISTER_LIMITS = (128, 168, 255)

_WORDS = {
    "float32": "tl.float32",
    "bfloat16": "tl.int16",
    "float16": "tl.int16",
    "int16": "tl.int16",
    "int8": "tl.int8",
    "uint8": "tl.int8",
    None: "None",
}
_GRADIENTS = {**_WORDS, "float16": "tl.float16"}

Launch = Callable[..., None]


class Variant(NamedTuple):
    """A kernel's name and what is compiled into it. Those of `factors` have only a name."""

    kernel: str
    rule: Rule | None = None
    access: int = records.WIDE
    gradient: str | None = None
    form: Format | None = None


PREPARE, COLLECT, SCALE = Variant("prepare"), Variant("collect"), Variant("scale")


def compile_for(variant: Variant, target: Any, spills: Callable[[Any], int]) -> Any:
    """The compiled kernel for a `GPUTarget`, which need not be present.

    Left to itself, ptxas now and then spills a register to make room for more warps. Such a
    kernel is compiled again with the least limit under which it `spills` none. Any limit makes
    ptxas take more registers, so the other kernels get none.
    """
    function = _entry_point(variant)
    signature = dict.fromkeys(function.arg_names, "i64")
    # Without vector accesses each element needs its own addresses, so a thread gets fewer.
    threads = 128 if variant.rule and variant.access == records.WIDE else 256
    options = {**OPTIONS, "num_warps": threads // target.warp_size}
    source = triton.compiler.ASTSource(function, signature)
    compiled = triton.compile(source, target, options)
    if target.backend == "cuda" and spills(compiled):
        for limit in _REGISTER_LIMITS:
            limited = triton.compile(source, target, {**options, "maxnreg": limit})
            if not spills(limited):
                return limited
    return compiled


def _load(compiled: Any) -> Any:
    compiled[1, 1, 1]  # loads the code on the current device, once, without launching it
    return compiled


_loaded: dict[tuple[int, Variant], Any] = {}


def launcher(variant: Variant, arrays: Arrays) -> Launch:
    """A function of (programs, stream, *arguments), for use while the device is current."""
    if INTERPRETED:
        return lambda programs, stream, *arguments: _interpret(variant, programs, arguments)
    key = arrays.device_index, variant
    if key not in _loaded:
        with arrays.current():
            target = triton.runtime.driver.active.get_current_target()
            _loaded[key] = _load(compile_for(variant, target, lambda each: _load(each).n_spills))
    kernel = _loaded[key]
    return lambda programs, stream, *arguments: kernel[programs, 1, 1](*arguments, stream=stream)


def _interpret(variant: Variant, programs: int, arguments: tuple[int, ...]) -> None:
    with np.errstate(all="ignore"):
        _entry_point(variant)[(programs,)](*arguments)


@cache
def _entry_point(variant: Variant) -> Any:
    kernel = getattr(tiles if variant.rule else factors, variant.kernel)
    scope, constants, label = {"kernel": kernel}, [], ["minimoment", variant.kernel]
    if variant == PREPARE:
        scope["step_key"] = _define("step_key", tracing.key_source(), {})
        constants.append("step_key")
    if variant.rule:
        constants += [repr(variant.rule), str(variant.access), _GRADIENTS[variant.gradient]]
        label += [variant.rule, ("wide", "plain", "strided")[variant.access]]
    if variant.rule and (form := variant.form):
        scope["update"] = _define("update", tracing.update_source(form, variant.rule), {})
        stored = (form.weight, form.remainder, form.momentum, form.variance)
        constants += [*(_WORDS[dtype] for dtype in stored), "update"]
    arguments = kernel.arg_names[: len(kernel.arg_names) - len(constants)]
    name = "_".join(label)
    # Triton's cache on disk is keyed by source text, and does not see values read from modules.
    outside = [value for key, value in vars(records).items() if key.isupper()]
    source = (
        f"def {name}({', '.join(arguments)}):\n"
        f"    # {zlib.crc32(repr([outside, formula.FACTORED_LIMIT]).encode())}\n"
        f"    kernel({', '.join([*arguments, *constants])})\n"
    )
    return _define(name, source, scope)


def _define(name: str, source: str, scope: dict[str, Any]) -> Any:
    """A Triton function from its text, which Triton reads back through `inspect`."""
    source = "@triton.jit\n" + source
    file = f"<minimoment {name} {zlib.crc32(source.encode()):08x}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = {**scope, "triton": triton, "tl": tl, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return scope[name]
