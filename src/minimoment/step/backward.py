"""Step the parameters as their gradients become complete, and free the gradients."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from minimoment.core.errors import InputError
from minimoment.kernels.device_ops import Array, DeviceOps
from minimoment.kernels.second_moment import OVERFLOW
from minimoment.step.signals import DeferredSignals
from minimoment.step.skips import SkipCounter

#: Gradients wait until they make up this share of the model, and then step together. That costs
#: little memory, and spares the host all but a few dozen rounds of launches.
BUCKET_SHARE = 1 / 64


def refusal(cause: str, fix: str) -> InputError:
    return InputError(f"step_in_backward() cannot honour {cause}. {fix}, or use the ordinary step.")


def check_untied(memory: Iterable[tuple[str, Hashable, int]]) -> None:
    """The first of two parameters over one memory would change the other's backward pass.

    Each parameter is given as its name, its key and its address.
    """
    first: dict[int, tuple[str, Hashable]] = {}
    for name, key, address in memory:
        other, other_key = first.setdefault(address, (name, key))
        if other_key != key:
            fix = "Give both layers the same parameter"
            raise refusal(f"{other} and {name}, which are tied through their memory", fix)


class Bucket:
    """Parameters that step together. It is filled in the order of their first gradients.

    Attributes:
        unit: What an engine reduces together, if that is what the bucket holds.
        cache: The framework's own, for what it need not look up at every pass.
    """

    def __init__(self, unit: Any = None) -> None:
        self.keys, self.size, self.unit, self.open = list[Any](), 0, unit, True
        self.cache: Any = None


class Queue:
    """One device's gradients that have yet to step. They all belong to one bucket.

    Each device's part of a backward pass runs on a thread of its own, in no order with the others.

    Attributes:
        newest: The bucket that takes a parameter at its first gradient.
    """

    def __init__(self) -> None:
        self.newest = self.bucket = Bucket()
        self.gradients: dict[Hashable, Array] = {}


class BackwardSteps:
    """The handle that `step_in_backward()` returns. A framework's subclass feeds it gradients.

    A loop need not call `optimizer.step()`. One that does has said where its steps end, and more
    than `accumulate` backward passes between two of them are then known to be a mistake.
    """

    def __init__(self, accumulate: int, scaler: Any, skips: SkipCounter) -> None:
        if isinstance(accumulate, bool) or not hasattr(accumulate, "__index__") or accumulate < 1:
            raise InputError(f"accumulate must be a whole number of 1 or more, not {accumulate!r}.")
        self._accumulate, self._scaler, self._skips = int(accumulate), scaler, skips
        self._signals = DeferredSignals(self._is_in_pass)
        self._sizes: dict[Hashable, int] = {}
        self._buckets: dict[Hashable, Bucket] = {}
        self._queues: dict[Hashable, Queue] = defaultdict(Queue)
        self._in_pass: set[Hashable] = set()
        self._passes: Counter[Hashable] = Counter()
        self._squares: list[tuple[DeviceOps, Array]] = []
        self._overflows: Array = None
        self._too_many = self._loop_steps = False

    def remove(self) -> None:
        """Go back to the ordinary step."""
        raise NotImplementedError

    def _step(self, bucket: Bucket, gradients: Mapping[Hashable, Array]) -> tuple[DeviceOps, Array]:
        """Take one small step. Returns the sum of the gradients' squares, and its device."""
        raise NotImplementedError

    def _is_in_pass(self) -> bool:
        """Whether a backward pass that has changed weights is running."""
        raise NotImplementedError

    def _begin_pass(self) -> None:
        """Forget what is left of a pass that failed."""
        self._in_pass.clear()
        self._squares = []
        for queue in self._queues.values():
            queue.gradients = {}

    def _add(self, key: Hashable, gradient: Array, device: Hashable = None) -> None:
        """Take a gradient over."""
        if self._passes[key] >= self._accumulate:
            if self._loop_steps:
                raise self._accumulation()
            self._too_many = True
        queue = self._queues[device]
        bucket = self._buckets.get(key) or self._place(key, queue)
        if bucket is not queue.bucket:
            self._flush(queue)
        self._in_pass.add(key)
        queue.bucket, queue.gradients[key] = bucket, gradient
        if not bucket.open and len(queue.gradients) == len(bucket.keys):
            self._flush(queue)

    def _place(self, key: Hashable, queue: Queue) -> Bucket:
        if not queue.newest.open:
            queue.newest = Bucket()
        bucket = self._buckets[key] = queue.newest
        bucket.keys.append(key)
        bucket.size, bucket.cache = bucket.size + self._sizes[key], None
        bucket.open = bucket.size < BUCKET_SHARE * self._model_size
        return bucket

    def _measure(self, sizes: Mapping[Hashable, int], trained: Iterable[Hashable]) -> None:
        """Note every parameter's size, and which are trained now."""
        self._sizes, self._model_size = dict(sizes), sum(sizes[key] for key in trained)

    def _flush(self, *queues: Queue) -> None:
        for queue in queues:
            gradients, queue.gradients = queue.gradients, {}
            if gradients:
                self._signals.hold()
                self._squares.append(self._step(queue.bucket, gradients))

    def _end_pass(self) -> Array | None:
        """Step what still waits, and return the norm of the pass's gradients."""
        self._flush(*self._queues.values())
        for queue in self._queues.values():
            queue.newest.open = False
        self._skips.end_step()
        self._passes.update(self._in_pass)
        self._in_pass.clear()
        squares, self._squares = self._squares, []
        if not squares:
            return None
        ops = squares[0][0]
        total = ops.concat([ops.fetch(each).reshape([1]) for _, each in squares]).sum()
        if self._scaler is not None:
            found = 1.0 - ops.cast(total < OVERFLOW, "float32")
            self._overflows = found if self._overflows is None else self._overflows + found
        return ops.sqrt(total)

    def _end_window(self) -> Array | None:
        """Returns how many of its passes overflowed, if there is a scaler to tell."""
        too_many, overflows = self._too_many, self._overflows
        self._too_many, self._overflows, self._loop_steps = False, None, True
        self._passes.clear()
        if too_many:
            raise self._accumulation()
        return overflows

    def _accumulation(self) -> InputError:
        return refusal(
            f"gradient accumulation over more than accumulate={self._accumulate} backward passes",
            "Give it the number of passes for each optimizer.step()",
        )
