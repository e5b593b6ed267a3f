"""TRL's command and scripts, and the recipes of the alignment handbook."""

from typing import TYPE_CHECKING

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.frameworks._base import TrainingFramework
from minimoment.tools.runconfig.frameworks._writers import attention, switches
from minimoment.tools.runconfig.origins import Sourced, assumed
from minimoment.tools.runconfig.settings import PEFT_TARGETS
from minimoment.tools.runconfig.values import when_on

if TYPE_CHECKING:
    from minimoment.tools.runconfig.merge.resolution import Resolution

ARGUMENTS = """
# TRL 1.10 to 1.20
accelerate_config alpha assistant_only_loss? beta center_rewards_coefficient chat_template
chat_template_kwargs chat_template_path columns completion_only_loss? cpo_alpha data_dir data_files
dataset_config dataset_kwargs dataset_name dataset_num_proc dataset_streaming? dataset_test_split
dataset_text_field dataset_train_split datasets delta desirable_weight disable_dropout? discopop_tau
entropy_coef_delta entropy_coef_max entropy_coef_min entropy_target eos_token epsilon epsilon_high
eval_packing? f_alpha_divergence_coef f_divergence_type fraction generate_during_eval?
generation_batch_size generation_kwargs ignore_bias_buffers? importance_sampling_level
label_smoothing ld_alpha log_completions? log_completions_hub_repo log_multimodal?
log_unique_prompts? lora_task_type loss_type loss_weights mask_truncated_completions?
max_completion_length min_p model_init_kwargs.attn_implementation model_init_kwargs.device_map
model_init_kwargs.dtype model_init_kwargs.revision model_init_kwargs.torch_dtype
model_init_kwargs.trust_remote_code? model_init_kwargs.use_cache? multi_objective_aggregation name
normalize_advantages? num_completions_to_print num_generations num_generations_eval num_iterations
off_policy_mask_threshold packing? packing_strategy pad_to_multiple_of pad_token padding_free?
padding_value path precompute_ref_batch_size precompute_ref_log_probs? ref_model_mixup_alpha
ref_model_sync_steps repetition_penalty reward_clip_range reward_funcs reward_weights
router_aux_loss_coef sapo_temperature_neg sapo_temperature_pos scale_rewards shuffle_dataset?
simpo_gamma split steps_per_generation streaming? sync_ref_model? temperature test_split_size
top_entropy_quantile top_k top_p truncation_mode undesirable_weight use_bias_correction_kl?
use_peft? use_vllm? use_weighting? vespo_k_neg vespo_k_pos vespo_lambda_neg vespo_lambda_pos
vllm_enable_sleep_mode? vllm_gpu_memory_utilization vllm_group_port vllm_importance_sampling_cap
vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
vllm_importance_sampling_correction? vllm_importance_sampling_mode vllm_max_model_length vllm_mode
vllm_model_impl vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout
vllm_structured_outputs_regex vllm_tensor_parallel_size
# Its earlier releases, and the alignment handbook
dataset_mixer dataset_mixture dataset_splits hub_model_revision max_prompt_length
"""
UNMODELLED = """
cache_implementation cast_lm_head_to_fp32? entropy_coef is_encoder_decoder? lora_target_parameters
max_tool_calling_iterations reward_model_name_or_path transformers_continuous_batching_config
use_adaptive_entropy? use_transformers_continuous_batching? use_transformers_paged?
"""
SAVERS = "activation_offloading? ds3_gather_for_generation?=true"


def _by_command(rloo: float, grpo: float) -> object:
    return lambda run: rloo if "rloo" in run.sources.task else grpo


def _seq_len(run: "Resolution") -> Sourced | int:
    if run["objective"] == "grpo" or "max_length" in run.arguments:
        return assumed(2048, "TRL does not cut these sequences, and no --seq_len was given")
    return 1024


def _dtype(run: "Resolution") -> Sourced | str:
    if run.stated("dtype"):  # "auto"
        return run.saved_dtype
    return "float32"


_MODEL_KEYS = ("attn_implementation", "device_map", "dtype", "torch_dtype")
_RATES = {"sft": 2e-5, "reward": 1e-4}

FRAMEWORK = TrainingFramework(
    name="trl",
    title="TRL",
    precedence=4,
    arguments=ARGUMENTS,
    unmodelled=UNMODELLED,
    savers=SAVERS,
    sure_signs={"use_peft", "dataset_text_field", "assistant_only_loss", "completion_only_loss"},
    signs={"dataset_name", "dataset_mixture", "dataset_mixer", "model_init_kwargs"},
    reads_json=False,
    commands={"trl": ("sft", "dpo", "kto", "reward", "grpo", "rloo")},
    entry_points=r"\btrl[./](examples/)?scripts[./]|\bexamples/scripts/",
    launches_itself=True,
    passes_on=True,
    objective_by_command=True,
    keys={
        **{f"model_init_kwargs.{key}": key.removeprefix("torch_") for key in _MODEL_KEYS},
        "use_peft": ("tuner", when_on("lora", "full")),
        "loss_type": ("chunked_loss", lambda name: True if name == "chunked_nll" else ...),
        "precompute_ref_log_probs": ("reference_model", when_on(False)),
        "beta": "kl_weight",
        "max_prompt_length": "prompt_len",
        "max_completion_length": "completion_len",
        "use_vllm": "use_vllm",
        "vllm_mode": "vllm_mode",
        "vllm_gpu_memory_utilization": "vllm_utilization",
        "vllm_enable_sleep_mode": ("vllm_sleeps", values.switch),
    },
    defaults={
        "lora_rank": 16,
        "lora_target": (PEFT_TARGETS,),
        "lora_dropout": 0.05,
        "dtype": _dtype,
        "mixed_precision": "bfloat16",
        "gradient_checkpointing": True,
        "trainable_dtype": lambda run: "bfloat16" if run["quantization_bit"] else None,
        "learning_rate": lambda run: _RATES.get(run["objective"], 1e-6),
        "seq_len": _seq_len,
        "num_generations": _by_command(rloo=2, grpo=8),
        "kl_weight": _by_command(rloo=0.05, grpo=0.0),
    },
    writes={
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
