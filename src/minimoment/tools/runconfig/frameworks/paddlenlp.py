"""PaddleNLP and PaddleFormers."""

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.frameworks._base import TrainingFramework
from minimoment.tools.runconfig.frameworks._writers import switches
from minimoment.tools.runconfig.values import when_on

ARGUMENTS = """
# PaddleNLP 3.0
aistudio_repo_id aistudio_repo_license aistudio_repo_private? aistudio_token amp_custom_black_list
amp_custom_white_list amp_master_grad? attention_probs_dropout_prob
auto_parallel_resume_form_hybrid_parallel? autoregressive? autotuner_benchmark? benchmark?
chat_template ckpt_quant_stage context_parallel_degree continue_training? count_trained_tokens?
data_parallel_config dataset_batch_size dataset_name_or_path decay_steps device
distributed_dataloader? do_export? eval_with_do_generation? expert_max_capacity expert_min_capacity
expert_tensor_parallel_degree flash_mask? flatten_param_grads? force_reshard_pp? from_aistudio?
fuse_attention_ffn? fuse_attention_qkv? fuse_sequence_parallel_allreduce? greedy_zero_padding?
hidden_dropout_prob hybrid_parallel_topo_order ignore_load_lr_and_optim? ignore_save_lr_and_optim?
lazy? lazy_data_processing? load_sharded_model? lokr_dim lokr_path lora_plus_scale lora_rank lr_end
max_evaluate_steps metrics_output_path minimum_eval_times neftune? num_cycles num_prefix_tokens
ordered_save_group_size output_signal_dir pad_to_max_length? pad_token_id pdc_download_ckpt?
pdc_download_timeout pipeline_parallel_config pipeline_parallel_degree pissa? power prefix_path
recompute? rope_scaling_factor rslora? save_generation_output? save_sharded_model?
save_sharding_stage1_model_include_freeze_params? save_to_aistudio? scale_loss sep_parallel_degree
sequence_parallel_config sharding sharding_degree sharding_parallel_config sharding_parallel_degree
sharding_parallel_mesh_dimension skip_data_intervals skip_profile_timer? split_inputs_sequence_dim?
src_length ssa_group_size_ratio strategy_name strategy_type task_name tensor_parallel_config
tensor_parallel_degree tensor_parallel_output? tokenizer_name_or_path unified_checkpoint?
unified_checkpoint_config use_async_save? use_fast_layer_norm? use_pose_convert? wandb_api_key
wandb_http_proxy weight_blocksize weight_double_quant? weight_double_quant_block_size
weight_quantize_algo zero_padding?
"""
UNMODELLED = """
enable_auto_parallel? expert_parallel_degree=-1,1 lokr? lora_path lora_use_mixer? prefix_tuning?
refined_recompute reft? to_static? use_expert_parallel? use_long_sequence_strategies? use_mora?
use_ssa? vera?
"""
SAVERS = "offload_optim? release_grads? sequence_parallel? use_quick_lora?"
_ALGORITHMS = {0: None, 4: "nf4", 8: "weight_only_int8"}

FRAMEWORK = TrainingFramework(
    name="paddlenlp",
    title="PaddleNLP",
    precedence=5,
    arguments=ARGUMENTS,
    unmodelled=UNMODELLED,
    savers=SAVERS,
    sure_signs={"sharding", "recompute", "tensor_parallel_degree", "pipeline_parallel_degree"},
    signs={"unified_checkpoint", "amp_master_grad", "src_length", "zero_padding"},
    commands={"paddleformers-cli": ("train",)},
    entry_points=r"paddle\.distributed",
    paddle=True,
    sixteen_bit_weights="--{switch} true --fp16_opt_level O2",
    keys={
        "weight_quantize_algo": ("quantization_bit", lambda a: 4 if "4" in values.text(a) else 8),
        "weight_double_quant": "double_quantization",
        "amp_master_grad": ("grad_dtype", when_on("float32")),
        "tensor_parallel_degree": "tensor_parallel",
        "pipeline_parallel_degree": "pipeline_parallel",
        **dict.fromkeys(("context_parallel_degree", "sep_parallel_degree"), "context_parallel"),
        **dict.fromkeys(("sharding_parallel_degree", "sharding_degree"), "shard_group"),
        "recompute": ("gradient_checkpointing", values.switch),
        "use_fused_head_and_loss_fn": ("chunked_loss", when_on(True)),
        "use_fused_linear_cross_entropy": ("chunked_loss", when_on(True)),
    },
    defaults={
        "lora_target": (),
        "dtype": "float32",
        "attn_implementation": "eager",
        "requested_optim": "adamw",
        "learning_rate": 2e-5,
        "seq_len": 2048,
    },
    writes={
        "lora_rank": lambda new: {"lora": bool(new.lora_rank), "lora_rank": new.lora_rank or None},
        "quantization_bit": lambda new: {"weight_quantize_algo": _ALGORITHMS[new.quantization_bit]},
        "dtype": lambda new: {"fp16_opt_level": "O1" if new.dtype == "float32" else "O2"},
        "grad_dtype": switches("grad_dtype", amp_master_grad="float32"),
        "gradient_checkpointing": "recompute",
        "attn_implementation": lambda new: {
            "use_flash_attention": new.attn_implementation != "eager"
        },
        "chunked_loss": "use_fused_linear_cross_entropy",
        "tensor_parallel": "tensor_parallel_degree",
        "pipeline_parallel": "pipeline_parallel_degree",
        "seq_len": "max_length",
    },
)
