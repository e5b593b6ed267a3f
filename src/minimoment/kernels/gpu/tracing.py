"""Write `formula` and `noise` out as Triton source, so that the arithmetic exists only once."""

from collections.abc import Callable
from typing import Any

from minimoment.core.blocks import Rule
from minimoment.core.formats import Format
from minimoment.kernels import formula, noise
from minimoment.kernels.gpu.records import TENSOR


def _operator(template: str) -> Callable[..., Any]:
    return lambda self, *others: self.trace.emit(template, self, *others)


class _Value:
    """An expression of the function that is being written."""

    def __init__(self, trace: "_Trace", text: str) -> None:
        self.trace, self.text = trace, text

    __add__ = __radd__ = _operator("{} + {}")
    __mul__ = __rmul__ = _operator("{} * {}")
    __sub__ = _operator("{} - {}")
    # Triton's own `/` and `sqrt` are approximate, and the latter flushes subnormals to zero.
    __truediv__ = _operator("tl.div_rn({}, {})")
    __rtruediv__ = _operator("tl.div_rn({1}, {0})")
    __neg__ = _operator("-{}")
    __and__ = _operator("{} & {}")
    __or__ = _operator("{} | {}")
    __xor__ = _operator("{} ^ {}")
    __lshift__ = _operator("{} << {}")
    __rshift__ = _operator("{} >> {}")
    __lt__ = _operator("{} < {}")
    __ge__ = _operator("{} >= {}")
    __ne__ = _operator("{} != {}")


def _function(template: str) -> Callable[..., Any]:
    return lambda self, *operands: self.emit(template, *operands)


class _Trace:
    """Implements `arrays.Arithmetic` by noting each operation."""

    bits = _function("{}.to(tl.int32, bitcast=True)")
    real = _function("{}.to(tl.float32, bitcast=True)")
    half = _function("{}.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)")
    multiply_add = _function("tl.fma({}, {}, {})")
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

    def source(self, signature: str, results: list[_Value]) -> str:
        """The function that returns `results`, without the lines that they do not need."""
        needed = {result.text for result in results}
        body = [f"return {', '.join(result.text for result in results)}"]
        for name, (expression, operands) in reversed(self._lines.items()):
            if name in needed:
                needed.update(operands)
                body.append(f"{name} = {expression}")
        return "\n    ".join([f"def {signature}:", *reversed(body)]) + "\n"


def update_source(form: Format, rule: Rule) -> str:
    """A function from stored words to stored words. A buffer that is not kept passes through."""
    trace = _Trace()
    given = [_Value(trace, name) for name in formula.Stored._fields]
    dtypes = (form.weight, form.remainder, form.momentum, form.variance)
    old = formula.Stored(
        *(
            value if dtype == "float32" else trace.emit("{}.to(tl.int32)", value)
            for value, dtype in zip(given, dtypes, strict=True)
        )
    )
    words = (2 * getattr(TENSOR, name) for name in formula.Coefficients._fields)
    scalars = formula.Coefficients(*(trace.emit("tl.load(reals + {})", word) for word in words))
    gradient, now, last, key, index = (
        _Value(trace, name) for name in ("gradient", "now", "last", "key", "index")
    )
    roots = None if rule == "element" else formula.Roots(now, last)
    draws = noise.draws(noise.counter(key, index))
    new = formula.update(
        trace, form, scalars, old, gradient, roots, draws, clamp=rule == "factored"
    )
    return trace.source(
        "update(reals, weight, remainder, momentum, variance, gradient, now, last, key, index)",
        [before if after is None else after for after, before in zip(new, given, strict=True)],
    )


def key_source() -> str:
    """`noise.step_key`."""
    trace = _Trace()
    key = noise.step_key(_Value(trace, "stream"), _Value(trace, "step"))
    return trace.source("step_key(stream, step)", [key])
