"""The changes that might make a job fit, and how much each asks of its owner."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.runconfig.hardware import lacks

SMALLEST = "--optim adamw_factored --optim_args moments=fp8,master_bits=24"


class Level(IntEnum):
    """What a change costs, from the mildest."""

    FREE = 0
    SLOWER = 1
    ANOTHER_OPTIMIZER = 2
    HOST_MEMORY = 3
    ANOTHER_ALGORITHM = 4
    ADAPTERS = 5
    QUANTIZED = 6
    MORE_GPUS = 7
    ANOTHER_BATCH = 8


class Option(NamedTuple):
    """`flags` is pairs of a flag and its value. `cost` is a phrase for the user."""

    flags: str
    cost: str
    level: Level


def options_for(job: TrainingJob, sizes: bool = True) -> list[Option]:
    """The mildest first. `sizes` is whether DeepSpeed's buckets and windows can be set."""
    groups = (_passes, _precision, _optimizers, _sharding, *[_sizes] * sizes, _smaller_job)
    return sorted((option for group in groups for option in group(job)), key=lambda o: o.level)


def for_the_card(job: TrainingJob) -> Option | None:
    """What a job must change before its card can run it."""
    flags, lacking = [], lacks(job)
    if "bf16" in lacking:
        # Loss scaling refuses fp16 gradients, unless something else unscales them.
        narrow = job.lora_rank or job.master_weights or job.step_in_backward or job.paddle
        if job.framework == "llamafactory":  # It loads the weights as they were saved.
            flags.append("--bf16 false --fp16 true --pure_bf16 false")
        elif job.framework == "axolotl" and not narrow:  # Its fp16 casts the weights too.
            flags.append("--bf16 false --fp16 false --dtype float32")
        else:
            flags.append(f"--bf16 false --fp16 true --dtype {'float16' if narrow else 'float32'}")
        flags += ["--trainable_dtype float32"] * (job.trainable_dtype == "bfloat16")
    flags += ["--attn_implementation sdpa"] * ("FlashAttention" in lacking)
    return Option(" ".join(flags), "", Level.FREE) if flags else None


def smaller_batches(job: TrainingJob) -> list[Option]:
    """The same step in more passes, the smallest pass first. KTO needs two examples in each."""
    examples = job.batch_size * job.gradient_accumulation_steps
    flags = "--per_device_train_batch_size {} --gradient_accumulation_steps {}"
    return [
        Option(flags.format(size, examples // size), "more, smaller passes", Level.SLOWER)
        for size in range(1 + (job.objective == "kto"), job.batch_size)
        if job.batch_size % size == 0
    ]


def _passes(job: TrainingJob) -> Iterator[Option]:
    if job.attn_implementation == "eager":
        yield Option("--attn_implementation sdpa", "", Level.FREE)
    if job.device == "gpu" and not job.expandable_segments and not job.paddle:
        # A colocated vLLM's sleep mode refuses them.
        if not job.vllm_share:
            yield Option("--expandable_segments true", "", Level.FREE)
        elif not job.vllm_sleeps:
            yield Option("--vllm_sleeps true", "vLLM reloads for each step", Level.SLOWER)
    yield from smaller_batches(job)[:1]
    if not job.gradient_checkpointing:
        yield Option("--gradient_checkpointing true", "a second forward pass", Level.SLOWER)
    if not job.chunked_loss and not job.paddle and not (job.card and job.card.capability < 7):
        yield Option("--use_liger_kernel true", "needs liger-kernel", Level.SLOWER)


def _sixteen_bits(job: TrainingJob) -> str:
    fp16 = job.mixed_precision == "float16" or (job.card and not job.card.bf16)
    return "--dtype float16 --fp16 true" if fp16 else "--dtype bfloat16 --bf16 true"


def _precision(job: TrainingJob) -> Iterator[Option]:
    level = Level.ANOTHER_OPTIMIZER
    if job.dtype == "float32" and (job.lora_rank or job.engine == "deepspeed"):
        yield Option(_sixteen_bits(job), "16-bit weights", level)
    elif job.trained_dtype == "float32" and not job.lora_rank and job.engine != "fsdp":
        if job.card and not job.card.bf16:
            return
        flags = "--dtype bfloat16 --trainable_dtype bfloat16 --bf16 true --optim adamw_factored"
        off = " --fp16 false" * (job.mixed_precision == "float16")
        yield Option(flags + off, "bf16 weights with remainders", level)


def _optimizers(job: TrainingJob) -> Iterator[Option]:
    if job.step_in_backward:
        return
    for flags in ("--optim adamw_factored", SMALLEST, "--optim adamw_mini"):
        yield Option(flags, "another optimizer", Level.ANOTHER_OPTIMIZER)
    if not job.paddle and job.engine != "fsdp":  # FSDP has failed to save its state.
        yield Option("--optim adamw_bnb_8bit", "needs bitsandbytes", Level.ANOTHER_OPTIMIZER)
    if job.optim == "adamw_torch":
        yield Option("--optim adamw_torch_fused", "", Level.FREE)


def _sharding(job: TrainingJob) -> Iterator[Option]:
    if job.device_map:
        return
    # A new JSON gets a smaller bucket than DeepSpeed's 5e8, as ms-swift's own files have.
    new_json = job.engine in ("single", "ddp") and not job.paddle and job.framework != "swift"
    bucket = " --reduce_bucket_size 1e8" * new_json
    for stage in range(max(job.zero_stage + 1, 2), 4) if job.gpus > 1 else ():
        yield Option(f"--zero_stage {stage}{bucket}", "more communication", Level.SLOWER)
    if job.zero_stage == 3 and not job.sharded_loading:
        yield Option("--sharded_loading true", "", Level.FREE)
    if job.paddle:
        return
    slower_step = "host memory and a slower step", Level.HOST_MEMORY
    if job.engine == "fsdp":
        if job.gradient_accumulation_steps > 1 and not job.step_in_backward:
            yield Option("--gradient_accumulation_steps 1", "a smaller batch", Level.ANOTHER_BATCH)
        if job.offload_param == "none":
            yield Option("--offload_param cpu", *slower_step)
        return
    # The host's AdamW would take the place of bitsandbytes' in silence, so it is asked for.
    adamw = " --optim adamw_torch_fused" * ("bit" in job.optim)
    offload = f"--offload_optimizer cpu{bucket}{adamw}"
    if job.offload_optimizer == "none":
        yield Option(offload if job.zero_stage else f"--zero_stage 2 {offload}", *slower_step)
    if job.offload_param == "none":
        flags = f"--zero_stage 3 {offload} --offload_param cpu"
        yield Option(flags, "host memory and much slower passes", Level.HOST_MEMORY)


def _sizes(job: TrainingJob) -> Iterator[Option]:
    if job.engine != "deepspeed":
        return
    if job.zero_stage and job.reduce_bucket_size > 10**8:
        yield Option("--reduce_bucket_size 1e8", "more, smaller messages", Level.FREE)
    if job.zero_stage == 3 and job.max_live_parameters > 10**8:
        flags = "--max_live_parameters 1e8 --max_reuse_distance 1e8"
        yield Option(flags, "more communication", Level.SLOWER)


def _smaller_job(job: TrainingJob) -> Iterator[Option]:
    if not job.lora_rank:
        yield Option("--lora_rank 16", "trains adapters only", Level.ADAPTERS)
        if job.dtype == "float32":
            flags = f"--lora_rank 16 {_sixteen_bits(job)}"
            yield Option(flags, "adapters on a 16-bit base", Level.ADAPTERS)
    if not job.quantization_bit and job.zero_stage < 3:
        flags = "--quantization_bit 4" if job.lora_rank else "--lora_rank 16 --quantization_bit 4"
        yield Option(flags, "adapters on a 4-bit base", Level.QUANTIZED)
    if job.zero_stage or job.device_map:
        yield Option(f"--gpus {2 * job.gpus}", "more GPUs, a larger total batch", Level.MORE_GPUS)
    if job.completion_len > 1:
        flags = f"--completion_len {job.completion_len // 2}"
        yield Option(flags, "cuts long completions", Level.ANOTHER_BATCH)
    if job.seq_len > 1:
        yield Option(f"--seq_len {job.seq_len // 2}", "cuts long examples", Level.ANOTHER_BATCH)
