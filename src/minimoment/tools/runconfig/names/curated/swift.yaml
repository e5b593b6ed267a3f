# ms-swift 4.6.
# vocabulary.py describes the keys of this file.
options: [
  # Names that are also in scripts.yaml
  lora_dropout, max_length, torch_dtype,
  # Earlier releases
  batch_size, dtype, lora_modules_to_save, lora_target_modules, model_id_or_path, quantization_bit,
  vllm_device,
]
switches: [
  # Earlier releases
  use_flash_attn, use_liger,
  # Switches that are also listed below with an effect on memory
  offload_optimizer_to_generate,
]
# A name that `_adapt` replaces, and a section whose keys trainer.yaml lists one by one
excluded: [
  offload_optimizer, parallelism_config,
]
not_modelled:
  adapters: []
  advantage_reweight: []
  async_generate: []
  chord_sft_dataset: []
  device_groups: []
  enable_channel_loss: []
  enable_dft_loss: []
  experts_impl: [eager, grouped_mm]
  init_weights: [true, false, gaussian, pissa, olora]
  log_entropy: []
  lora_bias: [none]
  max_memory: []
  max_pixels: []
  model_kwargs: []
  multi_turn_scheduler: []
  optimizer: [default, galore, lorap, multimodal, muon]
  quant_method: [bnb]
  ref_adapters: []
  ref_model: []
  reward_model: []
  rlhf_type: [dpo, kto, orpo, simpo, cpo, rm, grpo]
  sdar_loss_coef: []
  sft_type: [full, lora]
  target_parameters: []
  task_type: [causal_lm]
  teacher_model: []
  teacher_model_server: []
  train_type: [full, lora]
  trainable_parameters: []
  trainable_parameters_regex: []
  tuner_backend: [peft]
  tuner_type: [full, lora]
  vit_gradient_checkpointing: [true]
  zero_hpz_partition_size: [1]
  FPS_MAX_FRAMES: []
  IMAGE_MAX_TOKEN_NUM: []
  MAX_PIXELS: []
  VIDEO_MAX_PIXELS: []
  VIDEO_MAX_TOKEN_NUM: []
saves_memory:
  ds3_gather_for_generation: [true]
  freeze_parameters: []
  freeze_parameters_ratio: []
  freeze_parameters_regex: []
  lisa_activated_layers: []
  offload_model: []
  offload_optimizer_to_generate: []
  use_logits_to_keep: []
