"""What every rank runs: a few steps with the probe, then a few with the real optimizer.

All ranks train, and rank 0 judges.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from minimoment.core.dtypes import dtype_name
from minimoment.tools.verify import engine as deepspeed
from minimoment.tools.verify.engine import DeepSpeedRun
from minimoment.tools.verify.job import CouldNotRun, VerifyJob
from minimoment.tools.verify.judge import Judge
from minimoment.tools.verify.model import batch
from minimoment.tools.verify.reference import ObservedStep, Reference

T = TypeVar("T")

#: fp16 skips steps until its loss scale has fallen far enough.
_MOST_OVERFLOWS = 64
#: A limit above this is a way to turn clipping off, and reaching it would overflow fp16.
_HIGHEST_CLIP = 1000.0
_BEYOND_A_CPU = "CUDA streams and NCCL: a CPU run cannot show a race such as overlap_comm's"
_BEYOND_A_GPU = "the timing of a large model: a race between streams may not show in a tiny one"


def measure(job: VerifyJob, announce: Callable[[str], None] = lambda phase: None) -> dict[str, Any]:
    """The report, the same on every rank."""
    ranks = dist.get_world_size()
    _fit_groups(job, ranks)
    reference = Reference(ranks, summed=job.config.get("gradient_allreduce_op") == "sum")

    announce("measuring gradients")
    with closing(DeepSpeedRun(job, probe=True)) as engine:
        clip = engine.clip if job.clip is None else float(job.clip)
        unit = clip if 0 < clip <= _HIGHEST_CLIP else 1.0
        quiet, loud = min(unit / 4, 1 / 32), 8 * unit
        dtypes = _dtypes(job, engine)
        judge = Judge(job, reference, clip, dtypes)
        norms, gains = [quiet, quiet, loud, quiet], [1 / quiet, 1 / quiet, 1 / unit, 1 / quiet]
        steps, _ = _train(engine, reference, norms, gains, torch.float16 in dtypes)
    factor = _on_rank_0(lambda: judge.gradients(steps, gains))

    if factor is not None:
        # The whole gradient is off by one factor. Does it stay so without accumulation?
        alone = None
        if job.accumulation > 1:
            with closing(DeepSpeedRun(job, probe=True, accumulation=1)) as control:
                (alone,), _ = _train(control, reference, norms[:1], gains, torch.float16 in dtypes)
        _on_rank_0(lambda: judge.factor(factor, alone, gains[0]))

    stepped = None
    if job.algorithm is not None or job.replaced:
        announce("measuring updates")
        with _watch_optimizers() as at_start:
            real = DeepSpeedRun(job, probe=False)
        with closing(real):
            norms = [unit / 2, unit / 2, loud, unit / 2]
            steps, optimizers = _train(real, reference, norms, None, torch.float16 in dtypes)
        stepped = real.missing_op or ", ".join(map(_name, optimizers)) or None
        if real.missing_op:
            job.not_exercised.append(
                f"{real.missing_op}'s compiled code: torch's Adam stood in, as it is not built "
                "(--compile_ops builds it)"
            )
        # Our own optimizers see through such a step, and do not count it.
        warmed = bool(at_start) and job.algorithm in ("adamw", "adam")
        if warmed:
            job.adapted.append(
                "the plain run first steps on zeros, as DeepSpeed did: Adam's count is one ahead"
            )
        _on_rank_0(lambda: judge.updates(steps, optimizers, stepped, warmed))

    if clip > _HIGHEST_CLIP:
        job.not_exercised.append(f"clipping at {clip:g}, which no step reached")
    if ranks == 1:
        job.not_exercised.append("averaging: there is one rank")
    job.not_exercised.append(_BEYOND_A_CPU if deepspeed.device_kind() == "cpu" else _BEYOND_A_GPU)
    return _on_rank_0(
        lambda: {
            "sound": not judge.findings,
            "findings": [asdict(finding) for finding in judge.findings],
            "checks": list(judge.checks()),
            "run": {
                "deepspeed": deepspeed.VERSION,
                "torch": str(torch.__version__),
                "device": deepspeed.device_kind(),
                "ranks": ranks,
                "zero_stage": engine.stage,
                "dtype": dtype_name(engine.dtype),
                "gradient_accumulation_steps": job.accumulation,
                "max_grad_norm": clip,
                "optimizer": stepped,
            },
            "adapted": job.adapted,
            "not_exercised": job.not_exercised,
        }
    )


def _fit_groups(job: VerifyJob, ranks: int) -> None:
    zero = job.config.get("zero_optimization") or {}
    for key in ("zero_hpz_partition_size", "mics_shard_size"):
        size = zero.get(key)
        if isinstance(size, int) and size > 1 and (ranks % size or key == "mics_shard_size"):
            del zero[key]
            job.not_exercised.append(f"{key} {size}, which was turned off")


def _dtypes(job: VerifyJob, engine: DeepSpeedRun) -> set[torch.dtype]:
    """Every dtype that a gradient passes through."""
    autocast = job.config.get("torch_autocast") or {}
    words = [
        job.config.get("communication_data_type"),
        (job.config.get("data_types") or {}).get("grad_accum_dtype"),
        autocast.get("dtype", "fp16") if autocast.get("enabled") else None,
    ]
    found = {engine.dtype}
    for word in map(str, filter(None, words)):
        found.add(torch.bfloat16 if "bf" in word else torch.float if "32" in word else torch.half)
    return found


def _name(optimizer: Any) -> str:
    package, name = type(optimizer).__module__.partition(".")[0], type(optimizer).__name__
    return name if package == "deepspeed" else f"{package}.{name}"


def _train(
    engine: DeepSpeedRun,
    reference: Reference,
    norms: list[float],
    gains: list[float] | None,
    can_overflow: bool,
) -> tuple[list[ObservedStep], list[Any]]:
    """One step for each of the gradient norms, and the optimizers whose `step` was called."""
    steps, optimizers = [], []
    rank, after = dist.get_rank(), engine.weights()
    for index, norm in enumerate(norms):
        if gains:
            engine.optimizer.gain = gains[index]
        factor = reference.factor(norm, engine.accumulation)
        batches = [batch(index, rank, micro) for micro in range(engine.accumulation)]
        for _ in range(_MOST_OVERFLOWS):
            with _watch_optimizers() as stepped:
                overflowed = engine.step(batches, factor)
            anywhere = torch.tensor(len(stepped), device=engine.device)
            dist.all_reduce(anywhere)
            if anywhere or not can_overflow:
                break
        else:
            raise CouldNotRun(
                f"fp16 overflowed {_MOST_OVERFLOWS} times in a row. If the loss scale is fixed, "
                'lower it, or set "loss_scale" to 0.'
            )
        optimizers += stepped
        before, after = after, engine.weights()
        extremes = torch.stack([after, -after]).nan_to_num(0, 0, 0)
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        spread = float(extremes.sum(0).max())
        seen = before.cpu(), after.cpu(), spread, bool(anywhere), overflowed
        steps.append(ObservedStep(index, engine.accumulation, factor, *seen))
    return steps, list(dict.fromkeys(optimizers))


@contextmanager
def _watch_optimizers() -> Iterator[list[Any]]:
    stepped: list[Any] = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.append(optimizer)):
        yield stepped


def _on_rank_0(work: Callable[[], T]) -> T:
    answer: list[Any] = [work() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(answer)
    return answer[0]
