"""Turn the shared arithmetic into Triton functions, so that it is written only once."""

import inspect
import linecache
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl

from minimoment.kernels import noise
from minimoment.kernels.coefficients import Coefficients, coefficients
from minimoment.kernels.formula import Formula, Roots, Stored
from minimoment.kernels.gpu.records import TENSOR

#: Where each coefficient lies in a tensor's record, counted in floats.
_FIELDS = [2 * getattr(TENSOR, name) for name in Coefficients._fields]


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
    __and__ = _operator("{} & {}")
    __or__ = _operator("{} | {}")
    __xor__ = _operator("{} ^ {}")
    __lshift__ = _operator("{} << {}")
    __rshift__ = _operator("{} >> {}")
    __lt__ = _operator("{} < {}")
    __gt__ = _operator("{} > {}")
    __ge__ = _operator("{} >= {}")
    __ne__ = _operator("{} != {}")

    def __truediv__(self, other: Any) -> "_Value":
        return self.trace.divide(self, other)

    def __rtruediv__(self, other: Any) -> "_Value":
        return self.trace.divide(other, self)


def _function(template: str) -> Callable[..., Any]:
    return lambda self, *operands: self.emit(template, *operands)


class _Trace:
    """Implements `arrays.Arithmetic` by noting each operation."""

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

    def __init__(self) -> None:
        self._lines: dict[str, tuple[str, list[str]]] = {}

    def emit(self, template: str, *operands: Any) -> _Value:
        texts = [each.text if isinstance(each, _Value) else f"({each!r})" for each in operands]
        name = f"x{len(self._lines)}"
        self._lines[name] = template.format(*texts), texts
        return _Value(self, name)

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


def traced_step(formula: Formula) -> Any:
    """A function from stored words to stored words. A buffer that is not kept passes through."""
    trace = _Trace()
    names = ("scalars", *Stored._fields, "gradient", "now", "last", "key", "index")
    scalars, *given, gradient, now, last, key, index = (_Value(trace, name) for name in names)
    old = Stored._make(
        value if dtype == "float32" else trace.emit("{}.to(tl.int32)", value)
        for value, dtype in zip(given, formula.dtypes, strict=True)
    )
    c = Coefficients._make(trace.emit("tl.load({} + {})", scalars, field) for field in _FIELDS)
    roots = None if formula.sharing == "element" else Roots(now, last)
    new = formula.step(trace, c, old, gradient, roots, noise.draws(noise.counter(key, index)))
    kept = [before if after is None else after for after, before in zip(new, given, strict=True)]
    return trace.function("update", names, kept)
