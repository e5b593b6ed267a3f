# axolotl 0.18.
# vocabulary.py describes the keys of this file.
options: [
  # Names that the generated file lacks, or lists as the other kind
  optim, step_batch_size,
  # Plugins and their keys
  expert_parallel_backend, expert_parallel_num_nvl_bytes, expert_parallel_token_capacity,
  lm_eval_batch_size, lm_eval_model, lm_eval_tasks, swanlab_api_host, swanlab_api_key,
  swanlab_completion_log_interval, swanlab_completion_max_buffer, swanlab_description,
  swanlab_experiment_name, swanlab_lark_secret, swanlab_lark_webhook_url, swanlab_mode,
  swanlab_project, swanlab_web_host, swanlab_workspace,
  # Options of the command, and keys of earlier releases that axolotl ignores
  adam_eps, base_model_ignore_patterns, debug, eta_min, gptq_groupsize, launcher, model_revision,
  model_type, sample_packing_seq_len_multiplier,
]
switches: [
  # Names that the generated file lacks, or lists as the other kind
  bf16, gradient_checkpointing, gradient_checkpointing_kwargs.use_reentrant, tf32, trains_reward,
  # Plugins and their keys
  cut_cross_entropy, CutCrossEntropyPlugin, ExpertParallelPlugin, KernelsPlugin,
  liger_fused_linear_cross_entropy, liger_use_token_scaling, LigerPlugin, lm_eval_post_train,
  LMEvalPlugin, swanlab_log_completions, swanlab_log_model, SwanLabPlugin, use_swanlab,
  MinimomentPlugin,
  # Options of the command, and keys of earlier releases that axolotl ignores
  gptq_disable_exllama, gptq_model_v1,
  # Switches that are also listed below with an effect on memory
  selective_checkpointing, use_dsv4_kernels, use_glm_dsa_kernels, use_scattermoe, use_sonicmoe,
  activation_offloading, liger_cross_entropy, liger_glu_activation, liger_layer_norm,
  liger_rms_norm, liger_rms_norm_gated, liger_rope, liger_swiglu, torch_compile,
]
# Sections, whose keys are listed one by one
excluded: [
  gradient_checkpointing_kwargs, trl, vllm,
]
not_modelled:
  adapter: [lora, qlora, '']
  bnb_config_kwargs: []
  deepcompile: []
  dp_replicate_size: [1]
  ebft: []
  expert_parallel_size: [1]
  experts_implementation: [eager, grouped_mm]
  fp32_norms: []
  fp8: []
  gemma4_hybrid_attn_impl: []
  gptq: []
  image_size: []
  llama4_linearized_experts: []
  lora_model_dir: []
  lora_rank_pattern: []
  lora_target_embeddings: []
  lora_target_parameters: []
  model_config: []
  model_kwargs: []
  model_quantization_config: []
  overrides_of_model_config: []
  overrides_of_model_kwargs: []
  peft_layer_replication: []
  peft_trainable_token_indices: []
  peft_use_dora: []
  process_reward_model: []
  qat: []
  relora: []
  rl: [dpo, ipo, kto, orpo, simpo, grpo, gdpo]
  sage_attention: []
  scaling_softmax: []
  selective_checkpointing: []
  sweep: []
  trainer_cls: []
  trl.async_prefetch: []
  trl.replay_buffer_size: []
  trl.rollout_func: []
  use_dsv4_kernels: []
  use_eaft: []
  use_glm_dsa_kernels: []
  use_kernels: []
  use_onebitllms: []
  use_scattermoe: []
  use_sonicmoe: []
saves_memory:
  activation_offloading: []
  auto_find_batch_size: []
  dpo_use_liger_kernel: []
  flash_attn_cross_entropy: []
  flash_attn_fuse_mlp: []
  flash_attn_rms_norm: []
  fused_attn_kernel: []
  gpu_memory_limit: []
  layer_offloading: []
  liger_cross_entropy: []
  liger_glu_activation: []
  liger_layer_norm: []
  liger_rms_norm: []
  liger_rms_norm_gated: []
  liger_rope: []
  liger_swiglu: []
  lisa_n_layers: []
  lora_embedding_kernel: []
  lora_mlp_kernel: []
  lora_o_kernel: []
  lora_qkv_kernel: []
  max_memory: []
  peft_autocast_adapter_dtype: [true]
  peft_layers_to_transform: []
  quantize_moe_experts: []
  tiled_mlp: []
  torch_compile: []
  trl.use_liger_loss: []
  unfrozen_parameters: []
