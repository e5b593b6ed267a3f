"""The plan of one job."""

from collections.abc import Iterator
from dataclasses import dataclass

from minimoment.core.optimizers import NAMES
from minimoment.hf.models import nearest_config
from minimoment.planner.engines import simulate
from minimoment.planner.job import TrainingJob, check_job
from minimoment.planner.ledger import Phase
from minimoment.planner.optimizers import optimizer_of
from minimoment.planner.small_steps import small_step_notes
from minimoment.planner.trace import Trace, trace_pass

OPTIMIZER_LINES = ("optimizer_state", "optimizer_temporaries")


@dataclass(frozen=True)
class MemoryPlan:
    """The tensor memory of the fullest device, in bytes.

    Attributes:
        lines: Each line at its own largest. They do not all reach that at once.
        at_peak: The lines at the moment of the peak, which they add up to.
        phases: The peak of each phase.
        host: What the device's process keeps in host memory under offload, by line.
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

    @property
    def fits(self) -> bool | None:
        return None if self.job.gpu_memory is None else self.peak <= self.job.gpu_memory

    @property
    def optimizer_share(self) -> float:
        """The part of the peak that the optimizer's state and temporaries take."""
        return sum(self.at_peak[line] for line in OPTIMIZER_LINES) / self.peak


def make_plan(job: TrainingJob) -> MemoryPlan:
    check_job(job)
    optimizer_of(job)  # An unknown one is refused before the trace.
    trace = trace_pass(job.one_pass)
    engine = simulate(job, trace)
    return MemoryPlan(
        job=job,
        architecture=trace.architecture,
        parameters=sum(weight.numel for weight in trace.weights),
        trainable_parameters=sum(weight.numel for weight in trace.weights if weight.trains),
        lines=engine.device.largest,
        at_peak=engine.device.at_peak,
        peak=engine.device.peak,
        phase=engine.device.peak_phase,
        phases=engine.device.phases,
        between_steps=engine.between_steps,
        host=engine.host.largest,
        host_peak=engine.host.peak,
        notes=tuple(_notes(job, trace)),
    )


def _notes(job: TrainingJob, trace: Trace) -> Iterator[str]:
    config, remote = nearest_config(job.model)
    if remote:
        yield (
            f"The model type {remote!r} needs code from its repository, which is never run. It is "
            f"planned as the nearest built-in architecture, {trace.architecture}."
        )
    if hasattr(config, "vision_config") or hasattr(config, "audio_config"):
        yield "The activations are those of text alone. Images and audio add their own."
    if getattr(config, "quantization_config", None) and not job.quantization_bit:
        yield "The checkpoint is quantised, and is planned as if not. Add --quantization_bit."
    if job.attn_implementation != "eager" and not trace.fused_attention:
        yield f"{trace.architecture} has no {job.attn_implementation} attention: eager is counted."
    if job.paddle:
        yield "The activations are traced on transformers' version of the model, not on Paddle's."
    if job.optim != job.requested_optim and job.requested_optim != "adamw_torch_fused":
        yield f"DeepSpeed replaces {job.requested_optim} by {job.optim}, which is what is counted."
    if job.optim == "adam_mini_package" and job.engine == "deepspeed" and job.zero_stage:
        yield (
            "The adam-mini package needs the shapes of the weights. ZeRO hands it a flat float32 "
            "partition instead, and its arithmetic makes temporaries of that size. "
            "--optim adamw_mini finds its blocks inside the partition and updates in place."
        )
    if job.optim.startswith("paged_"):
        yield "A paged optimizer's state is counted on the GPU. It can spill to the host."
    accumulates = job.gradient_accumulation_steps > 1 and not job.step_in_backward
    if job.engine == "fsdp" and accumulates and job.zero_stage:
        yield "While gradients accumulate, the Trainer has FSDP keep them whole on every device."
    if job.zero_stage == 3 and job.engine == "deepspeed" and not job.sharded_loading:
        yield "zero.Init is not active, so every device loads the whole model before it is sharded."
    if "nvme" in (job.offload_optimizer, job.offload_param):
        yield "What goes to NVMe is counted under host memory."
    if job.chunked_loss:
        yield "Only the chunked loss is counted. Liger's other kernels save some activations too."
    if job.step_in_backward and job.optim in NAMES:
        yield from small_step_notes(job)
    elif job.step_in_backward:
        yield f"{job.optim} has no step_in_backward(): it is counted as one optimizer a weight."
        if job.max_grad_norm:
            yield "step_in_backward() cannot clip gradients. Run with --max_grad_norm 0."
