"""Reject a job that could not run, or that cannot be counted. `make_plan` calls this first."""

from minimoment.core.algorithms import OPTIM_NAMES, OPTIMIZERS
from minimoment.core.dtypes import WEIGHT_DTYPES
from minimoment.core.errors import InputError
from minimoment.step.backward import in_backward_error
from minimoment.tools.plan.job import DRY_RUN_HINT, TrainingJob
from minimoment.tools.plan.optimizer_memory import optimizer_memory_for
from minimoment.tools.runconfig.backward import in_backward_obstacle, layerwise_obstacle
from minimoment.tools.runconfig.hardware import card_of
from minimoment.torch.layerwise.errors import layerwise_error, offload_error


def check_job(job: TrainingJob) -> None:
    """Raise an `InputError` with the cause and the fix, if the job can get no plan."""
    card_of(job)  # This raises for an unknown card, which a saved plan may name.
    _check_parallelism(job)
    if job.dtype not in WEIGHT_DTYPES:
        raise InputError(
            f"A plan cannot count the {job.dtype} weights of {job.model}. Add --dtype."
        )
    if job.quantization_bit and not job.lora_rank:
        raise InputError(
            f"A base of {job.quantization_bit} bits cannot be trained itself. Add --lora_rank."
            + ("" if job.live else f" {DRY_RUN_HINT}")
        )
    if job.vllm_share >= 1:
        raise InputError("vLLM's share is the whole GPU, which leaves none to train. Lower it.")
    _check_optimizer(job)


def _check_parallelism(job: TrainingJob) -> None:
    if job.pipeline_parallel > 1:
        raise InputError(
            "A plan does not cover pipeline parallelism, Megatron's or any other, and "
            f"pipeline_parallel is {job.pipeline_parallel}. Measure a step instead."
        )
    if job.engine == "megatron":
        raise InputError(
            "A plan does not cover Megatron, which has its own layers and its own optimizer. "
            "Measure a step instead."
        )
    group = job.tensor_parallel * job.context_parallel
    if job.gpus % group:
        raise InputError(
            f"tensor_parallel x context_parallel is {group}, which does not divide the "
            f"{job.gpus} GPUs. Give --gpus a multiple of {group}."
        )
    if job.device_map and job.gpus > 1 and (job.engine != "single" or group > 1):
        raise InputError(
            "A device_map splits the layers within one process, and does not go with DeepSpeed, "
            "FSDP, or tensor or context parallelism. Remove one of them."
        )
    if job.context_parallel > 1 and job.attn_implementation == "eager":
        raise InputError("Context parallelism needs fused attention. Use sdpa or FlashAttention.")
    if job.tensor_parallel > 1:
        _check_tensor_parallelism(job)


def _check_tensor_parallelism(job: TrainingJob) -> None:
    unsupported = {
        "a quantised base": job.quantization_bit,
        "FSDP1": job.fsdp_version == 1,
        "ZeRO-3": job.engine == "deepspeed" and job.zero_stage == 3,
        "DDP over its groups": job.engine == "ddp" and job.gpus > job.tensor_parallel,
        "GRPO": job.objective == "grpo",
        "a loss in chunks": job.logits.startswith("chunked"),
    }
    for feature, present in unsupported.items():
        if present:
            raise InputError(
                f"A plan does not cover tensor parallelism with {feature}. It covers tensor "
                f"parallelism alone, on --gpus {job.tensor_parallel}, and under FSDP2."
            )


def _check_optimizer(job: TrainingJob) -> None:
    optimizer_memory_for(job)  # This raises for an optimizer that the planner does not know.
    if job.optim == "muon" and (job.fsdp_version == 1 or (job.zero_stage and job.engine != "fsdp")):
        raise InputError(
            "torch.optim.Muon needs the shapes of the weights, which ZeRO and FSDP1 take away. "
            "Use FSDP2, or --optim muon_factored."
        )
    if job.paddle and job.optim in OPTIM_NAMES and OPTIMIZERS[OPTIM_NAMES[job.optim]].muon:
        raise InputError(f"{job.optim} is for PyTorch only. Under Paddle, use adamw_factored.")
    if obstacle := layerwise_obstacle(job, job.framework):
        raise (offload_error if job.offload else layerwise_error)(obstacle.cause, obstacle.fix)
    if obstacle := in_backward_obstacle(job, job.framework):
        raise in_backward_error(obstacle.cause, obstacle.fix)
    if job.step_in_backward and job.optim not in OPTIM_NAMES:
        is_unmet = {
            "--gpus 1 and no FSDP or Paddle": job.engine != "single" or job.paddle,
            "--gradient_accumulation_steps 1": job.gradient_accumulation_steps > 1,
            "--bf16 in place of --fp16 and its loss scaler": job.mixed_precision == "float16",
        }
        requirements = [requirement for requirement, unmet in is_unmet.items() if unmet]
        if requirements:
            raise InputError(
                f"With {job.optim}, step_in_backward needs {'; '.join(requirements)}. "
                "--optim adamw_factored does not."
            )
