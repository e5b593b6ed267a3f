"""The course of a training step, which every engine fills in."""

from collections.abc import Iterable, Sequence
from itertools import chain, groupby

from minimoment.core.algorithms import NAMES, OPTIMIZERS
from minimoment.core.dtypes import ITEM_BYTES
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.ledger import Ledger
from minimoment.tools.plan.muon import MuonWork
from minimoment.tools.plan.optimizer_memory import MinimomentMemory, SteppedTensor, optimizer_of
from minimoment.tools.plan.skeleton import Weight
from minimoment.tools.plan.trace import Trace


def share(count: int, ranks: int) -> int:
    """The largest of `ranks` nearly equal parts."""
    return -(-count // ranks)


def parameter_groups(weights: Iterable[Weight]) -> list[list[Weight]]:
    """The Trainer's groups: what decays, then biases and norms."""
    trained = [weight for weight in weights if weight.trains]
    groups = ([w for w in trained if w.role.decays == decays] for decays in (True, False))
    return [group for group in groups if group]


class EngineSimulator:
    """One rank's memory, from loading the model to the end of a step after the first.

    Attributes:
        home: Where the optimizer lives: the device or, under offload, the host.
        arriving: The line on which the backward pass allocates a gradient.
        first: Whether this is the first micro-batch of the step.
        last: Whether it is the last.
    """

    def __init__(self, job: TrainingJob, trace: Trace) -> None:
        self.job, self.trace = job, trace
        self.device, self.host = Ledger(), Ledger()
        self.offloads = job.offload_optimizer != "none"
        self.home = self.host if self.offloads else self.device
        self.optimizer = optimizer_of(job)
        ours = OPTIMIZERS.get(NAMES.get(job.optim, ""))
        self._muon = MuonWork(job) if ours and ours.muon else None
        self.groups = parameter_groups(trace.weights)
        #: Whether our optimizer steps in the backward pass, so that no gradient outlives one.
        self.small_steps = job.step_in_backward and isinstance(self.optimizer, MinimomentMemory)
        self.arriving = "buffers"
        self.first = self.last = True
        self.between_steps = 0

    def load(self) -> None:
        """Put the weights in place, then the optimizer's state."""
        raise NotImplementedError

    def begin_pass(self) -> None:
        """A micro-batch begins."""

    def enter(self, module: str) -> None:
        """A module's forward pass begins."""

    def leave(self, module: str) -> None:
        """A module's forward pass ends."""

    def come_back(self, module: str) -> None:
        """The backward pass reaches a module."""

    def take(self, weight: Weight, size: int) -> None:
        """A gradient is complete. It lies on the line `arriving`."""
        raise NotImplementedError

    def end_pass(self) -> None:
        """A backward pass has ended."""

    def step(self) -> None:
        raise NotImplementedError

    def shard_size(self, size: int) -> int:
        """What a rank keeps of a weight."""
        return size

    def gathered_aside(self, generating: bool) -> int:
        """The whole weights that exist while the model generates, or while its reference runs."""
        return 0

    def run(self) -> None:
        if self.job.reference_model:
            base = (w for w in self.trace.weights if not (self.job.lora_rank and w.trains))
            home = self.device if self.job.offload_param == "none" else self.host
            sizes = (self.shard_size(self.size(weight, self.job.dtype)) for weight in base)
            home.add_each("reference_model", sizes)
        self.load()
        self.device.forget_largest()
        self.device.stage = "passes"
        passes = min(self.job.gradient_accumulation_steps, 2)  # A third is like the second.
        passes = 1 if self.small_steps else passes
        for index in range(passes):
            self.first, self.last = index == 0, index == passes - 1
            self._replay()
        self.device.begin("step")
        self.device.stage = "step"
        if not self.small_steps:
            self.step()
        self.between_steps = self.device.total

    def _replay(self) -> None:
        waiting = {weight.name: weight for weight in self.trace.weights if weight.trains}
        weights, add = dict(waiting), self.device.add
        self.device.begin("forward")
        self.begin_pass()
        events, aside = iter(self.trace.events), 0
        for kind, name, size, block in events:
            if kind == "memory":
                add(self.arriving if name == "gradients" else name, size, block)
            elif kind == "enter":
                self.enter(name)
            elif kind == "leave":
                self.leave(name)
            elif kind == "return":
                self.come_back(name)
            elif kind == "gradient":
                waiting.pop(name, None)
                self.take(weights[name], size)
            elif kind == "generate" and not self.first:  # It was done for the whole step.
                next(event for event in events if event.kind == "forward")
            elif kind in ("generate", "reference"):
                self.device.begin("generate" if kind == "generate" else "forward")
                add("buffers", aside := self.gathered_aside(kind == "generate"))
            else:
                add("buffers", -aside)
                self.device.begin(kind)
                aside = 0
        for weight in waiting.values():  # What text does not reach, such as a vision tower.
            add(self.arriving, size := weight.numel * ITEM_BYTES[weight.dtype])
            self.take(weight, size)
        self.end_pass()

    def dtype(self, weight: Weight) -> str:
        """How a weight is stored."""
        if self.job.fp32_embeddings:
            return weight.dtype
        return self.job.trained_dtype if weight.trains else self.job.dtype

    def size(self, weight: Weight, dtype: str | None = None) -> int:
        """The bytes of a whole weight. A quantised one has bitsandbytes' layout."""
        if not weight.quantized:
            return weight.numel * ITEM_BYTES[dtype or self.dtype(weight)]
        if self.job.quantization_bit == 8:
            return weight.numel + 4 * weight.role.shape[0]
        blocks = share(weight.numel, 64)
        scales = blocks + 4 * share(blocks, 256) if self.job.double_quantization else 4 * blocks
        return share(weight.numel, 2) + scales

    def whole_size(self) -> int:
        return sum(map(self.size, self.trace.weights))

    def keep_state(self, groups: Iterable[Sequence[SteppedTensor]]) -> None:
        """Add the optimizer's state, which appears in the first step and stays."""
        self.device.phase, self.device.stage = "step", "state"
        self.home.add("optimizer_state", self.optimizer.table_bytes)
        for group in groups:
            for held in group:
                self.home.add_each("optimizer_state", self.optimizer.state(held))
                self.home.add("master_weights", self.optimizer.remainders(held))
            if self.small_steps:
                self._keep_kernels(group)
        if self._muon:
            # In the backward pass, about a layer's matrices step together.
            parts = groupby(chain(*self.groups), lambda weight: self.small_steps and weight.layer)
            self.home.add("buffers", max(self._muon.scratch(part) for _, part in parts))

    def _keep_kernels(self, group: Sequence[SteppedTensor]) -> None:
        """Each bucket has kernels of its own, whose memory stays through all passes."""
        assert isinstance(self.optimizer, MinimomentMemory)
        self.home.add_each("optimizer_temporaries", self.optimizer.temporaries(group))
        if self.job.device == "gpu" and not self.offloads:
            self.home.add("optimizer_temporaries", self.optimizer.scratch(group))

    def update(self, group: Sequence[SteppedTensor]) -> None:
        self.home.spike("optimizer_temporaries", *self.optimizer.temporaries(group))
        self.orthogonalise([weight for held in group for weight in held.weights])

    def orthogonalise(self, weights: Sequence[Weight]) -> None:
        """Muon's work. The GPU does it also under offload, on a copy of its scratch."""
        if muon := self._muon:
            moved = muon.scratch(weights) if self.offloads and self.job.device == "gpu" else 0
            self.device.spike("optimizer_temporaries", moved, *muon.temporaries(weights))
