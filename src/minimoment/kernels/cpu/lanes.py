"""Vectors whose operators write LLVM instructions, for use inside a Numba intrinsic.

Numba widens integers to 64 bits and leaves vectorising to luck. Tracing the formula through these
classes keeps every lane at 32 bits, and fixes the order of each sum on every processor.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from minimoment.core.dtypes import ITEM_BYTES
from minimoment.kernels.codecs.base import FLOATS
from minimoment.kernels.device_ops import MAGNITUDE

FLOAT, DOUBLE, INT32, INT64 = ir.FloatType(), ir.DoubleType(), ir.IntType(32), ir.IntType(64)
#: The floats in a vector of AVX-512, and in a cache line.
LINE = 16


def _integers(numbers: Sequence[int]) -> ir.Constant:
    return ir.VectorType(INT32, len(numbers))(list(numbers))


def _bits(dtype: str) -> int:
    return 4 if dtype == "int4" else 8 * ITEM_BYTES[dtype]


def _operator(on_floats: str | None, on_ints: str | None, swap: bool = False) -> Callable[..., Any]:
    def method(self: "Lanes", other: Any) -> Any:
        if not isinstance(other, Lanes | int | float):
            return NotImplemented
        operands = self.paired(other)
        emit = getattr(self.builder, str(on_floats if self.element in (FLOAT, DOUBLE) else on_ints))
        return Lanes(self.builder, emit(*(operands[::-1] if swap else operands)))

    return method


def _comparison(symbol: str) -> Callable[..., Any]:
    def method(self: "Lanes", other: Any) -> Any:
        if not isinstance(other, Lanes | int | float):
            return NotImplemented
        builder = self.builder
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        emit = on_floats if self.element in (FLOAT, DOUBLE) else builder.icmp_signed
        return Lanes(builder, emit(symbol, *self.paired(other)))

    return method


class Lanes:
    """An LLVM vector or scalar. A scalar or Python number is broadcast to meet a vector."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.width: int | None = getattr(value.type, "count", None)
        self.element = value.type.element if self.width else value.type

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__ = _operator("fsub", "sub")
    __rsub__ = _operator("fsub", "sub", swap=True)
    __truediv__ = _operator("fdiv", None)
    __rtruediv__ = _operator("fdiv", None, swap=True)
    __and__ = _operator(None, "and_")
    __or__ = _operator(None, "or_")
    __xor__ = _operator(None, "xor")
    __lshift__ = _operator(None, "shl")
    __rshift__ = _operator(None, "ashr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __ne__ = _comparison("!=")

    def __neg__(self) -> "Lanes":
        return Lanes(self.builder, self.builder.fneg(self.value))

    def __abs__(self) -> "Lanes":
        return (self.converted("bitcast", INT32) & MAGNITUDE).converted("bitcast", FLOAT)

    def paired(self, other: Any) -> tuple[ir.Value, ir.Value]:
        """This value and another, at the same width."""
        if not isinstance(other, Lanes):
            other = Lanes(self.builder, self.element(other))
        width = self.width or other.width
        return self.spread(width), other.spread(width)

    def spread(self, width: int | None) -> ir.Value:
        if self.width or not width:
            return self.value
        if isinstance(self.value, ir.Constant):
            return ir.VectorType(self.element, width)([self.value] * width)
        empty = ir.VectorType(self.element, width)(ir.Undefined)
        first = self.builder.insert_element(empty, self.value, INT32(0))
        return self.builder.shuffle_vector(first, empty, ir.VectorType(INT32, width)(None))

    def converted(self, instruction: str, element: ir.Type) -> "Lanes":
        kind = ir.VectorType(element, self.width) if self.width else element
        return Lanes(self.builder, getattr(self.builder, instruction)(self.value, kind))

    def picked(self, lanes: Sequence[int]) -> "Lanes":
        return Lanes(
            self.builder, self.builder.shuffle_vector(self.value, self.value, _integers(lanes))
        )

    def totals(self, runs: int) -> "Lanes":
        """The sum of each of so many runs of lanes, by halves."""
        lanes = range(self.width or 0)
        if not (half := len(lanes) // runs // 2):
            return self
        low, high = (self.picked([n for n in lanes if n // half % 2 == i]) for i in (0, 1))
        return (low + high).totals(runs)

    def folded(self, width: int) -> "Lanes":
        """The sums of the lanes that are a multiple of `width` apart, by halves."""
        if (half := (self.width or 0) // 2) < width:
            return self
        return (self.picked(range(half)) + self.picked(range(half, 2 * half))).folded(width)

    def total(self) -> "Lanes":
        return Lanes(self.builder, self.builder.extract_element(self.totals(1).value, INT32(0)))


class Processor(NamedTuple):
    """What the instructions depend on. None of it changes a result.

    Attributes:
        converts_half: Whether it can widen float16. If not, LLVM calls a helper that Numba lacks.
        width: The elements in one turn of the update loop, 16 or 32.
        stages: Those of the update loop's pipeline. Each takes registers.
        update_prefetch: How many bytes ahead of the update loop its buffers are fetched.
        square_prefetch: The same for the square loop, or 0 for not at all.
    """

    converts_half: bool
    width: int
    stages: int
    update_prefetch: int
    square_prefetch: int


class Emitter:
    """Implements `ops.Arithmetic` on `Lanes`, with memory access and loops besides.

    Addresses are int64 scalars. A `width` of None means a scalar.
    """

    def __init__(self, builder: ir.IRBuilder, processor: Processor) -> None:
        self.builder, self.processor = builder, processor

    def bits(self, x: Lanes) -> Lanes:
        return x.converted("bitcast", INT32)

    def real(self, x: Lanes) -> Lanes:
        return x.converted("bitcast", FLOAT)

    def half(self, x: Lanes) -> Lanes:
        if not self.processor.converts_half:
            return FLOATS["float16"].from_fixed(self, x << 16)
        bits = x.converted("trunc", ir.IntType(16))
        return bits.converted("bitcast", ir.HalfType()).converted("fpext", FLOAT)

    def multiply_add(self, x: Lanes, y: Any, z: Any) -> Lanes:
        return self._math("fmuladd", x, *(Lanes(self.builder, x.paired(n)[1]) for n in (y, z)))

    def sqrt(self, x: Lanes) -> Lanes:
        return self._math("sqrt", x)

    def minimum(self, x: Lanes, bound: Any) -> Lanes:
        return self.where(x > bound, bound, x)

    def maximum(self, x: Lanes, bound: Any) -> Lanes:
        return self.where(x < bound, bound, x)

    def one_minus_power(self, beta: Lanes, t: Lanes) -> Lanes:
        return 1.0 - self._math("pow", beta, t)

    def where(self, condition: Lanes, yes: Any, no: Any) -> Lanes:
        pair = yes.paired(no) if isinstance(yes, Lanes) else no.paired(yes)[::-1]
        choices = (Lanes(self.builder, each).spread(condition.width) for each in pair)
        return Lanes(self.builder, self.builder.select(condition.value, *choices))

    def index(self, number: int) -> Lanes:
        return Lanes(self.builder, INT64(number))

    def integers(self, numbers: Sequence[int]) -> Lanes:
        return Lanes(self.builder, _integers(numbers))

    def zeros(self, width: int | None) -> Lanes:
        return Lanes(self.builder, ir.VectorType(FLOAT, width)(None) if width else FLOAT(0))

    def load(self, address: Lanes, index: Any, dtype: str, width: int | None) -> Lanes:
        """As `DeviceOps.read`: float32 as it is, a narrow type as sign-extended int32."""
        pointer = self._pointer(address, index, dtype, width)
        loaded = Lanes(self.builder, self.builder.load(pointer, align=1))
        return loaded if dtype == "float32" else loaded.converted("sext", INT32)

    def store(self, address: Lanes, index: Any, dtype: str, words: Lanes) -> None:
        if dtype != "float32":
            words = words.converted("trunc", ir.IntType(_bits(dtype)))
        self.builder.store(words.value, self._pointer(address, index, dtype, words.width), align=1)

    def load_pairs(self, address: Lanes, index: Any, dtype: str, width: int) -> list[Lanes]:
        """The even and the odd ones of `width` elements. Narrow ones need no shuffle for that."""
        if dtype == "float32":
            both = self.load(address, index, dtype, width)
            return [both.picked(range(first, width, 2)) for first in (0, 1)]
        bits, pairs = _bits(dtype), self._pairs(address, index, dtype, width)
        words = Lanes(self.builder, self.builder.load(pairs, align=1))
        if dtype != "uint8":  # fp8 is decoded through float16, so it is best split while narrow
            words = words.converted("sext", INT32)
        above = words.element.width - bits
        return [x.converted("sext", INT32) for x in ((words << above) >> above, words >> bits)]

    def store_pairs(self, address: Lanes, index: Any, dtype: str, even: Lanes, odd: Lanes) -> None:
        width, bits = 2 * (even.width or 0), _bits(dtype)
        if dtype == "float32":
            order = _integers([lane // 2 + lane % 2 * width // 2 for lane in range(width)])
            both = self.builder.shuffle_vector(even.value, odd.value, order)
            self.store(address, index, dtype, Lanes(self.builder, both))
            return
        words = ((even & (1 << bits) - 1) | (odd << bits)).converted("trunc", ir.IntType(2 * bits))
        self.builder.store(words.value, self._pairs(address, index, dtype, width), align=1)

    def prefetch(self, address: Lanes, index: Any, dtype: str, width: int) -> None:
        """Start to load the cache lines of these elements. The address need not be valid."""
        for first in range(0, width, 32 * LINE // _bits(dtype)):
            line = self._pointer(address, index + first, dtype, None)
            given = self.builder.bitcast(line, cgutils.voidptr_t), INT32(0), INT32(3), INT32(1)
            self._call("prefetch.p0", ir.VoidType(), *given)

    @contextmanager
    def loop(self, start: Any, stop: Lanes, step: int = 1) -> Iterator[Lanes]:
        last, first = stop.paired(start)
        with cgutils.for_range_slice(self.builder, first, last, INT64(step)) as (index, _):
            yield Lanes(self.builder, index)

    @contextmanager
    def when(self, condition: Lanes) -> Iterator[None]:
        with self.builder.if_then(condition.value):
            yield

    def cases(self, value: Lanes, numbers: Sequence[int]) -> Iterator[int | None]:
        """Yield inside a branch for each of the numbers, and None inside one for any other."""
        builder = self.builder
        other, end = builder.append_basic_block(), builder.append_basic_block()
        switch = builder.switch(value.value, other)
        for number in (*numbers, None):
            block = other if number is None else builder.append_basic_block()
            if number is not None:
                switch.add_case(INT64(number), block)
            builder.position_at_end(block)
            yield number
            builder.branch(end)
        builder.position_at_end(end)

    def stretches(self, count: Lanes, widths: Sequence[int]) -> Iterator[tuple[int, Lanes, Lanes]]:
        """Yield inside a branch for each width that has anything left to cover, with its ends."""
        start = self.index(0)
        for width in widths:
            with self.when(start < (stop := count & -width)):
                yield width, start, stop
            start = stop

    def variable(self, first: Lanes) -> "Variable":
        return Variable(self.builder, first)

    def _pointer(self, address: Lanes, index: Any, dtype: str, width: int | None) -> ir.Value:
        if dtype == "int4":
            index, dtype = index >> 1, "int8"
        element = FLOAT if dtype == "float32" else ir.IntType(_bits(dtype))
        kind = ir.VectorType(element, width) if width else element
        base = self.builder.inttoptr(address.value, element.as_pointer())
        pointer = self.builder.gep(base, [address.paired(index)[1]])
        return self.builder.bitcast(pointer, kind.as_pointer())

    def _pairs(self, address: Lanes, index: Any, dtype: str, width: int) -> ir.Value:
        kind = ir.VectorType(ir.IntType(2 * _bits(dtype)), width // 2)
        return self.builder.bitcast(self._pointer(address, index, dtype, None), kind.as_pointer())

    def _call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Call one of LLVM's intrinsics."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}")
        return self.builder.call(function, arguments)

    def _math(self, name: str, *operands: Lanes) -> Lanes:
        width = max(x.width or 0 for x in operands)
        values = [x.spread(width) for x in operands]
        suffix = (f"v{width}" if width else "") + operands[0].element.intrinsic_name
        return Lanes(self.builder, self._call(f"{name}.{suffix}", values[0].type, *values))


class Variable:
    """A value that a loop changes. LLVM keeps it in a register."""

    def __init__(self, builder: ir.IRBuilder, first: Lanes) -> None:
        self._builder = builder
        self._slot = cgutils.alloca_once(builder, first.value.type)
        self.set(first)

    def get(self) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._slot))

    def set(self, value: Lanes) -> None:
        self._builder.store(value.value, self._slot)
