"""Traces the formula into the source text of Triton functions, so that it is written only once.

`a * b` on two `_Value`s appends a line such as `x7 = x3 * x5` to their `_Trace`, and returns the
`_Value` named `x7`. The trace is also the formula's `ops`. `_Trace.to_function` then joins the
needed lines into a `@triton.jit` function, which the kernels call.
"""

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

#: Where each coefficient lies in a `records.TENSOR`, counted in float32.
_COEFFICIENT_OFFSETS = [2 * getattr(TENSOR, name) for name in Coefficients._fields]


def _operator(template: str) -> Callable[..., Any]:
    return lambda self, *others: self.trace.emit(template, self, *others)


class _Value:
    """A variable or argument of the function that is being traced. `text` is its name."""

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
        return _ShiftedRight(self, places)

    def __truediv__(self, other: Any) -> "_Value":
        return self.trace.divide(self, other)

    def __rtruediv__(self, other: Any) -> "_Value":
        return self.trace.divide(other, self)


class _ShiftedRight(_Value):
    """`source >> places`. It remembers both, so that a later operation can undo the shift."""

    def __init__(self, source: _Value, places: int) -> None:
        super().__init__(source.trace, source.trace.emit("{} >> {}", source, places).text)
        self.source, self.places = source, places


class _UpperHalf(_ShiftedRight):
    """`source >> 16` where the lower half of `source` is zero, so `<< 16` gives `source` back."""

    def __lshift__(self, places: int) -> _Value:
        return self.source if places == self.places else super().__lshift__(places)


def _method(template: str) -> Callable[..., Any]:
    """A method of `_Trace` that emits this expression."""
    return lambda self, *operands: self.emit(template, *operands)


class _Trace:
    """Implements `device_ops.Arithmetic` by recording each operation as a line of Triton."""

    bits = _method("{}.to(tl.int32, bitcast=True)")
    from_bits = _method("{}.to(tl.float32, bitcast=True)")
    half = _method("{}.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)")
    multiply_add = _method("tl.fma({}, {}, {})")
    # In float32, Triton's own `/` and `sqrt` are approximate, and the latter flushes subnormals.
    divide = _method("tl.div_rn({}, {})")
    sqrt = _method("tl.sqrt_rn({})")
    minimum = _method("tl.minimum({}, {}, tl.PropagateNan.ALL)")
    maximum = _method("tl.maximum({}, {}, tl.PropagateNan.ALL)")
    where = _method("tl.where({}, {}, {})")
    load_constant = _method("tl.load({})")

    def __init__(self) -> None:
        # For each variable, its expression and the operands of that.
        self._lines: dict[str, tuple[str, list[str]]] = {}

    def emit(self, template: str, *operands: Any) -> _Value:
        texts = [
            operand.text if isinstance(operand, _Value) else f"({operand!r})"
            for operand in operands
        ]
        name = f"x{len(self._lines)}"
        self._lines[name] = template.format(*texts), texts
        return _Value(self, name)

    def widen(self, stored: _Value, dtype: str | None) -> _Value:
        """A loaded word as `DeviceOps.read` gives it: a float32, or a sign-extended int32."""
        return stored if dtype == "float32" else self.emit("{}.to(tl.int32)", stored)

    def narrow(self, words: _Value, dtype: str) -> _Value:
        """The value to pass to `tl.store` for a buffer of this dtype. That keeps the low bits."""
        return words

    def to_function(
        self,
        name: str,
        arguments: Sequence[str],
        results: Sequence[_Value],
        stores: Sequence[_Value] = (),
    ) -> Any:
        """A Triton function with only the lines that `results` and `stores` depend on."""
        needed = {value.text for value in (*results, *stores)}
        body = [f"return {', '.join(result.text for result in results)}"]
        for variable, (expression, operands) in reversed(self._lines.items()):
            if variable in needed:
                needed.update(operands)
                body.append(f"{variable} = {expression}")
        return define(name, arguments, body[::-1], {})


def _ptx(code: str, registers: str, dtype: str = "float32", pack: int = 1) -> Callable[..., Any]:
    """A method of `_Trace` that emits inline PTX, which takes `pack` elements at a time."""
    code = "{{ " + code + "; }}"
    asm = f'"{code}", "{registers}", [{{}}], tl.{dtype}, is_pure=True, pack={pack}'
    return _method(f"tl.inline_asm_elementwise({asm})")


class _InlinePtxTrace(_Trace):
    """Uses NVIDIA's approximate reciprocal and square root, which are within 2 ulp in float32.

    Rounding either correctly takes ten instructions. The reciprocal flushes subnormals to zero, but
    no divisor is subnormal unless eps is.
    """

    reciprocal = _ptx("rcp.approx.ftz.f32 $0, $1", "=f,f")
    sqrt = _ptx("sqrt.approx.f32 $0, $1", "=f,f")
    # The compiler hoists this load out of a loop that also stores. It would not hoist `tl.load`.
    load_constant = _ptx("ld.global.f32 $0, [$1]", "=f,l")
    # Two bfloat16 to the upper halves of two int32, and the upper bytes of four int32 to one.
    upper_halves = _ptx(
        "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000", "=r,=r,r", dtype="int32", pack=2
    )
    upper_bytes = _ptx(
        ".reg .b32 a, b; prmt.b32 a, $1, $2, 0x73; prmt.b32 b, $3, $4, 0x73; "
        "prmt.b32 $0, a, b, 0x5410",
        "=r,r,r,r,r",
        dtype="int8",
        pack=4,
    )

    def divide(self, x: Any, y: Any) -> _Value:
        return x * self.reciprocal(y)

    def widen(self, stored: _Value, dtype: str | None) -> _Value:
        """Without this, ptxas would shift every second bfloat16 down and then up again."""
        if dtype != "bfloat16":
            return super().widen(stored, dtype)
        return _UpperHalf(self.upper_halves(stored), 16)

    def narrow(self, words: _Value, dtype: str) -> _Value:
        """Without this, ptxas would shift each byte down before it packs four into a register."""
        if isinstance(words, _ShiftedRight) and words.places == 24 and ITEM_BYTES.get(dtype) == 1:
            return self.upper_bytes(words.source)
        return words


class _Float64Trace(_Trace):
    """Implements `coefficients.ScalarArithmetic` in float64."""

    divide = _method("{} / {}")
    sqrt = _method("tl.sqrt({})")
    one_minus_power = _method("1.0 - tl.exp({1} * tl.log({0}))")


def define(name: str, arguments: Sequence[str], body: Sequence[str], scope: dict[str, Any]) -> Any:
    """Define a `@triton.jit` function from its lines. `scope` holds the globals that they use.

    Triton reads a function's source with `inspect.getsourcelines`, so it is put in `linecache`:
    https://github.com/triton-lang/triton/blob/v3.9.0/python/triton/runtime/jit.py#L478
    """
    source = "\n    ".join([f"@triton.jit\ndef {name}({', '.join(arguments)}):", *body]) + "\n"
    file = f"<minimoment {name} {zlib.crc32(source.encode()):08x}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = {**scope, "triton": triton, "tl": tl, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return scope[name]


def _call_traced(trace: _Trace, function: Callable[..., Any]) -> tuple[list[str], Any]:
    """Call a function of the formula on stand-ins. Returns their names, and its result."""
    names = inspect.signature(function).parameters
    result = function(*(trace if name == "ops" else _Value(trace, name) for name in names))
    return [name for name in names if name != "ops"], result


def traced(function: Callable[..., Any]) -> Any:
    """A function of the formula as a Triton function, which has the same arguments except `ops`."""
    trace = _Trace()
    arguments, result = _call_traced(trace, function)
    return trace.to_function(function.__name__, arguments, [result])


def traced_coefficients() -> Any:
    """`coefficients` as a Triton function, which stores them and returns the bias correction.

    It has two more arguments in front: `scalars`, float32 pointers to some `records.TENSOR`, and
    `mask`, the mask of those to write to.
    """
    trace = _Float64Trace()
    arguments, exact = _call_traced(trace, coefficients)
    coef = Coefficients._make(trace.emit("{}.to(tl.float32)", value) for value in exact)
    stores = [
        trace.emit("tl.store(scalars + {}, {}, mask)", offset, value)
        for offset, value in zip(_COEFFICIENT_OFFSETS, coef, strict=True)
    ]
    arguments = ["scalars", "mask", *arguments]
    return trace.to_function("store", arguments, [coef.bias_correction], stores)


def traced_step(formula: Formula, gradient_dtype: str, inline_ptx: bool) -> Any:
    """`Formula.step` as a Triton function, which `elementwise.py` calls as `update`.

    It returns the new words of weight, remainder, m and v, and then the gradient in float32. The
    argument for a buffer that the format does not have is returned unchanged.
    """
    trace = _InlinePtxTrace() if inline_ptx else _Trace()
    scalars = _Value(trace, "scalars")  # a float32 pointer to the `records.TENSOR`
    stored_gradient = _Value(trace, "gradient")
    counter = _Value(trace, "counter")
    stored = Stored._make(_Value(trace, name) for name in Stored._fields)
    row, prev_row = _Value(trace, "row_roots"), _Value(trace, "prev_row_roots")
    column, prev_column = _Value(trace, "column_roots"), _Value(trace, "prev_column_roots")
    arguments = [scalars, stored_gradient, counter, *stored, row, prev_row, column, prev_column]

    old = Stored._make(
        trace.widen(words, dtype) for words, dtype in zip(stored, formula.dtypes, strict=True)
    )
    gradient = stored_gradient
    if gradient_dtype == "bfloat16":  # It is loaded as int16, and the other types as floats.
        gradient = FLOATS[gradient_dtype].decode(trace, trace.widen(gradient, gradient_dtype))
    gradient = trace.emit("{}.to(tl.float32)", gradient)
    coef = Coefficients._make(
        trace.load_constant(scalars + offset) for offset in _COEFFICIENT_OFFSETS
    )
    roots = {
        "element": None,
        "rows": Roots(sqrt_v=row, prev_sqrt_v=prev_row),
        "columns": Roots(sqrt_v=column, prev_sqrt_v=prev_column),
        "factored": Roots(
            sqrt_v=column, prev_sqrt_v=prev_column, multiplier=row, prev_multiplier=prev_row
        ),
    }[formula.sharing]
    new = formula.step(trace, coef, old, gradient, roots, noise.random_bits(counter))
    results = [
        trace.narrow(new_words, dtype) if dtype else argument
        for argument, new_words, dtype in zip(stored, new, formula.dtypes, strict=True)
    ]
    names = [argument.text for argument in arguments]
    return trace.to_function("update", names, [*results, gradient])
