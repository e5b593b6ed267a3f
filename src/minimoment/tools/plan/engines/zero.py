"""DeepSpeed's ZeRO stages 1 and 2, and the gradient bucket that stage 3 shares with them.

Each parameter group is one flat buffer. It is cut into equal partitions, and a rank steps one of
them. The sizes follow `DeepSpeedZeroOptimizer`:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage_1_and_2.py#L158
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from minimoment.core.dtypes import ITEM_BYTES
from minimoment.core.integers import ceil_div
from minimoment.core.shards import overlap
from minimoment.tools.plan.engines.base import (
    EngineSimulator,
    parameter_groups,
    total_numel,
)
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.optimizer_memory import SteppedTensor
from minimoment.tools.plan.timeline import TEMPORARY_GRADIENTS
from minimoment.tools.plan.tracing.meta_model import Weight
from minimoment.tools.plan.tracing.trace import Trace

#: DeepSpeed takes the norm of each gradient on a float64 copy.
NORM_ITEM_BYTES = 8


class _FlatPosition(NamedTuple):
    """Where a weight begins in its group's flat buffer, and the length of one partition."""

    weight: Weight
    offset: int
    partition_numel: int

    @property
    def owners(self) -> range:
        """The ranks whose partitions overlap the weight."""
        last = self.offset + self.weight.numel - 1
        return range(self.offset // self.partition_numel, last // self.partition_numel + 1)

    def numel_on(self, rank: int) -> int:
        start = rank * self.partition_numel
        shard, _ = overlap(self.weight.numel, self.offset, start, start + self.partition_numel)
        return shard.numel


def _partition_numel(group: list[Weight], ranks: int) -> int:
    """DeepSpeed pads the flat buffer, so that each partition has an even length."""
    return 2 * ceil_div(total_numel(group), 2 * ranks)


def _flat_positions(job: TrainingJob, trace: Trace) -> Iterator[_FlatPosition]:
    for group in parameter_groups(trace.weights):
        partition_numel = _partition_numel(group, job.gpus)
        offset = 0
        for weight in group:
            yield _FlatPosition(weight, offset, partition_numel)
            offset += weight.numel


def ranks_to_simulate(job: TrainingJob, trace: Trace) -> list[int]:
    """The ranks that may have the highest peak.

    They are the first, the last (whose gradients are ready earliest), and the rank whose partitions
    overlap the largest total of weights.
    """
    overlapped: Counter[int] = Counter()
    for position in _flat_positions(job, trace):
        for rank in position.owners:
            overlapped[rank] += position.weight.numel
    most_overlapping = max(overlapped, key=lambda rank: overlapped[rank])
    return sorted({0, job.gpus - 1, most_overlapping})


class DeepSpeedSimulator(EngineSimulator):
    """The base of all ZeRO stages: gradients collect in a bucket, which is reduced when full."""

    def __init__(self, job: TrainingJob, trace: Trace) -> None:
        super().__init__(job, trace)
        self._item_bytes = ITEM_BYTES[job.trained_dtype]
        self._master_dtype = "bfloat16" if job.bf16_master_weights_and_grads else "float32"
        #: Whether each gradient is copied into the bucket's own buffer and freed at once.
        self._contiguous = job.contiguous_gradients
        self._bucket: list[Weight] = []
        self._bucket_numel = 0
        #: The gradients of the bucket that were not copied, and stay alive until it is reduced.
        self._uncopied_bytes = 0

    def gradient_ready(self, weight: Weight, size: int) -> None:
        self._add_to_bucket(weight, size)

    def _add_to_bucket(self, weight: Weight, size: int) -> None:
        """Add a gradient that is allocated under "buffers"."""
        if self._bucket_numel + weight.numel > self.job.reduce_bucket_size:
            self._reduce_bucket()
        if self._contiguous and weight.numel <= self.job.reduce_bucket_size:
            self.device_timeline.free("buffers", size)
        else:
            self._uncopied_bytes += size
        self._bucket.append(weight)
        self._bucket_numel += weight.numel

    def _reduce_bucket(self) -> None:
        self.device_timeline.free("buffers", self._uncopied_bytes)
        self._bucket = []
        self._bucket_numel = 0
        self._uncopied_bytes = 0


class ZeroSimulator(DeepSpeedSimulator):
    """One rank under ZeRO-1 or ZeRO-2."""

    def __init__(self, job: TrainingJob, trace: Trace, rank: int) -> None:
        super().__init__(job, trace)
        self._rank = rank
        self._positions = {position.weight: position for position in _flat_positions(job, trace)}
        self._partitions = [self._partition(group) for group in self.groups]
        self._local_numel = sum(partition.numel for partition in self._partitions)
        #: The weights that this rank's partitions overlap.
        self._local = [position for position in self._positions.values() if rank in position.owners]
        #: Whether 16-bit gradients are accumulated in float32, in a buffer of the partitions' size.
        #: If not, the rank keeps the whole gradient of every weight in `_local`.
        self._upcasts = job.grad_dtype == "float32" and job.trained_dtype != "float32"
        self._local_gradient_bytes = self._item_bytes * total_numel(p.weight for p in self._local)
        self._contiguous = self._contiguous or self.offloads_optimizer
        #: Whether the gradients are reduced only after the last backward pass, not during each.
        self._reduces_at_end = job.zero_stage == 1 and not job.overlap_comm
        # What the current pass has allocated for the bucket, and for the reduced gradients.
        self._bucket_buffer_bytes = 0
        self._reduced_bytes = 0

    def _partition(self, group: list[Weight]) -> SteppedTensor:
        return SteppedTensor(
            shape=(_partition_numel(group, self.job.gpus),),
            dtype=self._master_dtype,
            weights=tuple(group),
            numels=tuple(self._positions[weight].numel_on(self._rank) for weight in group),
        )

    def load(self) -> None:
        job, device = self.job, self.device_timeline
        device.allocate("weights", self.total_bytes(self.trace.weights))
        for partition in self._partitions:
            # DeepSpeed flattens the group on the device if the copy fits, or else on the host.
            flat_bytes = partition.numel * job.gpus * self._item_bytes
            if not job.gpu_memory or device.total + flat_bytes <= job.gpu_memory:
                device.allocate_briefly("weights", flat_bytes)
            device.allocate("buffers", partition.numel * self._item_bytes)
            self.optimizer_timeline.allocate("master_weights", partition.nbytes)
            device.free_all("buffers")

        master_bytes = sum(partition.nbytes for partition in self._partitions)
        if self.offloads_optimizer:
            local_bytes = self._local_numel * self._item_bytes
            largest_weight = self._item_bytes * max(weight.numel for weight in self._positions)
            accumulates = job.gradient_accumulation_steps > 1 and not self._upcasts
            self.host_timeline.allocate(
                "gradients", master_bytes + (local_bytes if accumulates else 0)
            )
            self.host_timeline.allocate("buffers", local_bytes + largest_weight)
            device.allocate("buffers", largest_weight)
        else:
            device.allocate_briefly("optimizer_temporaries", master_bytes)
        self.allocate_optimizer_state([partition] for partition in self._partitions)

    def begin_pass(self) -> None:
        if self._reduces_at_end:
            is_kept = self.first_pass and not self._upcasts
            self.new_gradient_category = "gradients" if is_kept else TEMPORARY_GRADIENTS

    def gradient_ready(self, weight: Weight, size: int) -> None:
        if self._contiguous and not self._bucket_buffer_bytes:
            item_bytes = 4 if self._reduces_at_end and self._upcasts else self._item_bytes
            buffers = 2 if self.job.overlap_comm else 1
            self._bucket_buffer_bytes = buffers * self.job.reduce_bucket_size * item_bytes
            self.device_timeline.allocate("buffers", self._bucket_buffer_bytes)
        if not self._reduces_at_end:
            self._add_to_bucket(weight, size)
        elif self.new_gradient_category == TEMPORARY_GRADIENTS:
            if self.first_pass:
                self.device_timeline.allocate("gradients", 4 * weight.numel)
            self.device_timeline.free(TEMPORARY_GRADIENTS, size)

    @property
    def _first_reduction(self) -> bool:
        """Whether this pass's reduced gradients are kept, and not added to earlier ones."""
        return self.first_pass or self._reduces_at_end

    def _reduce_bucket(self) -> None:
        device = self.device_timeline
        positions = [self._positions[weight] for weight in self._bucket]
        local = [position for position in positions if self._rank in position.owners]
        owners = {rank for position in positions for rank in position.owners}
        if local and self._upcasts and not self._reduced_bytes and self._first_reduction:
            self._reduced_bytes = 4 * self._local_numel
            device.allocate("gradients", self._reduced_bytes)
        if len(owners) > 1 or (len(self._bucket) > 1 and not self._contiguous):
            # The bucket's pieces are flattened into another buffer for the collective.
            device.allocate_briefly("buffers", self._bucket_numel * self._item_bytes)
        if local and self.offloads_optimizer and self.last_pass:
            largest = max(position.numel_on(self._rank) for position in local)
            device.allocate_briefly("buffers", NORM_ITEM_BYTES * largest)
        elif local and not (self.offloads_optimizer or self._upcasts):
            self._keep_local_gradients(local)
        super()._reduce_bucket()

    def _keep_local_gradients(self, local: list[_FlatPosition]) -> None:
        """Keep the bucket's reduced gradients of the weights that this rank steps."""
        if self._contiguous:  # The first such bucket allocates one buffer for all of them.
            size = self._local_gradient_bytes - self._reduced_bytes
        else:  # The gradients themselves are kept.
            size = total_numel(position.weight for position in local) * self._item_bytes
            self.device_timeline.free("buffers", size)
            self._uncopied_bytes -= size
        self._reduced_bytes += size
        self.device_timeline.allocate("gradients" if self._first_reduction else "buffers", size)

    def end_pass(self) -> None:
        if self._reduces_at_end:
            if not self.last_pass:
                return
            item_bytes = 4 if self._upcasts else self._item_bytes
            for weight in self._positions:
                size = weight.numel * item_bytes
                self.device_timeline.recategorise(size, source="gradients", target="buffers")
                self._add_to_bucket(weight, size)
        self._reduce_bucket()
        added_to_earlier = 0 if self._first_reduction else self._reduced_bytes
        self.device_timeline.free("buffers", self._bucket_buffer_bytes + added_to_earlier)
        self._bucket_buffer_bytes = 0
        self._reduced_bytes = 0

    def step(self) -> None:
        device = self.device_timeline
        if not self.offloads_optimizer:
            largest = max((position.numel_on(self._rank) for position in self._local), default=0)
            device.allocate_briefly("optimizer_temporaries", NORM_ITEM_BYTES * largest)
        for partition in self._partitions:
            if not (self.offloads_optimizer or self._upcasts):
                # The gradients are flattened, and then cast to the master weights' dtype.
                device.allocate("optimizer_temporaries", partition.nbytes)
                if partition.dtype != self.job.trained_dtype:
                    flat_bytes = partition.numel * self._item_bytes
                    device.allocate_briefly("optimizer_temporaries", flat_bytes)
                if partition is self._partitions[-1]:  # All groups' gradients are one tensor.
                    device.free_all("gradients")
            self.step_group([partition])
            device.free_all("optimizer_temporaries")
        device.free_all("gradients")
