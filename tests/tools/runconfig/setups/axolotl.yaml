base_model: acme/base-8b
plugins:
  - axolotl.integrations.swanlab.SwanLabPlugin
adapter:
lora_r: 64
sequence_len: 6000
micro_batch_size: 2
gradient_accumulation_steps: 3
optimizer: adamw_torch
learning_rate: 2e-5
bf16: auto
fp16:
datasets:
  - path: acme/chats
    type: chat_template
