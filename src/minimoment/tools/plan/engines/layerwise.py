"""The order of a step under `minimoment.layerwise`, in one process, under DDP and under FSDP2.

Each micro-batch runs its forward pass, and its backward pass as far as the top block. Then each
block, from the top, runs the backward passes of all the micro-batches. Its gradients are then
complete, and are used and freed, or wait for the global norm.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from minimoment.core.dtypes import ITEM_BYTES
from minimoment.tools.plan.engines.base import EngineSimulator
from minimoment.tools.plan.engines.fsdp import FsdpSimulator
from minimoment.tools.plan.engines.replicas import ReplicaSimulator
from minimoment.tools.plan.overhead import on_all_hosts
from minimoment.tools.plan.timeline import TEMPORARY_GRADIENTS
from minimoment.tools.plan.tracing.meta_model import Weight
from minimoment.tools.plan.tracing.recorder import Event
from minimoment.torch.layerwise.free_memory import USABLE

#: The hidden states that can be on the bus during a pass of the step: the next pass's input and
#: gradient, and the gradient that the previous pass gave. A shorter window has fewer to send.
_MOST_IN_TRANSIT = 3


@dataclass
class _Stage:
    """One micro-batch's backward pass through one block. The lowest also has the embedding's.

    Attributes:
        release: The release of its checkpointed inputs, which a first of two passes keeps.
        complete: The weights that get no gradient after this stage.
    """

    block: str
    events: list[Event] = field(default_factory=list)
    release: list[Event] = field(default_factory=list)
    complete: list[Weight] = field(default_factory=list)


class _Window(EngineSimulator):
    """Replaces the order of an engine's step. The engine's own class loads the model."""

    def train_step(self) -> None:
        job, device = self.job, self.device_timeline
        #: The weights whose gradient is on the device. A new one is added to it.
        self._summed: set[Weight] = set()
        #: The finished gradients that wait for the norm.
        self._waiting: set[Weight] = set()
        #: The weights whose gradients wait in memory that `begin_step` has taken.
        self._has_own_buffer: set[Weight] = set()
        self._in_transit = 0
        self._hidden_bytes = max((e.size for e in self.trace.events if e.kind == "host"), default=0)
        down_to_top_block, stages = self._split_trace()
        self._replay_window(down_to_top_block, whole_pass=True)

        device.section = "step"
        exact_clip = job.waits_for_norm and job.clip == "exact"
        self.second_pass = exact_clip and not self._host_has_room()
        # A predicted clip takes two passes in its first step only, but a plan is for the fullest.
        two_passes = self.second_pass or (job.waits_for_norm and not exact_clip)
        self.begin_step(all_wait=job.waits_for_norm and not two_passes)
        for last in (False, True) if two_passes else (True,):
            for stage in stages:
                device.begin_phase("backward")
                self.begin_block(stage.block)
                others = job.gradient_accumulation_steps - (stage is stages[-1])
                self._set_in_transit(min(others, _MOST_IN_TRANSIT))
                self._replay_window(stage.events + stage.release if last else stage.events)
                self.end_block(stage.block, [w for w in stage.complete if w not in self._waiting])
                if last:
                    device.begin_phase("step")
                    self.orthogonalise(stage.complete)
                for weight in stage.complete:
                    if two_passes:  # What `loss.backward()` gave is not computed again.
                        self._finish(weight, wait=not last and weight.layer is None)
                    else:
                        self._finish(weight, wait=job.waits_for_norm)
            self.end_blocks()
            self._set_in_transit(0)
        self.host_timeline.free_all("gradients")

    def _host_has_room(self) -> bool:
        """Whether all the gradients may wait there, by the rule of a real run."""
        job = self.job
        if job.device == "cpu":
            return False
        if job.host_memory is None:
            return True
        free = job.host_memory - on_all_hosts(job, self.host_timeline.total)
        return job.gpus * sum(map(self.reduced_bytes, self.trainable.values())) <= USABLE * free

    def _split_trace(self) -> tuple[list[Event], list[_Stage]]:
        before_stages: list[Event] = []
        stages: list[_Stage] = []
        events = before_stages
        last_stage: dict[str, int] = {}
        for event in self.trace.events:
            if event.kind == "block":
                stages.append(_Stage(event.name))
                events = stages[-1].events
            elif event.kind == "release":
                events = stages[-1].release
            else:
                events.append(event)
            if event.kind == "gradient":
                last_stage[event.name] = max(len(stages) - 1, 0)
        stages = stages or [_Stage("")]  # No block has a backward pass.
        for weight in self.trainable.values():
            if weight.name not in last_stage:
                stages[-1].events += self.untraced_gradient(weight)
            index = -1 if self.completes_last(weight) else last_stage.get(weight.name, -1)
            stages[index].complete.append(weight)
        return before_stages, stages

    def _replay_window(self, events: Sequence[Event], *, whole_pass: bool = False) -> None:
        """Replay the events for each micro-batch.

        After the first, each adds the same to the memory. So the peak is in the first, the second
        or the last, and those in between are written as their net effect.
        """
        count = self.job.gradient_accumulation_steps
        for index in range(min(count, 3)):
            if index == 2:
                self._record_net_effect(events, times=count - 3)
            self.first_pass = index == 0
            self.new_gradient_category = "gradients" if self.first_pass else TEMPORARY_GRADIENTS
            if whole_pass:
                self.device_timeline.begin_phase("forward")
                self._set_in_transit(1)  # The last that was sent.
                self.begin_micro_batch()
            self.replay(events)
            if whole_pass:
                self.end_micro_batch()

    def _record_net_effect(self, events: Sequence[Event], *, times: int) -> None:
        for kind, timeline in (("memory", self.device_timeline), ("host", self.host_timeline)):
            net = Counter[str]()
            for event in events:
                if event.kind == kind and event.name != "gradients":
                    net[event.name] += event.size
            for category, size in sorted(net.items(), key=lambda item: item[1]):
                timeline.record(category, times * size)

    def gradient_ready(self, weight: Weight, size: int) -> None:
        if weight in self._summed or weight in self._waiting:
            self.device_timeline.free(self.new_gradient_category, size)
        else:
            self._summed.add(weight)
            self.first_gradient(weight, size)

    def _finish(self, weight: Weight, *, wait: bool) -> None:
        """Free a complete gradient, or have it wait for the norm."""
        size, home = self.reduced_bytes(weight), self.home_of(weight)
        waits_in = home if self.job.device == "cpu" else self.host_timeline
        if weight in self._waiting:
            self._waiting.remove(weight)
            waits_in.free("gradients", size)
            home.allocate_briefly("gradients", size)
            return
        self._summed.remove(weight)
        self.free_gradient(weight)
        if wait:
            self._waiting.add(weight)
            if weight not in self._has_own_buffer:
                waits_in.allocate("gradients", size)

    def _set_in_transit(self, count: int) -> None:
        """Have this many hidden states on the device only because they are being copied."""
        sign = 1 if count > self._in_transit else -1
        for _ in range(abs(count - self._in_transit)):
            self.device_timeline.record("buffers", sign * self._hidden_bytes)
        self._in_transit = count

    # The hooks that an engine overrides.

    def begin_micro_batch(self) -> None:
        """A forward pass begins."""

    def end_micro_batch(self) -> None:
        """Its `loss.backward()` has returned."""

    def begin_step(self, *, all_wait: bool) -> None:
        """`optimizer.step()` begins. With `all_wait`, it keeps every gradient until the norm."""

    def begin_block(self, block: str) -> None:
        """A block's backward passes begin."""

    def first_gradient(self, weight: Weight, size: int) -> None:
        """A weight has got the gradient to which later ones are added."""

    def end_block(self, block: str, complete: Sequence[Weight]) -> None:
        """Reduce the gradients that are complete."""

    def free_gradient(self, weight: Weight) -> None:
        """A complete gradient has been used, or sent to wait."""
        self.home_of(weight).free("gradients", self.reduced_bytes(weight))

    def end_blocks(self) -> None:
        """A pass through all the blocks has ended."""

    def completes_last(self, weight: Weight) -> bool:
        """Whether the engine keeps this weight's gradient until the lowest block has run."""
        return False

    def reduced_bytes(self, weight: Weight) -> int:
        """What this rank keeps of a complete gradient."""
        return weight.numel * ITEM_BYTES[weight.dtype]


class LayerwiseReplicaSimulator(_Window, ReplicaSimulator):
    """One process, or a rank of DDP."""

    def end_block(self, block: str, complete: Sequence[Weight]) -> None:
        if self.job.engine == "ddp":
            buckets = Counter[object]()
            for weight in complete:
                key = weight.name if weight.layer is None else weight.layer
                buckets[key] += self.reduced_bytes(weight)
            for size in buckets.values():  # Each is all-reduced through a flat copy.
                self.device_timeline.allocate_briefly("buffers", size)


class LayerwiseFsdpSimulator(_Window, FsdpSimulator):
    """A rank of FSDP2. Gradients are summed unsharded, and each unit is reduced once."""

    def begin_micro_batch(self) -> None:
        self.last_pass = False
        self.begin_pass()

    def end_micro_batch(self) -> None:
        self.end_pass()

    def pre_backward(self, module: str) -> None:
        if self.device_timeline.section == "passes":  # In the step, nothing is prefetched.
            super().pre_backward(module)

    def begin_block(self, block: str) -> None:
        for module, unit in self._unit_by_module.items():
            if module == block or module not in self.trace.layers:
                self._unshard(unit, forward=False)

    def first_gradient(self, weight: Weight, size: int) -> None:
        self._unit_by_weight[weight].gradient_bytes += size

    def end_block(self, block: str, complete: Sequence[Weight]) -> None:
        if block in self.trace.layers:
            self._reshard(self._unit_by_module[block])
        self.first_pass = False  # The unsharded gradients are in the category "gradients".
        for unit in dict.fromkeys(self._unit_by_weight[weight] for weight in complete):
            self._reshard(unit)
            self._reduce_scatter(unit)

    def end_blocks(self) -> None:
        self.end_pass()

    def completes_last(self, weight: Weight) -> bool:
        return weight.layer is None

    def reduced_bytes(self, weight: Weight) -> int:
        return self._local_bytes(weight)
