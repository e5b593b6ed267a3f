# LLaMA-Factory's v1 trainer, up to 0.9.6.
# vocabulary.py describes the keys of this file.
options: [
  # Names that the generated file lacks, or lists as the other kind
  cp_mode, cp_size, custom_chat_template, dist_config.config_file, dist_config.cp_mode,
  dist_config.cp_size, dist_config.dcp_path, dist_config.ep_dispatcher, dist_timeout, dp_size,
  dpo_label_smoothing, kernel_config.chunk_size, kernel_config.include_kernels, ld_alpha,
  mp_shard_size, optim_config.adamw_betas, optim_config.adamw_eps, optim_config.momentum,
  optim_config.name, optim_config.ns_steps, optim_config.wd, peft_config.freeze_trainable_layers,
  peft_config.lora_alpha, peft_config.lora_dropout, peft_config.modules_to_save, peft_config.r,
  peft_config.target_modules, pref_beta, pref_ftx, pref_loss, quant_config.compute_dtype,
  quant_config.quantization_bit, quant_config.quantization_type, simpo_gamma, USE_V1,
  # Keys of minimoment's plugin
  optim_config.betas, optim_config.eps, optim_config.weight_decay,
  # Names that `_adapt` makes from dist_config and optim_config
  deepspeed, fsdp, optim_args,
]
switches: [
  # Names that the generated file lacks, or lists as the other kind
  dist_config.offload_params, dist_config.pin_memory, dist_config.reshard_after_forward,
  optim_config.nesterov, peft_config.use_rslora, quant_config.double_quantization,
  # Switches that are also listed below with an effect on memory
  peft_config.use_dora, peft_config.cast_trainable_params_to_fp32,
]
# Sections, whose keys are listed one by one
excluded: [
  dist_config, kernel_config, optim_config, peft_config, quant_config,
]
not_modelled:
  dist_config.ep_size: [1]
  dist_config.name: [fsdp2, deepspeed]
  model_class: [llm]
  mp_replicate_size: [1]
  peft_config.adapter_name_or_path: []
  peft_config.freeze_extra_modules: []
  peft_config.name: [lora, freeze]
  peft_config.use_dora: []
  quant_config.name: [auto, bnb]
saves_memory:
  kernel_config.name: [auto, liger_kernel]
  peft_config.cast_trainable_params_to_fp32: [true]
  peft_config.freeze_trainable_modules: [all]
