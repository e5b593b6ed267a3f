"""The options of launchers: Accelerate's config and flags, torchrun's, DeepSpeed's and Paddle's."""

from typing import Any

from minimoment.tools.runconfig.arguments import Arguments, Layer
from minimoment.tools.runconfig.origins import Sourced
from minimoment.tools.runconfig.parse.documents import Document, read_section
from minimoment.tools.runconfig.vocabulary import read_vocabulary

LAUNCHER = read_vocabulary(
    """
    # Accelerate
    compute_environment config_file debug deepspeed_config_file deepspeed_exclusion_filter
    deepspeed_hostfile deepspeed_inclusion_filter deepspeed_multinode_launcher downcast_bf16
    dynamo_mode dynamo_use_dynamic dynamo_use_fullgraph dynamo_use_regional_compilation
    enable_cpu_affinity gpu_ids gradient_accumulation_steps gradient_clipping ipex_config
    machine_rank main_process_ip main_process_port main_training_function mpirun_config multi_gpu
    num_cpu_threads_per_process num_machines num_processes offload_optimizer_device
    offload_optimizer_nvme_path offload_param_device offload_param_nvme_path
    parallelism_config_cp_backend parallelism_config_cp_comm_strategy parallelism_config_cp_size
    parallelism_config_dp_shard_size parallelism_config_sp_attn_implementation
    parallelism_config_sp_backend parallelism_config_sp_seq_length
    parallelism_config_sp_seq_length_is_variable parallelism_config_sp_size
    parallelism_config_tp_size quiet same_network seq_parallel_communication_data_type tpu_env
    tpu_use_cluster tpu_use_sudo use_deepspeed use_fsdp use_parallelism_config zero3_init_flag
    zero3_save_16bit_model zero_stage
    # torchrun
    local_addr local_ranks_filter log_dir master_addr master_port max_restarts module
    monitor_interval nnodes no_python node_rank nproc_per_node rdzv_backend rdzv_conf rdzv_endpoint
    rdzv_id redirects role standalone start_method tee use_env
    # DeepSpeed's and Paddle's
    bind_cores_to_rank devices force_multi gpus include ips job_id launcher launcher_args master
    no_local_rank no_ssh no_ssh_check num_gpus num_nodes rank run_mode ssh_port
    # Slurm
    slurm_gpu slurm_gpus slurm_nodes slurm_tasks
    """,
    unmodelled="""
    cpu deepspeed_moe_layer_cls_names exclude fp8_config hostfile kt_config megatron_lm_config
    distributed_type=no,false,multi_gpu,multi_npu,deepspeed,fsdp,megatron_lm use_cpu use_megatron_lm
    mixed_precision=no,false,none,bf16,fp16 parallelism_config_dp_replicate_size=1
    """,
    savers="dynamo_backend",
)
#: Without their `fsdp_` prefix.
FSDP = read_vocabulary(
    """
    activation_checkpointing cpu_offload cpu_offload_pin_memory cpu_ram_efficient_loading
    final_state_dict_type forward_prefetch offload_params reshard_after_forward sharding_strategy
    state_dict_type sync_module_states transformer_layer_cls_to_wrap use_orig_params version
    backward_prefetch backward_prefetch_policy xla_fsdp_grad_ckpt xla_fsdp_settings xla_fsdp_v2
    """,
    unmodelled="""
    auto_wrap_policy=transformer_based_wrap limit_all_gathers=true min_num_params
    mixed_precision_policy xla
    """,
    savers="activation_checkpointing_offload activation_cpu_offload",
)
#: What TRL's and axolotl's commands hand to their launcher.
PASSED_ON = {name for name in LAUNCHER if name.startswith(("num_", "rdzv_", "main_", "master_"))}
PASSED_ON |= {"config_file", "machine_rank", "nnodes", "node_rank", "nproc_per_node", "gpu_ids"}

_SECTIONS = ("deepspeed_config", "fsdp_config", "dynamo_config", "parallelism_config")
_EIGHT = {"num_processes": 8, "mixed_precision": "bf16"}
#: TRL's `--accelerate_config` names.
_PRESETS: dict[str, dict[str, Any]] = {
    "single_gpu": _EIGHT | {"num_processes": 1},
    "multi_gpu": _EIGHT,
    **{f"fsdp{n}": _EIGHT | {"distributed_type": "FSDP", "fsdp_version": n} for n in (1, 2)},
    **{f"zero{n}": _EIGHT | {"distributed_type": "DEEPSPEED", "zero_stage": n} for n in (1, 2, 3)},
}


def accelerate_layer(document: Document) -> Layer:
    """Its config with the sections flattened. Their keys all differ."""
    layer = {name: entry for name, entry in document.entries().items() if name not in _SECTIONS}
    for section in _SECTIONS:
        layer |= document.entries(section)
    return layer


def named_launcher(arguments: Arguments) -> Layer:
    """The Accelerate config that TRL's arguments name."""
    if not (named := arguments.find(lambda value: value, "accelerate_config")):
        return {}
    if preset := _PRESETS.get(str(named.value)):
        return {name: Sourced(value, named.origin) for name, value in preset.items()}
    if document := read_section(named):
        return accelerate_layer(document)
    raise named.origin.error(f"names no file, and none of {', '.join(_PRESETS)}.")
