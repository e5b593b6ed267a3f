"""ms-swift."""

import math
from typing import TYPE_CHECKING, Any

from minimoment.core.algorithms import NAMES
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import Layer
from minimoment.tools.runconfig.frameworks._base import TrainingFramework, objective, renamed
from minimoment.tools.runconfig.frameworks._writers import attention, tuner
from minimoment.tools.runconfig.origins import assumed
from minimoment.tools.runconfig.settings import RunSettings

if TYPE_CHECKING:
    from minimoment.tools.runconfig.merge.resolution import Resolution

ARGUMENTS = """
# ms-swift 4.6
acc_strategy adalora_beta1 adalora_beta2 adalora_deltaT adalora_init_r adalora_orth_reg_weight
adalora_target_r adalora_tfinal adalora_tinit adapter_act adapter_length add_non_thinking_prefix?
add_version? advantage_estimator agent_template aligner_lr attn_impl beta bnb_4bit_compute_dtype
bnb_4bit_use_double_quant? boft_block_num boft_block_size boft_dropout boft_n_butterfly_factor
cached_dataset cached_val_dataset callbacks center_rewards_coefficient check_model?
chord_enable_phi_function? chord_mu_decay_steps chord_mu_peak chord_mu_valley chord_mu_warmup_steps
chord_sft_per_device_train_batch_size cliprange cliprange_value columns
completion_length_limit_scope cosine_max_len cosine_max_len_value_correct cosine_max_len_value_wrong
cosine_min_len_value_correct cosine_min_len_value_wrong cpo_alpha create_checkpoint_symlink?
custom_dataset_info custom_register_path dataset dataset_num_proc dataset_shuffle?
decision_drop_instructions decision_shuffle_fields? decision_state_as_text
decision_subsample_options deepspeed_autotp_size delta desirable_weight device_map
disable_auto_column_mapping? disable_ignore_empty_think? discopop_tau download_mode dynamic_sample?
early_stop_interval enable_flattened_weight_sync? enable_npu_model_patch? enable_thinking? epsilon
epsilon_high eval_dataset eval_dataset_args eval_generation_config eval_limit eval_metric
eval_use_evalscope? external_plugins extra_eval_args fipo_clip_high_only? fipo_clip_range
fipo_decay_rate fipo_safety_threshold fourier_n_frequency fourier_scaling freeze_aligner?
freeze_llm? freeze_vit? galore_cos_threshold galore_gamma_proj galore_optim_per_parameter?
galore_proj_bits galore_proj_group_size galore_proj_quant? galore_proj_type galore_quantization?
galore_queue_size galore_rank galore_scale galore_target_modules galore_update_proj_gap
galore_with_embedding? gamma generation_batch_size gkd_logits_topk gym_env hqq_axis
ignore_args_error? importance_sampling_level init_strategy interleave_prob is_binary_loss_scale?
kl_coef kl_in_reward? label_smoothing lam lazy_tokenize? ld_alpha lisa_step_interval
llamapro_num_groups llamapro_num_new_blocks lmbda load_args? load_data_args? load_from_cache_file?
local_repo_path local_rollout_forward_batch_size log_completions? log_rollout_offpolicy_metrics?
logprobs? lora_dtype lora_ga_batch_size lora_ga_direction lora_ga_iters lora_ga_max_length
lora_ga_scale lora_ga_stable_gamma lora_rank lorap_lr_ratio loss_scale loss_type loss_weights
max_completion_length max_epochs max_model_len max_new_tokens max_resample_times max_shard_size
max_turns min_p missing_eos_penalty model model_author model_name model_type modules_to_save
move_model_batches mrl_dims new_special_tokens norm_bbox num_beams num_generations
num_generations_eval num_iterations num_labels num_mini_batches num_ppo_epochs
num_sample_generations off_policy_sequence_mask_delta offload_teacher_model? overlong_filter?
packing? packing_length packing_num_proc packing_strategy padding_free? padding_side
preserve_thinking? problem_type quant_bits ray_exp_name real_tau ref_model_mixup_alpha
ref_model_revision ref_model_sync_steps ref_model_type reft_args reft_intervention_type
reft_layer_key reft_layers reft_rank repetition_max_penalty repetition_n_grams repetition_penalty
response_length response_prefix resume_only_model? reward_adapters reward_funcs reward_model_plugin
reward_model_revision reward_model_type reward_template reward_weights rlsd_lambda
rlsd_lambda_decay_steps rlsd_lambda_warmup_steps rlsd_negative_only? rlsd_reweight_clip_range
rollout_importance_sampling_mode rollout_importance_sampling_threshold rope_scaling
router_aux_loss_coef rpo_alpha safe_serialization? scale_rewards sdar_gate_beta seq_kd?
sequence_parallel_size sft_alpha shuffle_buffer_size simpo_gamma sleep_level soft_cache_length
soft_max_length split_dataset_ratio steps_per_generation stop_words stopping_strategy stream?
streaming? strict? structured_outputs_regex swanlab_email_language swanlab_exp_name swanlab_mode
swanlab_notification_method swanlab_project swanlab_receiver_email swanlab_secret
swanlab_sender_email swanlab_smtp_port swanlab_smtp_server swanlab_token swanlab_webhook_url
swanlab_workspace sync_ref_model? system target_modules target_regex tau_neg tau_pos
teacher_adapters teacher_deepspeed teacher_kl_coef teacher_model_revision teacher_model_type
teacher_tag_key temperature template template_backend top_entropy_quantile top_k top_logprobs top_p
train_dataloader_shuffle? truncation_strategy undesirable_weight use_chat_template? use_flash_ckpt?
use_galore? use_gym_env? use_hf? use_ray? use_swift_lora? use_vllm? val_dataset val_dataset_shuffle?
vera_d_initial vera_dropout vera_projection_prng_key vera_rank vf_coef vit_lr
vllm_data_parallel_size vllm_disable_cascade_attn? vllm_disable_custom_all_reduce?
vllm_enable_expert_parallel? vllm_enable_lora? vllm_enable_prefix_caching? vllm_enforce_eager?
vllm_engine_kwargs vllm_gpu_memory_utilization vllm_limit_mm_per_prompt vllm_max_lora_rank
vllm_max_model_len vllm_max_num_seqs vllm_mm_processor_cache_gb vllm_mode
vllm_pipeline_parallel_size vllm_quantization vllm_reasoning_parser vllm_server_base_url
vllm_server_group_port vllm_server_host vllm_server_pass_dataset? vllm_server_port
vllm_server_timeout vllm_speculative_config vllm_tensor_parallel_size vllm_use_async_engine?
wandb_log_unique_prompts? whiten_rewards?
# Those that it shares with other scripts
lora_dropout max_length torch_dtype
# Its earlier releases
batch_size dtype lora_modules_to_save lora_target_modules model_id_or_path quantization_bit
use_flash_attn?
"""
UNMODELLED = f"""
adapters advantage_reweight async_generate? chord_sft_dataset device_groups enable_channel_loss?
enable_dft_loss? experts_impl=eager,grouped_mm init_weights=true,false,gaussian,pissa,olora
log_entropy? lora_bias=none max_memory max_pixels model_kwargs multi_turn_scheduler
optimizer=default,galore,lorap,multimodal,muon,{",".join(NAMES)} quant_method=bnb ref_adapters
ref_model reward_model rlhf_type=dpo,kto,orpo,simpo,cpo,rm,grpo sdar_loss_coef sft_type=full,lora
target_parameters task_type=causal_lm teacher_model teacher_model_server train_type=full,lora
trainable_parameters trainable_parameters_regex tuner_backend=peft tuner_type=full,lora
vit_gradient_checkpointing?=true zero_hpz_partition_size=1 FPS_MAX_FRAMES IMAGE_MAX_TOKEN_NUM
MAX_PIXELS VIDEO_MAX_PIXELS VIDEO_MAX_TOKEN_NUM
"""
SAVERS = """
ds3_gather_for_generation?=true freeze_parameters freeze_parameters_ratio freeze_parameters_regex
lisa_activated_layers offload_model? offload_optimizer_to_generate? use_logits_to_keep?
"""

_OPTIMIZERS = {"muon": "muon", "muonclip": "muon", "galore": "galore_adamw"}


def _adapt(written: Layer) -> Layer:
    layer = renamed(written, offload_optimizer="offload_optimizer_to_generate")
    if "packing" not in layer or str(layer["packing"].value).lower() == "false":
        layer.pop("packing_length", None)
    return layer


def _accumulation(run: "Resolution") -> int:
    processes = 1 if run["device_map"] else run["gpus"]
    return 1 if run["objective"] == "grpo" else math.ceil(16 / run["batch_size"] / processes)


def _is_its_fsdp(new: RunSettings) -> bool:
    return (new.fsdp_version, new.zero_stage, new.offload_param) == (2, 3, "none")


def _write_quantization(new: RunSettings) -> dict[str, Any]:
    bits = new.quantization_bit or None
    return {"quant_method": bits and "bnb", "quant_bits": bits}


FRAMEWORK = TrainingFramework(
    name="swift",
    title="ms-swift",
    precedence=2,
    arguments=ARGUMENTS,
    unmodelled=UNMODELLED,
    savers=SAVERS,
    adapt=_adapt,
    sure_signs={"train_type", "tuner_type", "sft_type", "rlhf_type"},
    signs={"attn_impl", "model_id_or_path", "split_dataset_ratio", "quant_bits", "model_author"},
    commands={"swift": ("sft", "pt", "rlhf")},
    entry_points=r"swift[./]cli[./](sft|pt|rlhf)|llm_sft\.py$",
    one_rank="NPROC_PER_NODE",
    strict=True,
    precision_follows_dtype=True,
    sixteen_bit_weights="--torch_dtype {dtype}",
    keys={
        "model_id_or_path": "model",
        "rlhf_type": ("objective", objective),
        **dict.fromkeys(("response_length", "max_new_tokens"), "completion_len"),
        "sleep_level": ("vllm_sleeps", lambda level: values.whole(0)(level) > 0),
        **dict.fromkeys(("tuner_type", "train_type", "sft_type"), "tuner"),
        "target_regex": ("lora_target", lambda pattern: (values.text(pattern),)),
        **dict.fromkeys(("lora_target_modules", "target_modules"), "lora_target"),
        "freeze_vit": "freeze_vision_tower",
        "freeze_aligner": "freeze_projector",
        "freeze_llm": "freeze_language_model",
        "quant_bits": "quantization_bit",
        "bnb_4bit_use_double_quant": "double_quantization",
        "lora_dtype": "trainable_dtype",
        "attn_impl": "attn_implementation",
        "optimizer": ("requested_optim", values.some_of(_OPTIMIZERS | {n: n for n in NAMES})),
        "deepspeed_autotp_size": "tensor_parallel",
        "sequence_parallel_size": "context_parallel",
        "packing_length": "seq_len",
    },
    defaults={
        "objective": lambda run: "dpo" if "rlhf" in run.sources.task else "sft",
        "kl_weight": 0.04,
        "vllm_utilization": 0.9,
        "tuner": "lora",
        "lora_target": (),
        "lora_dropout": 0.05,
        **dict.fromkeys(("freeze_vision_tower", "freeze_projector"), True),
        "double_quantization": True,
        "device_map": True,  # A process spreads the layers over the GPUs that it has to itself.
        "gradient_checkpointing": True,
        "learning_rate": lambda run: 1e-4 if run["lora_rank"] else 1e-5,
        "adam_beta2": 0.95,
        "weight_decay": 0.1,
        "batch_size": 1,
        "gradient_accumulation_steps": _accumulation,
        "seq_len": assumed(2048, "ms-swift cuts at the model's limit, and no --seq_len was given"),
    },
    writes={
        "model": "model",
        "lora_rank": tuner("tuner_type", "lora_rank"),
        "lora_target": lambda new: {"target_modules": new.lora_target or "all-linear"},
        "modules_to_save": "modules_to_save",
        "quantization_bit": _write_quantization,
        "freeze_vision_tower": "freeze_vit",
        "freeze_projector": "freeze_aligner",
        "freeze_language_model": "freeze_llm",
        "dtype": "torch_dtype",
        "attn_implementation": attention("attn_impl", flash="flash_attn"),
        "fsdp": lambda new: {"fsdp": "fsdp2"} if _is_its_fsdp(new) else {},
        "tensor_parallel": "deepspeed_autotp_size",
        "context_parallel": "sequence_parallel_size",
        "num_generations": "num_generations",
        "completion_len": "max_completion_length",
        "vllm_share": "vllm_gpu_memory_utilization",
        "vllm_sleeps": lambda new: {"sleep_level": int(new.vllm_sleeps)},
        "seq_len": "max_length",
    },
)
