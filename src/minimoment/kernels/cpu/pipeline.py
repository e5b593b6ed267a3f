"""Software pipelining: emits a loop that works on several vectors at once, each at another stage.

In the narrow formats, one vector's chain of dependent instructions is longer than a processor looks
ahead, so a plain loop leaves execution units idle. The pipeline is kept for those formats, and
docs/internals.md has the measurement. It changes no result.

`updates.py` traces the formula on a `LoopBody`, which records the operations. `LoopBody.emit_loop`
then cuts them into stages by their latencies. With three stages, iteration i of the emitted loop
runs stage 0 of vector i, stage 1 of vector i - 1 and stage 2 of vector i - 2, interleaved.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from minimoment.kernels.cpu.lanes import Emitter, Lanes, Variable

#: The latency of each operation in cycles, roughly. Any other operation counts as 0, and so stays
#: beside the operation that uses it, where LLVM can merge the two.
_LATENCIES = {
    "add": 3, "sub": 3, "mul": 3, "multiply_add": 4, "minimum": 2, "maximum": 2, "ne": 5, "lt": 5,
    "truediv": 12, "sqrt": 18, "half": 20,
}  # fmt: skip
_LOAD_LATENCY = 10


def _operator(function: Callable[..., Any], swap: bool = False) -> Callable[..., Any]:
    def method(self: "Operation", *others: Any) -> "Operation":
        operands = (*others, self) if swap else (self, *others)
        return self.body.defer(function, *operands)

    return method


class Operation:
    """A recorded call of `function(*operands)`, which stands in for its result.

    Attributes:
        inputs: The operands that are themselves recorded operations.
    """

    def __init__(self, body: "LoopBody", function: Callable[..., Any], *operands: Any) -> None:
        self.body, self.function, self.operands = body, function, operands
        self.inputs = [operand for operand in operands if isinstance(operand, Operation)]

    __add__ = __radd__ = _operator(operator.add)
    __mul__ = __rmul__ = _operator(operator.mul)
    __sub__ = _operator(operator.sub)
    __rsub__ = _operator(operator.sub, swap=True)
    __truediv__ = _operator(operator.truediv)
    __rtruediv__ = _operator(operator.truediv, swap=True)
    __and__ = _operator(operator.and_)
    __or__ = _operator(operator.or_)
    __xor__ = _operator(operator.xor)
    __lshift__ = _operator(operator.lshift)
    __rshift__ = _operator(operator.rshift)
    __lt__ = _operator(operator.lt)
    __gt__ = _operator(operator.gt)
    __ge__ = _operator(operator.ge)
    __ne__ = _operator(operator.ne)
    __neg__ = _operator(operator.neg)
    __abs__ = _operator(operator.abs)

    @property
    def latency(self) -> int:
        # A load's latency is charged to the shift that decodes it, so that the two stay together.
        if self.function is operator.lshift and self.inputs[0].function is operator.getitem:
            return _LOAD_LATENCY
        return _LATENCIES.get(self.function.__name__, 0)


class _Slot(NamedTuple):
    """When an operation runs: its stage, and its time within that stage."""

    stage: int
    time: int


class LoopBody:
    """Records the operations of one iteration. It has all the methods of an `Emitter`.

    An operation that does not depend on `column` is not recorded. It is emitted at once, and so
    runs before the loop.

    Attributes:
        column: Stands in for the loop's index.
    """

    def __init__(self, ops: Emitter) -> None:
        self._ops = ops
        self._operations: list[Operation] = []
        self._effects: set[Operation] = set()
        self.column = Operation(self, int)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *operands: self.defer(getattr(self._ops, name), *operands)

    def defer(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Record `function(*operands)`. It is emitted only if an effect depends on its result."""
        operation = Operation(self, function, *operands)
        if not operation.inputs:
            return function(*operands)
        self._operations.append(operation)
        return operation

    def defer_effect(self, function: Callable[..., Any], *operands: Any) -> None:
        """Record a call that is always emitted, such as a store."""
        self._effects.add(self.defer(function, *operands))

    def emit_loop(self, start: Lanes, stop: Lanes, width: int, stages: int) -> None:
        """Emit the recorded operations as a loop over `range(start, stop, width)`."""
        ops = self._ops
        pipeline = _Pipeline(ops, self.column, self._schedule(stages))
        stage_count = pipeline.stage_count

        def emit_one_stage(stage: int, column: Lanes) -> None:
            with ops.when(column < stop):
                pipeline.emit({stage: column})

        # The prologue fills the pipeline.
        for iteration in range(stage_count - 1):
            for stage in range(iteration, -1, -1):
                emit_one_stage(stage, start + (iteration - stage) * width)
        # In the steady state, every stage has a vector.
        steady_start = start + (stage_count - 1) * width
        with ops.loop(steady_start, stop, width) as column:
            pipeline.emit({stage: column - stage * width for stage in range(stage_count)})
        # The epilogue drains the pipeline.
        for iteration in range(stage_count - 1):
            for stage in range(stage_count - 1, iteration, -1):
                emit_one_stage(stage, ops.maximum(stop, steady_start) + (iteration - stage) * width)

    def _schedule(self, stages: int) -> dict[Operation, _Slot]:
        """Give each needed operation the latest slot that the users of its result allow."""
        cycles_to_end = dict.fromkeys(self._effects, 0)
        for operation in reversed(self._operations):
            if operation in cycles_to_end:
                cycles_to_end[operation] += operation.latency
                for operand in operation.inputs:
                    known = cycles_to_end.get(operand, 0)
                    cycles_to_end[operand] = max(known, cycles_to_end[operation])
        longest = max(cycles_to_end.values())
        times = {op: longest - cycles_to_end[op] for op in self._operations if op in cycles_to_end}
        for operation in times:
            # An effect runs as early as it can instead. So does a shift that merges with a store.
            is_last_shift = operation.function is operator.rshift and cycles_to_end[operation] == 0
            if operation in self._effects or is_last_shift:
                times[operation] = max(times.get(operand, 0) for operand in operation.inputs)
        return {op: _Slot(*divmod(time * stages, longest + 1)) for op, time in times.items()}


class _Pipeline:
    """Emits the stages of a scheduled body, and carries values from each stage to the next."""

    def __init__(self, ops: Emitter, column: Operation, slots: dict[Operation, _Slot]) -> None:
        self._ops, self._column, self._slots = ops, column, slots
        self.stage_count = 1 + max(slot.stage for slot in slots.values())
        self._last_stage_of_use: dict[Operation, int] = {}
        for operation in sorted(slots, key=lambda operation: slots[operation]):
            for operand in operation.inputs:
                self._last_stage_of_use[operand] = slots[operation].stage
        # For a stage and an operation of an earlier stage, the variable that holds its result.
        self._carried: dict[tuple[int, Operation], Variable] = {}

    def emit(self, columns: dict[int, Lanes]) -> None:
        """Emit these stages, interleaved. Each works on the vector at its own column."""
        slots = self._slots
        values: dict[tuple[int, Operation], Any] = {}
        for (stage, operation), variable in self._carried.items():
            if stage in columns:
                values[stage, operation] = variable.get()
        for stage, column in columns.items():
            values[stage, self._column] = column

        for operation in sorted(slots, key=lambda operation: slots[operation].time):
            stage = slots[operation].stage
            if stage in columns:
                operands = [
                    values[stage, x] if isinstance(x, Operation) else x for x in operation.operands
                ]
                values[stage, operation] = operation.function(*operands)

        for (stage, operation), value in values.items():
            if operation is not self._column and stage < self._last_stage_of_use.get(operation, 0):
                if (stage + 1, operation) not in self._carried:
                    self._carried[stage + 1, operation] = self._ops.variable(value)
                self._carried[stage + 1, operation].set(value)
