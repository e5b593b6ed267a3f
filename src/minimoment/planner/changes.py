"""What a job would take with other flags: the changes that save memory, and other optimizers."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from minimoment.core.errors import InputError
from minimoment.core.optimizers import NAMES, OUR_NAMES
from minimoment.planner.job import TrainingJob, job_of
from minimoment.planner.planner import MemoryPlan, make_plan
from minimoment.runconfig import Setup
from minimoment.runconfig.backward import find_obstacle, sixteen_bit_flags

_SMALLEST = "--optim adamw_factored --optim_args moments=fp8,master_bits=24"
_IN_BACKWARD = (
    "--optim adamw_factored --optim_args step_in_backward=true,momentum=false,master_bits=20"
)
#: A change that saves less than this part of the peak is not worth naming.
_NOTABLE = 0.005


class _Option(NamedTuple):
    """Flags to try, what they cost, and whether they change what is learnt or the hardware."""

    flags: str
    cost: str
    drastic: bool = False


class Change(NamedTuple):
    """Flags to add to a set-up, and the plan that they lead to."""

    flags: str
    cost: str
    saves: int
    plan: MemoryPlan


def _options(job: TrainingJob) -> Iterator[_Option]:
    if not job.gradient_checkpointing:
        yield _Option("--gradient_checkpointing true", "a second forward pass")
    if job.attn_implementation == "eager":
        yield _Option("--attn_implementation sdpa", "none")
    if not job.chunked_loss and not job.paddle:
        yield _Option("--use_liger_kernel true", "needs liger-kernel")
    if job.batch_size > 1:
        steps = job.batch_size * job.gradient_accumulation_steps
        flags = f"--per_device_train_batch_size 1 --gradient_accumulation_steps {steps}"
        yield _Option(flags, "more, smaller passes")
    if job.dtype == "float32" and job.lora_rank:
        yield _Option("--dtype bfloat16 --bf16 true", "a 16-bit base")
    elif job.trained_dtype == "float32" and not job.lora_rank and job.engine != "fsdp":
        flags = "--dtype bfloat16 --trainable_dtype bfloat16 --bf16 true --optim adamw_factored"
        yield _Option(flags, "16-bit weights with remainders")
    yield from _optimizer_options(job)
    yield from _sharding_options(job)
    if not job.lora_rank:
        yield _Option("--lora_rank 16", "trains adapters only", drastic=True)
    if not job.quantization_bit and job.zero_stage < 3:
        flags = "--quantization_bit 4" if job.lora_rank else "--lora_rank 16 --quantization_bit 4"
        yield _Option(flags, "adapters on a 4-bit base", drastic=True)
    if job.seq_len > 1:
        yield _Option(f"--seq_len {job.seq_len // 2}", "cuts long examples", drastic=True)
    if job.zero_stage:
        yield _Option(f"--gpus {2 * job.gpus}", "more GPUs", drastic=True)


def _optimizer_options(job: TrainingJob) -> Iterator[_Option]:
    yield _Option("--optim adamw_mini", "another optimizer")
    yield _Option(_SMALLEST, "another optimizer")
    if not job.paddle:
        yield _Option("--optim adamw_bnb_8bit", "needs bitsandbytes")
        if job.optim == "adamw_torch":
            yield _Option("--optim adamw_torch_fused", "none")


def _sharding_options(job: TrainingJob) -> Iterator[_Option]:
    for stage in range(max(job.zero_stage + 1, 2), 4) if job.gpus > 1 else ():
        yield _Option(f"--zero_stage {stage}", "more communication")
    if job.zero_stage == 3 and not job.sharded_loading:
        yield _Option("--sharded_loading true", "none")
    if job.paddle:
        return
    if job.engine == "fsdp":
        if job.gradient_accumulation_steps > 1 and not job.step_in_backward:
            yield _Option("--gradient_accumulation_steps 1", "a smaller batch", drastic=True)
        if job.offload_param == "none":
            yield _Option("--offload_param cpu", "host memory and a slower step")
        return
    if job.offload_optimizer == "none":
        engine = "" if job.zero_stage else "--zero_stage 2 "
        yield _Option(f"{engine}--offload_optimizer cpu", "host memory and a slower step")
    if job.offload_param == "none":
        flags = "--zero_stage 3 --offload_optimizer cpu --offload_param cpu"
        yield _Option(flags, "host memory and much slower passes")
    if job.zero_stage and job.reduce_bucket_size > 10**8:
        yield _Option("--reduce_bucket_size 1e8", "more, smaller messages")
    if job.zero_stage == 3 and job.max_live_parameters > 10**8:
        flags = "--max_live_parameters 1e8 --max_reuse_distance 1e8"
        yield _Option(flags, "more communication")


def _try(setup: Setup, base: MemoryPlan, flags: str, cost: str = "") -> Change | None:
    """None if the flags do not go with the rest of the set-up."""
    try:
        plan = make_plan(job_of(setup.with_flags(flags.split())))
    except InputError:
        return None
    return Change(flags.replace(" --optim_args=", ""), cost, base.peak - plan.peak, plan)


def rank_changes(setup: Setup, plan: MemoryPlan) -> list[Change]:
    """Each change that lowers the peak, the largest saving first."""
    tried = (_try(setup, plan, option.flags, option.cost) for option in _options(plan.job))
    notable = (change for change in tried if change and change.saves >= _NOTABLE * plan.peak)
    return sorted(notable, key=lambda change: -change.saves)


def combine_changes(setup: Setup, plan: MemoryPlan, ranked: list[Change]) -> Change | None:
    """Changes that fit together, if no single one does without altering the run or its GPUs."""
    options = list(_options(plan.job))
    drastic = {option.flags for option in options if option.drastic}
    if any(change.plan.fits and change.flags not in drastic for change in ranked):
        return None
    # One that saves nothing alone may do so once another has moved the peak.
    savings = {change.flags: change.saves for change in ranked}
    options.sort(key=lambda o: (o.drastic, "offload" in o.flags, -savings.get(o.flags, 0)))
    best = _pile_up(setup, plan, Change("", "", 0, plan), options)
    return None if best is None or best.flags in savings else best


def _pile_up(
    setup: Setup, plan: MemoryPlan, best: Change, options: Iterable[_Option]
) -> Change | None:
    """Add to a change each option that helps, until it fits. None if it never does."""
    for option in options:
        if best.plan.fits:
            break
        change = _try(setup, plan, _joined(best.flags, option.flags), best.cost)
        if change and change.saves - best.saves >= _NOTABLE * best.plan.peak:
            best = change
    return best if best.plan.fits else None


def _mild_options(job: TrainingJob) -> list[_Option]:
    """Those that leave the training as it is, and all of it on the device."""
    return [each for each in _options(job) if not each.drastic and "offload" not in each.flags]


def step_in_backward(setup: Setup, plan: MemoryPlan) -> Change | None:
    """Small steps with no momentum, and what else they need to fit, if nothing milder fits."""
    job = plan.job
    # Twice, since one that saves nothing at first may do so once another has moved the peak.
    if job.lora_rank or _pile_up(setup, plan, Change("", "", 0, plan), 2 * _mild_options(job)):
        return None
    flags, cost = _IN_BACKWARD, "another algorithm"
    if find_obstacle(replace(job, step_in_backward=True, optim_args=""), job.framework):
        if job.paddle:
            return None
        alone = "--deepspeed None --zero_stage None" if job.engine == "deepspeed" else ""
        sharded = job.gpus > 1 or job.engine == "fsdp"
        flags = _joined(flags, "--fsdp_version 2 --zero_stage 3" if sharded else alone)
    change = _try(setup, plan, flags, cost)
    if change and change.plan.job.trained_dtype == "float32":
        flags = _joined(flags, sixteen_bit_flags(change.plan.job, job.framework))
        change = _try(setup, plan, flags, cost)
    if change is None:
        return None
    others = [each for each in _mild_options(change.plan.job) if "--optim" not in each.flags]
    # What needs another package comes last.
    return _pile_up(setup, plan, change, sorted(others, key=lambda o: o.cost.startswith("needs")))


def _joined(first: str, second: str) -> str:
    """Two lists of flags as one, in which the second wins."""
    words = f"{first} {second}".split()
    values = dict(zip(words[::2], words[1::2], strict=True))
    return " ".join(f"{flag} {value}" for flag, value in values.items())


def full_training(setup: Setup, plan: MemoryPlan) -> list[Change]:
    """What training all the weights would take, with each of the usual optimizers."""
    full = "--lora_rank 0 --quantization_bit 0 " if plan.job.lora_rank else ""
    others = ["adamw"] if plan.job.paddle else ["adamw_torch_fused", "adamw_bnb_8bit"]
    choices = [*(f"--optim {name} --optim_args=" for name in (*others, *OUR_NAMES)), _SMALLEST]
    found: dict[tuple[str, str], Change] = {}
    for change in filter(None, (_try(setup, plan, full + flags) for flags in choices)):
        job = change.plan.job  # DeepSpeed may put the same optimizer in the place of several.
        found.setdefault((job.optim, job.optim_args if job.optim in NAMES else ""), change)
    return list(found.values())
