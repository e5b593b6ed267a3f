# PaddleNLP 3.0.
# vocabulary.py describes the keys of this file.
# Names whose effect on memory has not been checked
excluded: [
  dataset_kwargs, dataset_num_proc, dataset_text_field, eval_packing, model_init_kwargs,
  no_recompute_layers, offload_recompute_inputs, pad_to_multiple_of, pp_recompute_interval,
  recompute_granularity, recompute_use_reentrant, sharding_comm_buffer_size_MB,
  use_fused_dropout_add, use_fused_linear, use_fused_rms_norm, use_fused_rope, vera_rank,
  virtual_pp_degree,
]
not_modelled:
  enable_auto_parallel: []
  expert_parallel_degree: [-1, 1]
  lokr: []
  lora_path: []
  lora_use_mixer: []
  prefix_tuning: []
  refined_recompute: []
  reft: []
  to_static: []
  use_expert_parallel: []
  use_long_sequence_strategies: []
  use_mora: []
  use_ssa: []
  vera: []
saves_memory:
  offload_optim: []
  release_grads: []
  sequence_parallel: []
  use_quick_lora: []
