"""The inputs of a plan."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from minimoment.core.dtypes import WEIGHT_DTYPES
from minimoment.core.errors import InputError
from minimoment.core.optimizers import NAMES
from minimoment.hf.models import nearest_config, weight_dtype
from minimoment.runconfig import Setup
from minimoment.runconfig.arguments import Arguments
from minimoment.runconfig.backward import find_obstacle
from minimoment.runconfig.settings import RunSettings
from minimoment.step.backward import refusal

Device = Literal["gpu", "cpu"]


@dataclass(frozen=True)
class PassSpec:
    """All that decides what a forward and backward pass allocates. Equal passes share a trace."""

    model: str
    device: Device
    frozen_dtype: str
    trained_dtype: str
    autocast: str | None
    lora_rank: int
    lora_target: tuple[str, ...]
    lora_dropout: float
    modules_to_save: tuple[str, ...]
    quantization_bit: int
    gradient_checkpointing: bool
    attn_implementation: str
    logits_dtype: str | None
    chunked_loss: bool
    batch_size: int
    seq_len: int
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

    @property
    def trained_dtype(self) -> str:
        """How the weights that train are stored. Accelerate lifts FSDP's to float32."""
        lifted = self.engine == "fsdp" and self.mixed_precision and not self.quantization_bit
        return "float32" if lifted else self.trainable_dtype or self.dtype

    @property
    def one_pass(self) -> PassSpec:
        gathered = self.mixed_precision if self.engine == "fsdp" else None
        own: dict[str, Any] = {
            "frozen_dtype": gathered or self.dtype,
            "trained_dtype": gathered or self.trained_dtype,
            "autocast": None if self.engine == "deepspeed" else self.mixed_precision,
            "sums_in_place": self.engine == "deepspeed" and self.sharded_loading,
        }
        if not self.lora_rank:
            own |= {"lora_target": (), "lora_dropout": 0.0, "modules_to_save": ()}
        same = {f.name: getattr(self, f.name) for f in fields(PassSpec) if f.name not in own}
        return PassSpec(**same, **own)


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
    return TrainingJob(
        **vars(setup.settings),
        device="cpu" if Arguments([dict(setup.arguments)]).on("use_cpu", "no_cuda") else "gpu",
        framework=setup.framework,
        paddle=setup.framework == "paddlenlp",
        bf16_master_weights_and_grads=bf16.get("bf16_master_weights_and_grads") is True,
        bf16_optimizer_states=bf16.get("bf16_optimizer_states") is True,
    )


def check_job(job: TrainingJob) -> None:
    """Refuse what a plan cannot count, and what could not run."""
    if job.dtype not in WEIGHT_DTYPES:
        raise InputError(
            f"A plan cannot count the {job.dtype} weights of {job.model}. Add --dtype."
        )
    for name in ("tensor_parallel", "pipeline_parallel"):
        if getattr(job, name) > 1:
            raise InputError(
                f"A plan covers data parallelism only, and {name} is {getattr(job, name)}. "
                f"Add --{name} 1 to plan the run without it."
            )
    if job.quantization_bit and not job.lora_rank:
        raise InputError(
            f"A {job.quantization_bit}-bit base cannot be trained itself. Add --lora_rank."
        )
    if obstacle := find_obstacle(job, job.framework):
        raise refusal(obstacle.cause, obstacle.fix)
    if job.step_in_backward and job.optim not in NAMES:
        obstacles = {
            "--gpus 1 and no FSDP or Paddle": job.engine != "single" or job.paddle,
            "--gradient_accumulation_steps 1": job.gradient_accumulation_steps > 1,
            "--bf16 in place of --fp16 and its loss scaler": job.mixed_precision == "float16",
        }
        if needs := [need for need, stands in obstacles.items() if stands]:
            raise InputError(
                f"With {job.optim}, step_in_backward needs {'; '.join(needs)}. "
                "--optim adamw_factored does not."
            )
