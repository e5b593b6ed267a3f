"""What a job would take with other flags: the changes that save memory, and other optimizers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from minimoment.core.algorithms import NAMES, OUR_NAMES
from minimoment.core.errors import InputError
from minimoment.tools.plan.job import TrainingJob, job_of
from minimoment.tools.plan.options import (
    SMALLEST,
    Level,
    Option,
    for_the_card,
    options_for,
    smaller_batches,
)
from minimoment.tools.plan.planner import MemoryPlan, make_plan
from minimoment.tools.runconfig import Setup
from minimoment.tools.runconfig.backward import find_obstacle, sixteen_bit_flags
from minimoment.tools.runconfig.config_edits import can_spell
from minimoment.tools.runconfig.hardware import lacks

_IN_BACKWARD = (
    "--optim adamw_factored --optim_args step_in_backward=true,momentum=false,master_bits=20"
)
_OUR_NAMES = {"--per_device_train_batch_size": "batch_size", "--use_liger_kernel": "chunked_loss"}
#: A change that saves less than this part of the memory is not worth naming.
_NOTABLE = 0.005
#: The host memory that an 8-GPU server of 2 TiB has for each. More is listed, but not advised.
_HOST = 256 * 2**30


class Change(NamedTuple):
    """Flags to add to a set-up, and the plan that they lead to. `saves` is of the peak."""

    flags: str
    options: tuple[Option, ...]
    saves: int
    plan: MemoryPlan

    @property
    def cost(self) -> str:
        return "; ".join(dict.fromkeys(option.cost for option in self.options if option.cost))


class Changes:
    """The changes to one set-up. Each holds what the card needs, and none is planned twice.

    Args:
        can_run: Whether a changed set-up is fit to be advised.

    Attributes:
        wanted: Whether the run must change. If not, only `full_training` offers anything.
    """

    def __init__(
        self, setup: Setup, plan: MemoryPlan, can_run: Callable[[Setup], bool] = lambda _: True
    ) -> None:
        self._setup, self._base, self._can_run = setup, plan, can_run
        self._plans = {plan.job: plan}
        self.wanted = plan.fits_as_read is False or bool(lacks(plan.job))

    def ranked(self) -> list[Change]:
        """Each change that saves memory by itself, the largest saving first."""
        if not self.wanted or _fits(self._start):
            return []
        start = self._start.plan
        tried = (self._try([option]) for option in self._options(start.job))
        notable = (change for change in tried if change and _helps(change, start))
        return sorted(notable, key=lambda change: -change.saves)

    @cached_property
    def mildest(self) -> Change | None:
        """The change, or the few together, that fit and ask least. None if nothing does."""
        if not self.wanted:
            return None
        best = self._start
        options = self._options(best.plan.job)
        for level in Level:
            if _fits(best):
                break
            if level == Level.ANOTHER_ALGORITHM and self.small_steps:
                return self.small_steps
            new = [option for option in options if option.level == level]
            for alone in (self._try_in_reach([option]) for option in new):
                if alone and _fits(alone):
                    return self._trimmed(alone)
            if level == Level.ADAPTERS:  # They may make all before them needless, or refuse it.
                best = self._start
            # One that saved nothing before may do so once another has moved the peak.
            allowed = [option for option in options if option.level <= level]
            best = self._pile_up(best, [*new, *allowed])
        return self._trimmed(best) if _fits(best) else None

    @cached_property
    def small_steps(self) -> Change | None:
        """Steps in the backward pass with no momentum, and what else they need to fit.

        None if they do not fit, or if something milder does with nothing on the host.
        """
        if not self.wanted:
            return None
        job = self._start.plan.job
        mild = [option for option in self._options(job) if option.level < Level.HOST_MEMORY]
        if job.lora_rank or _fits(self._pile_up(self._start, 2 * mild)):
            return None
        flags = _IN_BACKWARD
        if find_obstacle(replace(job, step_in_backward=True, optim_args=""), job.framework):
            if job.paddle:
                return None
            alone = " --deepspeed None --zero_stage None" if job.engine == "deepspeed" else ""
            sharded = job.gpus > 1 or job.engine == "fsdp"
            flags += " --fsdp_version 2 --zero_stage 3" if sharded else alone
        option = Option(flags, "another algorithm", Level.ANOTHER_ALGORITHM)
        change = self._try([option])
        if change and change.plan.job.trained_dtype == "float32":
            flags += f" {sixteen_bit_flags(change.plan.job, job.framework)}"
            change = self._try([option._replace(flags=flags)])
        if change is None:
            return None
        others = [o for o in self._options(change.plan.job) if o.level < Level.ANOTHER_OPTIMIZER]
        change = self._pile_up(change, 2 * others)
        return self._trimmed(change, keep=1) if _fits(change) else None

    def full_training(self) -> list[Change]:
        """What training all the weights would take, with each of the usual optimizers."""
        full = "--lora_rank 0 --quantization_bit 0 " if self._base.job.lora_rank else ""
        others = ["adamw"] if self._base.job.paddle else ["adamw_torch_fused", "adamw_bnb_8bit"]
        found: dict[tuple[str, str], Change] = {}
        for flags in (*(f"--optim {name}" for name in (*others, *OUR_NAMES)), SMALLEST):
            if change := self._try([Option(full + flags, "", Level.ANOTHER_OPTIMIZER)]):
                job = change.plan.job  # DeepSpeed may put one optimizer in the place of several.
                found.setdefault((job.optim, job.optim_args if job.optim in NAMES else ""), change)
        return list(found.values())

    @cached_property
    def _start(self) -> Change:
        """The job as its card can run it, which every other change builds on."""
        return self._try(()) or Change("", (), 0, self._base)

    def _options(self, job: TrainingJob) -> list[Option]:
        # Accelerate's own section has no key for DeepSpeed's sizes.
        config = self._setup.deepspeed
        return options_for(job, sizes=not (config and config.source == "accelerate"))

    def _adjust(self, options: Sequence[Option]) -> tuple[str, Setup]:
        """The flags for some options, and the set-up with them."""
        flags = self._flags(options)
        changed = self._setup.with_flags(flags.split())
        if adapted := for_the_card(job_of(changed)):  # What it needs depends on what trains.
            flags = self._flags([*options, adapted])
            changed = self._setup.with_flags(flags.split())
        return flags, changed

    def _flags(self, options: Iterable[Option]) -> str:
        """Options as one list of flags, in which the later wins."""
        setup = self._setup
        values: dict[str, str] = {}
        # Our own name for a setting wins over the Trainer's, so it is kept if it was typed.
        typed = {flag: f"--{name}" for flag, name in _OUR_NAMES.items() if name in setup.arguments}
        for option in options:
            words = [typed.get(word, word) for word in option.flags.split()]
            values |= dict(zip(words[::2], words[1::2], strict=True))
            if "--optim" in words and "--optim_args" not in words:  # They were another's.
                values["--optim_args"] = ""
        if values.get("--optim_args") == setup.settings.optim_args == "":
            del values["--optim_args"]
        # A JSON's own optimizer would win over the one that is asked for.
        in_json = setup.deepspeed and "optimizer" in setup.deepspeed.written
        if in_json and values.get("--optim", "adamw_torch_fused") != "adamw_torch_fused":
            values["--deepspeed_optimizer"] = "false"
        return " ".join(f"{flag} {text}" if text else f"{flag}=" for flag, text in values.items())

    def _try(self, options: Sequence[Option]) -> Change | None:
        """None if the options do not go with the set-up, its framework or its card."""
        try:
            flags, changed = self._adjust(options)
            job = job_of(changed)
            if lacks(job) or not self._can_run(changed):
                return None
            if not can_spell(self._setup, self._flags(options).split()):
                return None
            if job not in self._plans:
                self._plans[job] = make_plan(job)
        except InputError:
            return None
        plan = self._plans[job]
        return Change(flags, tuple(options), self._base.peak - plan.peak, plan)

    def _try_in_reach(self, options: Sequence[Option]) -> Change | None:
        change, most = self._try(options), max(_HOST, self._base.host_peak)
        return change if change and change.plan.host_peak <= most else None

    def _pile_up(self, best: Change, options: Iterable[Option]) -> Change:
        """Add to a change each option that helps, until it fits."""
        for option in options:
            if _fits(best):
                break
            if option in best.options:
                continue
            change = self._try_in_reach([*best.options, option])
            if change and (_fits(change) or _helps(change, best.plan)):
                best = change
        return best

    def _trimmed(self, best: Change, keep: int = 0) -> Change:
        """The change without what it can spare of all but its first `keep` options."""
        for spared in sorted(best.options[keep:], key=lambda option: -option.level):
            change = self._try_in_reach([option for option in best.options if option != spared])
            best = change if change and _fits(change) else best
        for smaller, larger in pairwise(smaller_batches(self._base.job)):
            if smaller in best.options:
                change = self._try([larger if o == smaller else o for o in best.options])
                best = change if change and _fits(change) else best
        return best


def _fits(change: Change) -> bool:
    return bool(change.plan.fits_as_read) and not lacks(change.plan.job)


def _helps(change: Change, before: MemoryPlan) -> bool:
    """The allocator's slack moves a little with any change, so most must lower the tensors too."""
    in_slack = change.plan.job.expandable_segments != before.job.expandable_segments
    if in_slack or change.plan.job.vllm_sleeps != before.job.vllm_sleeps:
        return change.plan.needed <= (1 - _NOTABLE) * before.needed
    return change.plan.peak <= (1 - _NOTABLE) * before.peak
