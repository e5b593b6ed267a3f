#!/bin/bash
# 两个节点，每个节点八张卡
set -eu
MODEL=${1:-acme/base-13b}
NODES=2
MICRO=4
export GLOBAL=256

torchrun --nnodes $NODES --nproc-per-node=8 train.py \
    --model_name_or_path "$MODEL" \
    --deepspeed zero2.json \
    --per_device_train_batch_size ${MICRO} \
    --gradient_accumulation_steps $((GLOBAL / (MICRO * NODES * 8))) \
    --learning_rate 3e-4 \
    --max_seq_length=4096 \
    --bf16 \
    --my_own_option "a b" 2>&1 | tee train.log
