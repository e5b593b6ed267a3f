"""`make_plan`, which predicts the memory of one training job, and its result, `MemoryPlan`.

`cli/plan.py` calls it for the user's job, and `changes` and `difference` call it for variants.
"""

from dataclasses import dataclass, field
from functools import cached_property

from minimoment.tools.plan.bus import BusTraffic, bus_traffic
from minimoment.tools.plan.engines import simulate
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.notes import OnlyAdds, explanatory_notes, not_modelled
from minimoment.tools.plan.overhead import (
    Overhead,
    all_overhead,
    fixed_overhead,
    on_all_hosts,
    total_size,
)
from minimoment.tools.plan.timeline import MemoryTimeline, Phase
from minimoment.tools.plan.tracing.meta_model import unsplit_weights
from minimoment.tools.plan.tracing.trace import trace_pass
from minimoment.tools.plan.validation import check_job
from minimoment.tools.runconfig import NotUnderstood

OPTIMIZER_CATEGORIES = ("optimizer_state", "optimizer_temporaries")


def make_plan(job: TrainingJob) -> "MemoryPlan":
    """Predict the memory of the job's fullest device.

    Raises:
        InputError: If the job could not run, or if the planner cannot count it.
    """
    check_job(job)

    # Record what one forward and backward pass of the model allocates.
    trace = (job.live.trace if job.live else trace_pass)(job.pass_spec)

    # Replay that pass inside a whole training step of the job's engine and optimizer.
    simulator = simulate(job, trace)
    device, host = simulator.device_timeline, simulator.host_timeline

    # Read the figures off the timelines. `MemoryPlan.needed` adds the overhead to the peak, and
    # `MemoryPlan.fits` compares that sum with the GPU.
    weights = unsplit_weights(job.pass_spec) if job.tensor_parallel > 1 else trace.weights
    return MemoryPlan(
        job=job,
        architecture=trace.architecture,
        parameters=sum(weight.numel for weight in weights),
        trainable_parameters=sum(weight.numel for weight in weights if weight.trainable),
        largest=device.largest,
        at_peak=device.at_peak,
        peak=device.peak,
        peak_phase=device.peak_phase,
        phases=device.phases,
        between_steps=simulator.between_steps,
        host=dict.fromkeys(device.largest, 0) | host.largest,
        host_peak=host.peak,
        second_pass=simulator.second_pass,
        bus=bus_traffic(job, trace, second_pass=simulator.second_pass),
        notes=tuple(explanatory_notes(job, trace, second_pass=simulator.second_pass)),
        not_understood=(*job.not_understood, *not_modelled(job, trace)),
        timeline=device,
    )


@dataclass(frozen=True)
class MemoryPlan:
    """The predicted memory of the fullest device, in bytes.

    Attributes:
        largest: The maximum of each category, such as "weights". The maxima are reached at
            different times, so they do not add up to the peak.
        at_peak: The size of each category at the moment of the peak. These add up to the peak.
        peak: The largest total of tensors. It does not include the overhead.
        peak_phase: The phase in which the peak occurs.
        phases: The peak of each phase.
        between_steps: The tensors that stay allocated from one step to the next.
        host: The tensors that the device's process keeps on the host: each category's maximum.
        host_peak: The largest total of those.
        second_pass: Whether every step of `layerwise` takes a pass just for the global norm.
        bus: What our offload copies to the GPU and back. None for any other run.
        not_understood: The parts of the set-up that the config reader could not interpret, and
            the parts of the run that the planner does not model.
    """

    job: TrainingJob
    architecture: str
    parameters: int
    trainable_parameters: int
    largest: dict[str, int]
    at_peak: dict[str, int]
    peak: int
    peak_phase: Phase
    phases: dict[Phase, int]
    between_steps: int
    host: dict[str, int]
    host_peak: int
    second_pass: bool
    bus: BusTraffic | None
    notes: tuple[str, ...]
    not_understood: tuple[NotUnderstood, ...]
    timeline: MemoryTimeline = field(repr=False, compare=False)

    @cached_property
    def overhead(self) -> dict[str, Overhead]:
        """The GPU memory that is not tensors. It is lazy, since it replays the allocator."""
        return all_overhead(self.job, self.timeline)

    @property
    def needed(self) -> int:
        """The size of the smallest GPU that the run fits on."""
        return self.peak + total_size(self.overhead)

    @property
    def host_needed(self) -> int:
        """The host memory of all the processes together. 0 if they keep no tensor there."""
        tensors = self.host_peak + (self.peak if self.job.device == "cpu" else 0)
        return on_all_hosts(self.job, tensors) if tensors else 0

    @property
    def fits_host(self) -> bool | None:
        """None if the host's size is unknown."""
        host_memory = self.job.host_memory
        return None if host_memory is None else self.host_needed <= host_memory

    @property
    def fits_as_understood(self) -> bool | None:
        """Whether the run fits, ignoring `not_understood`. None if the device's size is unknown."""
        if self.fits_host is False:
            return False
        if self.job.device == "cpu" and self.job.gpu_memory is None:
            return self.fits_host
        return self.fits_gpu

    @property
    def fits_gpu(self) -> bool | None:
        """None if the GPU's size is unknown."""
        gpu_memory = self.job.gpu_memory
        if gpu_memory is None:
            return None
        return not self.tensors_exceed_gpu and self.needed <= gpu_memory

    @property
    def tensors_exceed_gpu(self) -> bool:
        """Whether no allocator could make the run fit. This takes no replay of one."""
        gpu_memory = self.job.gpu_memory
        least = self.peak + total_size(fixed_overhead(self.job))
        return gpu_memory is not None and least > gpu_memory

    @property
    def fits(self) -> bool | None:
        """The verdict. None if the GPU's size is unknown, or `not_understood` could overturn it."""
        doubts = [entry for entry in self.not_understood if entry.could_change_memory]
        if not doubts:
            return self.fits_as_understood
        # A setting that can only save memory cannot overturn a yes.
        if all(entry.only_saves for entry in doubts) and self.fits_as_understood:
            return True
        if all(isinstance(entry, OnlyAdds) for entry in doubts) and not self.fits_as_understood:
            return self.fits_as_understood
        return None

    @property
    def optimizer_share(self) -> float:
        """The fraction of the peak that the optimizer's state and temporaries take."""
        return sum(self.at_peak[category] for category in OPTIMIZER_CATEGORIES) / self.peak
