"""`layerwise` with our own offload, in one process. On several GPUs, FSDP2 does the offloading.

The blocks' weights and state are on the host, and all else is on the device. A block is copied to
the device while the one before it runs. Its gradients stay there until the next block's are
complete, since they are being copied meanwhile.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from minimoment.tools.plan.engines.layerwise import LayerwiseReplicaSimulator
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.muon_memory import MuonMemory
from minimoment.tools.plan.timeline import MemoryTimeline
from minimoment.tools.plan.tracing.meta_model import Weight
from minimoment.tools.plan.tracing.recorder import BlockId
from minimoment.tools.plan.tracing.trace import Trace
from minimoment.torch.layerwise.bus import BUFFER_BYTES, BUFFERS_IN_A_LANE
from minimoment.torch.layerwise.host_steps import GRADIENT_BUFFERS

#: The hidden states that can be on the bus during a pass of the step: the next pass's input and
#: gradient, and the gradient that the previous pass gave. A shorter window has fewer to send.
_MOST_IN_TRANSIT = 3
#: One each way for the blocks, and one each way for the hidden states.
_LANES = 4


class OffloadSimulator(LayerwiseReplicaSimulator):
    """A GPU with no memory to spare. The copies on it are in the category "buffers"."""

    def __init__(self, job: TrainingJob, trace: Trace) -> None:
        super().__init__(job, trace)
        self.optimizer_timeline = self.host_timeline
        if self.muon:
            self.muon = MuonMemory(replace(job, device="cpu"))
        #: The block that is fetched while each one runs, in the forward pass and in the step.
        self._next_forward = dict(pairwise(self._blocks_in("pre_forward")))
        self._next_backward = dict(pairwise(self._blocks_in("block")))
        self._on_device: set[str] = set()
        #: The sizes of the complete gradients that are being copied to the host.
        self._leaving: list[int] = []
        self._hidden_bytes = max((e.size for e in trace.events if e.kind == "host"), default=0)
        self._in_transit = 0

    def _blocks_in(self, kind: str) -> list[str]:
        names = (event.name for event in self.trace.events if event.kind == kind)
        return [name for name in dict.fromkeys(names) if name in self.trace.block_weights]

    def home_of(self, weight: Weight) -> MemoryTimeline:
        in_block = weight in self.trace.weights_in_blocks
        return self.host_timeline if in_block else self.device_timeline

    def load(self) -> None:
        super().load()
        if self.job.device == "gpu":
            self.host_timeline.allocate("buffers", _LANES * BUFFERS_IN_A_LANE * BUFFER_BYTES)

    def load_weights(self) -> None:
        for weight in self.trace.weights:
            self.home_of(weight).allocate("weights", self.weight_bytes(weight))

    def orthogonalise(self, weights: Sequence[Weight]) -> None:
        if self.muon:
            temporaries = self.muon.temporaries(weights)
            self.host_timeline.allocate_briefly("optimizer_temporaries", *temporaries)

    # The blocks' visits.

    def pre_forward(self, module: str) -> None:
        self._fetch(module, self._next_forward.get(module))

    def post_forward(self, module: str) -> None:
        self._drop(module)

    def gathered_for_auxiliary_forward(self, *, generating: bool) -> int:
        return self.two_largest_blocks()

    def _fetch(self, block: str, ahead: str | None) -> None:
        for name in (block, ahead) if block in self.trace.block_weights else ():
            if name and name not in self._on_device:
                self._on_device.add(name)
                self._record_copies(name, sign=1)

    def _drop(self, block: str) -> None:
        if block in self._on_device:
            self._on_device.remove(block)
            self._record_copies(block, sign=-1)

    def _record_copies(self, block: str, *, sign: int) -> None:
        for weight in self.trace.block_weights[block]:
            size = sign * self.weight_bytes(weight)
            self.device_timeline.record("buffers", size, BlockId(key=weight))

    # The window.

    def begin_micro_batch(self) -> None:
        self._set_in_transit(1)  # The last that was sent.

    def begin_step(self, *, all_wait: bool) -> None:
        if self.job.device == "gpu" and not all_wait:  # Those that wait get memory of their own.
            blocks = self.trace.block_weights.values()
            largest = max(self.total_bytes(w for w in each if w.trainable) for each in blocks)
            self.host_timeline.allocate("buffers", GRADIENT_BUFFERS * largest)

    def begin_block(self, block: str) -> None:
        ahead = self._next_backward.get(block)
        self._fetch(block, ahead)
        others = self.job.gradient_accumulation_steps - (0 if ahead else 1)
        self._set_in_transit(min(others, _MOST_IN_TRANSIT))

    def end_block(self, block: str, complete: Sequence[Weight]) -> None:
        self._drop(block)
        self._free_leaving()

    def free_gradient(self, weight: Weight) -> None:
        if weight in self.trace.weights_in_blocks:
            self._leaving.append(self.reduced_bytes(weight))
        else:
            super().free_gradient(weight)

    def end_blocks(self) -> None:
        self._free_leaving()
        self._set_in_transit(0)

    def _free_leaving(self) -> None:
        while self._leaving:
            self.device_timeline.free("gradients", self._leaving.pop())

    def _set_in_transit(self, count: int) -> None:
        """Have this many hidden states on the device only because they are being copied."""
        sign = 1 if count > self._in_transit else -1
        for _ in range(abs(count - self._in_transit)):
            self.device_timeline.record("buffers", sign * self._hidden_bytes)
        self._in_transit = count
