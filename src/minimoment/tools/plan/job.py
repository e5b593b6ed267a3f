"""The input of a plan: a `TrainingJob`, built from a set-up (the user's files and flags)."""

import re
from dataclasses import dataclass, fields
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, Protocol

from packaging.version import Version

from minimoment.core.errors import InputError
from minimoment.core.integers import ceil_div
from minimoment.step.recipes import parse_recipe
from minimoment.tools.cards import Card
from minimoment.tools.hf.models import nearest_config, weight_dtype
from minimoment.tools.runconfig import NotUnderstood, Setup, values
from minimoment.tools.runconfig.arguments import Arguments
from minimoment.tools.runconfig.hardware import card_of
from minimoment.tools.runconfig.settings import Objective, RunSettings

Device = Literal["gpu", "cpu"]
#: How the trainer computes the logits and the loss.
#:   "whole": all logits at once, and their softmax too.
#:   "selective": all logits at once, but the softmax for one sequence at a time.
#:   "tiled": one tile at a time, in TRL's fused head.
#:   "chunked": a few tokens at a time, in Liger's loss.
#:   "chunked_by_copy": the same, but each chunk is added to the head's gradient through a copy.
LogitsMode = Literal["whole", "selective", "tiled", "chunked", "chunked_by_copy"]
#: The first release of TRL that tiles the logits.
TILING_TRL = "1.15"
#: The first release of Liger that adds to the head's gradient in place.
IN_PLACE_LIGER = "0.8.3"
DRY_RUN_HINT = 'Put "minimoment run --dry-run" before the command, to plan what the script builds.'
#: Keys of the configs of speech models, which have a vocabulary but do not take text alone.
_AUDIO_INPUTS = ("num_mel_bins", "conv_stride", "input_feat_per_channel")
_MEDIA = re.compile(
    r"image|img|video|vision|visual|pixel|audio|speech|multi.?modal|omni|llava|caption|idefics"
    r"|paligemma|vl(?!lm)|vqa|(?<![a-z])(mm|vit|ocr|coco)(?![a-z])"
)
_KEYS_OF_TEXT = ("dataset_text_field", "text_column_name")


@dataclass(frozen=True)
class PassSpec:
    """The settings that decide what one forward and backward pass allocates.

    It is the key of the cache of traces, so jobs that differ in other settings share a trace.
    """

    model: str
    device: Device
    frozen_dtype: str
    trained_dtype: str
    fp32_embeddings: bool
    autocast: str | None
    objective: Objective
    reference_model: bool
    freeze_vision_tower: bool
    freeze_projector: bool
    freeze_language_model: bool
    trainable_layers: int
    lora_rank: int
    lora_target: tuple[str, ...]
    lora_dropout: float
    modules_to_save: tuple[str, ...]
    quantization_bit: int
    gradient_checkpointing: bool
    layerwise: bool
    #: Whether `layerwise`'s loss keeps a copy of the head's weight, which FSDP2 may free.
    copies_head: bool
    attn_implementation: str
    logits_dtype: str | None
    logits: LogitsMode
    tensor_parallel: int
    context_parallel: int
    batch_size: int
    #: One rank's tokens of a sequence, or of a prompt and of its completion.
    seq_len: int
    completion_len: int
    #: The number of completions that the model generates in one batch. 0 if vLLM generates them.
    generation_batch_size: int
    #: Whether autograd adds up the gradients of a tied weight without a copy, as it can with the
    #: linear layer that DeepSpeed's zero.Init installs.
    sums_in_place: bool


class Tracer(Protocol):
    """A model and a training step that exist in this process. See `from_trainer.tracer`."""

    config: Any
    hidden_size: int
    is_on_another_device: bool

    def trace(self, spec: PassSpec) -> Any: ...


@dataclass(frozen=True)
class TrainingJob(RunSettings):
    """A set-up's settings with every default filled in, and a few that only the planner needs."""

    model: str
    dtype: str
    reduce_bucket_size: int
    prefetch_bucket_size: int
    param_persistence_threshold: int

    device: Device
    framework: str
    paddle: bool
    bf16_master_weights_and_grads: bool
    bf16_optimizer_states: bool
    cut_cross_entropy: bool
    use_vllm: bool
    #: The GPUs over which a colocated vLLM splits its copy of the model.
    vllm_ranks: int
    not_understood: tuple[NotUnderstood, ...]
    #: Whether a model that has a tower seems to get only text.
    is_text_only: bool
    #: The user's own model and training step, if they are traced in place of the config's.
    live: Tracer | None

    @property
    def config(self) -> Any:
        """The model's config. A live model that is not of transformers has none."""
        return self.live.config if self.live else nearest_config(self.model)[0]

    @property
    def has_cuda_overhead(self) -> bool:
        """A plan knows the context and the allocator of no other device."""
        return self.device == "gpu" and not (self.live and self.live.is_on_another_device)

    @property
    def mixes_dtypes(self) -> bool:
        """Whether each weight is stored in the dtype that it has in the trace."""
        return self.engine in ("single", "ddp") if self.live else self.fp32_embeddings

    @property
    def trained_dtype(self) -> str:
        """The dtype in which the trainable weights are stored."""
        if self.fsdp_upcasts and not self.quantization_bit:
            return "float32"
        return self.trainable_dtype or self.dtype

    @property
    def card(self) -> Card | None:
        return card_of(self)

    @property
    def clip(self) -> str:
        """Under `layerwise`, how the global norm is known: "exact" or "predicted"."""
        return parse_recipe(self.optim, self.optim_args).clip

    @property
    def waits_for_norm(self) -> bool:
        """Under `layerwise`, whether a clip or a loss scaler needs the global norm."""
        own_limit = parse_recipe(self.optim, self.optim_args).options.get("max_grad_norm")
        # ms-swift skips a step whose norm is a NaN, even without a clip.
        skips_steps = self.mixed_precision == "float16" or self.framework == "swift"
        return bool(self.max_grad_norm or own_limit or skips_steps)

    @property
    def fp32_embeddings(self) -> bool:
        """Whether axolotl casts the embeddings, the output head and the norms to float32."""
        if self.lora_rank or self.cut_cross_entropy or self.attn_implementation == "flash":
            return False
        return self.framework == "axolotl" and self.engine in ("single", "ddp")

    @property
    def uses_trl(self) -> bool:
        """Whether a trainer of TRL runs. The plain Trainer has no objective but "sft"."""
        return self.framework == "trl" or (self.framework == "trainer" and self.objective != "sft")

    @property
    def logits(self) -> LogitsMode:
        can_tile = self.uses_trl and self.objective not in ("orpo", "reward")
        if can_tile and not self.logits_dtype and not installed_before("trl", TILING_TRL):
            return "tiled"
        if self.objective != "sft":
            return "whole" if self.framework.startswith("llamafactory") else "selective"
        if not self.chunked_loss:
            return "whole"
        if installed_before("liger-kernel", IN_PLACE_LIGER) or (self.card and not self.card.bf16):
            return "chunked_by_copy"
        return "chunked"

    @property
    def pass_spec(self) -> PassSpec:
        """The settings of one micro-batch on one rank."""
        # FSDP casts the weights to the mixed-precision dtype as it gathers them.
        gathered_dtype = self.mixed_precision if self.engine == "fsdp" else None
        generates = self.objective == "grpo" and not (self.use_vllm or self.vllm_share)
        examples_per_step = self.batch_size * self.gradient_accumulation_steps
        derived: dict[str, Any] = {
            "seq_len": ceil_div(self.seq_len, self.context_parallel),
            "completion_len": ceil_div(self.completion_len, self.context_parallel),
            "generation_batch_size": examples_per_step if generates else 0,
            "frozen_dtype": gathered_dtype or self.dtype,
            "trained_dtype": gathered_dtype or self.trained_dtype,
            "autocast": None if self.engine == "deepspeed" else self.mixed_precision,
            "sums_in_place": self.engine == "deepspeed" and self.sharded_loading,
            "copies_head": self.layerwise and self.engine == "fsdp",
        }
        if not self.lora_rank:
            derived |= {"lora_target": (), "lora_dropout": 0.0, "modules_to_save": ()}
        elif self.framework == "trl" and not self.lora_target:  # TRL leaves the choice to PEFT.
            derived["lora_target"] = ("all-linear",)
        copied = {f.name: getattr(self, f.name) for f in fields(PassSpec) if f.name not in derived}
        return PassSpec(**copied, **derived)


@cache
def installed_before(package: str, release: str) -> bool:
    """Whether the installed package is older than `release`. A missing one counts as current."""
    try:
        return Version(metadata.version(package)) < Version(release)
    except metadata.PackageNotFoundError:
        return False


def build_job(setup: Setup, live: Tracer | None = None) -> TrainingJob:
    """Read the model's config, and fill in the settings whose defaults depend on it."""
    if live:
        setup = setup.with_model(hidden_size=live.hidden_size)
    else:
        config = _language_model_config(setup.settings.model)
        setup = setup.with_model(config.get_text_config().hidden_size, weight_dtype(config))
    deepspeed_bf16 = setup.deepspeed.resolved.get("bf16") if setup.deepspeed else None
    if not isinstance(deepspeed_bf16, dict) or deepspeed_bf16.get("enabled") is not True:
        deepspeed_bf16 = {}
    arguments = Arguments([dict(setup.arguments)])
    return TrainingJob(
        **vars(setup.settings),
        not_understood=setup.not_understood,
        live=live,
        is_text_only=not live and _is_text_only(setup),
        device="cpu" if arguments.on("use_cpu", "no_cuda") else "gpu",
        cut_cross_entropy=setup.settings.chunked_loss
        and bool(arguments.on("CutCrossEntropyPlugin")),
        use_vllm=bool(arguments.on("use_vllm", "trl.use_vllm")),
        vllm_ranks=arguments.value(values.integer(1), "vllm_tensor_parallel_size", otherwise=1),
        framework=setup.framework,
        paddle=setup.framework == "paddlenlp",
        bf16_master_weights_and_grads=deepspeed_bf16.get("bf16_master_weights_and_grads") is True,
        bf16_optimizer_states=deepspeed_bf16.get("bf16_optimizer_states") is True,
    )


def _is_text_only(setup: Setup) -> bool:
    """Nothing in the set-up names images or audio, or unfreezes the tower.

    A model that is made for them, such as Qwen-VL, also needs a key that only text can have.
    """
    model = setup.settings.model or ""
    if setup.origins["freeze_vision_tower"].stated:
        return False
    words = [f"{key} {each.value}" for key, each in setup.arguments.items() if each.value != model]
    if _MEDIA.search(" ".join([*words, *(Path(file).name for file in setup.files)]).lower()):
        return False
    is_for_media = _MEDIA.search(nearest_config(model)[0].model_type)
    return not is_for_media or any(key in setup.arguments for key in _KEYS_OF_TEXT)


def _language_model_config(model: str | None) -> Any:
    if model is None:
        raise InputError(
            "The set-up names no model. Add --model with a Hub name, a folder or a config.json."
        )
    config, _ = nearest_config(model)
    text = config.get_text_config()
    has_sizes = all(isinstance(getattr(text, x, None), int) for x in ("hidden_size", "vocab_size"))
    if not has_sizes or any(hasattr(config, name) for name in _AUDIO_INPUTS):
        raise InputError(
            f"{model} is a {config.model_type} model, and plan makes up only batches of text. "
            f"{DRY_RUN_HINT}"
        )
    return config
