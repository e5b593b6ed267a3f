# FSDP's options in the Trainer, Accelerate and axolotl, without their `fsdp_` prefix.
# vocabulary.py describes the keys of this file.
options: [
  activation_checkpointing, cpu_offload, cpu_offload_pin_memory, cpu_ram_efficient_loading,
  final_state_dict_type, forward_prefetch, offload_params, reshard_after_forward, sharding_strategy,
  state_dict_type, sync_module_states, transformer_layer_cls_to_wrap, use_orig_params, version,
  backward_prefetch, backward_prefetch_policy, xla_fsdp_grad_ckpt, xla_fsdp_settings, xla_fsdp_v2,
]
not_modelled:
  auto_wrap_policy: [transformer_based_wrap]
  limit_all_gathers: [true]
  min_num_params: []
  mixed_precision_policy: []
  xla: []
saves_memory:
  activation_checkpointing_offload: []
  activation_cpu_offload: []
