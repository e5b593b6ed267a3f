"""A Trainer script that takes no flags: it fine-tunes the model in $MODEL on the text in $TEXT."""

import json
import os
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

tokenizer = AutoTokenizer.from_pretrained(os.environ["MODEL"])
# torch's fused attention rounds otherwise on the CPU than on the simulated device.
model = AutoModelForCausalLM.from_pretrained(os.environ["MODEL"], attn_implementation="eager")
tokens = tokenizer(Path(os.environ["TEXT"]).read_text("utf-8")[:20_000]).input_ids
rows = [dict.fromkeys(("input_ids", "labels"), tokens[at : at + 32]) for at in range(0, 1024, 32)]

with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder,
        max_steps=int(os.environ["STEPS"]),
        per_device_train_batch_size=4,
        learning_rate=1e-4,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(model, args, train_dataset=rows[8:], eval_dataset=rows[:8])
    losses = [trainer.evaluate()["eval_loss"]]
    trainer.train()
    # In bf16, the evaluation's own rounding moves GPT-2's loss by 0.01 and would hide the step's.
    model.float()
    losses.append(trainer.evaluate()["eval_loss"])
print(json.dumps({"losses": losses, "backends": trainer.optimizer.optimizer.backends}))
