"""DeepSpeed's ZeRO stages 1 and 2, as in `runtime/zero/stage_1_and_2.py`.

Each parameter group is one flat buffer, of which a rank steps one equal slice.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from minimoment.core.dtypes import ITEM_BYTES
from minimoment.core.shards import overlap
from minimoment.tools.plan.engines.base import EngineSimulator, parameter_groups, share
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.ledger import PASSING
from minimoment.tools.plan.optimizer_memory import SteppedTensor
from minimoment.tools.plan.skeleton import Weight
from minimoment.tools.plan.trace import Trace

#: DeepSpeed takes the norm of each gradient on a float64 copy.
NORM_BYTES = 8


class _FlatPosition(NamedTuple):
    """Where a weight begins in its flat buffer, and the length of a rank's slice of that."""

    weight: Weight
    position: int
    length: int

    @property
    def owners(self) -> range:
        end = self.position + self.weight.numel - 1
        return range(self.position // self.length, end // self.length + 1)

    def held_by(self, rank: int) -> int:
        start = rank * self.length
        return overlap(self.weight.numel, self.position, start, start + self.length)[0].numel


def _slice_length(group: list[Weight], ranks: int) -> int:
    return 2 * share(sum(weight.numel for weight in group), 2 * ranks)


def _places(job: TrainingJob, trace: Trace) -> Iterator[_FlatPosition]:
    for group in parameter_groups(trace.weights):
        position, length = 0, _slice_length(group, job.gpus)
        for weight in group:
            yield _FlatPosition(weight, position, length)
            position += weight.numel


def fullest_ranks(job: TrainingJob, trace: Trace) -> list[int]:
    """The ranks that may peak highest: the last fills first, and some touch more weights."""
    touched: Counter[int] = Counter()
    for place in _places(job, trace):
        touched.update(dict.fromkeys(place.owners, place.weight.numel))
    return sorted({0, job.gpus - 1, touched.most_common(1)[0][0]})


class DeepSpeedSimulator(EngineSimulator):
    """What all stages share: gradients wait in a bucket, which is reduced when it is full."""

    def __init__(self, job: TrainingJob, trace: Trace) -> None:
        super().__init__(job, trace)
        self._item = ITEM_BYTES[job.trained_dtype]
        self._master_dtype = "bfloat16" if job.bf16_master_weights_and_grads else "float32"
        self._contiguous = job.contiguous_gradients
        self._bucket: list[Weight] = []
        self._filled = self._loose = 0

    def take(self, weight: Weight, size: int) -> None:
        """Put a gradient, which lies among the buffers, in the bucket."""
        if self._filled + weight.numel > self.job.reduce_bucket_size:
            self._reduce()
        if self._contiguous and weight.numel <= self.job.reduce_bucket_size:
            self.device.add("buffers", -size)
        else:
            self._loose += size
        self._bucket.append(weight)
        self._filled += weight.numel

    def _reduce(self) -> None:
        self.device.add("buffers", -self._loose)
        self._bucket, self._filled, self._loose = [], 0, 0


class ZeroSimulator(DeepSpeedSimulator):
    def __init__(self, job: TrainingJob, trace: Trace, rank: int) -> None:
        super().__init__(job, trace)
        self._rank = rank
        self._places = {place.weight: place for place in _places(job, trace)}
        self._slices = [self._slice(group) for group in self.groups]
        self._count = sum(held.numel for held in self._slices)
        self._own = [place for place in self._places.values() if rank in place.owners]
        #: Wider sums go to one flat slice. Others keep every weight that the slice touches whole.
        self._widens = job.grad_dtype == "float32" != job.trained_dtype
        self._touched = self._item * sum(place.weight.numel for place in self._own)
        self._contiguous |= self.offloads
        self._waits = job.zero_stage == 1 and not job.overlap_comm
        self._buckets = self._gathered = 0

    def _slice(self, group: list[Weight]) -> SteppedTensor:
        parts = tuple(self._places[weight].held_by(self._rank) for weight in group)
        length = _slice_length(group, self.job.gpus)
        return SteppedTensor((length,), self._master_dtype, tuple(group), parts)

    def load(self) -> None:
        job, device = self.job, self.device
        device.add("weights", self.whole_size())
        for held in self._slices:
            flat = held.numel * job.gpus * self._item
            if device.total + flat <= (job.gpu_memory or device.total + flat):
                device.spike("weights", flat)  # Without the room, it flattens on the host.
            device.add("buffers", held.numel * self._item)
            self.home.add("master_weights", held.size)
            device.clear("buffers")
        sizes = sum(held.size for held in self._slices)
        if self.offloads:
            largest = self._item * max(weight.numel for weight in self._places)
            summed = job.gradient_accumulation_steps > 1 and not self._widens
            self.host.add("gradients", sizes + summed * self._count * self._item)
            self.host.add("buffers", self._count * self._item + largest)
            device.add("buffers", largest)
        else:
            device.spike("optimizer_temporaries", sizes)
        self.keep_state([held] for held in self._slices)

    def begin_pass(self) -> None:
        if self._waits:
            self.arriving = "gradients" if self.first and not self._widens else PASSING

    def take(self, weight: Weight, size: int) -> None:
        if self._contiguous and not self._buckets:
            item = 4 if self._waits and self._widens else self._item
            self._buckets = self.job.reduce_bucket_size * item * (1 + self.job.overlap_comm)
            self.device.add("buffers", self._buckets)
        if not self._waits:
            super().take(weight, size)
        elif self.arriving == PASSING:
            self.device.add("gradients", 4 * weight.numel if self.first else 0)
            self.device.add(PASSING, -size)

    def _reduce(self) -> None:
        device, places = self.device, [self._places[weight] for weight in self._bucket]
        own = [place for place in places if self._rank in place.owners]
        owners = {rank for place in places for rank in place.owners}
        if own and self._widens and not self._gathered and (self.first or self._waits):
            self._gathered = 4 * self._count
            device.add("gradients", self._gathered)
        if len(owners) > 1 or (len(self._bucket) > 1 and not self._contiguous):
            device.spike("buffers", self._filled * self._item)  # Its parts are joined again.
        if own and self.offloads and self.last:
            device.spike("buffers", NORM_BYTES * max(place.held_by(self._rank) for place in own))
        elif own and not (self.offloads or self._widens):
            kept = sum(place.weight.numel for place in own) * self._item
            wanted = self._touched - self._gathered if self._contiguous else kept
            self._gathered += wanted
            if not self._contiguous:
                device.add("buffers", -kept)
                self._loose -= kept
            device.add("gradients" if self.first or self._waits else "buffers", wanted)
        super()._reduce()

    def end_pass(self) -> None:
        if self._waits:
            if not self.last:
                return
            for weight in self._places:
                size = weight.numel * (4 if self._widens else self._item)
                self.device.move(size, "gradients", "buffers")
                super().take(weight, size)
        self._reduce()
        added = 0 if self.first or self._waits else self._gathered
        self.device.add("buffers", -self._buckets - added)
        self._buckets = self._gathered = 0

    def step(self) -> None:
        device, line = self.device, "optimizer_temporaries"
        if not self.offloads:
            held_counts = (place.held_by(self._rank) for place in self._own)
            device.spike(line, NORM_BYTES * max(held_counts, default=0))
        for held in self._slices:
            if not (self.offloads or self._widens):
                joined = held.numel * self._item if held.dtype != self.job.trained_dtype else 0
                device.add(line, held.size)
                device.spike(line, joined)
                if held is self._slices[-1]:  # All groups' gradients lie in one tensor.
                    device.clear("gradients")
            self.update([held])
            device.clear(line)
        device.clear("gradients")
