# Written by `make argument-names`. Make changes in ../curated/, not here.
source: deepspeed 0.20.3, torch 2.13.0
sections:
  zero_optimization: [allgather_bucket_size, allgather_partitions, allgather_sequential,
    compute_grad_norm, contiguous_gradients, cpu_offload, cpu_offload_param, cpu_offload_use_pin_memory,
    elastic_checkpoint, enable_sanity_checks, gather_16bit_weights_on_model_save,
    ignore_unused_parameters, leaf_module, legacy_stage1, load_from_fp32_weights,
    log_trace_cache_warnings, max_live_parameters, max_reuse_distance, memory_efficient_linear,
    model_persistence_threshold, module_granularity_threshold, offload_optimizer,
    offload_param, overlap_comm, override_module_apply, param_persistence_threshold,
    parameter_alignment, pipeline_loading_checkpoint, prefetch_bucket_size, reduce_bucket_size,
    reduce_scatter, reflow, retain_gpu_grad_partition_until_step, round_robin_gradients,
    save_muon_momentum_buffer_in_memory, stage, stage3_allgather_sequential, stage3_gather_16bit_weights_on_model_save,
    stage3_gather_fp16_weights_on_model_save, stage3_max_live_parameters, stage3_max_reuse_distance,
    stage3_model_persistence_threshold, stage3_module_granularity_threshold, stage3_param_persistence_threshold,
    stage3_prefetch_bucket_size, stage3_use_all_reduce_for_fetch_params, sub_group_size,
    use_all_reduce_for_fetch_params, use_multi_rank_bucket_allreduce, zenflow, zero_hpz_partition_size,
    zero_quantized_gradients, zero_quantized_nontrainable_weights, zero_quantized_weights]
  zero_optimization.offload_param: [buffer_count, buffer_size, device, max_in_cpu,
    nvme_path, pin_memory]
  zero_optimization.offload_optimizer: [buffer_count, cpuadam_cores_perc, device,
    fast_init, nvme_path, pin_memory, pipeline_read, pipeline_write, ratio, super_offload]
  zero_optimization.zenflow: [auto_ratio, full_warm_up_rounds, offload, overlap_step,
    pt_reserved_cores_perc, select_interval, select_strategy, steps_per_epoch, topk_ratio,
    update_interval]
  zero_optimization.reflow: [bucketwise_cores_per_worker, bucketwise_worker_affinity,
    enable_cpu_affinity, h2d_chunk_size_mib, main_thread_core_type, main_thread_cores,
    num_threads, pin_main_thread, state_update_backward_cores, state_update_cores,
    worker_core_type]
  zero_optimization.leaf_module: [classes, name_suffixes, names]
  fp16: [auto_cast, consecutive_hysteresis, enabled, fp16_master_weights_and_grads,
    hysteresis, initial_scale_power, loss_scale, loss_scale_window, min_loss_scale]
  bf16: [bf16_master_weights_and_grads, bf16_optimizer_states, check_grad_overflow,
    enabled, immediate_grad_update]
  bfloat16: [bf16_master_weights_and_grads, bf16_optimizer_states, check_grad_overflow,
    enabled, immediate_grad_update]
  tensorboard: [enabled, job_name, output_path]
  wandb: [enabled, group, project, team]
  csv_monitor: [enabled, job_name, output_path]
params:
  adam: [adam_w_mode, adamw_mode, amsgrad, betas, bias_correction, capturable, differentiable,
    eps, foreach, fp32_optimizer_states, fused, lr, maximize, set_grad_none, weight_decay]
  adamw: [adam_w_mode, adamw_mode, amsgrad, betas, bias_correction, capturable, differentiable,
    eps, foreach, fp32_optimizer_states, fused, lr, maximize, set_grad_none, weight_decay]
  warmuplr: [last_batch_iteration, warmup_max_lr, warmup_min_lr, warmup_num_steps,
    warmup_type]
  warmupdecaylr: [last_batch_iteration, total_num_steps, warmup_max_lr, warmup_min_lr,
    warmup_num_steps, warmup_type]
  warmupcosinelr: [cos_min_ratio, last_batch_iteration, total_num_steps, warmup_min_ratio,
    warmup_num_steps, warmup_type]
