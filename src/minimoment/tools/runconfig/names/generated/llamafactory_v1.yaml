# Written by `make argument-names`. Make changes in ../curated/, not here.
source: llamafactory 0.9.5
options: [batching_strategy, batching_workers, cutoff_len, dist_config, eval_dataset,
  flash_attn, global_batch_size, init_config, kernel_config, learning_rate, logging_steps,
  lr_scheduler_config, max_grad_norm, max_new_tokens, max_steps, micro_batch_size,
  model, model_class, num_train_epochs, optim_config, output_dir, peft_config, quant_config,
  resume_from_checkpoint, sample_backend, save_epochs, save_steps, save_total_limit,
  seed, template, train_dataset]
switches: [bf16, enable_activation_checkpointing, full_determinism, save_ckpt_as_hf,
  trust_remote_code]
