"""The stand-in values with which the CPU back end traces the formula into LLVM instructions.

`a * b` on two `Lanes` emits a multiplication, and returns the `Lanes` of its result. An `Emitter`
is the `ops` of the formula, and also emits loads, stores, loops and branches.

Writing the formula in Numba itself would not do: Numba widens integers to 64 bits, and leaves it to
LLVM whether a loop is vectorized. Tracing keeps every lane at 32 bits, and gives each sum the same
order on every processor.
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
#: The float32 values in a cache line, and in one vector of AVX-512.
FLOATS_PER_CACHE_LINE = 16


def _int32_vector(numbers: Sequence[int]) -> ir.Constant:
    return ir.VectorType(INT32, len(numbers))(list(numbers))


def _bit_width(dtype: str) -> int:
    return 4 if dtype == "int4" else 8 * ITEM_BYTES[dtype]


def _operator(on_floats: str | None, on_ints: str | None, swap: bool = False) -> Callable[..., Any]:
    """A method of `Lanes` that emits one of these two instructions, by the type of its lanes."""

    def method(self: "Lanes", other: Any) -> Any:
        if not isinstance(other, Lanes | int | float):
            return NotImplemented
        left, right = self.at_same_width(other)
        if swap:
            left, right = right, left
        instruction = on_floats if self.element in (FLOAT, DOUBLE) else on_ints
        return Lanes(self.builder, getattr(self.builder, str(instruction))(left, right))

    return method


def _comparison(symbol: str) -> Callable[..., Any]:
    def method(self: "Lanes", other: Any) -> Any:
        if not isinstance(other, Lanes | int | float):
            return NotImplemented
        builder = self.builder
        if self.element not in (FLOAT, DOUBLE):
            emit = builder.icmp_signed
        elif symbol == "!=":
            emit = builder.fcmp_unordered  # true for a NaN
        else:
            emit = builder.fcmp_ordered
        return Lanes(builder, emit(symbol, *self.at_same_width(other)))

    return method


class Lanes:
    """An LLVM vector or scalar, whose operators emit instructions.

    A scalar or a Python number is broadcast when it meets a vector.

    Attributes:
        width: The number of lanes, or None for a scalar.
        element: The LLVM type of one lane.
    """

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
        return (self.cast("bitcast", INT32) & MAGNITUDE).cast("bitcast", FLOAT)

    def at_same_width(self, other: Any) -> tuple[ir.Value, ir.Value]:
        """The LLVM values of `self` and `other`, with a scalar broadcast to match a vector."""
        if not isinstance(other, Lanes):
            other = Lanes(self.builder, self.element(other))
        width = self.width or other.width
        return self.broadcast(width), other.broadcast(width)

    def broadcast(self, width: int | None) -> ir.Value:
        """The LLVM value, repeated in `width` lanes if it is a scalar."""
        if self.width or not width:
            return self.value
        if isinstance(self.value, ir.Constant):
            return ir.VectorType(self.element, width)([self.value] * width)
        empty = ir.VectorType(self.element, width)(ir.Undefined)
        first = self.builder.insert_element(empty, self.value, INT32(0))
        return self.builder.shuffle_vector(first, empty, ir.VectorType(INT32, width)(None))

    def cast(self, instruction: str, element: ir.Type) -> "Lanes":
        """Convert each lane with one of LLVM's casts, such as "bitcast" or "sext"."""
        llvm_type = ir.VectorType(element, self.width) if self.width else element
        return Lanes(self.builder, getattr(self.builder, instruction)(self.value, llvm_type))

    def shuffled(self, lanes: Sequence[int]) -> "Lanes":
        """The vector that consists of these lanes, in this order."""
        return Lanes(
            self.builder, self.builder.shuffle_vector(self.value, self.value, _int32_vector(lanes))
        )

    def group_sums(self, groups: int) -> "Lanes":
        """Cut the vector into equal groups of consecutive lanes, and sum each group as a tree."""
        lanes = range(self.width or 0)
        half = len(lanes) // groups // 2
        if half == 0:
            return self
        low = self.shuffled([lane for lane in lanes if lane // half % 2 == 0])
        high = self.shuffled([lane for lane in lanes if lane // half % 2 == 1])
        return (low + high).group_sums(groups)

    def folded_to(self, width: int) -> "Lanes":
        """Add the upper half of the vector to the lower half, until `width` lanes are left."""
        half = (self.width or 0) // 2
        if half < width:
            return self
        return (self.shuffled(range(half)) + self.shuffled(range(half, 2 * half))).folded_to(width)

    def sum(self) -> "Lanes":
        """The sum of all lanes, as a scalar."""
        return Lanes(self.builder, self.builder.extract_element(self.group_sums(1).value, INT32(0)))


class Processor(NamedTuple):
    """The properties of a CPU that decide which instructions are emitted. None changes a result.

    Attributes:
        converts_half: Whether it has an instruction that widens float16. If not, LLVM would call a
            helper function that Numba does not provide, so integer operations are used.
        width: The elements in one iteration of the update loop, 16 or 32.
        stages: The stages of the update loop (see `pipeline.py`). More stages need more registers.
        update_prefetch: How many bytes ahead the update loop prefetches its buffers.
        square_prefetch: The same for the square loop, or 0 for no prefetching.
    """

    converts_half: bool
    width: int
    stages: int
    update_prefetch: int
    square_prefetch: int


class Emitter:
    """Implements `device_ops.Arithmetic` on `Lanes`, and emits memory accesses and control flow.

    An address is an int64 scalar, and an `index` counts elements of `dtype` from that address. A
    `width` of None means a scalar.
    """

    def __init__(self, builder: ir.IRBuilder, processor: Processor) -> None:
        self.builder, self.processor = builder, processor

    def bits(self, x: Lanes) -> Lanes:
        return x.cast("bitcast", INT32)

    def from_bits(self, x: Lanes) -> Lanes:
        return x.cast("bitcast", FLOAT)

    def half(self, x: Lanes) -> Lanes:
        if not self.processor.converts_half:
            return FLOATS["float16"].from_fixed(self, x << 16)
        bits = x.cast("trunc", ir.IntType(16))
        return bits.cast("bitcast", ir.HalfType()).cast("fpext", FLOAT)

    def multiply_add(self, x: Lanes, y: Any, z: Any) -> Lanes:
        _, y = x.at_same_width(y)
        _, z = x.at_same_width(z)
        return self._math("fmuladd", x, Lanes(self.builder, y), Lanes(self.builder, z))

    def sqrt(self, x: Lanes) -> Lanes:
        return self._math("sqrt", x)

    def minimum(self, x: Lanes, bound: Any) -> Lanes:
        return self.where(x > bound, bound, x)

    def maximum(self, x: Lanes, bound: Any) -> Lanes:
        return self.where(x < bound, bound, x)

    def one_minus_power(self, beta: Lanes, t: Lanes) -> Lanes:
        return 1.0 - self._math("pow", beta, t)

    def where(self, condition: Lanes, yes: Any, no: Any) -> Lanes:
        if isinstance(yes, Lanes):
            yes, no = yes.at_same_width(no)
        else:
            no, yes = no.at_same_width(yes)
        yes = Lanes(self.builder, yes).broadcast(condition.width)
        no = Lanes(self.builder, no).broadcast(condition.width)
        return Lanes(self.builder, self.builder.select(condition.value, yes, no))

    def int64(self, number: int) -> Lanes:
        return Lanes(self.builder, INT64(number))

    def int32_vector(self, numbers: Sequence[int]) -> Lanes:
        return Lanes(self.builder, _int32_vector(numbers))

    def zeros(self, width: int | None) -> Lanes:
        return Lanes(self.builder, ir.VectorType(FLOAT, width)(None) if width else FLOAT(0))

    def load(self, address: Lanes, index: Any, dtype: str, width: int | None) -> Lanes:
        """Load like `DeviceOps.read`: float32 as it is, a narrow type as sign-extended int32."""
        pointer = self._pointer(address, index, dtype, width)
        loaded = Lanes(self.builder, self.builder.load(pointer, align=1))
        return loaded if dtype == "float32" else loaded.cast("sext", INT32)

    def store(self, address: Lanes, index: Any, dtype: str, words: Lanes) -> None:
        if dtype != "float32":
            words = words.cast("trunc", ir.IntType(_bit_width(dtype)))
        self.builder.store(words.value, self._pointer(address, index, dtype, words.width), align=1)

    def load_pairs(self, address: Lanes, index: Any, dtype: str, width: int) -> list[Lanes]:
        """Load `width` elements as two vectors: the even elements and the odd ones.

        A narrow type needs no shuffle for that. Each pair is loaded as one integer, and shifted.
        """
        if dtype == "float32":
            both = self.load(address, index, dtype, width)
            return [both.shuffled(range(first, width, 2)) for first in (0, 1)]
        bits = _bit_width(dtype)
        pointer = self._pair_pointer(address, index, dtype, width)
        pairs = Lanes(self.builder, self.builder.load(pointer, align=1))
        if dtype != "uint8":  # fp8 is decoded through float16, so it is best split while narrow.
            pairs = pairs.cast("sext", INT32)
        unused_bits = pairs.element.width - bits
        even, odd = (pairs << unused_bits) >> unused_bits, pairs >> bits
        return [even.cast("sext", INT32), odd.cast("sext", INT32)]

    def store_pairs(self, address: Lanes, index: Any, dtype: str, even: Lanes, odd: Lanes) -> None:
        """The reverse of `load_pairs`."""
        width, bits = 2 * (even.width or 0), _bit_width(dtype)
        if dtype == "float32":
            order = _int32_vector([lane // 2 + lane % 2 * width // 2 for lane in range(width)])
            both = self.builder.shuffle_vector(even.value, odd.value, order)
            self.store(address, index, dtype, Lanes(self.builder, both))
            return
        low_bits = (1 << bits) - 1
        pairs = ((even & low_bits) | (odd << bits)).cast("trunc", ir.IntType(2 * bits))
        self.builder.store(pairs.value, self._pair_pointer(address, index, dtype, width), align=1)

    def prefetch(self, address: Lanes, index: Any, dtype: str, width: int) -> None:
        """Start to load the cache lines of these elements. The address need not be valid."""
        elements_per_line = 32 * FLOATS_PER_CACHE_LINE // _bit_width(dtype)
        for_reading, keep_in_cache, is_data = INT32(0), INT32(3), INT32(1)
        for first in range(0, width, elements_per_line):
            pointer = self._pointer(address, index + first, dtype, width=None)
            pointer = self.builder.bitcast(pointer, cgutils.voidptr_t)
            self._call_intrinsic(
                "prefetch.p0", ir.VoidType(), pointer, for_reading, keep_in_cache, is_data
            )

    @contextmanager
    def loop(self, start: Any, stop: Lanes, step: int = 1) -> Iterator[Lanes]:
        """What the `with` block emits runs for each index of `range(start, stop, step)`."""
        last, first = stop.at_same_width(start)
        with cgutils.for_range_slice(self.builder, first, last, INT64(step)) as (index, _):
            yield Lanes(self.builder, index)

    @contextmanager
    def when(self, condition: Lanes) -> Iterator[None]:
        """What the `with` block emits runs only if the scalar `condition` is true."""
        with self.builder.if_then(condition.value):
            yield

    def switch(self, value: Lanes, numbers: Sequence[int]) -> Iterator[int | None]:
        """Emit a switch on `value`. The body of the caller's `for` loop emits each case.

        Yields each of `numbers`, and then None for the default case.
        """
        builder = self.builder
        default, end = builder.append_basic_block(), builder.append_basic_block()
        switch = builder.switch(value.value, default)
        for number in (*numbers, None):
            block = default if number is None else builder.append_basic_block()
            if number is not None:
                switch.add_case(INT64(number), block)
            builder.position_at_end(block)
            yield number
            builder.branch(end)
        builder.position_at_end(end)

    def ranges_by_width(
        self, count: Lanes, widths: Sequence[int]
    ) -> Iterator[tuple[int, Lanes, Lanes]]:
        """Cover `range(count)` with vectors of each of these widths in turn, widest first.

        Yields (width, start, stop) for each width, which must be a power of two. What the body of
        the caller's `for` loop emits runs only if that range is not empty.
        """
        start = self.int64(0)
        for width in widths:
            stop = count & -width
            with self.when(start < stop):
                yield width, start, stop
            start = stop

    def variable(self, initial: Lanes) -> "Variable":
        return Variable(self.builder, initial)

    def _pointer(self, address: Lanes, index: Any, dtype: str, width: int | None) -> ir.Value:
        if dtype == "int4":
            index, dtype = index >> 1, "int8"
        element = FLOAT if dtype == "float32" else ir.IntType(_bit_width(dtype))
        llvm_type = ir.VectorType(element, width) if width else element
        base = self.builder.inttoptr(address.value, element.as_pointer())
        _, index = address.at_same_width(index)
        pointer = self.builder.gep(base, [index])
        return self.builder.bitcast(pointer, llvm_type.as_pointer())

    def _pair_pointer(self, address: Lanes, index: Any, dtype: str, width: int) -> ir.Value:
        llvm_type = ir.VectorType(ir.IntType(2 * _bit_width(dtype)), width // 2)
        return self.builder.bitcast(
            self._pointer(address, index, dtype, None), llvm_type.as_pointer()
        )

    def _call_intrinsic(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Call one of LLVM's intrinsics."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}")
        return self.builder.call(function, arguments)

    def _math(self, name: str, *operands: Lanes) -> Lanes:
        width = max(x.width or 0 for x in operands)
        values = [x.broadcast(width) for x in operands]
        suffix = (f"v{width}" if width else "") + operands[0].element.intrinsic_name
        return Lanes(
            self.builder, self._call_intrinsic(f"{name}.{suffix}", values[0].type, *values)
        )


class Variable:
    """A value that changes between the iterations of a loop. LLVM keeps it in a register."""

    def __init__(self, builder: ir.IRBuilder, initial: Lanes) -> None:
        self._builder = builder
        self._slot = cgutils.alloca_once(builder, initial.value.type)
        self.set(initial)

    def get(self) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._slot))

    def set(self, value: Lanes) -> None:
        self._builder.store(value.value, self._slot)
