# The keys of a DeepSpeed JSON that the generated file lacks: those of other releases from 0.11 on,
# and those that DeepSpeed reads without a config class. "" is the top level.
sections:
  "": [
    activation_checkpointing, aio, allgather_size, amp, autotuning, bf16, bfloat16, checkpoint,
    comet, comms_logger, communication_data_type, compile, compression_training, csv_monitor,
    curriculum_learning, data_efficiency, data_parallel_size, data_types, dataloader_drop_last,
    datastates_ckpt, deterministic_mode, disable_allgather, disable_python_gc, dump_state,
    eigenvalue, elasticity, expert_parallel, flops_profiler, fp16, gradient_accumulation_steps,
    gradient_allreduce_op, gradient_clipping, gradient_predivide_factor, graph_harvesting,
    hybrid_engine, log_level, managed_gradient_accumulation, memory_breakdown, nebula, optimizer,
    pipeline, prescale_gradients, progressive_layer_drop, quantization, quantize_training,
    scheduler, seq_parallel_communication_data_type, sequence_parallel_size, sparse_attention,
    sparse_gradients, steps_per_print, tensor_parallel, tensorboard, timers, torch_autocast,
    train_batch_size, train_micro_batch_size_per_gpu, use_data_before_expert_parallelism,
    vocabulary_size, wall_clock_breakdown, wandb, weight_quantization,
    zero_allow_untested_optimizer, zero_force_ds_cpu_optimizer, zero_optimization,
  ]
  zero_optimization: [mics_hierarchical_params_gather, mics_shard_size, zeropp_loco_param]
  torch_autocast: [dtype, enabled, lower_precision_safe_modules]
  data_types: [buffer_dtype, grad_accum_dtype, keep_in_fp32_modules, param_dtype]
  optimizer: [legacy_fusion, params, type]
  scheduler: [params, type]
  activation_checkpointing: [
    contiguous_memory_optimization, cpu_checkpointing, number_checkpoints, partition_activations,
    profile, synchronize_checkpoint_boundary,
  ]
  aio: [
    block_size, intra_op_parallelism, overlap_events, queue_depth, single_submit, thread_count,
    use_gds,
  ]
  checkpoint: [
    checkpoint_serialization, load_universal, parallel_write, tag_validation,
    use_node_local_storage, writer,
  ]
  flops_profiler: [
    detailed, enabled, module_depth, output_file, profile_step, recompute_fwd_factor, top_modules,
  ]
  comms_logger: [debug, enabled, prof_all, prof_ops, verbose]
params:
  adam: [decoupled_weight_decay, torch_adam]
  adamw: [decoupled_weight_decay, torch_adam]
# Generated sections whose keys are not checked. `plan` reports the whole section as not modelled.
unchecked_sections: [zero_optimization.reflow]
