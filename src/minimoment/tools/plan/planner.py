"""The plan of one job."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from minimoment.tools.plan import remarks
from minimoment.tools.plan.engines import simulate
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.ledger import Ledger, Phase
from minimoment.tools.plan.refusals import check_job
from minimoment.tools.plan.room import Allowance, fixed_room, room_for
from minimoment.tools.plan.skeleton import build_skeleton
from minimoment.tools.plan.trace import trace_pass
from minimoment.tools.runconfig import NotUnderstood

OPTIMIZER_LINES = ("optimizer_state", "optimizer_temporaries")


@dataclass(frozen=True)
class MemoryPlan:
    """The tensor memory of the fullest device, in bytes.

    Attributes:
        lines: Each line at its own largest. They do not all reach that at once.
        at_peak: The lines at the moment of the peak, which they add up to.
        phases: The peak of each phase.
        host: What the device's process keeps in host memory under offload, by line.
        not_understood: What the set-up's reader could not account for, and what a plan cannot.
    """

    job: TrainingJob
    architecture: str
    parameters: int
    trainable_parameters: int
    lines: dict[str, int]
    at_peak: dict[str, int]
    peak: int
    phase: Phase
    phases: dict[Phase, int]
    between_steps: int
    host: dict[str, int]
    host_peak: int
    notes: tuple[str, ...]
    not_understood: tuple[NotUnderstood, ...]
    ledger: Ledger = field(repr=False, compare=False)

    @cached_property
    def room(self) -> dict[str, Allowance]:
        """What the GPU holds beside the tensors, which the verdict leaves room for."""
        return room_for(self.job, self.ledger)

    @property
    def needed(self) -> int:
        """The smallest GPU that the run fits on."""
        return self.peak + sum(allowance.size for allowance in self.room.values())

    @property
    def fits_as_read(self) -> bool | None:
        """The verdict if all that was not understood leaves memory alone."""
        if (memory := self.job.gpu_memory) is None:
            return None
        least = self.peak + sum(allowance.size for allowance in fixed_room(self.job).values())
        return least <= memory and self.needed <= memory  # The first spares most replays.

    @property
    def fits(self) -> bool | None:
        """None without a GPU's size, and while something unknown could overturn the verdict."""
        unknown = [each for each in self.not_understood if each.could_change_memory]
        if all(each.only_saves for each in unknown) and self.fits_as_read:
            return True
        return None if unknown else self.fits_as_read

    @property
    def optimizer_share(self) -> float:
        """The part of the peak that the optimizer's state and temporaries take."""
        return sum(self.at_peak[line] for line in OPTIMIZER_LINES) / self.peak


def make_plan(job: TrainingJob) -> MemoryPlan:
    check_job(job)
    trace = trace_pass(job.one_pass)
    engine = simulate(job, trace)
    weights = trace.weights
    if job.tensor_parallel > 1:
        weights = tuple(build_skeleton(replace(job.one_pass, tensor_parallel=1)).weights())
    return MemoryPlan(
        job=job,
        architecture=trace.architecture,
        parameters=sum(weight.numel for weight in weights),
        trainable_parameters=sum(weight.numel for weight in weights if weight.trains),
        lines=engine.device.largest,
        at_peak=engine.device.at_peak,
        peak=engine.device.peak,
        phase=engine.device.peak_phase,
        phases=engine.device.phases,
        between_steps=engine.between_steps,
        host=dict.fromkeys(engine.device.largest, 0) | engine.host.largest,
        host_peak=engine.host.peak,
        notes=tuple(remarks.notes(job, trace)),
        not_understood=(*job.not_understood, *remarks.not_modelled(job, trace)),
        ledger=engine.device,
    )
