"""DeepSpeed's ZeRO stage 3.

Every weight is cut into equal shards. A module gathers its weights just before it runs, and
prefetches those that will be needed next. The sizes follow `DeepSpeedZeroOptimizer_Stage3`, and the
`PartitionedParameterCoordinator` in the same folder:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage3.py#L155
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, takewhile
from typing import NamedTuple

from minimoment.core.dtypes import ITEM_BYTES
from minimoment.core.integers import ceil_div
from minimoment.tools.plan.engines.base import total_numel
from minimoment.tools.plan.engines.zero import NORM_ITEM_BYTES, DeepSpeedSimulator
from minimoment.tools.plan.optimizer_memory import SteppedTensor
from minimoment.tools.plan.tracing.meta_model import Weight


@dataclass
class _AllGather:
    """Several weights gathered through one buffer, which lives until the last has been used."""

    size: int
    unused: set[Weight]
    unpacked: bool = False


class _WeightUse(NamedTuple):
    visit: int
    weight: Weight


class Zero3Simulator(DeepSpeedSimulator):
    """Any rank under ZeRO-3.

    A visit is one run of one module, forward or backward. Visits are numbered in their order.
    """

    def shard_bytes(self, size: int) -> int:
        return ceil_div(size, self.job.gpus)

    def gathered_for_auxiliary_forward(self, *, generating: bool) -> int:
        sizes = [self._gathered_bytes(weight) for weight in self.trace.weights]
        if generating:  # TRL gathers the whole model to generate.
            return sum(sizes)
        # A reference model prefetches while its layers run. By the time of its logits, only its
        # output head is still gathered.
        self.device_timeline.allocate_briefly("buffers", self._reference_prefetch_peak)
        return max(sizes)

    @cached_property
    def _reference_prefetch_peak(self) -> int:
        """The most that the reference model gathers. It has its own engine, and no backward."""
        forward = takewhile(lambda event: event.kind != "backward", self.trace.events)
        events = tuple(event for event in forward if event.kind in ("pre_forward", "post_forward"))
        reference = Zero3Simulator(self.job, replace(self.trace, events=events))
        reference.first_pass = False
        reference._learn_module_order()
        reference.begin_pass()
        for event in events:
            if event.kind == "pre_forward":
                reference.pre_forward(event.name)
            else:
                reference.post_forward(event.name)
        return reference.device_timeline.peak

    def load(self) -> None:
        job, device = self.job, self.device_timeline
        weights = self.trace.weights
        offloads_weights = job.offload_param != "none"
        sizes = [self.weight_bytes(weight) for weight in weights]
        weights_device = self.host_timeline if offloads_weights else device
        weights_device.allocate("weights", sum(self.shard_bytes(size) for size in sizes))
        if job.sharded_loading:  # zero.Init shards one weight at a time.
            device.allocate_briefly("weights", max(sizes))
        else:  # The whole model goes to the device before it is sharded.
            device.allocate_briefly("weights", sum(sizes) - device.current["weights"])

        self._sub_groups = list(self._make_sub_groups())
        local_numel = sum(sub_group.numel for sub_group in self._sub_groups)
        master_bytes = sum(sub_group.nbytes for sub_group in self._sub_groups)
        # In any other case the optimizer steps the weights' shards themselves.
        if self.offloads_optimizer or offloads_weights or self._master_dtype != job.trained_dtype:
            self.optimizer_timeline.allocate("master_weights", master_bytes)
        gradient_bytes = local_numel * ITEM_BYTES[job.grad_dtype or job.trained_dtype]
        self.optimizer_timeline.allocate("gradients", gradient_bytes)
        if self.offloads_optimizer:
            self.host_timeline.allocate("gradients", master_bytes)
        if job.contiguous_gradients:
            device.allocate("buffers", job.reduce_bucket_size * self._item_bytes)

        self._learn_module_order()
        for weight in weights:
            if weight.numel <= job.param_persistence_threshold:  # Small weights stay gathered.
                self._gather([weight])
        self.allocate_optimizer_state([sub_group] for sub_group in self._sub_groups)

    def _make_sub_groups(self) -> Iterator[SteppedTensor]:
        """The flat tensors that the optimizer steps, each of about `sub_group_size` elements."""
        for group in self.groups:
            members: list[Weight] = []
            numel = 0
            for weight in group:
                members.append(weight)
                numel += ceil_div(weight.numel, self.job.gpus)
                if numel >= self.job.sub_group_size or weight is group[-1]:
                    numels = tuple(ceil_div(member.numel, self.job.gpus) for member in members)
                    yield SteppedTensor((numel,), self._master_dtype, tuple(members), numels)
                    members, numel = [], 0

    def _learn_module_order(self) -> None:
        """List the visits of a pass, as DeepSpeed does in the first step. Nothing is gathered."""
        self._gathered: set[Weight] = set()
        self._gathered_numel = 0
        self._in_flight: dict[Weight, _AllGather] = {}
        #: The weights that each visit needs.
        self._visits = [
            self.trace.module_weights.get(event.name, ())
            for event in self.trace.events
            if event.kind in ("pre_forward", "pre_backward")
        ]
        #: For each visit, the elements that all earlier visits need.
        self._numel_before = list(accumulate(map(total_numel, self._visits), initial=0))
        self._prefetch_queue: list[_WeightUse] = []
        self._visits_using: dict[Weight, list[int]] = {}
        for visit, weights in enumerate(self._visits):
            for weight in weights:
                self._prefetch_queue.append(_WeightUse(visit, weight))
                self._visits_using.setdefault(weight, []).append(visit)

    def _gathered_bytes(self, weight: Weight) -> int:
        shard_is_whole_weight = self.job.gpus == 1 and self.job.offload_param == "none"
        return 0 if shard_is_whole_weight else self.weight_bytes(weight)

    def _gather(self, weights: list[Weight]) -> None:
        """Start one all-gather of these weights."""
        size = sum(self._gathered_bytes(weight) for weight in weights)
        self.device_timeline.allocate("buffers", size)
        if self.job.device == "cpu" and self.job.gpus > 1:  # gloo gathers into a copy.
            self.device_timeline.allocate_briefly("buffers", size)
        self._gathered.update(weights)
        self._gathered_numel += total_numel(weights)
        if len(weights) > 1 and self.job.gpus > 1:
            all_gather = _AllGather(size, unused=set(weights))
            self._in_flight.update(dict.fromkeys(weights, all_gather))

    def _wait_for(self, weight: Weight) -> None:
        """The first wait copies an all-gather's weights out of its buffer. The last frees that."""
        all_gather = self._in_flight.pop(weight, None)
        if all_gather is None:
            return
        if not all_gather.unpacked:
            self.device_timeline.allocate("buffers", all_gather.size)
            all_gather.unpacked = True
        all_gather.unused.remove(weight)
        if not all_gather.unused:
            self.device_timeline.free("buffers", all_gather.size)

    def begin_pass(self) -> None:
        self._visit = -1
        #: The index of the first entry of the prefetch queue that has not been fetched.
        self._queue_head = 0
        #: The weights of the module whose backward pass is running.
        self._backward_weights: tuple[Weight, ...] = ()
        #: Generating makes DeepSpeed forget the order of the modules, which the next pass learns.
        self._knows_order = not (self.first_pass and self.job.pass_spec.generation_batch_size)

    def pre_forward(self, module: str) -> None:
        self._begin_visit()

    def post_forward(self, module: str) -> None:
        # After a checkpoint's recomputation, the running backward pass still needs its weights.
        weights = self.trace.module_weights.get(module, ())
        self._release(weight for weight in weights if weight not in self._backward_weights)

    def pre_backward(self, module: str) -> None:
        self._release(self._backward_weights)
        self._backward_weights = self.trace.module_weights.get(module, ())
        self._begin_visit()

    def _begin_visit(self) -> None:
        self._visit += 1
        needed = self._visits[self._visit]
        self._gather([weight for weight in needed if weight not in self._gathered])
        for weight in needed:
            self._wait_for(weight)
        queue = self._prefetch_queue
        while self._queue_head < len(queue) and queue[self._queue_head].visit <= self._visit:
            self._queue_head += 1
        if self._knows_order:
            self._prefetch()

    def _prefetch(self) -> None:
        job, queue = self.job, self._prefetch_queue
        budget = min(job.max_live_parameters - self._gathered_numel, job.prefetch_bucket_size)
        weights: list[Weight] = []
        while budget > 0 and self._queue_head < len(queue):
            weight = queue[self._queue_head].weight
            self._queue_head += 1
            if weight not in self._gathered and weight not in weights:
                weights.append(weight)
                budget -= weight.numel
        self._gather(weights)

    def _release(self, weights: Iterable[Weight]) -> None:
        """Free gathered weights, except the small ones and those that are needed again soon."""
        for weight in weights:
            persistent = weight.numel <= self.job.param_persistence_threshold
            if weight in self._gathered and not persistent and not self._is_reused_soon(weight):
                self._wait_for(weight)
                self._gathered.remove(weight)
                self._gathered_numel -= weight.numel
                self.device_timeline.free("buffers", self._gathered_bytes(weight))

    def _is_reused_soon(self, weight: Weight) -> bool:
        """Whether the weight's next visit is already prefetched, or within `max_reuse_distance`."""
        if not self._knows_order:
            return False
        visits = self._visits_using.get(weight, [])
        index = bisect_right(visits, self._visit)
        if index == len(visits):
            return False
        next_visit = visits[index]
        if self._queue_head and next_visit <= self._prefetch_queue[self._queue_head - 1].visit:
            return True
        distance = self._numel_before[next_visit] - self._numel_before[self._visit + 1]
        return distance < self.job.max_reuse_distance

    def _reduce_bucket(self) -> None:
        device = self.device_timeline
        size = self._bucket_numel * self._item_bytes
        # For the reduce-scatter, the gradients are copied into one buffer in the ranks' order.
        needs_copy = len(self._bucket) > 1 or self._bucket_numel % self.job.gpus
        copy_bytes = size if needs_copy else 0
        device.allocate("buffers", copy_bytes)
        if self.job.device == "cpu":  # gloo reduces a copy.
            device.allocate_briefly("buffers", size)
        if self.offloads_optimizer and self.last_pass and self._bucket:
            largest = max(ceil_div(weight.numel, self.job.gpus) for weight in self._bucket)
            device.allocate_briefly("buffers", largest * NORM_ITEM_BYTES)
        device.free("buffers", copy_bytes)
        super()._reduce_bucket()

    def end_pass(self) -> None:
        self._reduce_bucket()
        self._visit = len(self._visits) - 1
        self._release(self.trace.weights)

    def step(self) -> None:
        job, device = self.job, self.device_timeline
        gradient_dtype = job.grad_dtype or job.trained_dtype
        if not self.offloads_optimizer:
            largest = max(weight.numel for group in self.groups for weight in group)
            norm_bytes = NORM_ITEM_BYTES * ceil_div(largest, job.gpus)
            device.allocate_briefly("optimizer_temporaries", norm_bytes)
        for sub_group in self._sub_groups:
            if not self.offloads_optimizer:
                # The gradients are flattened, and then cast to the master weights' dtype.
                device.allocate("optimizer_temporaries", sub_group.nbytes)
                if gradient_dtype != sub_group.dtype:
                    flat_bytes = sub_group.numel * ITEM_BYTES[gradient_dtype]
                    device.allocate_briefly("optimizer_temporaries", flat_bytes)
            self.step_group([sub_group])
            device.free_all("optimizer_temporaries")
