"""DeepSpeed's ZeRO stage 3, as in `runtime/zero/stage3.py` and its parameter coordinator.

Every weight is cut into equal shards. A module gathers its weights just before it runs, and with
them the next ones that will be needed.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, takewhile

from minimoment.core.dtypes import ITEM_BYTES
from minimoment.tools.plan.engines.base import share
from minimoment.tools.plan.engines.zero import NORM_BYTES, DeepSpeedSimulator
from minimoment.tools.plan.optimizer_memory import SteppedTensor
from minimoment.tools.plan.skeleton import Weight


@dataclass
class _AllGather:
    """Several weights gathered through one buffer, which lives until the last has been used."""

    size: int
    waiting: set[Weight]
    unpacked: bool = False


class Zero3Simulator(DeepSpeedSimulator):
    def shard_size(self, size: int) -> int:
        return share(size, self.job.gpus)

    def gathered_aside(self, generating: bool) -> int:
        """TRL gathers all to generate. A reference is down to its head when it makes logits."""
        sizes = list(map(self._gathered_size, self.trace.weights))
        if generating:
            return sum(sizes)
        self.device.spike("buffers", self._prefetched_by_reference)
        return max(sizes)

    @cached_property
    def _prefetched_by_reference(self) -> int:
        """It has an engine of its own, which gets further ahead with each module that it enters."""
        forward = takewhile(lambda event: event.kind != "backward", self.trace.events)
        events = tuple(event for event in forward if event.kind in ("enter", "leave"))
        engine = Zero3Simulator(self.job, replace(self.trace, events=events))
        engine.first = False
        engine._plan_visits()
        engine.begin_pass()
        for event in events:
            (engine.enter if event.kind == "enter" else engine.leave)(event.name)
        return engine.device.peak

    def load(self) -> None:
        job, device = self.job, self.device
        weights = self.trace.weights
        shards = sum(self.shard_size(self.size(weight)) for weight in weights)
        (self.host if job.offload_param != "none" else device).add("weights", shards)
        # Without zero.Init, the whole model goes to the device before it is cut.
        whole = max(map(self.size, weights)) if job.sharded_loading else self.whole_size()
        device.spike("weights", whole - (0 if job.sharded_loading else device.now["weights"]))

        self._slices = list(self._sub_groups())
        count = sum(held.numel for held in self._slices)
        offloaded = self.offloads or job.offload_param != "none"
        if offloaded or self._master_dtype != job.trained_dtype:  # Else it steps the shards.
            self.home.add("master_weights", sum(held.size for held in self._slices))
        self.home.add("gradients", count * ITEM_BYTES[job.grad_dtype or job.trained_dtype])
        if self.offloads:
            self.host.add("gradients", sum(held.size for held in self._slices))
        if job.contiguous_gradients:
            device.add("buffers", job.reduce_bucket_size * self._item)

        self._plan_visits()
        for weight in weights:
            if weight.numel <= job.param_persistence_threshold:
                self._gather([weight])
        self.keep_state([held] for held in self._slices)

    def _sub_groups(self) -> Iterator[SteppedTensor]:
        for group in self.groups:
            members: list[Weight] = []
            count = 0
            for weight in group:
                members.append(weight)
                count += share(weight.numel, self.job.gpus)
                if count >= self.job.sub_group_size or weight is group[-1]:
                    parts = tuple(share(each.numel, self.job.gpus) for each in members)
                    yield SteppedTensor((count,), self._master_dtype, tuple(members), parts)
                    members, count = [], 0

    def _plan_visits(self) -> None:
        """The modules in the order that they run, which DeepSpeed learns in the first step."""
        self._live = 0
        self._present: set[Weight] = set()
        self._in_flight: dict[Weight, _AllGather] = {}
        names = (event.name for event in self.trace.events if event.kind in ("enter", "return"))
        self._visits = [self.trace.owned.get(name, ()) for name in names]
        counts = (sum(weight.numel for weight in visit) for visit in self._visits)
        self._passed = list(accumulate(counts, initial=0))
        self._queue = [(at, weight) for at, visit in enumerate(self._visits) for weight in visit]
        self._uses: dict[Weight, list[int]] = {}
        for at, weight in self._queue:
            self._uses.setdefault(weight, []).append(at)

    def _gathered_size(self, weight: Weight) -> int:
        in_place = self.job.gpus == 1 and self.job.offload_param == "none"
        return 0 if in_place else self.size(weight)

    def _gather(self, weights: list[Weight]) -> None:
        size = sum(map(self._gathered_size, weights))
        self.device.add("buffers", size)
        if self.job.device == "cpu" and self.job.gpus > 1:  # gloo gathers into a copy
            self.device.spike("buffers", size)
        self._present.update(weights)
        self._live += sum(weight.numel for weight in weights)
        if len(weights) > 1 and self.job.gpus > 1:
            self._in_flight.update(dict.fromkeys(weights, _AllGather(size, set(weights))))

    def _wait(self, weight: Weight) -> None:
        if flight := self._in_flight.pop(weight, None):
            self.device.add("buffers", 0 if flight.unpacked else flight.size)
            flight.unpacked = True
            flight.waiting.remove(weight)
            self.device.add("buffers", 0 if flight.waiting else -flight.size)

    def begin_pass(self) -> None:
        self._at = -1
        self._next = 0
        self._returned: tuple[Weight, ...] = ()
        #: Generating makes DeepSpeed forget the order of the modules, which the next pass learns.
        self._foresees = not (self.first and self.job.one_pass.generated_at_once)

    def enter(self, module: str) -> None:
        self._at += 1
        needed = self._visits[self._at]
        self._gather([weight for weight in needed if weight not in self._present])
        for weight in needed:
            self._wait(weight)
        queue = self._queue
        while self._next < len(queue) and queue[self._next][0] <= self._at:
            self._next += 1
        room = min(self.job.max_live_parameters - self._live, self.job.prefetch_bucket_size)
        ahead: list[Weight] = []
        while self._foresees and room > 0 and self._next < len(queue):
            _, weight = queue[self._next]
            self._next += 1
            if weight not in self._present and weight not in ahead:
                ahead.append(weight)
                room -= weight.numel
        self._gather(ahead)

    def leave(self, module: str) -> None:
        self._release([w for w in self.trace.owned.get(module, ()) if w not in self._returned])

    def come_back(self, module: str) -> None:
        self._release(list(self._returned))
        self._returned = self.trace.owned.get(module, ())
        self.enter(module)

    def _release(self, weights: list[Weight]) -> None:
        """Let go of weights, unless they are small, or already wanted again, or will be soon."""
        fetched = self._queue[self._next - 1][0] if self._next else -1
        for weight in weights:
            uses = self._uses.get(weight, []) if self._foresees else []
            again = uses[bisect_right(uses, self._at) :][:1]
            distance = self._passed[again[0]] - self._passed[self._at + 1] if again else 0
            if again and (again[0] <= fetched or distance < self.job.max_reuse_distance):
                continue
            if weight in self._present and weight.numel > self.job.param_persistence_threshold:
                self._wait(weight)
                self._present.remove(weight)
                self._live -= weight.numel
                self.device.add("buffers", -self._gathered_size(weight))

    def _reduce(self) -> None:
        device, size = self.device, self._filled * self._item
        # The gradients are joined again, in the order of their ranks.
        joined = size if len(self._bucket) > 1 or self._filled % self.job.gpus else 0
        device.add("buffers", joined)
        if self.job.device == "cpu":  # gloo reduces a copy
            device.spike("buffers", size)
        if self.offloads and self.last and self._bucket:
            largest = max(share(weight.numel, self.job.gpus) for weight in self._bucket)
            device.spike("buffers", largest * NORM_BYTES)
        device.add("buffers", -joined)
        super()._reduce()

    def end_pass(self) -> None:
        self._reduce()
        self._at = len(self._visits) - 1
        self._release([weight for weight in self.trace.weights if weight in self._present])

    def step(self) -> None:
        job, line = self.job, "optimizer_temporaries"
        summed = job.grad_dtype or job.trained_dtype
        if not self.offloads:
            largest = max(weight.numel for group in self.groups for weight in group)
            self.device.spike(line, NORM_BYTES * share(largest, job.gpus))
        for held in self._slices:
            if not self.offloads:
                self.device.add(line, held.size)
                self.device.spike(line, held.numel * ITEM_BYTES[summed] * (summed != held.dtype))
            self.update([held])
            self.device.clear(line)
