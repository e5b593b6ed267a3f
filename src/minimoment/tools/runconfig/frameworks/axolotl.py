"""axolotl."""

from typing import TYPE_CHECKING, Any

from minimoment.tools.cards import find_card
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import Layer
from minimoment.tools.runconfig.frameworks._base import TrainingFramework, objective, renamed
from minimoment.tools.runconfig.frameworks._writers import IfAbsent, attention, switches
from minimoment.tools.runconfig.origins import Sourced, brief, within
from minimoment.tools.runconfig.settings import PEFT_TARGETS, RunSettings
from minimoment.tools.runconfig.values import when_on

if TYPE_CHECKING:
    from minimoment.tools.runconfig.merge.resolution import Resolution

ARGUMENTS = """
# axolotl 0.18
accelerator_config adam_beta1 adam_beta2 adam_beta3 adam_epsilon adam_epsilon2
added_tokens_overrides attn_implementation auto_resume_from_checkpoints? axolotl_config_path
base_model base_model_config batch_flattening batch_size bench_dataset bench_split bf16? bfloat16?
center_rewards_coefficient chat_template chat_template_jinja chat_template_kwargs
chunked_cross_entropy? chunked_cross_entropy_num_chunks cls_model_config comet_api_key
comet_experiment_config comet_experiment_key comet_mode comet_online? comet_project_name
comet_workspace context_parallel_size cosine_constant_lr_ratio cosine_min_lr_ratio cpo_alpha
curriculum_sampling? dataloader_drop_last? dataloader_num_workers dataloader_pin_memory?
dataloader_prefetch_factor dataset_exact_deduplication? dataset_keep_in_memory? dataset_num_proc
dataset_prepared_path dataset_processes dataset_shard_idx dataset_shard_num datasets ddp?
ddp_broadcast_buffers? ddp_bucket_cap_mb ddp_find_unused_parameters? ddp_timeout deepspeed
default_system_message device device_map dion_lr dion_momentum dion_rank_fraction
dion_rank_multiple_of do_bench_eval? do_causal_lm_eval? dp_shard_size dpo_beta
dpo_generate_during_eval? dpo_label_smoothing dpo_loss_type dpo_loss_weights dpo_norm_loss?
dpo_padding_free? dpo_use_logits_to_keep? dpo_use_weighting? dynamic_checkpoint eaft_alpha eaft_k
eager_attention? early_stopping_patience embedding_lr embedding_lr_scale embeddings_skip_upcast?
eot_tokens eval_batch_size eval_causal_lm_metrics eval_max_new_tokens eval_sample_packing?
eval_sequence_len eval_steps eval_strategy eval_table_size evals_per_epoch evaluation_strategy
excess_length_strategy experimental_skip_move_to_device? fix_untrained_tokens flash_attention?
flash_attn_d512? flash_optimum? flex_attention? flex_attn_compile_kwargs float16? float32? fp16?
fp32_norm_classes fp8_enable_fsdp_float8_all_gather? freeze_mm_modules? fsdp fsdp_config
fsdp_final_state_dict_type fsdp_version gc_collect_steps gc_steps generate_samples?
generation_do_sample? generation_max_new_tokens generation_prompt_ratio generation_temperature
generation_top_k generation_top_p gradient_accumulation_steps gradient_checkpointing?
gradient_checkpointing_kwargs gradio_max_new_tokens gradio_server_name gradio_server_port
gradio_share? gradio_temperature gradio_title greater_is_better? group_by_length? heads_k_stride
hf_mlflow_log_artifacts? hf_use_auth_token? hub_model_id hub_revision hub_strategy
image_resize_algorithm include_tkps? include_tokens_per_second? is_falcon_derived_model?
is_llama_derived_model? is_mistral_derived_model? is_preprocess? is_qwen_derived_model?
jagged_restart_anneal_steps jagged_restart_steps jagged_restart_warmup_steps kto_desirable_weight
kto_undesirable_weight large_head_attention learning_rate lisa_layers_attribute lisa_step_interval
load_best_model_at_end? load_in_4bit? load_in_8bit? local_rank logging_steps lora_alpha
lora_alpha_pattern lora_dropout lora_fan_in_fan_out? lora_modules_to_save lora_on_cpu? lora_r
lora_target_linear? lora_target_modules loraplus_lr_embedding loraplus_lr_ratio
loss_watchdog_patience loss_watchdog_threshold low_cpu_mem_usage? lr_div_factor lr_groups
lr_quadratic_warmup? lr_scheduler lr_scheduler_kwargs max_grad_norm max_packed_sequence_len
max_prompt_len max_steps mean_resizing_embeddings? merge_lora? merge_method metric_for_best_model
micro_batch_size min_sample_len mlflow_experiment_name mlflow_run_name mlflow_tracking_uri
model_quantization_config_kwargs multipack_real_batches? neftune_noise_alpha noisy_embedding_alpha
num_dataset_shards_to_save num_epochs num_generation_samples num_labels optim optim_args
optim_target_modules optimizer orpo_alpha otel_metrics_host otel_metrics_port output_dir
pad_to_multiple_of pad_to_sequence_len? peft peft_ensure_weight_tying? peft_init_lora_weights
peft_layers_pattern peft_use_rslora? plugins pose_max_context_len pose_num_chunks
pose_split_on_token_ids precompute_ref_log_probs? preprocess_iterable? pretrain_multipack_attn?
pretrain_multipack_buffer_size pretraining_dataset pretraining_sample_concatenation?
processor_kwargs processor_type profiler_steps profiler_steps_start push_dataset_to_hub
qgalore_cos_threshold qgalore_gamma_proj qgalore_proj_bits qgalore_proj_group_size
qgalore_proj_quant? qgalore_proj_type qgalore_queue_size qgalore_rank qgalore_scale
qgalore_update_proj_gap qlora_sharded_model_loading? quantization ray_num_workers ray_run_name
reinit_weights? relora_cpu_offload? relora_prune_method relora_prune_ratio remove_unused_columns?
resize_token_embeddings_to_32x? resources_per_worker resume_from_checkpoint revision_of_model
reward_model? ring_attn_func rl_beta role_boundaries rope_scaling rpo_alpha s2_attention?
sample_packing? sample_packing_bin_size sample_packing_eff_est sample_packing_group_size
sample_packing_mp_start_method sample_packing_sequentially? save_first_step? save_only_model?
save_safetensors? save_steps save_strategy save_total_limit saves_per_epoch scaling_softmax_bias
scaling_softmax_factor sdp_attention? sdpa_varlen? seed sequence_len sequence_parallel_degree
shrink_embeddings? shuffle_before_merging_datasets? shuffle_merged_datasets? simpo_gamma
skip_prepare_dataset? special_tokens step_batch_size streaming? streaming_multipack_buffer_size
strict? tensor_parallel_size test_datasets tf32? tiled_mlp_num_shards tiled_mlp_use_original_mlp?
tokenizer_config tokenizer_legacy? tokenizer_save_jinja_files? tokenizer_type tokenizer_use_fast?
tokenizer_use_mistral_common? tokens torch_compile_backend torch_compile_mode torch_compile_options
torch_empty_cache_steps torchdistx_path total_num_tokens total_supervised_tokens
trackio_project_name trackio_run_name trackio_space_id train_on_inputs? trains_reward? trl.beta
trl.chat_template_kwargs trl.epsilon trl.epsilon_high trl.generation_batch_size
trl.generation_kwargs trl.importance_sampling_level trl.log_completions? trl.loss_type
trl.mask_truncated_completions? trl.max_completion_length trl.min_p trl.multi_objective_aggregation
trl.num_completions_to_print trl.num_generations trl.num_iterations trl.off_policy_mask_threshold
trl.prefetch_depth trl.ref_model_mixup_alpha trl.ref_model_sync_steps trl.repetition_penalty
trl.replay_recompute_logps? trl.reroll_max_groups trl.reroll_start_fraction trl.reward_funcs
trl.reward_num_workers trl.reward_weights trl.scale_rewards? trl.skip_zero_advantage_batches?
trl.streaming_min_groups trl.streaming_partial_batch? trl.sync_ref_model? trl.temperature trl.top_k
trl.top_p trl.use_bias_correction_kl? trl.use_data_producer? trl.use_vllm?
trl.vllm_enable_sleep_mode? trl.vllm_guided_decoding_regex trl.vllm_importance_sampling_cap
trl.vllm_importance_sampling_correction? trl.vllm_importance_sampling_mode trl.vllm_lora_sync?
trl.vllm_mode trl.vllm_server_host trl.vllm_server_port trl.vllm_server_timeout
trl.vllm_sync_interval trust_remote_code? type_of_model use_comet? use_mlflow? use_otel_metrics?
use_pose? use_ray? use_tensorboard? use_trackio? use_wandb? val_set_size vllm.data_parallel_size
vllm.device vllm.dtype vllm.enable_prefix_caching? vllm.enable_reasoning? vllm.enforce_eager?
vllm.gpu_memory_utilization vllm.host vllm.max_model_len vllm.port vllm.reasoning_parser
vllm.serve_module vllm.tensor_parallel_size vllm.worker_extension_cls wandb_entity wandb_log_model
wandb_mode wandb_name wandb_project wandb_run_id wandb_watch warmup_ratio warmup_steps weight_decay
world_size xformers_attention?
# Its plugins
cut_cross_entropy? CutCrossEntropyPlugin? expert_parallel_backend expert_parallel_num_nvl_bytes
expert_parallel_token_capacity ExpertParallelPlugin? KernelsPlugin?
liger_fused_linear_cross_entropy? liger_use_token_scaling? LigerPlugin? lm_eval_batch_size
lm_eval_model lm_eval_post_train? lm_eval_tasks LMEvalPlugin? swanlab_api_host swanlab_api_key
swanlab_completion_log_interval swanlab_completion_max_buffer swanlab_description
swanlab_experiment_name swanlab_lark_secret swanlab_lark_webhook_url swanlab_log_completions?
swanlab_log_model? swanlab_mode swanlab_project swanlab_web_host swanlab_workspace SwanLabPlugin?
use_swanlab? MinimomentPlugin?
# Its command's, and keys of its earlier releases that it now passes over
adam_eps base_model_ignore_patterns debug eta_min gptq_disable_exllama? gptq_groupsize
gptq_model_v1? launcher model_revision model_type sample_packing_seq_len_multiplier
"""
UNMODELLED = """
adapter=lora,qlora, bnb_config_kwargs deepcompile? dp_replicate_size=1 ebft expert_parallel_size=1
experts_implementation=eager,grouped_mm fp32_norms? fp8? gemma4_hybrid_attn_impl? gptq?
gpu_memory_limit image_size llama4_linearized_experts? lora_model_dir lora_rank_pattern
lora_target_embeddings lora_target_parameters max_memory model_config model_kwargs
model_quantization_config
overrides_of_model_config overrides_of_model_kwargs peft_layer_replication
peft_trainable_token_indices peft_use_dora? process_reward_model? qat relora?
rl=dpo,ipo,kto,orpo,simpo,grpo,gdpo sage_attention? scaling_softmax? selective_checkpointing? sweep
trainer_cls trl.async_prefetch? trl.replay_buffer_size trl.rollout_func use_dsv4_kernels? use_eaft?
use_glm_dsa_kernels? use_kernels? use_onebitllms? use_scattermoe? use_sonicmoe?
"""
SAVERS = """
activation_offloading? auto_find_batch_size? dpo_use_liger_kernel? flash_attn_cross_entropy?
flash_attn_fuse_mlp? flash_attn_rms_norm? fused_attn_kernel? layer_offloading? liger_cross_entropy?
liger_glu_activation? liger_layer_norm? liger_rms_norm? liger_rms_norm_gated? liger_rope?
liger_swiglu? lisa_n_layers lora_embedding_kernel? lora_mlp_kernel? lora_o_kernel? lora_qkv_kernel?
peft_autocast_adapter_dtype?=true peft_layers_to_transform quantize_moe_experts? tiled_mlp?
torch_compile? trl.use_liger_loss? unfrozen_parameters
"""
_LIGER = "axolotl.integrations.liger.LigerPlugin"


def _adapt(written: Layer) -> Layer:
    # Its batch_size is that of a whole step, and yields to the accumulation's default.
    layer = renamed(
        written, optimizer="optim", reward_model="trains_reward", batch_size="step_batch_size"
    )

    def value(name: str) -> Any:
        return layer[name].value if name in layer else None

    def change(name: str, new: Any, like: str = "") -> None:
        layer[name] = Sourced(new, layer[like or name].origin)

    if "plugins" in layer:
        plugins = layer.pop("plugins")
        for path in plugins.value if isinstance(plugins.value, list) else ():
            name = str(path).rpartition(".")[2]
            layer[name] = Sourced(True, within(plugins.origin, name))
    if isinstance(options := value("optim_args"), dict):
        change("optim_args", ",".join(f"{key}={each}" for key, each in options.items()))
    if value("bf16") == "auto":
        del layer["bf16"]
    elif "bf16" in layer and value("bf16") is None:
        change("bf16", False)
    elif isinstance(given := value("bf16"), str) and not values.is_switch_word(given):
        raise layer["bf16"].origin.error(f"must be auto, true or false, not {brief(given)}.")
    if value("torch_compile") == "auto":
        change("torch_compile", True)
    if str(value("gradient_checkpointing")).startswith("offload"):
        change("activation_offloading", True, like="gradient_checkpointing")
        change("gradient_checkpointing", True)
    if value("fsdp_config") and not value("fsdp"):
        change("fsdp", True, like="fsdp_config")
    if value("lora_target_linear"):  # The named modules are then added to every linear layer.
        named = value("lora_target_modules")
        if "embed" in str(named) or "lm_head" in str(named):
            change("lora_target_embeddings", named, like="lora_target_modules")
        layer.pop("lora_target_modules", None)
    if not value("fsdp"):
        layer.pop("fsdp_version", None)
    for key, adapter in (("load_in_4bit", "qlora"), ("load_in_8bit", "lora")):
        if value(key) and value("adapter") not in (adapter, None):
            del layer[key]  # It then loads the base as it was saved.
    return layer


def _mixed_precision(run: "Resolution") -> str:
    """Its `bf16: auto`."""
    return "float16" if run["gpu"] and not find_card(run["gpu"]).bf16 else "bfloat16"


def _dtype(run: "Resolution") -> str:
    return run["mixed_precision"] or ("float16" if run["quantization_bit"] == 8 else "float32")


def _trainable_dtype(run: "Resolution") -> str | None:
    """It does not lift fp16 weights, although loss scaling needs that. PEFT and FSDP do."""
    lifted = run["lora_rank"] or run.fsdp is not None
    return "float16" if run["dtype"] == "float16" and not lifted else None


def _chunked_loss(run: "Resolution") -> Sourced | bool:
    """A plugin's keys do nothing without the plugin."""
    on = run.arguments.on
    liger = on("LigerPlugin") and on("liger_fused_linear_cross_entropy")
    cut = run.arguments.value(values.switch, "cut_cross_entropy", otherwise=True)
    return liger or (cut and on("CutCrossEntropyPlugin")) or False


def _write_adapter(new: RunSettings) -> dict[str, Any]:
    adapter = "qlora" if new.quantization_bit == 4 else "lora"
    bits = switches("quantization_bit", load_in_4bit=4, load_in_8bit=8)(new)
    if not new.lora_rank:
        return {"adapter": None, **bits}
    return {
        "adapter": adapter,
        "lora_r": new.lora_rank,
        "lora_alpha": IfAbsent(2 * new.lora_rank),
        **bits,
    }


FRAMEWORK = TrainingFramework(
    name="axolotl",
    title="axolotl",
    precedence=6,
    arguments=ARGUMENTS,
    unmodelled=UNMODELLED,
    savers=SAVERS,
    extends_trainer=False,
    adapt=_adapt,
    signs={"base_model", "sequence_len", "sample_packing", "lora_target_linear", "num_epochs"},
    reads_json=False,
    commands={"axolotl": ("train",)},
    entry_points=r"axolotl[./]cli[./]train",
    launches_itself=True,
    passes_on=True,
    keys={
        "base_model": "model",
        "adapter": "tuner",
        "lora_target_linear": ("lora_target", when_on(())),
        "freeze_mm_modules": "freeze_vision_tower",
        "bfloat16": ("dtype", when_on("bfloat16")),
        "float16": ("dtype", when_on("float16")),
        **dict.fromkeys(
            ("flash_attention", "flex_attention", "xformers_attention"),
            ("attn_implementation", when_on("flash")),
        ),
        "eager_attention": ("attn_implementation", when_on("eager")),
        "chunked_cross_entropy": ("chunked_loss", when_on(True)),
        "rl": ("objective", objective),
        "trains_reward": ("objective", when_on("reward")),
        "trl.beta": "kl_weight",
        "trl.num_generations": "num_generations",
        "trl.max_completion_length": "completion_len",
        "trl.use_vllm": "use_vllm",
        "trl.vllm_mode": "vllm_mode",
        "trl.vllm_enable_sleep_mode": "vllm_sleeps",
        "vllm.gpu_memory_utilization": "vllm_utilization",
        "tensor_parallel_size": "tensor_parallel",
        **dict.fromkeys(("context_parallel_size", "sequence_parallel_degree"), "context_parallel"),
        "dp_shard_size": "shard_group",
        "micro_batch_size": "batch_size",
        "sequence_len": "seq_len",
    },
    defaults={
        "lora_target": (PEFT_TARGETS,),
        "double_quantization": True,
        "freeze_projector": lambda run: run.following(
            "freeze_vision_tower", run["freeze_vision_tower"]
        ),
        "mixed_precision": _mixed_precision,
        "dtype": _dtype,
        "trainable_dtype": _trainable_dtype,
        "chunked_loss": _chunked_loss,
        "fsdp_version": 1,
        "expandable_segments": True,
        "vllm_utilization": lambda run: 0.9 if "trl.vllm_mode" in run.arguments else 0.3,
        "batch_size": 1,
        "seq_len": 512,
    },
    writes={
        "model": "base_model",
        **dict.fromkeys(("lora_rank", "quantization_bit"), _write_adapter),
        "lora_target": lambda new: {
            "lora_target_linear": not new.lora_target,
            "lora_target_modules": new.lora_target or None,
        },
        "modules_to_save": "lora_modules_to_save",
        "freeze_vision_tower": "freeze_mm_modules",
        "dtype": switches("dtype", bfloat16="bfloat16", float16="float16"),
        "attn_implementation": attention("attn_implementation"),
        "chunked_loss": lambda new: {
            **({"plugins": [_LIGER]} if new.chunked_loss else {"cut_cross_entropy": False}),
            "liger_fused_linear_cross_entropy": new.chunked_loss,
        },
        "requested_optim": lambda new: {
            "optimizer": "ao_adamw_fp8" if "torchao" in new.requested_optim else new.requested_optim
        },
        "fsdp": lambda new: {
            "fsdp_version": new.fsdp_version,
            "fsdp_config.auto_wrap_policy": IfAbsent("TRANSFORMER_BASED_WRAP"),
            "fsdp_config.reshard_after_forward": new.zero_stage == 3,
            "fsdp_config.offload_params": new.offload_param != "none",
        },
        "tensor_parallel": "tensor_parallel_size",
        "context_parallel": "context_parallel_size",
        "num_generations": "trl.num_generations",
        "completion_len": "trl.max_completion_length",
        "vllm_share": "vllm.gpu_memory_utilization",
        "vllm_sleeps": "trl.vllm_enable_sleep_mode",
        "batch_size": "micro_batch_size",
        "seq_len": "sequence_len",
    },
)
