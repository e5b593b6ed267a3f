"""Software pipelining: a loop that works on several vectors at once, each at another stage.

One vector's chain of dependent instructions is longer than a processor looks ahead. So the loop's
body is recorded, cut into stages by its latencies, and written with the stages interleaved.
"""

import operator
from collections.abc import Callable
from typing import Any

from minimoment.kernels.cpu.lanes import Emitter, Lanes, Variable

#: Cycles, roughly. Any other operation counts none, and so stays beside its user, where LLVM can
#: merge the two.
_LATENCIES = {
    "add": 3, "sub": 3, "mul": 3, "multiply_add": 4, "minimum": 2, "maximum": 2, "ne": 5, "lt": 5,
    "truediv": 12, "sqrt": 18, "half": 20,
}  # fmt: skip
_LOAD_LATENCY = 10


def _operator(function: Callable[..., Any], swap: bool = False) -> Callable[..., Any]:
    def method(self: "Deferred", *others: Any) -> "Deferred":
        return self.body.defer(function, *((*others, self) if swap else (self, *others)))

    return method


class Deferred:
    """An operation of a loop's body, which stands for its result."""

    def __init__(self, body: "Body", function: Callable[..., Any], *operands: Any) -> None:
        self.body, self.function, self.operands = body, function, operands
        self.inputs = [each for each in operands if isinstance(each, Deferred)]

    __add__ = __radd__ = _operator(operator.add)
    __mul__ = __rmul__ = _operator(operator.mul)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, swap=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, swap=True)
    __and__, __or__, __xor__ = map(_operator, (operator.and_, operator.or_, operator.xor))
    __lshift__, __rshift__ = _operator(operator.lshift), _operator(operator.rshift)
    __lt__, __gt__ = _operator(operator.lt), _operator(operator.gt)
    __ge__, __ne__ = _operator(operator.ge), _operator(operator.ne)
    __neg__, __abs__ = _operator(operator.neg), _operator(operator.abs)

    @property
    def latency(self) -> int:
        """A load's is counted after the shift that decodes it, so as not to part the two."""
        if self.function is operator.lshift and self.inputs[0].function is operator.getitem:
            return _LOAD_LATENCY
        return _LATENCIES.get(self.function.__name__, 0)


class Body:
    """Implements `Arithmetic` by recording. What needs no `column` is written at once."""

    def __init__(self, ops: Emitter) -> None:
        self._ops, self._steps, self._effects = ops, list[Deferred](), set[Deferred]()
        self.column = Deferred(self, int)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *operands: self.defer(getattr(self._ops, name), *operands)

    def defer(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`function(*operands)`, called once for each vector in turn, if its result is used."""
        step = Deferred(self, function, *operands)
        if not step.inputs:
            return function(*operands)
        self._steps.append(step)
        return step

    def do(self, function: Callable[..., Any], *operands: Any) -> None:
        """The same for a function that is called for its effect."""
        self._effects.add(self.defer(function, *operands))

    def run(self, start: Lanes, stop: Lanes, width: int, stages: int) -> None:
        """Write the loop over these columns."""
        ops, slots = self._ops, self._schedule(stages)
        count = 1 + max(stage for stage, _ in slots.values())
        last_use = {
            x: slots[step][0] for step in sorted(slots, key=slots.__getitem__) for x in step.inputs
        }
        carried: dict[tuple[int, Deferred], Variable] = {}

        def write(columns: dict[int, Lanes]) -> None:
            """Take the vector at each of these columns through its stage."""
            values = {key: held.get() for key, held in carried.items() if key[0] in columns}
            values |= {(stage, self.column): column for stage, column in columns.items()}
            for step in sorted(slots, key=lambda step: slots[step][1]):
                if (stage := slots[step][0]) in columns:
                    given = (
                        values[stage, x] if isinstance(x, Deferred) else x for x in step.operands
                    )
                    values[stage, step] = step.function(*given)
            for (stage, step), value in values.items():
                if stage < last_use.get(step, 0) and step is not self.column:
                    if (stage + 1, step) not in carried:
                        carried[stage + 1, step] = ops.variable(value)
                    carried[stage + 1, step].set(value)

        def write_alone(stage: int, column: Lanes) -> None:
            with ops.when(column < stop):
                write({stage: column})

        for turn in range(count - 1):
            for stage in range(turn, -1, -1):
                write_alone(stage, start + (turn - stage) * width)
        full = start + (count - 1) * width
        with ops.loop(full, stop, width) as column:
            write({stage: column - stage * width for stage in range(count)})
        for turn in range(count - 1):
            for stage in range(count - 1, turn, -1):
                write_alone(stage, ops.maximum(stop, full) + (turn - stage) * width)

    def _schedule(self, stages: int) -> dict[Deferred, tuple[int, int]]:
        """Each operation's stage, and its place in that: as late as its users allow."""
        left = dict.fromkeys(self._effects, 0)
        for step in reversed(self._steps):
            if step in left:
                left[step] += step.latency
                left |= {each: max(left.get(each, 0), left[step]) for each in step.inputs}
        longest = max(left.values())
        times = {step: longest - left[step] for step in self._steps if step in left}
        for step in times:
            # A store does not wait, nor does the shift that it merges with.
            if step in self._effects or (step.function is operator.rshift and not left[step]):
                times[step] = max(times.get(each, 0) for each in step.inputs)
        return {step: divmod(time * stages, longest + 1) for step, time in times.items()}
