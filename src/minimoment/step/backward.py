"""`step_in_backward()`: update the parameters during the backward pass, and free their gradients.

1. A framework's hook hands over each finished gradient (`_enqueue`).
2. The gradients wait until their bucket is complete. The bucket is then updated (`_flush`).
3. When the backward pass ends, what still waits is updated (`_end_pass`).
4. `optimizer.step()` only checks the number of passes (`_end_accumulation`). If a gradient was set
   by hand, torch's updates it, and Paddle's refuses it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from minimoment.core.algorithms import OPTIMIZERS
from minimoment.core.errors import InputError
from minimoment.kernels.device_ops import Array, DeviceOps
from minimoment.kernels.second_moment import OVERFLOW
from minimoment.step.signals import DeferredSignals
from minimoment.step.skips import SkipCounter

#: A bucket holds this share of the model's parameters. Its gradients take little memory, and the
#: host launches the kernels only a few dozen times in a pass.
BUCKET_SHARE = 1 / 64


def in_backward_error(cause: str, fix: str) -> InputError:
    return InputError(f"step_in_backward() cannot honour {cause}. {fix}, or use the ordinary step.")


def clipping_error(option: str, algorithm: str) -> InputError:
    return in_backward_error(
        f"{option}, which needs all gradients at once", clipping_fix(algorithm)
    )


def clipping_fix(algorithm: str) -> str:
    """What can replace clipping by the global norm. `max_grad_ratio` needs a shared v."""
    if OPTIMIZERS[algorithm].second_moment == "adamw":
        return "Leave it out, take AdamFactored with max_grad_ratio=2"
    return "Use max_grad_ratio=2 in its place"


def check_untied(
    memory: Iterable[tuple[str, Hashable, int]],
    error: Callable[[str, str], InputError] = in_backward_error,
) -> None:
    """Refuse two parameters that share their memory. Each is given as (name, key, address).

    Updating the first would change the weight before the second's backward pass has used it.
    """
    first: dict[int, tuple[str, Hashable]] = {}
    for name, key, address in memory:
        other, other_key = first.setdefault(address, (name, key))
        if other_key != key:
            fix = "Give both layers the same parameter"
            raise error(f"{other} and {name}, which are tied through their memory", fix)


class Bucket:
    """Parameters that are updated together. They join in the order of their first gradients.

    Attributes:
        keys: The parameters, as the framework's subclass identifies them.
        size: Their number of elements.
        open: More parameters may join, so the bucket cannot know yet when it is complete.
        unit: The FSDP2 unit whose parameters these are, if any.
        cache: The subclass may keep here what it would otherwise look up at every pass.
    """

    def __init__(self, unit: Any = None) -> None:
        self.keys, self.size, self.unit, self.open = list[Any](), 0, unit, True
        self.cache: Any = None


class DeviceQueue:
    """The gradients on one device that wait for their update. They all belong to `bucket`.

    Autograd runs each device's part of a backward pass on its own thread, in no fixed order.

    Attributes:
        open_bucket: The bucket that a parameter joins when it gets its first gradient.
    """

    def __init__(self) -> None:
        self.open_bucket = self.bucket = Bucket()
        self.gradients: dict[Hashable, Array] = {}


class BackwardSteps:
    """The handle that `step_in_backward()` returns. A framework's subclass feeds it gradients.

    A training loop need not call `optimizer.step()`. If it does, more than `accumulate` backward
    passes between two calls are refused.
    """

    def __init__(self, accumulate: int, scaler: Any, skips: SkipCounter) -> None:
        if isinstance(accumulate, bool) or not hasattr(accumulate, "__index__") or accumulate < 1:
            raise InputError(f"accumulate must be a whole number of 1 or more, not {accumulate!r}.")
        self._accumulate, self._scaler, self._skips = int(accumulate), scaler, skips
        self._signals = DeferredSignals(self._is_in_pass)
        self._sizes: dict[Hashable, int] = {}
        self._buckets: dict[Hashable, Bucket] = {}
        self._queues: dict[Hashable, DeviceQueue] = defaultdict(DeviceQueue)
        self._seen_in_pass: set[Hashable] = set()
        self._pass_counts: Counter[Hashable] = Counter()
        self._squared_norms: list[tuple[DeviceOps, Array]] = []
        self._overflows: Array = None
        self._passes_ended = 0  # `watch` counts steps by it.
        self._too_many_passes = self._loop_calls_step = False

    def remove(self) -> None:
        """Go back to the ordinary step."""
        raise NotImplementedError

    def _update_bucket(
        self, bucket: Bucket, gradients: Mapping[Hashable, Array]
    ) -> tuple[DeviceOps, Array]:
        """Update these parameters. Returns a device, and the gradients' sum of g² on it."""
        raise NotImplementedError

    def _is_in_pass(self) -> bool:
        """Whether a backward pass that has changed weights is running."""
        raise NotImplementedError

    def _begin_pass(self) -> None:
        """Discard whatever an earlier pass has left behind by failing."""
        self._seen_in_pass.clear()
        self._squared_norms = []
        for queue in self._queues.values():
            queue.gradients = {}

    def _enqueue(self, key: Hashable, gradient: Array, device: Hashable = None) -> None:
        """Queue a gradient, and update its bucket if that is complete now."""
        if self._pass_counts[key] >= self._accumulate:
            if self._loop_calls_step:
                raise self._accumulation_error()
            self._too_many_passes = True
        queue = self._queues[device]
        bucket = self._buckets.get(key) or self._assign_bucket(key, queue)
        if bucket is not queue.bucket:
            self._flush(queue)
        self._seen_in_pass.add(key)
        queue.bucket, queue.gradients[key] = bucket, gradient
        if not bucket.open and len(queue.gradients) == len(bucket.keys):
            self._flush(queue)

    def _assign_bucket(self, key: Hashable, queue: DeviceQueue) -> Bucket:
        if not queue.open_bucket.open:
            queue.open_bucket = Bucket()
        bucket = self._buckets[key] = queue.open_bucket
        bucket.keys.append(key)
        bucket.size, bucket.cache = bucket.size + self._sizes[key], None
        bucket.open = bucket.size < BUCKET_SHARE * self._model_size
        return bucket

    def _set_sizes(self, sizes: Mapping[Hashable, int], trained: Iterable[Hashable]) -> None:
        """Record each parameter's number of elements, and the total of those that are trained."""
        self._sizes, self._model_size = dict(sizes), sum(sizes[key] for key in trained)

    def _flush(self, *queues: DeviceQueue) -> None:
        """Update the waiting gradients. Signals then wait until the pass has ended."""
        for queue in queues:
            gradients, queue.gradients = queue.gradients, {}
            if gradients:
                self._signals.hold()
                self._squared_norms.append(self._update_bucket(queue.bucket, gradients))

    def _end_pass(self) -> Array | None:
        """Update what still waits, and return the norm of all the pass's gradients."""
        self._flush(*self._queues.values())
        for queue in self._queues.values():
            queue.open_bucket.open = False
        self._skips.end_step()
        self._passes_ended += 1
        self._pass_counts.update(self._seen_in_pass)
        self._seen_in_pass.clear()
        squares, self._squared_norms = self._squared_norms, []
        if not squares:
            return None
        ops = squares[0][0]
        total = ops.concat([ops.fetch(each).reshape([1]) for _, each in squares]).sum()
        if self._scaler is not None:
            overflowed = 1.0 - ops.cast(total < OVERFLOW, "float32")
            self._overflows = overflowed + (0.0 if self._overflows is None else self._overflows)
        return ops.sqrt(total)

    def _end_accumulation(self) -> Array | None:
        """Called by `optimizer.step()`. Under a loss scaler, returns how many passes overflowed."""
        too_many, overflows = self._too_many_passes, self._overflows
        self._too_many_passes, self._overflows, self._loop_calls_step = False, None, True
        self._pass_counts.clear()
        if too_many:
            raise self._accumulation_error()
        return overflows

    def _accumulation_error(self) -> InputError:
        return in_backward_error(
            f"gradient accumulation over more than accumulate={self._accumulate} backward passes",
            "Give it the number of passes for each optimizer.step()",
        )
