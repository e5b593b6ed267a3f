"""The inputs of a plan."""

from dataclasses import dataclass, fields
from functools import cache
from importlib import metadata
from typing import Any, Literal

from packaging.version import Version

from minimoment.core.errors import InputError
from minimoment.tools.cards import Card
from minimoment.tools.hf.models import nearest_config, weight_dtype
from minimoment.tools.runconfig import NotUnderstood, Setup, values
from minimoment.tools.runconfig.arguments import Arguments
from minimoment.tools.runconfig.hardware import card_of
from minimoment.tools.runconfig.settings import Objective, RunSettings

Device = Literal["gpu", "cpu"]
#: How the logits are made. "whole": at once, and so is their softmax. "selective": at once, with a
#: softmax for each sequence. "tiled": by TRL's fused head. "chunked": by Liger's loss, which may
#: add each chunk to the head's gradient "by_copy".
Logits = Literal["whole", "selective", "tiled", "chunked", "chunked_by_copy"]
#: The first releases that tile the logits, and that add to the head's gradient in place.
TILING_TRL, IN_PLACE_LIGER = "1.15", "0.8.3"


@dataclass(frozen=True)
class PassSpec:
    """All that decides what a forward and backward pass allocates. Equal passes share a trace."""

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
    attn_implementation: str
    logits_dtype: str | None
    logits: Logits
    tensor_parallel: int
    context_parallel: int
    batch_size: int
    #: One rank's tokens of a sequence, or of a prompt and of its completion.
    seq_len: int
    completion_len: int
    #: The completions that the model itself makes in one batch.
    generated_at_once: int
    #: zero.Init's own linear layer makes gradients that autograd can add to without a copy.
    sums_in_place: bool


@dataclass(frozen=True)
class TrainingJob(RunSettings):
    """A set-up's settings with nothing left open, and the few more that only a plan needs."""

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

    @property
    def trained_dtype(self) -> str:
        """How the weights that train are stored. Accelerate lifts FSDP's to float32."""
        lifted = self.engine == "fsdp" and self.mixed_precision and not self.quantization_bit
        return "float32" if lifted else self.trainable_dtype or self.dtype

    @property
    def card(self) -> Card | None:
        return card_of(self)

    @property
    def fp32_embeddings(self) -> bool:
        """axolotl lifts the embeddings, the head and the norms, unless a kernel needs 16 bits."""
        plain = not (
            self.lora_rank or self.cut_cross_entropy or self.attn_implementation == "flash"
        )
        return self.framework == "axolotl" and plain and self.engine in ("single", "ddp")

    @property
    def through_trl(self) -> bool:
        """The Trainer alone has no objective but "sft"."""
        return self.framework == "trl" or (self.framework == "trainer" and self.objective != "sft")

    @property
    def can_tile(self) -> bool:
        return self.through_trl and self.objective not in ("orpo", "reward")

    @property
    def logits(self) -> Logits:
        if self.can_tile and not self.logits_dtype and not installed_before("trl", TILING_TRL):
            return "tiled"
        if self.objective != "sft":
            return "whole" if self.framework.startswith("llamafactory") else "selective"
        if not self.chunked_loss:
            return "whole"
        old = installed_before("liger-kernel", IN_PLACE_LIGER) or (self.card and not self.card.bf16)
        return "chunked_by_copy" if old else "chunked"

    @property
    def one_pass(self) -> PassSpec:
        gathered = self.mixed_precision if self.engine == "fsdp" else None
        generates = self.objective == "grpo" and not (self.use_vllm or self.vllm_share)
        own: dict[str, Any] = {
            "seq_len": -(-self.seq_len // self.context_parallel),
            "completion_len": -(-self.completion_len // self.context_parallel),
            "generated_at_once": generates * self.batch_size * self.gradient_accumulation_steps,
            "frozen_dtype": gathered or self.dtype,
            "trained_dtype": gathered or self.trained_dtype,
            "autocast": None if self.engine == "deepspeed" else self.mixed_precision,
            "sums_in_place": self.engine == "deepspeed" and self.sharded_loading,
        }
        if not self.lora_rank:
            own |= {"lora_target": (), "lora_dropout": 0.0, "modules_to_save": ()}
        same = {f.name: getattr(self, f.name) for f in fields(PassSpec) if f.name not in own}
        return PassSpec(**same, **own)


@cache
def installed_before(package: str, release: str) -> bool:
    """A plan follows the release that is installed here, or else the current one."""
    try:
        return Version(metadata.version(package)) < Version(release)
    except metadata.PackageNotFoundError:
        return False


def job_of(setup: Setup) -> TrainingJob:
    """The job that a set-up describes, with its model's config read."""
    if setup.settings.model is None:
        raise InputError(
            "The set-up names no model. Add --model with a Hub name, a folder or a config.json."
        )
    config, _ = nearest_config(setup.settings.model)
    hidden_size = getattr(config.get_text_config(), "hidden_size", None)
    if not isinstance(hidden_size, int):
        raise InputError(
            f"The config of {setup.settings.model} has no hidden_size. "
            "minimoment plans language models."
        )
    setup = setup.with_model(hidden_size=hidden_size, dtype=weight_dtype(config))
    bf16 = setup.deepspeed.resolved.get("bf16") if setup.deepspeed else None
    bf16 = bf16 if isinstance(bf16, dict) and bf16.get("enabled") is True else {}
    arguments = Arguments([dict(setup.arguments)])
    return TrainingJob(
        **vars(setup.settings),
        not_understood=setup.not_understood,
        device="cpu" if arguments.on("use_cpu", "no_cuda") else "gpu",
        cut_cross_entropy=setup.settings.chunked_loss
        and bool(arguments.on("CutCrossEntropyPlugin")),
        use_vllm=bool(arguments.on("use_vllm", "trl.use_vllm")),
        vllm_ranks=arguments.value(values.whole(1), "vllm_tensor_parallel_size", otherwise=1),
        framework=setup.framework,
        paddle=setup.framework == "paddlenlp",
        bf16_master_weights_and_grads=bf16.get("bf16_master_weights_and_grads") is True,
        bf16_optimizer_states=bf16.get("bf16_optimizer_states") is True,
    )
