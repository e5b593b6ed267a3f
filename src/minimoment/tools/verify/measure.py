"""Runs a job on one rank: a few steps with the probe, and then a few with the real optimizer.

rank.py calls `measure` on every rank. All ranks train, and rank 0 judges.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from minimoment.core.dtypes import dtype_name
from minimoment.tools.verify.engine import DEEPSPEED_VERSION, DeepSpeedRun, device_kind
from minimoment.tools.verify.job import CouldNotRun, VerifyJob
from minimoment.tools.verify.judge import CLIPPED_STEP, Judge
from minimoment.tools.verify.model import batch
from minimoment.tools.verify.reference import ObservedStep, Reference

T = TypeVar("T")

_STEPS = 4
#: fp16 skips steps until its loss scale has fallen far enough, so a step is tried this often.
_MAX_OVERFLOWS = 64
#: Users set a limit above this to turn clipping off, and reaching it would overflow fp16.
_HIGHEST_CLIP = 1000.0
_NOT_ON_A_CPU = "CUDA streams and NCCL: a CPU run cannot show a race such as overlap_comm's"
_NOT_ON_A_GPU = "the timing of a large model: a race between streams may not show in a tiny one"


def measure(job: VerifyJob, announce: Callable[[str], None] = lambda phase: None) -> dict[str, Any]:
    """Run the job, and return its report, which is the same on every rank."""
    ranks = dist.get_world_size()
    _drop_unusable_groups(job, ranks)
    reference = Reference(ranks, summed=job.config.get("gradient_allreduce_op") == "sum")

    announce("measuring gradients")
    with closing(DeepSpeedRun(job, probe=True)) as run:
        clip = run.clip if job.clip is None else float(job.clip)
        dtypes = _gradient_dtypes(job, run)
        loop = _TrainingLoop(reference, clip, can_overflow=torch.float16 in dtypes)
        judge = Judge(job, reference, clip, dtypes)
        norms, gains = loop.probe_norms_and_gains()
        steps, _ = loop.train(run, norms, gains)
    factor = _on_rank_0(lambda: judge.judge_gradients(steps, gains))

    if factor is not None:
        # The whole gradient is off by one factor. See whether it stays so without accumulation.
        control_step = None
        if job.accumulation > 1:
            with closing(DeepSpeedRun(job, probe=True, accumulation=1)) as control_run:
                [control_step], _ = loop.train(control_run, norms[:1], gains)
        _on_rank_0(lambda: judge.judge_factor(factor, control_step, gains[0]))

    optimizer_name = None
    if job.algorithm is not None or job.overruled:
        announce("measuring updates")
        optimizer_name = _measure_updates(job, loop, judge)

    if clip > _HIGHEST_CLIP:
        job.not_exercised.append(f"clipping at {clip:g}, which no step reached")
    if ranks == 1:
        job.not_exercised.append("averaging: there is one rank")
    job.not_exercised.append(_NOT_ON_A_CPU if device_kind() == "cpu" else _NOT_ON_A_GPU)
    description = {
        "deepspeed": DEEPSPEED_VERSION,
        "torch": str(torch.__version__),
        "device": device_kind(),
        "ranks": ranks,
        "zero_stage": run.stage,
        "dtype": dtype_name(run.dtype),
        "gradient_accumulation_steps": job.accumulation,
        "max_grad_norm": clip,
        "optimizer": optimizer_name,
    }
    return _on_rank_0(lambda: _report(job, judge, description))


def _measure_updates(job: VerifyJob, loop: "_TrainingLoop", judge: Judge) -> str | None:
    """Train with the real optimizer and judge its updates. Returns the name of what stepped."""
    with _recording_optimizers() as stepped_at_start:
        run = DeepSpeedRun(job, probe=False)
    with closing(run):
        steps, optimizers = loop.train(run, loop.update_norms())
    name = run.missing_op or ", ".join(_class_name(optimizer) for optimizer in optimizers) or None
    if run.missing_op:
        job.not_exercised.append(
            f"{run.missing_op}'s compiled code: torch's Adam stood in, as it is not built "
            "(--compile_ops builds it)"
        )
    # DeepSpeed may step on zeros to create the state. Our optimizers do not count such a step.
    stepped_on_zeros = bool(stepped_at_start) and job.algorithm in ("adamw", "adam")
    if stepped_on_zeros:
        job.adapted.append(
            "the plain run first steps on zeros, as DeepSpeed did: Adam's count is one ahead"
        )
    _on_rank_0(
        lambda: judge.judge_updates(steps, optimizers, name, stepped_on_zeros=stepped_on_zeros)
    )
    return name


def _report(job: VerifyJob, judge: Judge, run_description: dict[str, Any]) -> dict[str, Any]:
    """What `minimoment verify --json` prints."""
    findings = [{"cause": finding.rule, "message": finding.message} for finding in judge.findings]
    return {
        "sound": not findings,
        "findings": findings,
        "checks": list(judge.checks()),
        "run": run_description,
        "adapted": job.adapted,
        "not_exercised": job.not_exercised,
    }


class _TrainingLoop:
    """Trains a `DeepSpeedRun`, with the loss scaled so that each gradient has a chosen norm.

    In each run, the gradient of `CLIPPED_STEP` is far above the clipping limit, and the others are
    below it.
    """

    def __init__(self, reference: Reference, clip: float, *, can_overflow: bool) -> None:
        self._reference = reference
        self._can_overflow = can_overflow
        self._limit = clip if 0 < clip <= _HIGHEST_CLIP else 1.0

    def probe_norms_and_gains(self) -> tuple[list[float], list[float]]:
        """Each step's gradient norm, and a gain that brings the probe's output to a norm of 1."""
        small_norm = min(self._limit / 4, 1 / 32)
        gains = [1 / small_norm] * _STEPS
        gains[CLIPPED_STEP] = 1 / self._limit
        return self._norms(small_norm), gains

    def update_norms(self) -> list[float]:
        return self._norms(self._limit / 2)

    def _norms(self, unclipped_norm: float) -> list[float]:
        norms = [unclipped_norm] * _STEPS
        norms[CLIPPED_STEP] = 8 * self._limit
        return norms

    def train(
        self, run: DeepSpeedRun, norms: list[float], gains: list[float] | None = None
    ) -> tuple[list[ObservedStep], list[Any]]:
        """Take one step for each norm. Returns the steps, and the optimizers that were called."""
        steps, optimizers = [], []
        weights = run.weights()
        for index, norm in enumerate(norms):
            if gains:
                run.optimizer.gain = gains[index]
            loss_factor = self._reference.loss_factor(norm, run.accumulation)
            batches = [batch(index, dist.get_rank(), micro) for micro in range(run.accumulation)]
            for _ in range(_MAX_OVERFLOWS):
                with _recording_optimizers() as stepped:
                    overflowed = run.step(batches, loss_factor)
                optimizer_called = _on_any_rank(bool(stepped), run.device)
                if optimizer_called or not self._can_overflow:
                    break
            else:
                raise CouldNotRun(
                    f"fp16 overflowed {_MAX_OVERFLOWS} times in a row. If the loss scale is fixed, "
                    'lower it, or set "loss_scale" to 0.'
                )
            optimizers += stepped
            weights_before, weights = weights, run.weights()
            steps.append(
                ObservedStep(
                    index=index,
                    accumulation=run.accumulation,
                    loss_factor=loss_factor,
                    weights_before=weights_before.cpu(),
                    weights_after=weights.cpu(),
                    replica_spread=_replica_spread(weights),
                    optimizer_called=optimizer_called,
                    overflowed=overflowed,
                )
            )
        return steps, list(dict.fromkeys(optimizers))


def _drop_unusable_groups(job: VerifyJob, ranks: int) -> None:
    """Turn off MiCS, and hpZ if its group size does not divide the number of ranks."""
    zero = job.config.get("zero_optimization") or {}
    for key in ("zero_hpz_partition_size", "mics_shard_size"):
        size = zero.get(key)
        if isinstance(size, int) and size > 1 and (ranks % size or key == "mics_shard_size"):
            del zero[key]
            job.not_exercised.append(f"{key} {size}, which was turned off")


def _gradient_dtypes(job: VerifyJob, run: DeepSpeedRun) -> set[torch.dtype]:
    """Every dtype that a gradient passes through."""
    autocast = job.config.get("torch_autocast") or {}
    names = [
        job.config.get("communication_data_type"),
        (job.config.get("data_types") or {}).get("grad_accum_dtype"),
        autocast.get("dtype", "fp16") if autocast.get("enabled") else None,
    ]
    return {run.dtype} | {_parse_dtype(str(name)) for name in names if name}


def _parse_dtype(name: str) -> torch.dtype:
    """DeepSpeed takes several spellings of each, such as "bf16" and "bfloat16"."""
    if "bf" in name:
        return torch.bfloat16
    return torch.float32 if "32" in name else torch.float16


def _class_name(optimizer: Any) -> str:
    package, name = type(optimizer).__module__.partition(".")[0], type(optimizer).__name__
    return name if package == "deepspeed" else f"{package}.{name}"


@contextmanager
def _recording_optimizers() -> Iterator[list[Any]]:
    """Yields a list to which every optimizer that steps inside the context is appended."""
    stepped: list[Any] = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.append(optimizer)):
        yield stepped


def _on_any_rank(condition: bool, device: torch.device) -> bool:
    count = torch.tensor(int(condition), device=device)
    dist.all_reduce(count)
    return bool(count)


def _replica_spread(weights: Tensor) -> float:
    """The largest difference between two ranks' copies of any weight."""
    # max(w) + max(-w) is max(w) - min(w), in one all-reduce.
    extremes = torch.stack([weights, -weights]).nan_to_num(nan=0, posinf=0, neginf=0)
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    return float(extremes.sum(0).max())


def _on_rank_0(work: Callable[[], T]) -> T:
    """Call `work` on rank 0 alone, and return its result on every rank."""
    result: list[Any] = [work() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(result)
    return result[0]
