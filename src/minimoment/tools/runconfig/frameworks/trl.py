"""The keys and defaults of TRL's command and scripts, and of the alignment handbook's recipes."""

from collections.abc import Callable

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.frameworks._base import RunSoFar, TrainingFramework
from minimoment.tools.runconfig.frameworks._writers import attention, switches
from minimoment.tools.runconfig.origins import Origin, Sourced, assumed
from minimoment.tools.runconfig.settings import PEFT_TARGETS
from minimoment.tools.runconfig.values import when_on
from minimoment.tools.runconfig.vocabulary import load_vocabulary

#: Keys that TRL had dropped by 1.0, and those of the alignment handbook, which needs such a TRL.
_OLD_KEYS = (
    *("max_seq_length", "max_prompt_length", "torch_dtype", "use_liger", "use_liger_loss"),
    *("vllm_device", "vllm_dtype", "vllm_max_model_len", "dataset_batch_size", "num_of_sequences"),
    *("dataset_mixer", "dataset_mixture"),
)


def _old_key(run: RunSoFar) -> Origin | None:
    written = (run.arguments[key].origin for key in _OLD_KEYS if key in run.arguments)
    return next((origin for origin in written if origin.kind == "file"), None)


def _unless_old(current: object, *, old: object) -> Callable[[RunSoFar], object]:
    """A default that has changed. Where the release may be old, it is the one that needs more."""

    def choose(run: RunSoFar) -> object:
        if key := _old_key(run):
            return assumed(old, f"as in an old TRL, because {key.key} is a key of one")
        if run.own_script:
            return assumed(old, f"as in an old TRL, because {run.program} may run on any")
        return current(run) if callable(current) else current

    return choose


def _by_command(rloo: float, grpo: float) -> object:
    """A default that differs between `trl rloo` and `trl grpo`."""
    return lambda run: rloo if "rloo" in run.task else grpo


def _seq_len(run: RunSoFar) -> Sourced | int:
    if run["objective"] == "grpo" or "max_length" in run.arguments:
        return assumed(2048, "TRL does not cut these sequences, and no --seq_len was given")
    return 1024


def _dtype(run: RunSoFar) -> Sourced | str:
    """TRL loads float32 unless a dtype is given. A dtype that leads to this default is "auto"."""
    keys = ("dtype", "torch_dtype", "model_init_kwargs.dtype", "model_init_kwargs.torch_dtype")
    return run.saved_dtype if run.arguments.find(values.dtype, *keys) else "float32"


_MODEL_KEYS = ("attn_implementation", "device_map", "dtype", "torch_dtype")
_LEARNING_RATES = {"sft": 2e-5, "reward": 1e-4}

FRAMEWORK = TrainingFramework(
    name="trl",
    title="TRL",
    precedence=4,
    vocabulary=load_vocabulary("trl"),
    typical_keys={
        *("use_peft", "dataset_text_field", "assistant_only_loss", "completion_only_loss"),
        *("dataset_name", "dataset_mixture", "dataset_mixer", "model_init_kwargs"),
        *("max_prompt_length", "vllm_device"),
    },
    is_library=True,
    reads_json=False,
    commands={"trl": ("sft", "dpo", "kto", "reward", "grpo", "rloo")},
    entry_points=r"\btrl[./](examples/)?scripts[./]|\bexamples/scripts/",
    launches_itself=True,
    forwards_launcher_options=True,
    objective_by_command=True,
    keys={
        **{f"model_init_kwargs.{key}": key.removeprefix("torch_") for key in _MODEL_KEYS},
        "use_peft": ("tuner", when_on("lora", "full")),
        "loss_type": (
            "chunked_loss",
            lambda name: True if name == "chunked_nll" else values.UNDECIDED,
        ),
        "precompute_ref_log_probs": ("reference_model", when_on(False)),
        "beta": "kl_weight",
        "max_prompt_length": "prompt_len",
        "max_completion_length": "completion_len",
        "use_vllm": "use_vllm",
        "vllm_mode": "vllm_mode",
        "vllm_device": "vllm_device",
        **dict.fromkeys(("use_liger", "use_liger_loss"), ("chunked_loss", when_on(True))),
        "vllm_gpu_memory_utilization": "vllm_utilization",
        "vllm_enable_sleep_mode": ("vllm_sleeps", values.switch),
    },
    defaults={
        "lora_rank": 16,
        "lora_target": (PEFT_TARGETS,),
        "lora_dropout": 0.05,
        "dtype": _dtype,
        "mixed_precision": _unless_old("bfloat16", old=None),
        "gradient_checkpointing": _unless_old(True, old=False),
        "logits_dtype": _unless_old(None, old="float32"),  # They were held whole, and not in tiles.
        "vllm_mode": lambda run: "server" if _old_key(run) else "colocate",
        "trainable_dtype": lambda run: "bfloat16" if run["quantization_bit"] else None,
        "learning_rate": lambda run: _LEARNING_RATES.get(run["objective"], 1e-6),
        "seq_len": _seq_len,
        "num_generations": _by_command(rloo=2, grpo=8),
        "kl_weight": _unless_old(_by_command(rloo=0.05, grpo=0.0), old=0.04),
    },
    writers={
        "lora_rank": lambda new: {"use_peft": bool(new.lora_rank), "lora_r": new.lora_rank or None},
        "lora_target": lambda new: {"lora_target_modules": new.lora_target or "all-linear"},
        "modules_to_save": "lora_modules_to_save",
        "quantization_bit": switches("quantization_bit", load_in_4bit=4, load_in_8bit=8),
        "double_quantization": "use_bnb_nested_quant",
        "dtype": "dtype",
        "attn_implementation": attention("attn_implementation"),
        "seq_len": lambda new: {} if new.objective == "grpo" else {"max_length": new.seq_len},
        "reference_model": switches("reference_model", precompute_ref_log_probs=False),
        "completion_len": "max_completion_length",
        "num_generations": "num_generations",
        "vllm_share": "vllm_gpu_memory_utilization",
        "vllm_sleeps": "vllm_enable_sleep_mode",
    },
)
