"""The keys of a DeepSpeed JSON: all that any release from 0.11 to 0.20 reads."""

import re
from collections.abc import Iterator
from typing import Any

ZERO = "zero_optimization"
#: People write comments as keys, since JSON has none.
COMMENT = re.compile(r"[_#/$]|comment")
_STAGE3 = """
allgather_sequential gather_16bit_weights_on_model_save max_live_parameters max_reuse_distance
model_persistence_threshold module_granularity_threshold param_persistence_threshold
prefetch_bucket_size use_all_reduce_for_fetch_params
"""
_BF16 = """
bf16_master_weights_and_grads bf16_optimizer_states check_grad_overflow enabled
immediate_grad_update
"""
#: A section that is not here may hold anything. "params" has a row for each "type" beside it.
_SECTIONS = {
    "": """
        activation_checkpointing aio allgather_size amp autotuning bf16 bfloat16 checkpoint comet
        comms_logger communication_data_type compile compression_training csv_monitor
        curriculum_learning data_efficiency data_parallel_size data_types dataloader_drop_last
        datastates_ckpt deterministic_mode disable_allgather disable_python_gc dump_state eigenvalue
        elasticity expert_parallel flops_profiler fp16 gradient_accumulation_steps
        gradient_allreduce_op gradient_clipping gradient_predivide_factor graph_harvesting
        hybrid_engine log_level managed_gradient_accumulation memory_breakdown nebula optimizer
        pipeline prescale_gradients progressive_layer_drop quantization quantize_training scheduler
        seq_parallel_communication_data_type sequence_parallel_size sparse_attention
        sparse_gradients steps_per_print tensor_parallel tensorboard timers torch_autocast
        train_batch_size train_micro_batch_size_per_gpu use_data_before_expert_parallelism
        vocabulary_size wall_clock_breakdown wandb weight_quantization zero_allow_untested_optimizer
        zero_force_ds_cpu_optimizer zero_optimization
    """,
    ZERO: f"""
        allgather_bucket_size allgather_partitions compute_grad_norm contiguous_gradients
        cpu_offload cpu_offload_param cpu_offload_use_pin_memory elastic_checkpoint
        enable_sanity_checks ignore_unused_parameters leaf_module legacy_stage1
        load_from_fp32_weights log_trace_cache_warnings memory_efficient_linear
        mics_hierarchical_params_gather mics_shard_size offload_optimizer offload_param overlap_comm
        override_module_apply parameter_alignment pipeline_loading_checkpoint reduce_bucket_size
        reduce_scatter reflow retain_gpu_grad_partition_until_step round_robin_gradients
        save_muon_momentum_buffer_in_memory stage stage3_gather_fp16_weights_on_model_save
        sub_group_size use_multi_rank_bucket_allreduce zenflow zero_hpz_partition_size
        zero_quantized_gradients zero_quantized_nontrainable_weights zero_quantized_weights
        zeropp_loco_param {_STAGE3} {" ".join(f"stage3_{key}" for key in _STAGE3.split())}
    """,
    f"{ZERO}.offload_optimizer": """
        buffer_count cpuadam_cores_perc device fast_init nvme_path pin_memory pipeline_read
        pipeline_write ratio super_offload
    """,
    f"{ZERO}.offload_param": "buffer_count buffer_size device max_in_cpu nvme_path pin_memory",
    f"{ZERO}.leaf_module": "classes name_suffixes names",
    f"{ZERO}.zenflow": """
        auto_ratio full_warm_up_rounds offload overlap_step pt_reserved_cores_perc select_interval
        select_strategy steps_per_epoch topk_ratio update_interval
    """,
    "fp16": """
        auto_cast consecutive_hysteresis enabled fp16_master_weights_and_grads hysteresis
        initial_scale_power loss_scale loss_scale_window min_loss_scale
    """,
    "bf16": _BF16,
    "bfloat16": _BF16,
    "torch_autocast": "dtype enabled lower_precision_safe_modules",
    "data_types": "buffer_dtype grad_accum_dtype keep_in_fp32_modules param_dtype",
    "optimizer": "legacy_fusion params type",
    "scheduler": "params type",
    "activation_checkpointing": """
        contiguous_memory_optimization cpu_checkpointing number_checkpoints partition_activations
        profile synchronize_checkpoint_boundary
    """,
    "aio": """
        block_size intra_op_parallelism overlap_events queue_depth single_submit thread_count
        use_gds
    """,
    "checkpoint": """
        checkpoint_serialization load_universal parallel_write tag_validation use_node_local_storage
        writer
    """,
    "flops_profiler": """
        detailed enabled module_depth output_file profile_step recompute_fwd_factor top_modules
    """,
    "comms_logger": "debug enabled prof_all prof_ops verbose",
    "tensorboard": "enabled job_name output_path",
    "csv_monitor": "enabled job_name output_path",
    "wandb": "enabled group project team",
}
_ADAM = """
adam_w_mode adamw_mode amsgrad betas bias_correction capturable decoupled_weight_decay
differentiable eps foreach fp32_optimizer_states fused lr maximize set_grad_none torch_adam
weight_decay
"""
_WARMUP = "last_batch_iteration warmup_num_steps warmup_type"
_PARAMS = {
    "adam": _ADAM,
    "adamw": _ADAM,
    "warmuplr": f"{_WARMUP} warmup_max_lr warmup_min_lr",
    "warmupdecaylr": f"{_WARMUP} total_num_steps warmup_max_lr warmup_min_lr",
    "warmupcosinelr": f"{_WARMUP} cos_min_ratio total_num_steps warmup_min_ratio",
}
#: The first release that refuses a key which it does not know, in a section or below it.
REFUSING_FROM = {
    **dict.fromkeys((ZERO, "tensorboard", "csv_monitor", "wandb", "comms_logger"), "0"),
    **dict.fromkeys(("optimizer.params", "scheduler.params"), "0"),
    **dict.fromkeys(("fp16", "bf16", "bfloat16"), "0.17.1"),
}
#: The first release that may have keys which are not here.
NEWER = "0.21"


def keys_of(section: str, kind: object = None) -> list[str]:
    """The keys of a section such as "fp16", or none if they are not listed.

    `kind` is the "type" beside a section called "params".
    """
    if section.endswith(".params"):
        return _PARAMS.get(str(kind).lower(), "").split()
    return _SECTIONS.get(section, "").split()


def unknown_keys(
    held: dict[str, Any], section: str = "", kind: object = None
) -> Iterator[tuple[str, str, list[str]]]:
    """Each key that no release reads, at any depth: its section, itself, and the keys that are."""
    known = keys_of(section, kind)
    for key, value in held.items() if known else ():
        if key not in known:
            yield section, key, known
        elif isinstance(value, dict):
            yield from unknown_keys(value, dotted(section, key), held.get("type"))


def dotted(section: str, key: str) -> str:
    return f"{section}.{key}" if section else key
