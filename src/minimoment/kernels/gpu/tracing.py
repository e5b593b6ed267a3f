"""Turn the shared arithmetic into Triton functions, so that it is written only once."""

import inspect
import linecache
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl

from minimoment.core.dtypes import ITEM_BYTES
from minimoment.kernels import noise
from minimoment.kernels.codecs.base import FLOATS
from minimoment.kernels.coefficients import Coefficients, coefficients
from minimoment.kernels.formula import Formula, Stored
from minimoment.kernels.gpu.records import TENSOR
from minimoment.kernels.momentum import Roots

#: Where each coefficient lies in a tensor's record, counted in floats.
_FIELDS = [2 * getattr(TENSOR, name) for name in Coefficients._fields]
_ROOTS = ("row_now", "row_last", "column_now", "column_last")


def _operator(template: str) -> Callable[..., Any]:
    return lambda self, *others: self.trace.emit(template, self, *others)


class _Value:
    """An expression of the function that is being written."""

    def __init__(self, trace: "_Trace", text: str) -> None:
        self.trace, self.text = trace, text

    __add__ = __radd__ = _operator("{} + {}")
    __mul__ = __rmul__ = _operator("{} * {}")
    __sub__ = _operator("{} - {}")
    __rsub__ = _operator("{1} - {0}")
    __neg__ = _operator("-{}")
    __abs__ = _operator("tl.abs({})")
    __and__ = _operator("{} & {}")
    __or__ = _operator("{} | {}")
    __xor__ = _operator("{} ^ {}")
    __lshift__ = _operator("{} << {}")
    __lt__ = _operator("{} < {}")
    __gt__ = _operator("{} > {}")
    __ge__ = _operator("{} >= {}")
    __ne__ = _operator("{} != {}")

    def __rshift__(self, places: int) -> "_Value":
        return _ShiftedDown(self, places)

    def __truediv__(self, other: Any) -> "_Value":
        return self.trace.divide(self, other)

    def __rtruediv__(self, other: Any) -> "_Value":
        return self.trace.divide(other, self)


class _ShiftedDown(_Value):
    def __init__(self, source: _Value, places: int) -> None:
        super().__init__(source.trace, source.trace.emit("{} >> {}", source, places).text)
        self.source, self.places = source, places


class _Upper(_ShiftedDown):
    """The upper half of a word whose lower half is zero."""

    def __lshift__(self, places: int) -> _Value:
        return self.source if places == self.places else super().__lshift__(places)


def _function(template: str) -> Callable[..., Any]:
    return lambda self, *operands: self.emit(template, *operands)


class _Trace:
    """Implements `device_ops.Arithmetic` by noting each operation."""

    bits = _function("{}.to(tl.int32, bitcast=True)")
    real = _function("{}.to(tl.float32, bitcast=True)")
    half = _function("{}.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)")
    multiply_add = _function("tl.fma({}, {}, {})")
    # In float32, Triton's own `/` and `sqrt` are approximate, and the latter flushes subnormals.
    divide = _function("tl.div_rn({}, {})")
    sqrt = _function("tl.sqrt_rn({})")
    minimum = _function("tl.minimum({}, {}, tl.PropagateNan.ALL)")
    maximum = _function("tl.maximum({}, {}, tl.PropagateNan.ALL)")
    where = _function("tl.where({}, {}, {})")
    constant = _function("tl.load({})")

    def __init__(self) -> None:
        self._lines: dict[str, tuple[str, list[str]]] = {}

    def emit(self, template: str, *operands: Any) -> _Value:
        texts = [each.text if isinstance(each, _Value) else f"({each!r})" for each in operands]
        name = f"x{len(self._lines)}"
        self._lines[name] = template.format(*texts), texts
        return _Value(self, name)

    def widened(self, stored: _Value, dtype: str | None) -> _Value:
        """As `DeviceOps.read`: float32 as it is, a narrow type as sign-extended int32."""
        return stored if dtype == "float32" else self.emit("{}.to(tl.int32)", stored)

    def narrowed(self, words: _Value, dtype: str) -> _Value:
        """What is stored to a buffer of this dtype, which keeps the low bits."""
        return words

    def function(
        self,
        name: str,
        arguments: Sequence[str],
        results: Sequence[_Value],
        stores: Sequence[_Value] = (),
    ) -> Any:
        """The function that makes `stores` and returns `results`, without any other lines."""
        needed = {value.text for value in (*results, *stores)}
        body = [f"return {', '.join(result.text for result in results)}"]
        for variable, (expression, operands) in reversed(self._lines.items()):
            if variable in needed:
                needed.update(operands)
                body.append(f"{variable} = {expression}")
        return define(name, arguments, body[::-1], {})


def _ptx(code: str, registers: str, dtype: str = "float32", pack: int = 1) -> Callable[..., Any]:
    code = "{{ " + code + "; }}"
    asm = f'"{code}", "{registers}", [{{}}], tl.{dtype}, is_pure=True, pack={pack}'
    return _function(f"tl.inline_asm_elementwise({asm})")


class _FastTrace(_Trace):
    """With NVIDIA's own reciprocal and root, which are within two last places of a float32.

    Rounding either correctly takes ten instructions. No divisor is subnormal unless eps is.
    """

    reciprocal = _ptx("rcp.approx.ftz.f32 $0, $1", "=f,f")
    sqrt = _ptx("sqrt.approx.f32 $0, $1", "=f,f")
    # Unlike `tl.load`, this is moved out of a loop that stores.
    constant = _ptx("ld.global.f32 $0, [$1]", "=f,l")
    upper_halves = _ptx("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000", "=r,=r,r", "int32", 2)
    upper_bytes = _ptx(
        ".reg .b32 a, b; prmt.b32 a, $1, $2, 0x73; prmt.b32 b, $3, $4, 0x73; "
        "prmt.b32 $0, a, b, 0x5410",
        *("=r,r,r,r,r", "int8", 4),
    )

    def divide(self, x: Any, y: Any) -> _Value:
        return x * self.reciprocal(y)

    def widened(self, stored: _Value, dtype: str | None) -> _Value:
        """ptxas would move every other bf16 down, and then up again."""
        if dtype != "bfloat16":
            return super().widened(stored, dtype)
        return _Upper(self.upper_halves(stored), 16)

    def narrowed(self, words: _Value, dtype: str) -> _Value:
        """ptxas would move each byte down before it packs them."""
        if isinstance(words, _ShiftedDown) and (words.places, ITEM_BYTES.get(dtype)) == (24, 1):
            return self.upper_bytes(words.source)
        return words


class _DoubleTrace(_Trace):
    """Implements `coefficients.ScalarArithmetic` in float64."""

    divide = _function("{} / {}")
    sqrt = _function("tl.sqrt({})")
    one_minus_power = _function("1.0 - tl.exp({1} * tl.log({0}))")


def define(name: str, arguments: Sequence[str], body: Sequence[str], scope: dict[str, Any]) -> Any:
    """A Triton function from its lines, which Triton reads back through `inspect`."""
    source = "\n    ".join([f"@triton.jit\ndef {name}({', '.join(arguments)}):", *body]) + "\n"
    file = f"<minimoment {name} {zlib.crc32(source.encode()):08x}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = {**scope, "triton": triton, "tl": tl, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return scope[name]


def _call(trace: _Trace, function: Callable[..., Any]) -> tuple[list[str], Any]:
    """The names of a shared function's arguments but for `ops`, and its result for them."""
    names = inspect.signature(function).parameters
    result = function(*(trace if name == "ops" else _Value(trace, name) for name in names))
    return [name for name in names if name != "ops"], result


def traced(function: Callable[..., Any]) -> Any:
    """A shared function of float32 or int32 values, as a Triton function."""
    names, result = _call(trace := _Trace(), function)
    return trace.function(function.__name__, names, [result])


def traced_coefficients() -> Any:
    """Stores `coefficients` in the `live` records at `scalars`, and returns the correction."""
    names, c = _call(trace := _DoubleTrace(), coefficients)
    rounded = c._make(trace.emit("{}.to(tl.float32)", value) for value in c)
    stores = [
        trace.emit("tl.store(scalars + {}, {}, live)", *pair)
        for pair in zip(_FIELDS, rounded, strict=True)
    ]
    return trace.function("store", ["scalars", "live", *names], [rounded.correction], stores)


def traced_step(formula: Formula, gradient_dtype: str, inline_ptx: bool) -> Any:
    """A function from stored words to stored words, and the gradient in float32.

    A buffer that is not kept passes through.
    """
    trace = _FastTrace() if inline_ptx else _Trace()
    names = ("scalars", "gradient", "counter", *Stored._fields, *_ROOTS)
    scalars, gradient, counter, *given = (_Value(trace, name) for name in names[: -len(_ROOTS)])
    row_now, row_last, column_now, column_last = (_Value(trace, name) for name in _ROOTS)
    old = Stored._make(map(trace.widened, given, formula.dtypes))
    if gradient_dtype == "bfloat16":
        gradient = FLOATS[gradient_dtype].decode(trace, trace.widened(gradient, gradient_dtype))
    gradient = trace.emit("{}.to(tl.float32)", gradient)
    c = Coefficients._make(trace.constant(scalars + field) for field in _FIELDS)
    roots = {
        "rows": Roots(row_now, row_last),
        "columns": Roots(column_now, column_last),
        "factored": Roots(column_now, column_last, row_now, row_last),
    }.get(formula.sharing)
    new = formula.step(trace, c, old, gradient, roots, noise.draws(counter))
    kept = [
        trace.narrowed(after, dtype) if dtype else before
        for before, after, dtype in zip(given, new, formula.dtypes, strict=True)
    ]
    return trace.function("update", names, [*kept, gradient])
