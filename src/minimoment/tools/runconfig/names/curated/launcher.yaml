# The options of launchers.
# vocabulary.py describes the keys of this file.
options: [
  # Accelerate's config file, and its other releases
  compute_environment, ipex_config, mpirun_config, seq_parallel_communication_data_type, tpu_env,
  # torch.distributed.launch
  use_env,
  # The launchers of DeepSpeed and Paddle
  bind_cores_to_rank, devices, force_multi, gpus, include, ips, job_id, launcher, launcher_args,
  master, no_local_rank, no_ssh, no_ssh_check, num_gpus, num_nodes, rank, run_mode, ssh_port,
  # What parse/slurm.py reads from a batch script
  slurm_gpu, slurm_gpus, slurm_nodes, slurm_tasks,
]
# Names whose effect on memory has not been checked
excluded: [
  aws_access_key_id, aws_secret_access_key, duplicate_stderr_filters, duplicate_stdout_filters, env,
  event_log_handler, logs_specs, mpirun_hostfile, numa_binding, run_path, shutdown_timeout,
  signals_to_handle, tpu, virtual_local_rank, vm,
]
not_modelled:
  cpu: []
  deepspeed_moe_layer_cls_names: []
  exclude: []
  fp8_config: []
  hostfile: []
  kt_config: []
  megatron_lm_config: []
  distributed_type: [no, false, multi_gpu, multi_npu, deepspeed, fsdp, megatron_lm]
  use_cpu: []
  use_megatron_lm: []
  mixed_precision: [no, false, none, bf16, fp16]
  parallelism_config_dp_replicate_size: [1]
saves_memory:
  dynamo_backend: [no, false, eager]
