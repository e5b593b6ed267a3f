# Megatron-LM and Megatron-SWIFT: only the arguments that describe the run.
# vocabulary.py describes the keys of this file.
options: [
  attention_backend, attn_impl, beta, context_parallel_size, expert_model_parallel_size,
  global_batch_size, lora_rank, lr, lr_warmup_fraction, max_completion_length, max_length,
  micro_batch_size, model, model_author, model_id_or_path, modules_to_save, num_generations,
  packing_length, pipeline_model_parallel_size, quant_bits, recompute_granularity, rlhf_type,
  seq_length, split_dataset_ratio, target_modules, tensor_model_parallel_size, torch_dtype,
  train.gpus, train.lora_rank, train.tensor_model_parallel_size, train.tuner_type, train_type,
  tuner_type, NNODES, NPROC_PER_NODE,
]
switches: [
  bf16, fp16, freeze_aligner, freeze_llm, freeze_vit, packing,
]
