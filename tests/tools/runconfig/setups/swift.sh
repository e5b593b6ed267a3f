#!/bin/bash
#SBATCH --nodes=2
#SBATCH --gres=gpu:h100:4
per_step=48
NNODES=$SLURM_NNODES NPROC_PER_NODE=$SLURM_GPUS_ON_NODE \
swift rlhf \
  --rlhf_type grpo \
  --model acme/base-7b \
  --train_type full \
  --torch_dtype bfloat16 \
  --deepspeed zero2 \
  --per_device_train_batch_size 2 \
  --gradient_accumulation_steps $(expr $per_step / 8 / 2) \
  --max_length 640 \
  --max_completion_length 3000 \
  --use_vllm true \
  --vllm_mode colocate \
  --vllm_gpu_memory_utilization 0.45
