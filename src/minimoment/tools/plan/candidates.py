"""The flags that might make a job fit, with what each costs. `changes` tries and combines them."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.runconfig.hardware import missing_features

_SMALL_FORMATS = "moments=fp8,master_bits=24"
SMALLEST_OPTIMIZER = f"--optim adamw_factored --optim_args {_SMALL_FORMATS}"
#: The least state with which `adamw_factored` still trains well.
NO_MOMENTUM = "momentum=false,master_bits=20"
#: The same with no remainders. It saves half a byte a parameter, and costs loss.
NO_REMAINDERS = "momentum=false,master_bits=16"
_MODE_OPTIONS = ("layerwise=", "offload=", "step_in_backward=")


class CostLevel(IntEnum):
    """What a change costs the user, from the mildest to the most drastic."""

    FREE = 0
    SLOWER = 1
    ANOTHER_OPTIMIZER = 2
    HOST_MEMORY = 3
    ANOTHER_ALGORITHM = 4
    ROUNDING_NOISE = 5
    ADAPTERS = 6
    QUANTIZED = 7
    MORE_GPUS = 8
    ANOTHER_BATCH = 9


class Candidate(NamedTuple):
    """One thing to try. `flags` alternates flags and values. `cost` is a phrase for the user."""

    flags: str
    cost: str
    level: CostLevel


def candidates_for(job: TrainingJob, *, deepspeed_sizes: bool) -> list[Candidate]:
    """The candidates that apply to a job, the mildest first.

    Args:
        deepspeed_sizes: Whether the set-up has a way to set DeepSpeed's bucket sizes and limits.
    """
    candidates = [
        *_pass_candidates(job),
        *_precision_candidates(job),
        *_optimizer_candidates(job),
        *_sharding_candidates(job),
    ]
    if deepspeed_sizes:
        candidates += _deepspeed_size_candidates(job)
    candidates += _smaller_job_candidates(job)
    return sorted(candidates, key=lambda candidate: candidate.level)


def layerwise_candidates(job: TrainingJob) -> list[Candidate]:
    """`layerwise`, with the weights on the GPU. Each comes before the others of its level."""
    if job.offload:
        return []
    cost = "" if job.layerwise else "tensors wait on the host"
    return _with_ever_smaller_state(job, "layerwise", cost, CostLevel.ANOTHER_OPTIMIZER)


def offload_candidates(job: TrainingJob) -> list[Candidate]:
    """Our own offload. Each comes after `layerwise`, and before the others of its level."""
    if job.device == "cpu" and not job.offload:
        return []
    cost = "" if job.offload else "the blocks live and step on the host"
    return _with_ever_smaller_state(job, "offload", cost, CostLevel.HOST_MEMORY)


def _with_ever_smaller_state(
    job: TrainingJob, mode: str, mode_cost: str, mode_level: CostLevel
) -> list[Candidate]:
    """A mode with the job's own optimizer or our AdamW, and then with less and less state."""
    if job.paddle or job.tensor_parallel > 1 or job.context_parallel > 1:
        return []
    options = job.optim_args.replace(" ", "").split(",") if job.optim in OPTIM_NAMES else []

    def candidate(optim: str, options: list[str], cost: str, level: CostLevel) -> Candidate:
        kept = [x for x in options if x and not x.startswith(_MODE_OPTIONS)]
        flags = f"--optim {optim} --optim_args {','.join([f'{mode}=true', *kept])}"
        return Candidate(flags, "; ".join(filter(None, (mode_cost, cost))), level)

    candidates = []
    if job.mode != mode and job.optim in OPTIM_NAMES:
        candidates.append(candidate(job.optim, options, "", mode_level))
    elif job.mode != mode and "adam" in job.optim:
        cost = "AdamW with 16-bit moments"
        candidates.append(candidate("adamw_16bit_moment", [], cost, mode_level))
    if job.lora_rank:  # The adapters' state is too small to matter.
        return candidates
    clipping = [x for x in options if x.startswith(("clip=", "max_grad_norm="))]
    for state, cost, level in (
        ("", "another optimizer", CostLevel.HOST_MEMORY),
        (_SMALL_FORMATS, "another optimizer", CostLevel.HOST_MEMORY),
        (NO_MOMENTUM, "another optimizer, with no momentum", CostLevel.ANOTHER_ALGORITHM),
        (NO_REMAINDERS, "no momentum; rounding noise", CostLevel.ROUNDING_NOISE),
    ):
        candidates.append(candidate("adamw_factored", [state, *clipping], cost, level))
    return candidates


def required_by_card(job: TrainingJob) -> Candidate | None:
    """The flags that replace bf16 and FlashAttention, if the job uses one that its card lacks."""
    flags = []
    missing = missing_features(job)
    if "bf16" in missing:
        # Loss scaling refuses fp16 gradients, unless something else unscales them.
        fp16_weights = job.lora_rank or job.master_weights or job.keeps_no_gradients or job.paddle
        if job.framework == "llamafactory":  # It loads the weights as they were saved.
            flags.append("--bf16 false --fp16 true --pure_bf16 false")
        elif job.framework == "axolotl" and not fp16_weights:  # Its fp16 casts the weights too.
            flags.append("--bf16 false --fp16 false --dtype float32")
        else:
            dtype = "float16" if fp16_weights else "float32"
            flags.append(f"--bf16 false --fp16 true --dtype {dtype}")
        if job.trainable_dtype == "bfloat16":
            flags.append("--trainable_dtype float32")
    if "FlashAttention" in missing:
        flags.append("--attn_implementation sdpa")
    return Candidate(" ".join(flags), "", CostLevel.FREE) if flags else None


def smaller_batches(job: TrainingJob) -> list[Candidate]:
    """The same total batch in smaller micro-batches, the smallest first."""
    smallest = 2 if job.objective == "kto" else 1  # KTO needs two examples in each.
    examples = job.batch_size * job.gradient_accumulation_steps
    flags = "--per_device_train_batch_size {} --gradient_accumulation_steps {}"
    return [
        Candidate(flags.format(size, examples // size), "more, smaller passes", CostLevel.SLOWER)
        for size in range(smallest, job.batch_size)
        if job.batch_size % size == 0
    ]


def _pass_candidates(job: TrainingJob) -> Iterator[Candidate]:
    if job.attn_implementation == "eager":
        yield Candidate("--attn_implementation sdpa", "", CostLevel.FREE)
    if job.device == "gpu" and not job.expandable_segments and not job.paddle:
        # A colocated vLLM's sleep mode refuses expandable segments.
        if not job.vllm_share:
            yield Candidate("--expandable_segments true", "", CostLevel.FREE)
        elif not job.vllm_sleeps:
            yield Candidate("--vllm_sleeps true", "vLLM reloads for each step", CostLevel.SLOWER)
    yield from smaller_batches(job)[:1]
    if not job.gradient_checkpointing and not job.layerwise:
        yield Candidate("--gradient_checkpointing true", "a second forward pass", CostLevel.SLOWER)
    if not job.chunked_loss and not job.paddle and not (job.card and job.card.capability < 7):
        yield Candidate("--use_liger_kernel true", "needs liger-kernel", CostLevel.SLOWER)


def _sixteen_bit_flags(job: TrainingJob) -> str:
    fp16 = job.mixed_precision == "float16" or (job.card and not job.card.bf16)
    return "--dtype float16 --fp16 true" if fp16 else "--dtype bfloat16 --bf16 true"


def _precision_candidates(job: TrainingJob) -> Iterator[Candidate]:
    level = CostLevel.ANOTHER_OPTIMIZER
    if job.dtype == "float32" and (job.lora_rank or job.engine == "deepspeed"):
        yield Candidate(_sixteen_bit_flags(job), "16-bit weights", level)
    elif job.trained_dtype == "float32" and not job.lora_rank and job.engine != "fsdp":
        if job.card and not job.card.bf16:
            return
        flags = "--dtype bfloat16 --trainable_dtype bfloat16 --bf16 true --optim adamw_factored"
        if job.mixed_precision == "float16":
            flags += " --fp16 false"
        yield Candidate(flags, "bf16 weights with remainders", level)


def _optimizer_candidates(job: TrainingJob) -> Iterator[Candidate]:
    if job.step_in_backward and job.optim in OPTIM_NAMES and not job.lora_rank:
        options = job.optim_args.replace(" ", "").split(",")
        kept = [x for x in options if x and not x.startswith("master_bits=")]
        flags = f"--optim_args {','.join([*kept, 'master_bits=16'])}"
        yield Candidate(flags, "rounding noise", CostLevel.ROUNDING_NOISE)
    if job.keeps_no_gradients:
        return
    for flags in ("--optim adamw_factored", SMALLEST_OPTIMIZER, "--optim adamw_mini"):
        yield Candidate(flags, "another optimizer", CostLevel.ANOTHER_OPTIMIZER)
    if not job.paddle and job.engine != "fsdp":  # FSDP has failed to save its state.
        yield Candidate("--optim adamw_bnb_8bit", "needs bitsandbytes", CostLevel.ANOTHER_OPTIMIZER)
    if job.optim == "adamw_torch":
        yield Candidate("--optim adamw_torch_fused", "", CostLevel.FREE)


def _sharding_candidates(job: TrainingJob) -> Iterator[Candidate]:
    if job.device_map or job.offload:
        return
    # A new JSON gets a smaller bucket than DeepSpeed's 5e8, as ms-swift's own files have.
    new_json = job.engine in ("single", "ddp") and not job.paddle and job.framework != "swift"
    bucket = " --reduce_bucket_size 1e8" if new_json else ""
    if job.gpus > 1:
        for stage in (2, 3):
            if stage > job.zero_stage:
                flags = f"--zero_stage {stage}{bucket}"
                yield Candidate(flags, "more communication", CostLevel.SLOWER)
    if job.zero_stage == 3 and not job.sharded_loading:
        yield Candidate("--sharded_loading true", "", CostLevel.FREE)
    if job.paddle:
        return
    offload_cost = "host memory and a slower step"
    if job.engine == "fsdp":
        if job.gradient_accumulation_steps > 1 and not job.keeps_no_gradients:
            yield Candidate(
                "--gradient_accumulation_steps 1", "a smaller batch", CostLevel.ANOTHER_BATCH
            )
        if job.offload_param == "none":
            yield Candidate("--offload_param cpu", offload_cost, CostLevel.HOST_MEMORY)
        return
    offload = f"--offload_optimizer cpu{bucket}"
    if "bit" in job.optim:
        # DeepSpeed's CPU AdamW would silently replace the quantised optimizer, so the flags say so.
        offload += " --optim adamw_torch_fused"
    if job.offload_optimizer == "none":
        flags = offload if job.zero_stage else f"--zero_stage 2 {offload}"
        yield Candidate(flags, offload_cost, CostLevel.HOST_MEMORY)
    if job.offload_param == "none":
        flags = f"--zero_stage 3 {offload} --offload_param cpu"
        yield Candidate(flags, "host memory and much slower passes", CostLevel.HOST_MEMORY)


def _deepspeed_size_candidates(job: TrainingJob) -> Iterator[Candidate]:
    if job.engine != "deepspeed":
        return
    if job.zero_stage and job.reduce_bucket_size > 10**8:
        yield Candidate("--reduce_bucket_size 1e8", "more, smaller messages", CostLevel.FREE)
    if job.zero_stage == 3 and job.max_live_parameters > 10**8:
        flags = "--max_live_parameters 1e8 --max_reuse_distance 1e8"
        yield Candidate(flags, "more communication", CostLevel.SLOWER)


def _smaller_job_candidates(job: TrainingJob) -> Iterator[Candidate]:
    if not job.lora_rank:
        yield Candidate("--lora_rank 16", "trains adapters only", CostLevel.ADAPTERS)
        if job.dtype == "float32":
            flags = f"--lora_rank 16 {_sixteen_bit_flags(job)}"
            yield Candidate(flags, "adapters on a 16-bit base", CostLevel.ADAPTERS)
    if not job.quantization_bit and job.zero_stage < 3:
        flags = "--quantization_bit 4" if job.lora_rank else "--lora_rank 16 --quantization_bit 4"
        yield Candidate(flags, "adapters on a 4-bit base", CostLevel.QUANTIZED)
    if job.zero_stage or job.device_map:
        yield Candidate(
            f"--gpus {2 * job.gpus}", "more GPUs, a larger total batch", CostLevel.MORE_GPUS
        )
    if job.completion_len > 1:
        flags = f"--completion_len {job.completion_len // 2}"
        yield Candidate(flags, "cuts long completions", CostLevel.ANOTHER_BATCH)
    if job.seq_len > 1:
        yield Candidate(
            f"--seq_len {job.seq_len // 2}", "cuts long examples", CostLevel.ANOTHER_BATCH
        )
