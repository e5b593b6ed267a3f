# The Trainer of transformers 4.44 to 5.27.
# vocabulary.py describes the keys of this file.
options: [
  # Names that the generated file lacks, or lists as the other kind
  evaluation_strategy, fp16_backend, fp16_opt_level, fsdp_min_num_params,
  fsdp_transformer_layer_cls_to_wrap, half_precision_backend, logging_dir, past_index,
  per_gpu_eval_batch_size, per_gpu_train_batch_size, push_to_hub_model_id, push_to_hub_organization,
  push_to_hub_token, ray_scope, tp_size, tpu_num_cores, warmup_ratio, parallelism_config.cp_backend,
  parallelism_config.cp_size, parallelism_config.dp_shard_size, parallelism_config.sp_backend,
  parallelism_config.sp_size, parallelism_config.tp_size,
  # Environment variables
  ASCEND_RT_VISIBLE_DEVICES, CUDA_VISIBLE_DEVICES, NNODES, NPROC_PER_NODE, PYTORCH_ALLOC_CONF,
  PYTORCH_CUDA_ALLOC_CONF,
]
switches: [
  # Names that the generated file lacks, or lists as the other kind
  dispatch_batches, group_by_length, include_inputs_for_metrics, include_tokens_per_second,
  jit_mode_eval, no_cuda, overwrite_output_dir, save_safetensors, tpu_metrics_debug, use_ipex,
  use_legacy_prediction_loop, use_mps_device,
  # The options of checkpointing, under both of their names
  activation_checkpointing_kwargs.preserve_rng_state, activation_checkpointing_kwargs.use_reentrant,
  gradient_checkpointing_kwargs.preserve_rng_state, gradient_checkpointing_kwargs.use_reentrant,
  # Switches that are also listed below with an effect on memory
  adafactor, split_batches,
]
# Sections, whose keys are listed one by one
excluded: [
  activation_checkpointing_kwargs, gradient_checkpointing_kwargs, parallelism_config,
]
not_modelled:
  activation_checkpointing_kwargs.every_n_layers: [1]
  gradient_checkpointing_kwargs.every_n_layers: [1]
  label_smoothing_factor: []
  liger_kernel_config: []
  mp_parameters: []
  parallelism_config.dp_replicate_size: [1]
saves_memory:
  activation_checkpointing_kwargs.offload: []
  adafactor: []
  auto_find_batch_size: []
  gradient_checkpointing_kwargs.offload: []
  split_batches: []
  torch_compile: []
  torch_compile_backend: []
  torch_compile_mode: []
  torchdynamo: []
