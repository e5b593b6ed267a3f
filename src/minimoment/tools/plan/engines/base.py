"""`EngineSimulator`: the order of a training step, with hooks that each engine fills in."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby

from minimoment.core.algorithms import OPTIM_NAMES, OPTIMIZERS
from minimoment.core.dtypes import ITEM_BYTES
from minimoment.core.integers import ceil_div
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.muon_memory import MuonMemory
from minimoment.tools.plan.optimizer_memory import (
    MinimomentMemory,
    SteppedTensor,
    optimizer_memory_for,
)
from minimoment.tools.plan.timeline import MemoryTimeline
from minimoment.tools.plan.tracing.meta_model import Weight
from minimoment.tools.plan.tracing.recorder import Event
from minimoment.tools.plan.tracing.trace import Trace


def total_numel(weights: Iterable[Weight]) -> int:
    return sum(weight.numel for weight in weights)


def parameter_groups(weights: Iterable[Weight]) -> list[list[Weight]]:
    """The Trainer's groups: the weights with weight decay, and then the biases and norms."""
    trainable = [weight for weight in weights if weight.trainable]
    with_decay = [weight for weight in trainable if weight.role.decays]
    without_decay = [weight for weight in trainable if not weight.role.decays]
    return [group for group in (with_decay, without_decay) if group]


class EngineSimulator:
    """Writes one rank's allocations to timelines, from loading the model to the end of a step.

    The step is a steady one: the optimizer's state already exists when its passes begin.

    Attributes:
        device_timeline: The timeline of the GPU, or of the CPU in a run without GPUs.
        host_timeline: The timeline of what is offloaded.
        optimizer_timeline: One of those two: where the optimizer keeps its state and steps.
        groups: The optimizer's parameter groups.
        trainable: The weights in those groups, by name.
        ours_steps_in_backward: Whether a minimoment optimizer steps in each backward pass, so that
            no gradient outlives the pass.
        new_gradient_category: The category in which the backward pass allocates a gradient.
        first_pass: Whether the current micro-batch is the first of the step.
        last_pass: Whether the current micro-batch is the last of the step.
        second_pass: Whether every step of `layerwise` takes a pass just for the global norm.
        between_steps: The device's bytes after the step.
    """

    def __init__(self, job: TrainingJob, trace: Trace) -> None:
        self.job = job
        self.trace = trace
        self.device_timeline = MemoryTimeline()
        self.host_timeline = MemoryTimeline()
        self.offloads_optimizer = job.offload_optimizer != "none"
        self.optimizer_timeline = (
            self.host_timeline if self.offloads_optimizer else self.device_timeline
        )
        self.optimizer = optimizer_memory_for(job)
        uses_muon = job.optim in OPTIM_NAMES and OPTIMIZERS[OPTIM_NAMES[job.optim]].muon
        self.muon = MuonMemory(job) if uses_muon else None
        self.groups = parameter_groups(trace.weights)
        self.trainable = {weight.name: weight for weight in trace.weights if weight.trainable}
        is_minimoment = isinstance(self.optimizer, MinimomentMemory)
        self.ours_steps_in_backward = job.step_in_backward and is_minimoment
        self.new_gradient_category = "buffers"
        self.first_pass = True
        self.last_pass = True
        self.second_pass = False
        self.between_steps = 0

    def run(self) -> None:
        """Load the models, replay the micro-batches of one step, and step the optimizer."""
        self._load_other_models()
        self.load()
        # Copies that exist only during loading count towards that phase, not their category.
        self.device_timeline.reset_largest()

        self.device_timeline.section = "passes"
        self.train_step()
        self.between_steps = self.device_timeline.total

    def train_step(self) -> None:
        # A third micro-batch allocates the same as the second.
        passes = 1 if self.ours_steps_in_backward else min(self.job.gradient_accumulation_steps, 2)
        for index in range(passes):
            self.first_pass = index == 0
            self.last_pass = index == passes - 1
            self._replay_pass()

        self.device_timeline.begin_phase("step")
        self.device_timeline.section = "step"
        if not self.ours_steps_in_backward:
            self.step()

    def _load_other_models(self) -> None:
        job, trace = self.job, self.trace
        for model in trace.other_models:
            for weight in model.weights:
                size = self.weight_bytes(weight, weight.dtype)
                if model.is_reference:
                    self._load_reference_weight(size, in_block=weight.layer is not None)
                else:
                    self.device_timeline.allocate("reference_model", size)
        if job.reference_model and not job.live:
            for weight in trace.weights:
                if not (job.lora_rank and weight.trainable):  # It has no adapters.
                    size = self.weight_bytes(weight, job.dtype)
                    self._load_reference_weight(size, in_block=weight in trace.weights_in_blocks)

    def _load_reference_weight(self, size: int, *, in_block: bool) -> None:
        if self.job.offload:  # It is never sharded, and its blocks visit the GPU.
            on_host = in_block
        else:
            size, on_host = self.shard_bytes(size), self.job.offload_param != "none"
        timeline = self.host_timeline if on_host else self.device_timeline
        timeline.allocate("reference_model", size)

    def _replay_pass(self) -> None:
        self.device_timeline.begin_phase("forward")
        self.begin_pass()
        self.replay(self.trace.events)
        traced = {event.name for event in self.trace.events if event.kind == "gradient"}
        for name, weight in self.trainable.items():
            if name not in traced:
                self.replay(self.untraced_gradient(weight))
        self.end_pass()

    def untraced_gradient(self, weight: Weight) -> list[Event]:
        """The trace is of text alone. In a real run, a vision tower gets gradients too."""
        size = weight.numel * ITEM_BYTES[weight.dtype]
        return [Event("memory", "gradients", size), Event("gradient", weight.name, size)]

    def replay(self, traced: Iterable[Event]) -> None:
        """Write these allocations to the timelines, and call the engine's hooks between them."""
        device = self.device_timeline
        auxiliary_weights = 0
        events = iter(traced)
        for kind, name, size, block_id in events:
            if kind == "memory":
                category = self.new_gradient_category if name == "gradients" else name
                device.record(category, size, block_id)
            elif kind == "host":
                self.host_timeline.record(name, size)
            elif kind == "pre_forward":
                self.pre_forward(name)
            elif kind == "post_forward":
                self.post_forward(name)
            elif kind == "pre_backward":
                self.pre_backward(name)
            elif kind == "gradient":
                self.gradient_ready(self.trainable[name], size)
            elif kind == "generate" and not self.first_pass:
                _skip_auxiliary_forward(events)  # The first pass generated for the whole step.
            elif kind in ("generate", "reference"):
                generating = kind == "generate"
                device.begin_phase("generate" if generating else "forward")
                auxiliary_weights = self.gathered_for_auxiliary_forward(generating=generating)
                device.allocate("buffers", auxiliary_weights)
            elif kind in ("forward", "backward"):  # Any auxiliary forward pass has ended.
                device.free("buffers", auxiliary_weights)
                auxiliary_weights = 0
                device.begin_phase(kind)

    # The hooks that an engine overrides.

    def load(self) -> None:
        """Allocate the weights, and then the optimizer's state."""
        raise NotImplementedError

    def begin_pass(self) -> None:
        """A micro-batch begins."""

    def pre_forward(self, module: str) -> None:
        """A module's forward pass begins. The whole model has the empty name."""

    def post_forward(self, module: str) -> None:
        """A module's forward pass ends."""

    def pre_backward(self, module: str) -> None:
        """The backward pass reaches a module."""

    def gradient_ready(self, weight: Weight, size: int) -> None:
        """A weight's gradient is complete. It has been allocated in `new_gradient_category`."""
        raise NotImplementedError

    def end_pass(self) -> None:
        """A backward pass has ended."""

    def step(self) -> None:
        """Step the optimizer, and free the gradients."""
        raise NotImplementedError

    def home_of(self, weight: Weight) -> MemoryTimeline:
        """Where the optimizer keeps this weight's state and steps it."""
        return self.optimizer_timeline

    def shard_bytes(self, size: int) -> int:
        """The bytes that one rank keeps of a weight of `size` bytes."""
        return size

    def gathered_for_auxiliary_forward(self, *, generating: bool) -> int:
        """The bytes of gathered weights while the model generates, or its reference runs."""
        return 0

    # Helpers for the engines.

    def storage_dtype(self, weight: Weight) -> str:
        if self.job.mixes_dtypes:
            return weight.dtype
        return self.job.trained_dtype if weight.trainable else self.job.dtype

    def weight_bytes(self, weight: Weight, dtype: str | None = None) -> int:
        """The bytes of an unsharded weight. A quantised one has bitsandbytes' layout."""
        if not weight.quantized:
            return weight.numel * ITEM_BYTES[dtype or self.storage_dtype(weight)]
        if self.job.quantization_bit == 8:
            return weight.numel + 4 * weight.role.shape[0]
        blocks = ceil_div(weight.numel, 64)
        scales = blocks + 4 * ceil_div(blocks, 256) if self.job.double_quantization else 4 * blocks
        return ceil_div(weight.numel, 2) + scales

    def total_bytes(self, weights: Iterable[Weight]) -> int:
        return sum(self.weight_bytes(weight) for weight in weights)

    def two_largest_blocks(self) -> int:
        """The bytes of the copies that our offload has on the GPU in a forward pass."""
        return sum(sorted(map(self.total_bytes, self.trace.block_weights.values()))[-2:])

    def allocate_optimizer_state(self, groups: Iterable[Sequence[SteppedTensor]]) -> None:
        """Allocate what the optimizer creates in its first step and then keeps."""
        # A real run creates it in a step, so it must not count towards the peak of loading.
        self.device_timeline.phase = "step"
        self.device_timeline.section = "state"
        timeline = self.optimizer_timeline
        in_buckets = self.ours_steps_in_backward or self.job.layerwise
        timeline.allocate("optimizer_state", self.optimizer.shared_state_bytes)
        for group in groups:
            for tensor in group:
                home = self.home_of(tensor.weights[0])
                home.allocate("optimizer_state", *self.optimizer.state(tensor))
                home.allocate("master_weights", self.optimizer.remainders(tensor))
            for home in (self.device_timeline, self.host_timeline) if in_buckets else ():
                if at_home := [each for each in group if self.home_of(each.weights[0]) is home]:
                    self._allocate_kernel_memory(at_home, home)
        if self.muon:
            weights = list(chain.from_iterable(self.groups))
            stepped_together = [weights]
            if in_buckets:  # About one layer's matrices step together.
                stepped_together = [list(run) for _, run in groupby(weights, lambda w: w.layer)]
            timeline.allocate("buffers", max(self.muon.scratch(run) for run in stepped_together))

    def _allocate_kernel_memory(self, group: Sequence[SteppedTensor], home: MemoryTimeline) -> None:
        """Each bucket of weights has its own kernels, whose memory is never freed."""
        assert isinstance(self.optimizer, MinimomentMemory)
        home.allocate("optimizer_temporaries", *self.optimizer.temporaries(group))
        if self.job.device == "gpu" and home is self.device_timeline:
            home.allocate("optimizer_temporaries", self.optimizer.kernel_scratch(group))

    def step_group(self, group: Sequence[SteppedTensor]) -> None:
        """Allocate and free the temporaries of one parameter group's update."""
        temporaries = self.optimizer.temporaries(group)
        self.optimizer_timeline.allocate_briefly("optimizer_temporaries", *temporaries)
        self.orthogonalise([weight for tensor in group for weight in tensor.weights])

    def orthogonalise(self, weights: Sequence[Weight]) -> None:
        """Allocate and free Muon's temporaries, if the optimizer is Muon."""
        if self.muon is None:
            return
        # Under offload the GPU still runs Newton-Schulz, on a copy of the scratch buffer.
        copies_scratch = self.offloads_optimizer and self.job.device == "gpu"
        scratch_copy = self.muon.scratch(weights) if copies_scratch else 0
        temporaries = self.muon.temporaries(weights)
        self.device_timeline.allocate_briefly("optimizer_temporaries", scratch_copy, *temporaries)


def _skip_auxiliary_forward(events: Iterator[Event]) -> None:
    for event in events:
        if event.kind == "forward":
            return
