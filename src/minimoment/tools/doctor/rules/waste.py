"""Wasted memory."""

import re

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.tools.doctor.evidence import DEEPSPEED, issues, source
from minimoment.tools.doctor.model import ModelSizes
from minimoment.tools.doctor.rule import MissingInput, Problem, Problems, RunCase, rule
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.backward import sixteen_bit_flags
from minimoment.tools.runconfig.settings import PAIRED_OBJECTIVES
from minimoment.tools.runconfig.translate.deepspeed import ZERO

_GIB = 2**30
#: An upper bound for a model that is not known: no smaller one has more adapters at a given rank.
_LLAMA_70B = ModelSizes(hidden=8192, intermediate=28672, layers=80, vocabulary=128256, dtype=None)
_EMBEDDINGS = re.compile(r"embed|lm_head|output_layer|wte")
_NEW_TOKENS = ("resize_vocab", "add_tokens", "add_special_tokens", "new_special_tokens")
_SMALL_OPTIMIZERS = re.compile(r"[48]bit|adam_mini_package|adafactor|galore|apollo")


@rule(
    "At stage 2, `reduce_bucket_size` is over twice the parameters that train (as with LoRA), and "
    "the excess takes at least 256 MiB.",
    'Set "reduce_bucket_size" to "auto", or to between 1e7 and 1e8.',
    source("deepspeed", "zero/stage_1_and_2.py"),
    *issues(DEEPSPEED, 1302),
)
def oversized_buckets(case: RunCase) -> Problems:
    config, settings = case.at_stage(2), case.settings
    size = settings.reduce_bucket_size
    if (
        not (config and size and settings.contiguous_gradients)
        or config.config_origin.kind == "assumed"
    ):
        return
    bytes_per_element = 4 if settings.dtype == "float32" else 2
    if settings.overlap_comm:  # DeepSpeed then keeps two buckets.
        bytes_per_element *= 2

    def oversized(trained: int) -> bool:
        return size >= 2 * trained and (size - trained) * bytes_per_element >= _GIB / 4

    def trained(shape: ModelSizes) -> int:
        if not settings.lora_rank:
            return shape.parameters
        trained_in_full = len(settings.modules_to_save) * shape.vocabulary * shape.hidden
        return shape.lora_parameters(settings.lora_rank) + trained_in_full

    if not oversized(0):
        return
    if case.model_sizes is None and oversized(trained(_LLAMA_70B)):
        needed = f"even a 70B model trains only about {trained(_LLAMA_70B):.1e} at this rank"
    elif oversized(trained(case.model())):
        needed = f"only about {trained(case.model()):.1e} parameters train"
    else:
        return
    two_buckets = " (two buckets, for overlap_comm)" if settings.overlap_comm else ""
    gibibytes = size * bytes_per_element / _GIB
    yield Problem(
        "warning",
        config.origin(f"{ZERO}.reduce_bucket_size"),
        f"A bucket of {size:.1e} elements takes {gibibytes:.2f} GiB on every GPU{two_buckets}, "
        f"and {needed}.",
    )


@rule(
    "The logits and their copies in the loss (batch x length x vocabulary x about 12 bytes) take "
    "a quarter of the GPU, or 8 GiB if none is given; or `upcast_lmhead_output` adds a "
    "copy. No ZeRO stage shards them.",
    "Use a fused or chunked loss, such as Liger's, or a smaller micro-batch.",
    source("transformers", "loss/loss_utils.py"),
    source("llamafactory", "model/model_utils/checkpointing.py"),
)
def logits_dominate(case: RunCase) -> Problems:
    settings = case.settings
    # From 1.15 TRL computes the logits in tiles, and a reward model has no logits.
    is_trl = case.setup.framework == "trl" and not settings.logits_dtype
    tiled = is_trl and case.release("trl").within("1.15") is not False
    if settings.chunked_loss or settings.objective == "reward":
        return
    if tiled and settings.objective != "orpo":
        return
    if upcast := case.arguments.on("upcast_lmhead_output"):
        yield Problem(
            "warning",
            upcast.origin,
            "This keeps the logits in fp32, at twice the size, and no ZeRO stage shards them. The "
            "loss of transformers casts them up by itself.",
            "Remove it.",
        )
    vocabulary = case.model().vocabulary
    if case.origin("seq_len").kind == "assumed" and not settings.completion_len:
        raise MissingInput("--seq_len")
    rows = settings.batch_size * (2 if settings.objective in PAIRED_OBJECTIVES else 1)
    tokens = (settings.completion_len or settings.seq_len) // settings.context_parallel
    size = rows * tokens * vocabulary * 12 // settings.tensor_parallel
    memory = settings.gpu_memory or 32 * _GIB
    if size >= memory / 4:
        yield Problem(
            "warning",
            case.origin("seq_len" if case.origin("seq_len").stated else "model"),
            f"For a full batch, the logits of {rows} x {tokens} tokens x {vocabulary} words and "
            f"their copies take about {size / _GIB:.1f} GiB on every GPU. No ZeRO stage shards "
            "them.",
        )


@rule(
    "LoRA also trains the embedding or the output head, and no tokens are added. Qwen's "
    '`finetune.py` does that by itself for a model whose path lacks "chat".',
    "Train them only if the run adds tokens, or uses some that the model has never seen.",
    "https://github.com/QwenLM/Qwen/blob/main/finetune.py",
)
def lora_trains_embeddings(case: RunCase) -> Problems:
    settings = case.settings
    trained = [name for name in settings.modules_to_save if _EMBEDDINGS.search(name)]
    written = [case.arguments[name].value for name in _NEW_TOKENS if name in case.arguments]
    adds_tokens = any(str(value).lower() not in ("none", "false", "[]") for value in written)
    if not settings.lora_rank or not trained or adds_tokens:
        return
    where = case.origin("modules_to_save")
    cause = 'The model\'s path lacks "chat", so finetune.py' if "use_lora" in where.key else "This"
    count = (
        len(trained) * case.model_sizes.vocabulary * case.model_sizes.hidden
        if case.model_sizes
        else 0
    )
    size = f" ({count:.1e} parameters)" if count else ""
    yield Problem(
        "warning",
        where,
        f"{cause} trains {' and '.join(trained)} in full{size}, with gradients and optimizer "
        "state that usually outweigh the adapters' many times.",
    )


@rule(
    "A memory-saving optimizer saves next to nothing under LoRA, and `offload_param` does nothing "
    "below stage 3.",
    "Cut the activations instead, or use stage 3 to offload parameters.",
    *issues("PaddlePaddle/PaddleNLP", 10413),
    source("deepspeed", "zero/config.py"),
)
def saving_has_no_effect(case: RunCase) -> Problems:
    settings = case.settings
    is_small_optimizer = settings.optim in OPTIM_NAMES or _SMALL_OPTIMIZERS.search(settings.optim)
    if is_small_optimizer and settings.lora_rank and not settings.modules_to_save:
        yield Problem(
            "note",
            case.origin("optim"),
            "Under LoRA only the adapters have optimizer state, so a smaller optimizer will "
            "hardly lower the peak.",
            "Cut the activations instead: `minimoment plan` shows where the memory goes.",
        )
    config = case.at_stage(0, 1, 2)
    offload = config.find(values.device, f"{ZERO}.offload_param.device") if config else None
    if offload and offload.value != "none":
        yield Problem(
            "warning",
            offload.origin,
            f"Stage {settings.zero_stage} accepts this and offloads no parameters.",
            "Use stage 3, or remove it.",
        )


@rule(
    "With `layerwise` or `step_in_backward`, the weights are most of the memory, and they are cast "
    "to fp32: by LLaMA-Factory without `pure_bf16`, or by Accelerate under FSDP's mixed precision.",
    "Keep the weights in 16 bits, and set master_bits=20 in optim_args.",
    source("llamafactory", "model/adapter.py"),
    source("accelerate", "utils/fsdp_utils.py"),
)
def fp32_weights_undo_saving(case: RunCase) -> Problems:
    settings = case.settings
    setting = "trainable_dtype" if settings.trainable_dtype else "dtype"
    if not settings.keeps_no_gradients or settings.lora_rank or case.setup.deepspeed:
        return
    if getattr(settings, setting) == "float32" and case.knows(setting):
        mode = settings.mode
        asked = case.origin("optim_args" if settings.layerwise else mode)
        yield Problem(
            "warning",
            case.origin(setting) if case.origin(setting).stated else asked,
            f"The weights will train in fp32, which undoes much of {mode}'s saving.",
            f"Add {sixteen_bit_flags(settings, case.setup.framework)}.",
        )
