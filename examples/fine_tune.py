"""An ordinary fine-tune of SmolLM2-135M on Python's language reference, which comes with Python.

docs/troubleshooting.md runs it at too high a rate, and finds that out.
"""

from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M", 64

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()

tokens = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), verbose=False).input_ids
rows = torch.tensor(tokens).split(LENGTH)[:-1]
dataset = [{"input_ids": row, "labels": row} for row in rows]

model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
Trainer(model=model, args=args, train_dataset=dataset).train(args.resume_from_checkpoint)
