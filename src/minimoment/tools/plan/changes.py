"""The search for flags that make a job fit. `minimoment plan` runs it after the first plan.

Each attempt adds the flags of some `candidates` to the set-up, and makes a new plan from that.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, product
from typing import NamedTuple

from minimoment.core.algorithms import DROP_IN_NAMES, OPTIM_NAMES
from minimoment.core.errors import InputError
from minimoment.core.integers import ceil_div
from minimoment.tools.plan.candidates import (
    NO_MOMENTUM,
    NO_REMAINDERS,
    SMALLEST_OPTIMIZER,
    Candidate,
    CostLevel,
    candidates_for,
    layerwise_candidates,
    offload_candidates,
    required_by_card,
    smaller_batches,
)
from minimoment.tools.plan.job import TrainingJob, build_job
from minimoment.tools.plan.planner import MemoryPlan, make_plan
from minimoment.tools.runconfig import Setup
from minimoment.tools.runconfig.backward import in_backward_obstacle, sixteen_bit_flags
from minimoment.tools.runconfig.config_edits import has_keys_for
from minimoment.tools.runconfig.hardware import missing_features
from minimoment.torch.layerwise.free_memory import this_machines_memory

#: The optimizer's state under small steps, at each level that offers them.
_SMALL_STEPS = {CostLevel.ANOTHER_ALGORITHM: NO_MOMENTUM, CostLevel.ROUNDING_NOISE: NO_REMAINDERS}
_TO_FSDP2 = " --fsdp_version 2 --zero_stage 3"
#: The Trainer's flags for which minimoment has a name of its own.
_OWN_FLAG_NAMES = {
    "--per_device_train_batch_size": "batch_size",
    "--use_liger_kernel": "chunked_loss",
}
#: A change that saves less than this fraction of the memory is not listed.
_MIN_SAVING = 0.005
#: A set-up does not say how many machines it runs on, so this many GPUs are taken to share one.
_GPUS_PER_HOST = 8


class Change(NamedTuple):
    """Flags to add to a set-up, and the plan that they lead to.

    Attributes:
        flags: The flags of the candidates, and those that the card requires.
        saves: The bytes by which the peak falls.
    """

    flags: str
    candidates: tuple[Candidate, ...]
    saves: int
    plan: MemoryPlan

    @property
    def cost(self) -> str:
        costs = [candidate.cost for candidate in self.candidates if candidate.cost]
        return "; ".join(dict.fromkeys(costs))


class HostLimit(NamedTuple):
    """The host memory that the mildest change had to stay within, and what that ruled out.

    Attributes:
        assumed: A phrase for the user on where that size comes from. None if it was given.
        milder: Without --host_memory, the mildest change for a larger host, if it is another.
        least_needed: If no change is enough, the smallest host on which one that was tried is.
    """

    memory: int
    assumed: str | None
    milder: Change | None = None
    least_needed: int | None = None


class ChangeSearch:
    """Searches for changes to one set-up. Plans are cached, so no job is planned twice.

    Args:
        plan: The plan of the unchanged set-up.
        can_run: Says whether a changed set-up may be advised.
        build: Makes the job of a changed set-up.

    Attributes:
        must_change: Whether the run is too large, or uses a feature that its card lacks. If not,
            only `full_training` returns anything.
    """

    def __init__(
        self,
        setup: Setup,
        plan: MemoryPlan,
        can_run: Callable[[Setup], bool] = lambda _: True,
        build: Callable[[Setup], TrainingJob] = build_job,
    ) -> None:
        self._setup = setup
        self._original = plan
        self._can_run = can_run
        self._build = build
        self._plans = {plan.job: plan}
        self._host = _host_of(plan)
        #: The host that changes are planned for. None is a host of any size.
        self._host_memory = plan.job.host_memory
        # Without the GPU's size, any host would be relieved by moving everything to the GPU.
        has_size = plan.job.gpu_memory is not None or plan.job.device == "cpu"
        is_too_large = has_size and plan.fits_as_understood is False
        self.must_change = is_too_large or bool(missing_features(plan.job))

    def ranked(self) -> list[Change]:
        """Each candidate that saves memory by itself, the largest saving first."""
        if not self.must_change or _fits(self._baseline):
            return []
        baseline = self._baseline.plan
        changes = []
        layerwise, offload = layerwise_candidates(baseline.job), offload_candidates(baseline.job)
        # A new mode with another optimizer too is not one change.
        if not baseline.job.layerwise:
            layerwise = [each for each in layerwise if each.level < CostLevel.HOST_MEMORY]
        if not baseline.job.offload:
            offload = offload[:1]
        for candidate in layerwise + offload + self._candidates(baseline.job):
            change = self._try([candidate])
            if change and change.plan.fits_host is not False and _saves_memory(change, baseline):
                changes.append(change)
        return sorted(changes, key=lambda change: -change.saves)

    @cached_property
    def mildest(self) -> Change | None:
        """The cheapest change that fits, or None if none does. `host_limit` says on which host."""
        return self._within_host._cheapest

    @cached_property
    def host_limit(self) -> HostLimit | None:
        """None if the mildest change takes nothing on the host, and the host ruled nothing out."""
        mildest, milder = self.mildest, self._cheapest
        if milder and mildest and milder.flags == mildest.flags:
            milder = None
        least_needed = self._least_host() if self.must_change and not mildest else None
        if not (milder or least_needed or (mildest and mildest.plan.host_needed)):
            return None
        return self._host._replace(milder=milder, least_needed=least_needed)

    @cached_property
    def _within_host(self) -> "ChangeSearch":
        """This search, or one for the assumed host if this one's change is too large for that."""
        if self._cheapest is None or self._cheapest.plan.host_needed <= self._host.memory:
            return self
        search = ChangeSearch(self._setup, self._original, self._can_run, self._build)
        search._plans, search._host_memory = self._plans, self._host.memory
        return search

    def _least_host(self) -> int | None:
        too_large = [plan for plan in self._plans.values() if plan.host_needed > self._host.memory]
        too_large.sort(key=lambda plan: plan.host_needed)
        enough = (plan for plan in too_large if plan.fits_gpu and not missing_features(plan.job))
        return next((plan.host_needed for plan in enough), None)

    @cached_property
    def _cheapest(self) -> Change | None:
        """The cheapest change that fits the GPU and `_host_memory`.

        The search goes through the cost levels in order. At each, it tries `layerwise`, then our
        offload, then the level's candidates alone, and then combines them greedily with those of
        the earlier levels.
        """
        if not self.must_change:
            return None
        best = self._baseline
        job = best.plan.job
        candidates = self._candidates(job)
        modes = layerwise_candidates(job) + offload_candidates(job)
        for level in CostLevel:
            if _fits(best):
                break
            if change := self._first_mode_that_fits(modes, level):
                return change
            if level in _SMALL_STEPS and (change := self._small_steps(level)):
                return change
            at_level = [candidate for candidate in candidates if candidate.level == level]
            for candidate in at_level:
                alone = self._try_within_host_memory([candidate])
                if alone and _fits(alone):
                    return self._minimise(alone)
            if level == CostLevel.ADAPTERS:
                # Start again, since LoRA may make earlier candidates needless or invalid.
                best = self._baseline
                candidates += layerwise_candidates(job)[:1] + offload_candidates(job)[:1]
            # A candidate that saved nothing before may do so once another has moved the peak.
            up_to_level = [candidate for candidate in candidates if candidate.level <= level]
            best = self._add_until_it_fits(best, at_level + up_to_level)
        return self._minimise(best) if _fits(best) else None

    @cached_property
    def layerwise_change(self) -> Change | None:
        """The change to `layerwise` without momentum, where the mildest change offloads instead."""
        mildest = self.mildest
        if not mildest or mildest.plan.job.mode == "layerwise" or mildest.plan.job.lora_rank:
            return None
        # At a later level our offload follows that same change, which therefore did not fit.
        if not any(each.level == CostLevel.HOST_MEMORY for each in mildest.candidates):
            return None
        candidates = layerwise_candidates(self._baseline.plan.job)
        return self._within_host._first_mode_that_fits(candidates, CostLevel.ANOTHER_ALGORITHM)

    def _first_mode_that_fits(self, modes: list[Candidate], level: CostLevel) -> Change | None:
        """The first of a level's changes to `layerwise` or offload, with whatever else it needs."""
        job = self._baseline.plan.job
        at_level = [each for each in modes if each.level == level]
        for candidate, engine in product(at_level, _engines_for_layerwise(job)):
            change = self._try([candidate._replace(flags=candidate.flags + engine)])
            if change is None:
                continue
            change = self._add_milder_to_mode(change)
            if not (_fits(change) or job.lora_rank):
                change = self._with_16_bit_weights(change)
            if _fits(change):
                return self._minimise(change, keep_first=1)
        return None

    def _add_milder_to_mode(self, change: Change) -> Change:
        if change.plan.fits_host is False:
            return change  # The milder candidates relieve only the GPU.
        return self._add_milder_than(change, CostLevel.ANOTHER_OPTIMIZER)

    def _with_16_bit_weights(self, change: Change) -> Change:
        job = change.plan.job
        if job.trained_dtype != "float32":
            return change
        flags = sixteen_bit_flags(job, job.framework)
        candidate = Candidate(flags, "16-bit weights with remainders", CostLevel.ANOTHER_OPTIMIZER)
        return self._add_milder_to_mode(self._try([*change.candidates, candidate]) or change)

    @cached_property
    def in_backward_change(self) -> Change | None:
        """The change to `step_in_backward` without momentum, with whatever else it needs to fit.

        It has `master_bits=16` only if 20 do not fit. None if neither fits, or if a milder change
        fits without offloading.
        """
        if not self.must_change:
            return None
        return next(filter(None, map(self._small_steps, _SMALL_STEPS)), None)

    def _small_steps(self, level: CostLevel) -> Change | None:
        job = self._baseline.plan.job
        if job.lora_rank or _fits(self._add_milder_than(self._baseline, CostLevel.HOST_MEMORY)):
            return None
        flags = f"--optim adamw_factored --optim_args step_in_backward=true,{_SMALL_STEPS[level]}"
        if in_backward_obstacle(replace(job, step_in_backward=True, optim_args=""), job.framework):
            if job.paddle:
                return None
            flags += _to_fsdp2_or_one_process(job)
        is_the_same = job.step_in_backward and "momentum=false" in job.optim_args.lower()
        costs = [] if is_the_same else ["another algorithm"]
        costs += ["rounding noise"] if level == CostLevel.ROUNDING_NOISE else []
        candidate = Candidate(flags, "; ".join(costs), level)
        change = self._try([candidate])
        if change and change.plan.job.trained_dtype == "float32":
            flags += f" {sixteen_bit_flags(change.plan.job, job.framework)}"
            change = self._try([candidate._replace(flags=flags)])
        if change is None:
            return None
        change = self._add_milder_than(change, CostLevel.ANOTHER_OPTIMIZER)
        return self._minimise(change, keep_first=1) if _fits(change) else None

    def full_training(self) -> list[Change]:
        """The changes that train all the weights, one for each of the usual optimizers."""
        job = self._original.job
        no_lora = "--lora_rank 0 --quantization_bit 0 " if job.lora_rank else ""
        others = ["adamw"] if job.paddle else ["adamw_torch_fused", "adamw_bnb_8bit"]
        optimizer_flags = [f"--optim {name}" for name in (*others, *DROP_IN_NAMES)]
        by_optimizer: dict[tuple[str, str], Change] = {}
        for flags in (*optimizer_flags, SMALLEST_OPTIMIZER):
            if job.layerwise and flags.split()[1] in OPTIM_NAMES:  # Ours keep the mode.
                flags += "," if "--optim_args" in flags else " --optim_args "
                flags += f"{job.mode}=true"
            change = self._try([Candidate(no_lora + flags, "", CostLevel.ANOTHER_OPTIMIZER)])
            if change:
                # DeepSpeed may replace several optimizers by the same one, which is listed once.
                changed = change.plan.job
                arguments = changed.optim_args if changed.optim in OPTIM_NAMES else ""
                by_optimizer.setdefault((changed.optim, arguments), change)
        return list(by_optimizer.values())

    @cached_property
    def _baseline(self) -> Change:
        """The job with only the flags that its card requires. Every other change builds on it."""
        return self._try([]) or Change(flags="", candidates=(), saves=0, plan=self._original)

    def _candidates(self, job: TrainingJob) -> list[Candidate]:
        # The DeepSpeed section of Accelerate's config has no keys for DeepSpeed's sizes.
        deepspeed = self._setup.deepspeed
        from_accelerate = deepspeed is not None and deepspeed.source == "accelerate"
        return candidates_for(job, deepspeed_sizes=not from_accelerate)

    def _try(self, candidates: Sequence[Candidate]) -> Change | None:
        """Plan the set-up with these candidates. None if it, its framework or its card cannot."""
        try:
            flags, setup = self._apply(candidates)
            job = replace(self._build(setup), host_memory=self._host_memory)
            if missing_features(job) or not self._can_run(setup):
                return None
            if not has_keys_for(self._setup, self._merge_flags(candidates).split()):
                return None
            if job not in self._plans:
                self._plans[job] = make_plan(job)
        except InputError:
            return None
        plan = self._plans[job]
        return Change(flags, tuple(candidates), saves=self._original.peak - plan.peak, plan=plan)

    def _try_within_host_memory(self, candidates: Sequence[Candidate]) -> Change | None:
        change = self._try(candidates)
        if change is None or change.plan.fits_host is not False:
            return change
        # A run that is already too large for its host may need several changes to get within it.
        return change if change.plan.host_peak <= self._original.host_peak else None

    def _apply(self, candidates: Sequence[Candidate]) -> tuple[str, Setup]:
        """The flags of the candidates and of the card, and the set-up with those flags."""
        flags = self._merge_flags(candidates)
        setup = self._setup.with_flags(flags.split())
        # What the card requires depends on the candidates, for instance on whether they add LoRA.
        required = required_by_card(self._build(setup))
        if required:
            flags = self._merge_flags([*candidates, required])
            setup = self._setup.with_flags(flags.split())
        return flags, setup

    def _merge_flags(self, candidates: Iterable[Candidate]) -> str:
        """The candidates' flags as one string. Where two set the same flag, the later wins."""
        setup = self._setup
        # minimoment's name for a setting overrides the Trainer's, so it is used if the user did.
        renamed = {
            flag: f"--{name}" for flag, name in _OWN_FLAG_NAMES.items() if name in setup.arguments
        }
        values: dict[str, str] = {}
        for candidate in candidates:
            words = [renamed.get(word, word) for word in candidate.flags.split()]
            values |= dict(zip(words[::2], words[1::2], strict=True))
            if "--optim" in words and "--optim_args" not in words:
                values["--optim_args"] = ""  # Clear the previous optimizer's arguments.
        if values.get("--optim_args") == "" and setup.settings.optim_args == "":
            del values["--optim_args"]
        # An optimizer section in the DeepSpeed JSON would override --optim.
        json_has_optimizer = setup.deepspeed and "optimizer" in setup.deepspeed.written
        if json_has_optimizer and values.get("--optim") not in (None, "adamw_torch_fused"):
            values["--deepspeed_optimizer"] = "false"
        return " ".join(f"{flag} {text}" if text else f"{flag}=" for flag, text in values.items())

    def _add_until_it_fits(self, best: Change, candidates: Iterable[Candidate]) -> Change:
        """Add each candidate that saves memory to a change, and stop once the change fits."""
        for candidate in candidates:
            if _fits(best):
                break
            if candidate in best.candidates:
                continue
            change = self._try_within_host_memory([*best.candidates, candidate])
            if change is None:
                continue
            # While the tensors alone are too large, it is slow to find out whether less overhead
            # will help. `_minimise` drops the candidate if it has not.
            may_help = change.plan.tensors_exceed_gpu and _aims_at_overhead(change.plan, best.plan)
            if may_help or _fits(change) or _saves_memory(change, best.plan):
                best = change
        return best

    def _add_milder_than(self, change: Change, level: CostLevel) -> Change:
        """Add candidates below a level. Each gets a second try, after the peak may have moved."""
        milder = [c for c in self._candidates(change.plan.job) if c.level < level]
        return self._add_until_it_fits(change, milder + milder)

    def _minimise(self, best: Change, *, keep_first: int = 0) -> Change:
        """Drop the candidates that a change can fit without, and grow its micro-batch again."""
        costliest_first = sorted(best.candidates[keep_first:], key=lambda c: -c.level)
        for dropped in costliest_first:
            change = self._try_within_host_memory([c for c in best.candidates if c != dropped])
            if change and _fits(change):
                best = change
        for smaller, larger in pairwise(smaller_batches(self._original.job)):
            if smaller in best.candidates:
                change = self._try([larger if c == smaller else c for c in best.candidates])
                if change and _fits(change):
                    best = change
        return best


def _host_of(plan: MemoryPlan) -> HostLimit:
    """--host_memory, or else this machine's memory, unless the run already takes more."""
    if plan.job.host_memory:
        return HostLimit(plan.job.host_memory, assumed=None)
    hosts = ceil_div(plan.job.gpus, _GPUS_PER_HOST)
    memory = hosts * this_machines_memory()
    if plan.host_needed > memory:
        return HostLimit(plan.host_needed, "what the run already takes")
    for_each = f" for every {_GPUS_PER_HOST} GPUs" if hosts > 1 else ""
    return HostLimit(memory, f"this machine's{for_each}")


def _engines_for_layerwise(job: TrainingJob) -> list[str]:
    """The flags for each engine to try, with the job's own first if `layerwise` supports it."""
    if job.engine == "single" or job.fsdp_version == 2:
        return [""]
    if job.engine == "ddp":
        return ["", _TO_FSDP2]
    return [_to_fsdp2_or_one_process(job)]


def _to_fsdp2_or_one_process(job: TrainingJob) -> str:
    """The flags for an engine that supports both of the modes that keep no gradients."""
    if job.gpus > 1 or job.engine == "fsdp":
        return _TO_FSDP2
    if job.engine != "deepspeed":
        return ""
    offloads = [x for x in ("offload_optimizer", "offload_param") if getattr(job, x) != "none"]
    return "".join(f" --{name} None" for name in ("deepspeed", "zero_stage", *offloads))


def _fits(change: Change) -> bool:
    return bool(change.plan.fits_as_understood) and not missing_features(change.plan.job)


def _saves_memory(change: Change, before: MemoryPlan) -> bool:
    """Whether a change saves enough to be worth making.

    The allocator's slack moves a little with any change. So the overhead counts only for the two
    settings that aim at it, and every other change must lower the peak of the tensors, or
    relieve a host that is too small.
    """
    after = change.plan
    if before.fits_host is False and after.host_needed <= (1 - _MIN_SAVING) * before.host_needed:
        return True
    if _aims_at_overhead(after, before):
        return after.needed <= (1 - _MIN_SAVING) * before.needed
    return after.peak <= (1 - _MIN_SAVING) * before.peak


def _aims_at_overhead(after: MemoryPlan, before: MemoryPlan) -> bool:
    return (
        after.job.expandable_segments != before.job.expandable_segments
        or after.job.vllm_sleeps != before.job.vllm_sleeps
    )
