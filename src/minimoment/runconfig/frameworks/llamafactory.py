"""LLaMA-Factory."""

from minimoment.runconfig import values
from minimoment.runconfig.frameworks._base import TrainingFramework
from minimoment.runconfig.origins import assumed
from minimoment.runconfig.values import when_on

ARGUMENTS = """
# LLaMA-Factory 0.9
adapter_folder adapter_name_or_path add_special_tokens add_tokens additional_target
apollo_layerwise? apollo_proj apollo_proj_type apollo_rank apollo_scale apollo_scale_front?
apollo_scale_type apollo_target apollo_update_interval asft_alpha audio_sampling_rate
badam_mask_mode badam_mode badam_start_block badam_switch_interval badam_switch_mode
badam_update_ratio badam_verbose buffer_size cache_dir compute_accuracy? create_new_adapter?
crop_to_patches? cutoff_len data_shared_file_system? dataset dataset_dir default_system
disable_gradient_checkpointing? disable_shuffling? double_quantization? dpo_label_smoothing
eaft_alpha early_stopping_steps enable_liger_kernel? enable_thinking? enable_torch_profiler?
eval_dataset eval_num_beams eval_on_each_dataset? export_device export_dir export_hub_model_id
export_legacy_format? export_quantization_bit export_quantization_dataset export_quantization_maxlen
export_quantization_nsamples export_size finetuning_type flash_attn fp8? fp8_backend
fp8_enable_fsdp_float8_all_gather? freeze_extra_modules freeze_language_model?
freeze_multi_modal_projector? freeze_trainable_layers freeze_trainable_modules freeze_vision_tower?
galore_layerwise? galore_proj_type galore_rank galore_scale galore_target galore_update_interval
hf_hub_token hyper_parallel_args ignore_pad_token_for_loss? image_do_pan_and_scan? image_max_pixels
image_min_pixels include_effective_tokens_per_second? infer_backend infer_dtype init_special_tokens
interleave_probs kt_expert_checkpoint_path kt_lora_expert_intermediate_size kt_lora_expert_num
kt_use_lora_experts? kt_weight_path kto_chosen_weight kto_rejected_weight ld_alpha lora_rank
lora_target loraplus_lr_embedding loraplus_lr_ratio low_cpu_mem_usage? mask_history? master_addr
master_port max_samples media_dir mix_strategy mixture_of_depths module_dropout moe_aux_loss_coef
ms_hub_token neat_packing? new_special_tokens_config offload_folder oft_block_size oft_rank
oft_target om_hub_token overwrite_cache? pissa_convert? pissa_init? pissa_iter plot_loss?
ppo_buffer_size ppo_epochs ppo_score_norm? ppo_target ppo_whiten_rewards? pref_bco_weight pref_beta
pref_ftx pref_loss preprocessing_batch_size preprocessing_num_workers preserve_thinking?
print_param_status? profile_modules profiler_active_steps profiler_output_dir
profiler_profile_memory? profiler_record_shapes? profiler_repeat profiler_wait_steps
profiler_warmup_steps profiler_with_stack? pure_bf16? quantization_bit quantization_device_map
quantization_method quantization_type ray_init_kwargs ray_num_workers ref_model ref_model_adapters
ref_model_quantization_bit resize_vocab? reward_model reward_model_adapters
reward_model_quantization_bit reward_model_type rope_scaling sglang_config sglang_lora_backend
sglang_maxlen sglang_mem_fraction sglang_tp_size shift_attn? simpo_gamma split_special_tokens? stage
swanlab_api_key swanlab_lark_secret swanlab_lark_webhook_url swanlab_logdir swanlab_mode
swanlab_project swanlab_run_name swanlab_workspace template tokenized_path tool_format
train_from_scratch? train_on_prompt? upcast_layernorm? upcast_lmhead_output? use_adam_mini?
use_apollo? use_asft_loss? use_audio_in_video? use_badam? use_dft_loss? use_eaft_loss?
use_fast_tokenizer? use_galore? use_hyper_parallel? use_kt? use_kv_cache? use_llama_pro? use_mca?
use_muon? use_reentrant_gc? use_swanlab? use_unsloth? use_unsloth_gc? use_v1_kernels? val_size
video_fps video_max_pixels video_maxlen video_min_pixels vllm_config vllm_enforce_eager?
vllm_gpu_util vllm_max_lora_rank vllm_maxlen
"""

_EARLY = assumed("float32", "train_bash.py is early LLaMA-Factory, which before 0.5 cast them")

FRAMEWORK = TrainingFramework(
    name="llamafactory",
    title="LLaMA-Factory",
    precedence=1,
    arguments=ARGUMENTS,
    sure_signs={"finetuning_type"},
    signs={"cutoff_len", "use_adam_mini", "pure_bf16", "plot_loss", "dataset_dir"},
    commands={"llamafactory-cli": ("train",), "lmf": ("train",)},
    entry_points=r"llamafactory[./]launcher|train_bash\.py$",
    launches_itself=True,
    upcasts=True,
    sixteen_bit_weights="--pure_bf16 true",
    no_checkpointing="disable_gradient_checkpointing",
    keys={
        "model_name_or_path": "model",
        "finetuning_type": ("tuner", values.word),
        "additional_target": "modules_to_save",
        "flash_attn": "attn_implementation",
        "upcast_lmhead_output": ("logits_dtype", when_on("float32", None)),
        **dict.fromkeys(("enable_liger_kernel", "use_unsloth"), ("chunked_loss", when_on(True))),
        "use_galore": ("requested_optim", when_on("galore_adamw")),
        "use_apollo": ("requested_optim", when_on("apollo_adamw")),
        "use_badam": ("requested_optim", when_on("badam")),
        "use_adam_mini": ("requested_optim", when_on("adam_mini_package")),
        "use_muon": ("requested_optim", when_on("muon")),
        "cutoff_len": "seq_len",
    },
    defaults={
        "tuner": "lora",
        "lora_target": (),
        "double_quantization": True,
        "gradient_checkpointing": True,
        "logits_dtype": lambda run: _EARLY if run.sources.program == "train_bash.py" else None,
        "seq_len": 2048,
    },
)
