"""The ways in which `--fit` may make a run fit. None of them changes what is computed."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.errors import InputError
from minimoment.step.recipes import Recipe, parse_options, parse_recipe
from minimoment.tools.plan.from_trainer.run import LiveRun
from minimoment.tools.plan.from_trainer.subject import Subject
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.planner import MemoryPlan


class Way(NamedTuple):
    """One way to run. `Way()` leaves the run as it is.

    Attributes:
        optim, optim_args: One of our optimizers with its mode, if the way has one.
    """

    checkpointing: bool = False
    optim: str = ""
    optim_args: str = ""

    @property
    def recipe(self) -> Recipe | None:
        return parse_recipe(self.optim, self.optim_args) if self.optim else None

    @property
    def flags(self) -> list[str]:
        """As flags of `minimoment plan`."""
        if self.optim:
            return ["--optim", self.optim, "--optim_args", self.optim_args]
        return ["--gradient_checkpointing", "true"] if self.checkpointing else []


#: Gets a way to read the trainer, and returns the way to run it.
Decide = Callable[[Callable[[], Subject]], Way]


class Choice(NamedTuple):
    """`way` is None if no way is enough. `plan` is then that of the run as it is, like `before`.

    `smallest` is then the plan of the last way that was tried, if there was any.
    """

    way: Way | None
    plan: MemoryPlan
    before: MemoryPlan
    smallest: MemoryPlan | None = None


def choose(run: LiveRun) -> Choice:
    """The first way that fits."""
    before = run.plan()
    if before.fits_as_understood is not False:
        return Choice(Way(), before, before)
    plan = None
    for way in _ways(run, before.job):
        try:
            plan = run.plan(way.flags)
        except InputError:  # The engine or the model does not allow it.
            continue
        if plan.fits_as_understood:
            return Choice(way, plan, before)
    return Choice(None, before, before, plan)


def _ways(run: LiveRun, job: TrainingJob) -> Iterator[Way]:
    """From the fastest to the smallest."""
    if not (job.gradient_checkpointing or job.layerwise) and run.subject.can_checkpoint:
        yield Way(checkpointing=True)
    if run.subject.keeps_optimizer or job.step_in_backward or job.offload:
        return
    modes = [] if job.layerwise else ["layerwise"]
    for mode in [*modes, "offload"] if job.device == "gpu" and run.subject.can_offload else modes:
        for optim, options in _same_optimizer(job):
            pairs = [f"{key}={value}".lower() for key, value in {**options, mode: True}.items()]
            yield Way(optim=optim, optim_args=",".join(pairs))


def _same_optimizer(job: TrainingJob) -> Iterator[tuple[str, dict[str, object]]]:
    """Ours as it is, or our AdamW with at least the precision of torch's.

    torch keeps both moments in the dtype of the weights, and no bits beyond those of the weights.
    """
    if job.optim in OPTIM_NAMES:
        yield (
            job.optim,
            {k: v for k, v in parse_options(job.optim_args).items() if k != "layerwise"},
        )
    elif job.trained_dtype == "bfloat16":
        yield "adamw_16bit_moment", {}
        yield "adamw_16bit_moment", {"master_bits": 16}
    else:
        yield "adamw_16bit_moment", {"moments": "fp32"}
