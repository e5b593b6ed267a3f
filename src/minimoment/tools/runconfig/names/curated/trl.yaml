# TRL 1.10 to 1.20, and the alignment handbook.
# vocabulary.py describes the keys of this file.
options: [
  # Names that the generated file lacks, or lists as the other kind
  accelerate_config, alpha, chat_template, columns, cpo_alpha, data_dir, data_files, dataset_name,
  fraction, model_init_kwargs.attn_implementation, model_init_kwargs.device_map,
  model_init_kwargs.dtype, model_init_kwargs.revision, model_init_kwargs.torch_dtype, name,
  padding_value, path, reward_funcs, simpo_gamma, split,
  # Earlier releases, and the alignment handbook
  chars_per_token, dataset_batch_size, dataset_mixer, dataset_mixture, dataset_splits,
  hub_model_revision, label_pad_token_id, max_prompt_length, num_of_sequences, rpo_alpha,
  vllm_device, vllm_dtype, vllm_guided_decoding_regex, vllm_max_model_len,
]
switches: [
  # Names that the generated file lacks, or lists as the other kind
  generate_during_eval, model_init_kwargs.trust_remote_code, model_init_kwargs.use_cache,
  # Earlier releases
  use_liger, use_liger_loss, vllm_enable_prefix_caching, wandb_log_unique_prompts,
  # Switches that are also listed below with an effect on memory
  force_use_ref_model, is_encoder_decoder,
]
# Sections, whose keys are listed one by one
excluded: [
  model_init_kwargs, parallelism_config,
]
not_modelled:
  cache_implementation: []
  cast_lm_head_to_fp32: []
  entropy_coef: []
  force_use_ref_model: []
  is_encoder_decoder: []
  lora_target_parameters: []
  max_tool_calling_iterations: []
  reward_model_name_or_path: []
  transformers_continuous_batching_config: []
  use_adaptive_entropy: []
  use_transformers_continuous_batching: []
  use_transformers_paged: []
saves_memory:
  activation_offloading: []
  ds3_gather_for_generation: [true]
