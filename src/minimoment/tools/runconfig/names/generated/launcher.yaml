# Written by `make argument-names`. Make changes in ../curated/, not here.
source: accelerate 1.16.0, torch 2.13.0
options: [aws_access_key_id, aws_secret_access_key, config_file, cpu, debug, deepspeed_config_file,
  deepspeed_exclusion_filter, deepspeed_hostfile, deepspeed_inclusion_filter, deepspeed_moe_layer_cls_names,
  deepspeed_multinode_launcher, downcast_bf16, duplicate_stderr_filters, duplicate_stdout_filters,
  dynamo_backend, dynamo_mode, dynamo_use_dynamic, dynamo_use_fullgraph, dynamo_use_regional_compilation,
  enable_cpu_affinity, env, event_log_handler, gpu_ids, gradient_accumulation_steps,
  gradient_clipping, local_addr, local_ranks_filter, log_dir, logs_specs, machine_rank,
  main_process_ip, main_process_port, main_training_function, master_addr, master_port,
  max_restarts, mixed_precision, module, monitor_interval, mpirun_hostfile, multi_gpu,
  nnodes, no_python, node_rank, nproc_per_node, num_cpu_threads_per_process, num_machines,
  num_processes, numa_binding, offload_optimizer_device, offload_optimizer_nvme_path,
  offload_param_device, offload_param_nvme_path, parallelism_config_cp_backend, parallelism_config_cp_comm_strategy,
  parallelism_config_cp_size, parallelism_config_dp_replicate_size, parallelism_config_dp_shard_size,
  parallelism_config_sp_attn_implementation, parallelism_config_sp_backend, parallelism_config_sp_seq_length,
  parallelism_config_sp_seq_length_is_variable, parallelism_config_sp_size, parallelism_config_tp_size,
  quiet, rdzv_backend, rdzv_conf, rdzv_endpoint, rdzv_id, redirects, role, run_path,
  same_network, shutdown_timeout, signals_to_handle, standalone, start_method, tee,
  tpu, tpu_use_cluster, tpu_use_sudo, use_deepspeed, use_fsdp, use_megatron_lm, use_parallelism_config,
  virtual_local_rank, vm, zero3_init_flag, zero3_save_16bit_model, zero_stage]
switches: []
