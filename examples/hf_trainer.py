"""An ordinary Trainer script, which knows nothing of minimoment.

minimoment run --optim adamw_factored --optim_args moments=fp8 \
    examples/hf_trainer.py --output_dir out --max_steps 20 --learning_rate 3e-3
"""

import torch
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=100,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
)
counting = (torch.randint(100, (256, 1)) + torch.arange(16)) % 100
dataset = [{"input_ids": row, "labels": row} for row in counting]

trainer = Trainer(model=LlamaForCausalLM(config), args=args, train_dataset=dataset)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
print("trained with", type(trainer.optimizer.optimizer).__name__)
