# 模型与方法
model_name_or_path: acme/base-14b
stage: sft
finetuning_type: lora
lora_rank: 64
lora_target: q_proj,v_proj
deepspeed: configs/zero3.json  # 相对于启动目录

cutoff_len: 6144
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1e-5
bf16: True
eval_strategy: no
