model: acme/base-4b
model_class: llm
peft_config:
  name: lora
  r: 24
dist_config:
  name: fsdp2
train_dataset: chats.yaml
micro_batch_size: 2
global_batch_size: 32
cutoff_len: 1536
