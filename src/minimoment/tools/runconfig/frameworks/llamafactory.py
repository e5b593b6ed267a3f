"""The keys and defaults of LLaMA-Factory."""

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.frameworks._base import (
    RunSoFar,
    TrainingFramework,
    objective,
    renamed,
)
from minimoment.tools.runconfig.frameworks._writers import attention, no_key, switches, tuner
from minimoment.tools.runconfig.origins import assumed
from minimoment.tools.runconfig.settings import RunSettings
from minimoment.tools.runconfig.values import when_on
from minimoment.tools.runconfig.vocabulary import load_vocabulary

_EARLY_LOGITS_DTYPE = assumed(
    "float32", "train_bash.py is early LLaMA-Factory, which before 0.5 cast them"
)
_OPTIMIZERS = {
    "use_galore": "galore_adamw",
    "use_apollo": "apollo_adamw",
    "use_badam": "badam",
    "use_adam_mini": "adam_mini_package",
    "use_muon": "muon",
}
#: LLaMA-Factory's usual parser refuses these keys, so they mean that a Megatron back end runs.
_MEGATRON_KEYS = tuple(f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
_MEGATRON_SWITCHES = ("USE_MCA", "USE_MEGATRON_BRIDGE", "use_mca", "use_megatron_bridge")


def _expandable_segments(run: RunSoFar) -> bool:
    """`llamafactory-cli` turns expandable segments on whenever it starts ranks with torchrun."""
    starts_ranks = run["gpus"] > 1 or run.arguments.on("FORCE_TORCHRUN")
    wanted = run.arguments.value(values.switch, "OPTIM_TORCH", otherwise=True)
    return bool(starts_ranks and wanted and not run.launched_by)


def _write_dtype(new: RunSettings) -> dict[str, object]:
    """LLaMA-Factory has no key for the dtype. `pure_bf16` only stops its cast to float32."""
    return {"pure_bf16": True} if (new.trainable_dtype or new.dtype) == "bfloat16" else {}


def _write_optimizer(new: RunSettings) -> dict[str, object]:
    """Some optimizers have a switch of their own, such as `use_galore`. The rest use `optim`."""
    optimizer_switches = switches("requested_optim", **_OPTIMIZERS)(new)
    if any(optimizer_switches.values()):
        return optimizer_switches
    return {"optim": new.requested_optim, **optimizer_switches}


FRAMEWORK = TrainingFramework(
    name="llamafactory",
    title="LLaMA-Factory",
    precedence=1,
    vocabulary=load_vocabulary("llamafactory"),
    adapt=lambda layer: renamed(
        layer, max_length="generation_max_length", mixed_precision="bf16_mixed"
    ),
    unique_keys={"finetuning_type"},
    typical_keys={"cutoff_len", "use_adam_mini", "pure_bf16", "plot_loss", "pref_beta"},
    commands={"llamafactory-cli": ("train",), "lmf": ("train",)},
    entry_points=r"llamafactory[./]launcher|train_bash\.py$",
    launches_itself=True,
    single_rank_variable="FORCE_TORCHRUN",
    rejects_unknown_keys=True,
    upcasts=True,
    sixteen_bit_weights="--pure_bf16 true",
    no_checkpointing="disable_gradient_checkpointing",
    keys={
        "model_name_or_path": "model",
        "stage": ("objective", objective),
        "pref_loss": ("reference_free", lambda loss: loss in ("orpo", "simpo")),
        "ref_model": ("reference_model", lambda _: True),
        "finetuning_type": "tuner",
        "additional_target": "modules_to_save",
        "freeze_multi_modal_projector": "freeze_projector",
        "freeze_trainable_layers": "trainable_layers",
        "flash_attn": "attn_implementation",
        "upcast_lmhead_output": ("logits_dtype", when_on("float32", None)),
        **dict.fromkeys(("enable_liger_kernel", "use_unsloth"), ("chunked_loss", when_on(True))),
        **{key: ("requested_optim", when_on(name)) for key, name in _OPTIMIZERS.items()},
        **dict.fromkeys(_MEGATRON_SWITCHES, ("megatron", when_on(True))),
        "tensor_model_parallel_size": "tensor_parallel",
        "pipeline_model_parallel_size": "pipeline_parallel",
        "ray_num_workers": "gpus",
        "cutoff_len": "seq_len",
    },
    defaults={
        "tuner": "lora",
        "lora_target": (),
        **dict.fromkeys(("freeze_vision_tower", "freeze_projector"), True),
        "double_quantization": True,
        "gradient_checkpointing": True,
        "logits_dtype": lambda run: _EARLY_LOGITS_DTYPE if run.program == "train_bash.py" else None,
        "megatron": lambda run: run.arguments.find(lambda _: True, *_MEGATRON_KEYS) or False,
        "expandable_segments": _expandable_segments,
        "seq_len": 2048,
    },
    writers={
        "lora_rank": tuner("finetuning_type", "lora_rank"),
        "lora_target": lambda new: {"lora_target": ",".join(new.lora_target) or "all"},
        "modules_to_save": lambda new: {"additional_target": ",".join(new.modules_to_save) or None},
        "quantization_bit": lambda new: {"quantization_bit": new.quantization_bit or None},
        "double_quantization": "double_quantization",
        "freeze_vision_tower": "freeze_vision_tower",
        "freeze_projector": "freeze_multi_modal_projector",
        "freeze_language_model": "freeze_language_model",
        **dict.fromkeys(("dtype", "trainable_dtype"), _write_dtype),
        "gradient_checkpointing": switches(
            "gradient_checkpointing", disable_gradient_checkpointing=False
        ),
        "attn_implementation": attention("flash_attn", flash="fa2", eager="disabled"),
        "logits_dtype": switches("logits_dtype", upcast_lmhead_output="float32"),
        "chunked_loss": "enable_liger_kernel",
        "requested_optim": _write_optimizer,
        "tensor_parallel": no_key,
        "seq_len": "cutoff_len",
    },
)
