# The arguments that training scripts add to the Trainer's. No class defines them all.
# vocabulary.py describes the keys of this file.
options: [
  # Arguments that load the model in most scripts, including TRL's
  attn_implementation, bnb_4bit_quant_storage, bnb_4bit_quant_type, dtype, lora_alpha, lora_dropout,
  lora_modules_to_save, lora_r, lora_target_modules, max_length, model_name_or_path, model_revision,
  torch_dtype,
  # Earlier releases of those scripts, and widely copied ones
  bits, block_size, cache_dir, config, config_name, data_path, dataset_config_name, dataset_name,
  deepspeed_config, deepspeed_config_path, eval_data_path, max_eval_samples, max_seq_length,
  max_source_length, max_target_length, max_train_samples, model_max_length,
  preprocessing_num_workers, token, tokenizer_name, train_file, validation_file,
  validation_split_percentage, grad_accum, grad_accum_steps, max_len, max_seq_len,
]
switches: [
  # Arguments that load the model in most scripts, including TRL's
  load_in_4bit, load_in_8bit, trust_remote_code, use_bnb_nested_quant, use_rslora,
  # Earlier releases of those scripts, and widely copied ones
  keep_linebreaks, lazy_preprocess, lora, lora_enable, low_cpu_mem_usage, overwrite_cache, q_lora,
  use_auth_token, use_fast_tokenizer, use_flash_attention, use_flash_attn,
  use_fused_head_and_loss_fn, use_fused_linear_cross_entropy, use_lora, use_flash_attention_2,
  use_gradient_checkpointing,
  # The parts of a multimodal model that train
  fix_vit, freeze_merger, freeze_mm_mlp_adapter, tune_llm, tune_mm_llm, tune_mm_mlp, tune_mm_vision,
  tune_vision,
  # Switches that are also listed below with an effect on memory
  use_dora,
]
not_modelled:
  adapter_name: [lora]
  peft_type: [lora]
  use_dora: []
