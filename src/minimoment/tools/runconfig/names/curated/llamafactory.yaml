# LLaMA-Factory 0.9.
# vocabulary.py describes the keys of this file.
options: [
  # Names that the generated file lacks, or lists as the other kind
  bf16_mixed, context_parallel_size, expert_model_parallel_size, hyper_parallel_cp_size, kt_config,
  kt_cpu_activation, kt_non_expert_weight_path, pipeline_model_parallel_size, placement_strategy,
  ray_run_name, recompute_granularity, resources_per_worker, tensor_model_parallel_size,
  FORCE_TORCHRUN, OPTIM_TORCH, USE_MCA, USE_MEGATRON_BRIDGE,
  # Names that are also in scripts.yaml, of this release or of earlier ones
  lora_dropout, max_source_length, max_target_length, model_name_or_path,
]
switches: [
  # Names that the generated file lacks, or lists as the other kind
  use_megatron_bridge,
]
# Sections, whose keys are listed one by one
excluded: [
  parallelism_config,
]
not_modelled:
  adapter_name_or_path: []
  add_special_tokens: []
  add_tokens: []
  crop_to_patches: []
  finetuning_type: [full, freeze, lora]
  fp8: []
  freeze_extra_modules: []
  image_do_pan_and_scan: []
  image_max_pixels: []
  mixture_of_depths: []
  new_special_tokens_config: []
  quantization_method: [bnb, bitsandbytes]
  ref_model: []
  resize_vocab: []
  reward_model: []
  stage: [pt, sft, dpo, kto, rm]
  upcast_layernorm: []
  use_asft_loss: []
  use_audio_in_video: []
  use_dft_loss: []
  use_eaft_loss: []
  use_hyper_parallel: []
  use_kt: []
  use_llama_pro: []
  video_fps: []
  video_max_pixels: []
  video_maxlen: []
saves_memory:
  freeze_trainable_modules: [all]
  shift_attn: []
  use_unsloth_gc: []
  use_v1_kernels: []
