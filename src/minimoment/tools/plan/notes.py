"""The text that comes with a plan's figures. `make_plan` collects it.

`not_modelled` lists the parts of a run that the plan leaves out, and these can withhold the
verdict. `explanatory_notes` says how the run was counted, and has no effect on the verdict.
"""

from collections.abc import Iterator

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.dtypes import ITEM_BYTES
from minimoment.step.recipes import parse_recipe
from minimoment.tools.hf.models import nearest_config
from minimoment.tools.plan.job import DRY_RUN_HINT, IN_PLACE_LIGER, TILING_TRL, TrainingJob
from minimoment.tools.plan.tracing.trace import Trace
from minimoment.tools.plan.tracing.trainable import model_part
from minimoment.tools.runconfig import NotUnderstood, Origin
from minimoment.tools.runconfig.backward import sixteen_bit_flags


class OnlyAdds(NotUnderstood):
    """Something that is left out and can only take more memory, so it cannot overturn a no."""


def not_modelled(job: TrainingJob, trace: Trace) -> Iterator[NotUnderstood]:
    """The settings whose effect on memory the plan leaves out or only approximates."""

    def setting(name: str, why: str, *, only_saves: bool = False) -> NotUnderstood:
        return NotUnderstood(Origin("flag", key=name), why, only_saves=only_saves)

    if _trains_a_tower(job, trace) and not job.is_text_only:
        why = "is off, and the activations of a tower that trains depend on the images"
        yield OnlyAdds(Origin("flag", key="freeze_vision_tower"), why)
    quantized = getattr(job.config, "quantization_config", None)
    if quantized and not job.quantization_bit:
        why = "is not given, so the quantised checkpoint is planned as if it were not quantised"
        yield setting("quantization_bit", why, only_saves=True)
    if job.tensor_parallel > 1 and (job.paddle or job.engine == "deepspeed"):
        library = "Paddle" if job.paddle else "DeepSpeed"
        yield setting(
            "tensor_parallel", f"is planned as transformers splits, not as {library} does"
        )
    if job.tensor_parallel > 1 and job.optim == "muon":
        yield setting("optim", "is planned without the matrices that Muon gathers")
    if job.layerwise and job.tensor_parallel * job.context_parallel > 1:
        yield setting("optim_args", "has layerwise, which is not known to run with a split model")
    vllm_weights = sum(weight.numel for weight in trace.weights) * 2 / job.vllm_ranks
    if job.gpu_memory and 0 < job.vllm_share * job.gpu_memory < vllm_weights:
        why = f"is too small for vLLM's {_gib(vllm_weights)} of 16-bit weights"
        yield setting("vllm_share", why)
    for name in ("offload_optimizer", "offload_param"):
        if job.host_memory and getattr(job, name) == "nvme":
            yield setting(name, "is nvme, which is counted as host memory", only_saves=True)
    is_whole = job.logits == "whole" and not (job.logits_dtype or job.live)
    if job.uses_trl and job.objective == "sft" and is_whole:
        why = f"can be chunked_nll before TRL {TILING_TRL}, whose saving is not counted"
        yield setting("loss_type", why, only_saves=True)
    if job.chunked_loss and job.logits == "selective" and job.objective != "reward":
        why = f"is not counted under {job.objective.upper()}"
        yield setting("chunked_loss", why, only_saves=True)


def _trains_a_tower(job: TrainingJob, trace: Trace) -> bool:
    """Whether a tower that the trace has not run would train."""
    trained = (weight for weight in trace.weights if weight.trainable)
    return not job.live and any(model_part(weight.name) == "tower" for weight in trained)


def explanatory_notes(job: TrainingJob, trace: Trace, *, second_pass: bool) -> Iterator[str]:
    if not job.live:
        yield from _stand_in_notes(job, trace)
    if not job.live or job.logits.startswith("chunked") or job.objective == "grpo":
        yield from _loss_notes(job, trace)
    yield from _model_notes(job, trace)
    yield from _engine_notes(job)
    yield from _optimizer_notes(job)
    if job.layerwise:
        yield from _layerwise_notes(job, second_pass=second_pass)


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def _stand_in_notes(job: TrainingJob, trace: Trace) -> Iterator[str]:
    """How a model that is built from its config, and a made-up batch, differ from the run's."""
    config, remote = nearest_config(job.model)
    if remote:
        yield (
            f"The model type {remote!r} needs code from its repository, which is never run. It is "
            f"planned as the nearest built-in architecture, {trace.architecture}."
        )
    if _trains_a_tower(job, trace) and job.is_text_only:
        yield f"Nothing names images or audio, so the tower is taken to be idle. {DRY_RUN_HINT}"
    elif hasattr(config, "vision_config") or hasattr(config, "audio_config"):
        yield f"The activations are those of text alone, without images or audio. {DRY_RUN_HINT}"
    if job.fp32_embeddings and job.trained_dtype != "float32":
        yield (
            "axolotl keeps the embeddings, the output head and the norms in float32. With "
            "FlashAttention or cut_cross_entropy, it keeps them in 16 bits."
        )


def _model_notes(job: TrainingJob, trace: Trace) -> Iterator[str]:
    if trace.idle:
        yield (
            f"{len(trace.idle)} tensors are not frozen but get no gradient, such as "
            f"{trace.idle[0]}. No state is counted for them."
        )
    stacked_experts = [w for w in trace.weights if "expert" in w.name and len(w.role.shape) == 3]
    expert_bytes = sum(weight.numel for weight in stacked_experts) * ITEM_BYTES[job.dtype]
    if job.quantization_bit and expert_bytes:
        yield (
            "bitsandbytes quantises only linear layers, and this model's experts are stacked "
            f"tensors. They stay in {job.dtype}, and take {_gib(expert_bytes)}."
        )
    if job.attn_implementation != "eager" and not trace.fused_attention:
        yield f"{trace.architecture} has no {job.attn_implementation} attention: eager is counted."
    if job.paddle:
        yield "The activations are traced on transformers' version of the model, not on Paddle's."


def _loss_notes(job: TrainingJob, trace: Trace) -> Iterator[str]:
    if job.logits == "tiled":
        yield (
            f"The logits are counted in tiles, as TRL makes them since {TILING_TRL}. An older TRL "
            "holds them whole: add --logits_dtype float32 to plan that."
        )
    elif job.logits.startswith("chunked"):
        yield "Only the chunked loss is counted. Liger's other kernels save some activations too."
        if trace.head and trace.head.trainable:
            counted = "is" if job.logits == "chunked_by_copy" else "is not"
            yield (
                f"Before {IN_PLACE_LIGER}, and on cards without bf16, Liger's chunked loss adds to "
                f"the output head's gradient through copies of {_gib(6 * trace.head.numel)}, which "
                f"can be more than the logits that it saves. That {counted} counted."
            )
    elif job.chunked_loss and job.logits == "whole":
        yield f"LLaMA-Factory makes whole logits under {job.objective.upper()}, also with Liger."
    if job.objective == "grpo":
        if job.live:
            yield (
                "GRPO's step needs generated text, so a stand-in was traced on the model. A run "
                "that goes beyond max_completion_length, as with tools, needs more."
            )
        else:
            yield "Rewards are taken to be functions. A reward model would add its own weights."
        if job.use_vllm and not job.vllm_share:
            yield "vLLM runs as a server, whose GPUs are not in this plan."


def _engine_notes(job: TrainingJob) -> Iterator[str]:
    accumulates = job.gradient_accumulation_steps > 1 and not job.keeps_no_gradients
    if job.engine == "fsdp" and accumulates and job.zero_stage:
        yield "While gradients accumulate, the Trainer has FSDP keep them whole on every device."
    if job.zero_stage == 3 and job.engine == "deepspeed" and not job.sharded_loading:
        yield "zero.Init is not active, so every device loads the whole model before it is sharded."
    if "nvme" in (job.offload_optimizer, job.offload_param):
        yield "What goes to NVMe is counted under host memory."
    if job.device_map and job.gpus > 1:
        yield 'The layers are placed as device_map="auto" does. This is the fullest GPU.'


def _optimizer_notes(job: TrainingJob) -> Iterator[str]:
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
    if job.step_in_backward and job.optim in OPTIM_NAMES:
        yield from _step_in_backward_notes(job)
    elif job.step_in_backward:
        yield f"{job.optim} has no step_in_backward(): each weight is given its own optimizer."
        if job.max_grad_norm:
            yield "step_in_backward() cannot clip gradients. Run with --max_grad_norm 0."


def _layerwise_notes(job: TrainingJob, *, second_pass: bool) -> Iterator[str]:
    if job.device == "gpu" and job.offload and job.engine == "single":
        yield (
            "With offload this is the least that the GPU needs. After the first two steps, it "
            "keeps copies of the blocks that it has room for, and fewer bytes cross the bus."
        )
    elif job.device == "gpu":
        yield (
            "With layerwise this is the least that the GPU needs. After the first two steps, the "
            "checkpointed inputs that it has room for no longer wait on the host."
        )
    if job.waits_for_norm and job.clip == "exact":
        yield _exact_clip_note(job, second_pass=second_pass)
    if job.offload and job.gpus > 1:
        yield (
            "Each rank loads the whole model before FSDP2 shards it. That is not counted on the "
            "host, since the ranks share a checkpoint that is mapped from disk in its own dtype."
        )
    if job.engine == "ddp":
        yield "DDP's buckets are counted while loading. layerwise frees them in the first pass."
    yield from _float32_weights_note(job, job.mode)


def _exact_clip_note(job: TrainingJob, *, second_pass: bool) -> str:
    if job.device == "cpu":
        return "On a CPU the exact clip takes a second pass, for about 1.75 times the arithmetic."
    if second_pass:
        return (
            "The host has no room for the gradients, so the exact clip is planned with a second "
            "pass, for about 1.75 times the arithmetic. clip=predicted needs neither."
        )
    return (
        "Finished gradients wait on the host for the global norm. If it lacks that room, a "
        "second pass costs about 1.75 times the arithmetic. clip=predicted needs neither."
    )


def _float32_weights_note(job: TrainingJob, mode: str) -> Iterator[str]:
    if job.trained_dtype == "float32" and not job.lora_rank:
        yield (
            f"The weights train in float32, which undoes much of {mode}'s saving. "
            f"Add {sixteen_bit_flags(job, job.framework)}."
        )


def _step_in_backward_notes(job: TrainingJob) -> Iterator[str]:
    differences = step_in_backward_differences(job)
    if differences:
        yield f"With step_in_backward the training differs: {'; '.join(differences)}."
    state_format = parse_recipe(job.optim, job.optim_args).format_of(job.trained_dtype)
    noise_matters = job.gradient_accumulation_steps > 1 or not state_format.has_momentum
    if state_format.weight == "float32":
        yield from _float32_weights_note(job, "step_in_backward")
    elif state_format.master_bits == 16 and noise_matters:
        yield (
            "With step_in_backward, master_bits=16 adds rounding noise that costs loss over a "
            "long run. Use master_bits=20 if it fits: see docs/one-card.md."
        )


def step_in_backward_differences(job: TrainingJob) -> list[str]:
    """Phrases on how `step_in_backward` differs from ordinary accumulation and clipping."""
    recipe = parse_recipe(job.optim, job.optim_args)
    passes = job.gradient_accumulation_steps
    differences = []
    if not recipe.options.get("momentum", True):
        differences.append("there is no momentum")
    if passes > 1:
        differences.append(
            f"each of the {passes} micro-batches takes a small step at lr / sqrt({passes})"
        )
    if job.max_grad_norm:
        ratio = recipe.arguments(job.max_grad_norm).get("max_grad_ratio")
        if ratio:
            differences.append(
                f"max_grad_norm becomes max_grad_ratio={ratio:g}, a clip for each tensor"
            )
        else:
            differences.append("max_grad_norm is not applied")
    return differences
