"""ms-swift."""

import math

from minimoment.runconfig import values
from minimoment.runconfig.frameworks._base import TrainingFramework

ARGUMENTS = """
# ms-swift 4.6
acc_strategy adalora_beta1 adalora_beta2 adalora_init_r adalora_orth_reg_weight adalora_target_r
adalora_tfinal adalora_tinit adapter_act adapter_length adapters add_non_thinking_prefix?
add_version? agent_template aligner_lr attn_impl bnb_4bit_compute_dtype bnb_4bit_use_double_quant?
boft_block_num boft_block_size boft_dropout boft_n_butterfly_factor cached_dataset
cached_val_dataset callbacks check_model? create_checkpoint_symlink? custom_dataset_info
custom_register_path dataset_shuffle? decision_drop_instructions decision_shuffle_fields?
decision_state_as_text decision_subsample_options deepspeed_autotp_size device_map
disable_auto_column_mapping? disable_ignore_empty_think? download_mode ds3_gather_for_generation?
early_stop_interval enable_channel_loss? enable_dft_loss? enable_npu_model_patch? eval_dataset_args
eval_generation_config eval_limit eval_metric eval_use_evalscope? experts_impl external_plugins
extra_eval_args fourier_n_frequency fourier_scaling freeze_aligner? freeze_llm? freeze_parameters
freeze_parameters_ratio freeze_parameters_regex freeze_vit? galore_cos_threshold galore_gamma_proj
galore_optim_per_parameter? galore_proj_bits galore_proj_group_size galore_proj_quant?
galore_quantization? galore_queue_size galore_target_modules galore_update_proj_gap
galore_with_embedding? hqq_axis ignore_args_error? init_strategy init_weights interleave_prob
is_binary_loss_scale? lazy_tokenize? lisa_activated_layers lisa_step_interval llamapro_num_groups
llamapro_num_new_blocks load_args? load_data_args? load_from_cache_file? local_repo_path lora_bias
lora_dtype lora_ga_batch_size lora_ga_direction lora_ga_iters lora_ga_max_length lora_ga_scale
lora_ga_stable_gamma lorap_lr_ratio loss_scale max_epochs max_memory max_model_len max_new_tokens
max_pixels max_shard_size model model_author model_kwargs model_name model_type modules_to_save
mrl_dims new_special_tokens norm_bbox num_labels optimizer packing_length packing_num_proc
padding_side problem_type quant_bits quant_method reft_args reft_intervention_type reft_layer_key
reft_layers reft_rank response_prefix resume_only_model? safe_serialization? sequence_parallel_size
shuffle_buffer_size split_dataset_ratio stopping_strategy strict? swanlab_email_language
swanlab_exp_name swanlab_notification_method swanlab_receiver_email swanlab_secret
swanlab_sender_email swanlab_smtp_port swanlab_smtp_server swanlab_token swanlab_webhook_url system
target_modules target_parameters target_regex task_type temperature template_backend torch_dtype
train_dataloader_shuffle? trainable_parameters trainable_parameters_regex truncation_strategy
tuner_backend tuner_type use_chat_template? use_flash_ckpt? use_hf? use_logits_to_keep?
use_swift_lora? val_dataset val_dataset_shuffle? vera_d_initial vera_dropout
vera_projection_prng_key vera_rank vit_gradient_checkpointing? vit_lr zero_hpz_partition_size
"""

FRAMEWORK = TrainingFramework(
    name="swift",
    title="ms-swift",
    precedence=2,
    arguments=ARGUMENTS,
    sure_signs={"train_type", "tuner_type", "sft_type"},
    signs={"attn_impl", "model_id_or_path", "split_dataset_ratio", "quant_bits"},
    commands={"swift": ("sft", "pt", "rlhf")},
    entry_points=r"swift[./]cli|llm_sft\.py$",
    launches_itself=True,
    precision_follows_dtype=True,
    sixteen_bit_weights="--torch_dtype {dtype}",
    keys={
        "model_id_or_path": "model",
        **dict.fromkeys(("tuner_type", "train_type", "sft_type"), ("tuner", values.word)),
        **dict.fromkeys(("lora_target_modules", "target_modules"), "lora_target"),
        "quant_bits": "quantization_bit",
        "bnb_4bit_use_double_quant": "double_quantization",
        "lora_dtype": "trainable_dtype",
        "attn_impl": "attn_implementation",
        "optimizer": ("requested_optim", lambda name: "muon" if "muon" in str(name) else ...),
    },
    defaults={
        "tuner": "lora",
        "lora_target": (),
        "lora_dropout": 0.05,
        "double_quantization": True,
        "gradient_checkpointing": True,
        "learning_rate": lambda run: 1e-4 if run["lora_rank"] else 1e-5,
        "adam_beta2": 0.95,
        "weight_decay": 0.1,
        "batch_size": 1,
        "gradient_accumulation_steps": lambda run: math.ceil(16 / run["batch_size"] / run["gpus"]),
    },
)
