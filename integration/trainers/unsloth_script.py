"""A script in the shape of Unsloth's notebooks: `unsloth_script.py MODEL lora|full OPTIM_ARGS`."""

import sys

from unsloth import FastLanguageModel, UnslothTrainer, UnslothTrainingArguments

# isort: split
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import minimoment as mm

mm.register()
name, kind, optim_args = sys.argv[1:]
model, tokenizer = FastLanguageModel.from_pretrained(
    name, max_seq_length=64, load_in_4bit=False, full_finetuning=kind == "full"
)
if kind == "lora":
    model = FastLanguageModel.get_peft_model(model, r=4)
    trainer, config, more = SFTTrainer, SFTConfig, {}
else:
    trainer, config = UnslothTrainer, UnslothTrainingArguments
    more = {"embedding_learning_rate": 0.001}
args = config(
    output_dir="out",
    optim="adamw_factored",
    optim_args=optim_args,
    max_steps=6,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=0.005,
    logging_steps=1,
    dataset_num_proc=1,
    report_to="none",
    **more,
)
data = Dataset.from_list([{"text": f"{i} + {i} is {2 * i}."} for i in range(32)])
trainer(model=model, processing_class=tokenizer, train_dataset=data, args=args).train()
