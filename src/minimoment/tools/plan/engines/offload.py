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
from minimoment.torch.layerwise.host_steps import GRADIENT_BUFFERS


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

    def _blocks_in(self, kind: str) -> list[str]:
        names = (event.name for event in self.trace.events if event.kind == kind)
        return [name for name in dict.fromkeys(names) if name in self.trace.block_weights]

    def home_of(self, weight: Weight) -> MemoryTimeline:
        in_block = weight in self.trace.weights_in_blocks
        return self.host_timeline if in_block else self.device_timeline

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

    def begin_step(self, *, all_wait: bool) -> None:
        """The pinned memory for the blocks' gradients is kept from step to step."""
        if self.job.device == "cpu":
            return
        if all_wait:
            self._has_own_buffer = {each for each in self.trace.weights_in_blocks if each.trainable}
            self.host_timeline.allocate("gradients", self.total_bytes(self._has_own_buffer))
        else:
            blocks = self.trace.block_weights.values()
            largest = max(self.total_bytes(w for w in each if w.trainable) for each in blocks)
            self.host_timeline.allocate("buffers", GRADIENT_BUFFERS * largest)

    def begin_block(self, block: str) -> None:
        self._fetch(block, self._next_backward.get(block))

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

    def _free_leaving(self) -> None:
        while self._leaving:
            self.device_timeline.free("gradients", self._leaving.pop())
