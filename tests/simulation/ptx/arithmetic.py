"""The instructions that compute one register from others, as functions of NumPy arrays."""

import operator
import re
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic

from tests.simulation.ptx.parser import UnknownPtxError

TYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits}")
    for letter, kind in (("b", "uint"), ("u", "uint"), ("s", "int"), ("f", "float"))
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
} | {"pred": np.dtype(bool)}

_INT, _BITS, _REAL = "[su](?:16|32|64)", "b(?:16|32|64)", "f(?:32|64)"
#: The manual leaves a float32 NaN's bits open. This is what NVIDIA's cards give.
_NAN = np.uint32(0x7FFFFFFF).view(np.float32)
_OPERATORS = {"and": operator.and_, "or": operator.or_, "not": operator.invert}


class Operation(NamedTuple):
    """A function, and the PTX types of its operands."""

    function: Callable
    sources: list[str]


_FORMS = {}


def operation(opcode):
    """Every modifier counts: an opcode that matches no form as a whole is refused."""
    for pattern, build in _FORMS.items():
        if found := re.fullmatch(pattern, opcode):
            return Operation(*build(*found.groups()))
    raise UnknownPtxError(opcode)


def _form(pattern):
    return lambda build: _FORMS.setdefault(pattern, build)


def unsigned(x):
    return x.view(f"u{x.itemsize}")


def _operator(name):
    return _OPERATORS.get(name) or getattr(operator, name)


def _real(function):
    """The same function, with NVIDIA's NaN in place of the host's."""

    def compute(*operands):
        result = function(*operands)
        if result.dtype == np.float32 and (nan := np.isnan(result)).any():
            return np.where(nan, _NAN, result)
        return result

    return compute


def _flushed(x):
    return np.where(abs(x) < np.finfo(x.dtype).tiny, np.copysign(np.zeros_like(x), x), x)


# Integers (9.7.1)


@_form(rf"(add|sub)\.({_INT})")
@_form(rf"(and|or|xor)\.({_BITS}|pred)")
def _binary(name, kind):
    return _operator(name), [kind] * 2


@_form(r"(neg|abs)\.(s(?:16|32|64))")
@_form(rf"(not)\.({_BITS}|pred)")
def _unary(name, kind):
    return _operator(name), [kind]


@_form(rf"(min|max)\.({_INT})")
def _integer_extreme(name, kind):
    return getattr(np, f"{name}imum"), [kind] * 2


@_form(rf"(mul|mad)\.(lo)\.({_INT})")
@_form(r"(mul|mad)\.(hi|wide)\.([su](?:16|32))")
def _product(name, part, kind):
    bits = int(kind[1:])
    wide = f"{kind[0]}{2 * bits}"

    def multiply(a, b):
        if part == "lo":
            return a * b
        whole = a.astype(TYPES[wide]) * b.astype(TYPES[wide])
        return whole if part == "wide" else (whole >> bits).astype(a.dtype)

    if name == "mul":
        return multiply, [kind] * 2
    return lambda a, b, c: multiply(a, b) + c, [kind, kind, wide if part == "wide" else kind]


@_form(rf"(div|rem)\.({_INT})")
def _quotient(name, kind):
    """Towards zero, as LLVM relies on. The result of dividing by zero is unspecified."""
    return np.fmod if name == "rem" else lambda a, b: (a - np.fmod(a, b)) // b, [kind] * 2


def _low_bits(like, count):
    """NumPy shifts by the whole width or more as PTX does: every bit is shifted out."""
    return ~(~np.zeros_like(like) << count)


@_form(r"bfe\.([su](?:32|64))")
def _extract(kind):
    def extract(a, start, length):
        start, length = ((x & 0xFF).astype(a.dtype) for x in (start, length))
        field, mask = a >> start, _low_bits(a, length)
        if kind[0] == "u":
            return field & mask
        negative = (field >> np.maximum(length - 1, 0) & 1 == 1) & (length > 0)
        return np.where(negative, field | ~mask, field & mask)

    return extract, [kind, "u32", "u32"]


@_form(r"bfi\.(b32|b64)")
def _insert(kind):
    def insert(a, b, start, length):
        start, length = ((x & 0xFF).astype(a.dtype) for x in (start, length))
        mask = _low_bits(a, length) << start
        return b & ~mask | a << start & mask

    return insert, [kind, kind, "u32", "u32"]


# Shifts (9.7.8)


@_form(rf"(shl)\.({_BITS})")
@_form(rf"(shr)\.({_BITS}|{_INT})")
def _shift(name, kind):
    shift, bits = np.left_shift if name == "shl" else np.right_shift, int(kind[1:])
    return lambda a, count: shift(a, np.minimum(count, bits).astype(a.dtype)), [kind, "u32"]


@_form(r"shf\.(l|r)\.(clamp|wrap)\.b32")
def _funnel_shift(direction, mode):
    def shift(low, high, count):
        n = np.minimum(count, 32) if mode == "clamp" else count & 31
        return high << n | low >> 32 - n if direction == "l" else high << 32 - n | low >> n

    return shift, ["b32"] * 3


# Floating point (9.7.3). Without `.rn`, ptxas may fuse a product and a sum, so that is refused.


@_form(rf"(add|sub|mul|div)\.rn\.({_REAL})")
def _rounded(name, kind):
    return _real(_operator(name.replace("div", "truediv"))), [kind] * 2


@_form(rf"(neg|abs)\.({_REAL})")
@_form(rf"(sqrt|rcp)\.rn\.({_REAL})")
def _real_unary(name, kind):
    functions = {"neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "rcp": np.reciprocal}
    return _real(functions[name]), [kind]


@intrinsic
def _llvm_fma(context, a, b, c):
    return a(a, b, c), lambda context, builder, signature, operands: builder.fma(*operands)


@numba.vectorize(["f4(f4, f4, f4)", "f8(f8, f8, f8)"])
def _fma(a, b, c):
    return _llvm_fma(a, b, c)


@_form(rf"fma\.rn\.({_REAL})")
def _fused(kind):
    return _real(_fma), [kind] * 3


@_form(r"(min|max)(\.NaN)?\.(f32)")
@_form(r"(min|max)()\.(f64)")
def _real_extreme(name, keeps_nan, kind):
    choose = getattr(np, f"{name}imum" if keeps_nan else f"f{name}")
    join = operator.or_ if name == "min" else operator.and_

    def extreme(a, b):
        # Joining the bits of equal numbers makes -0 less than +0.
        return np.where(a == b, join(unsigned(a), unsigned(b)).view(a.dtype), choose(a, b))

    return _real(extreme), [kind] * 2


@_form(r"(rcp|sqrt)\.approx(\.ftz)?\.f32")
def _approximate(name, flushes):
    """The manual allows an error of one last place. The input's last bit picks its direction."""
    flush, dropped = _flushed if flushes else lambda x: x, np.uint64((1 << 29) - 1)

    def approximate(a):
        exact = (np.sqrt if name == "sqrt" else np.reciprocal)(flush(a).astype(np.float64))
        rounded = (unsigned(exact) + dropped * (unsigned(a) & 1)) & ~dropped
        return flush(np.where(np.isnan(exact), exact, rounded.view(np.float64)).astype(np.float32))

    return _real(approximate), ["f32"]


@_form(r"rcp\.approx\.ftz\.f64")
def _rough_reciprocal():
    """It reads and writes only the upper word (9.7.3.14)."""

    def upper(x):
        return (unsigned(x) & np.uint64(0xFFFFFFFF << 32)).view(np.float64)

    def reciprocal(a):
        result = upper(_flushed(1 / _flushed(upper(a))))
        return np.where(np.isnan(a), np.uint64(0x7FFFFFFF << 32).view(np.float64), result)

    return reciprocal, ["f64"]


# Comparison and selection (9.7.6)


@_form(rf"setp\.(eq|ne)\.({_BITS})")
@_form(rf"setp\.(eq|ne|lt|le|gt|ge)\.({_INT})")
def _compare_integers(name, kind):
    return _operator(name), [kind] * 2


@_form(rf"setp\.(eq|ne|lt|le|gt|ge)(u?)\.({_REAL})")
def _compare_reals(name, unordered, kind):
    def compare(a, b):
        return np.where(np.isnan(a) | np.isnan(b), bool(unordered), _operator(name)(a, b))

    return compare, [kind] * 2


@_form(rf"setp\.(nan|num)\.({_REAL})")
def _test_for_nan(name, kind):
    return lambda a, b: (np.isnan(a) | np.isnan(b)) == (name == "nan"), [kind] * 2


@_form(rf"selp\.({_BITS}|{_INT}|{_REAL})")
def _select(kind):
    return lambda a, b, condition: np.where(condition, a, b), [kind, kind, "pred"]


# Movement and conversion (9.7.9)


@_form(rf"mov\.({_BITS}|{_INT}|{_REAL}|pred)")
def _move(kind):
    return lambda a: a, [kind]


@_form(r"prmt\.b32")
def _permute():
    def permute(low, high, selectors):
        result = np.zeros_like(selectors)
        for place in range(4):
            selector = selectors >> 4 * place
            byte = np.where(selector & 4, high, low) >> 8 * (selector & 3) & 0xFF
            result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
        return result

    return permute, ["b32"] * 3


@_form(r"cvt\.([su](?:8|16|32|64))\.([su](?:8|16|32|64))")
@_form(rf"cvt\.rn\.({_REAL})\.({_INT})")
@_form(r"cvt\.(f32|f64)\.(f16)")
@_form(r"cvt\.(f64)\.(f32)")
@_form(r"cvt\.rn\.(f32)\.(f64)")
def _convert(target, source):
    return _real(lambda a: a.astype(TYPES[target])), [source]


@_form(r"createpolicy\.fractional\.L2::evict_(?:first|last)\.b64")
def _cache_policy():
    """A hint for the cache, which changes no value."""
    return lambda fraction: np.zeros((1, 1), np.uint64), ["f32"]
