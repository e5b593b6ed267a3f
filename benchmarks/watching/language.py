"""The data and the Trainer of the runs that train a language model."""

import inspect
import json
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

Row = dict[str, list[int]]


@dataclass
class Setup:
    """What the runs of one set share. The seed also shuffles the data.

    Attributes:
        instructions_file: JSON records with an "instruction" and an "output", as Alpaca has.
        output: The folder for this run's checkpoints.
    """

    model: str
    seed: int
    steps: int
    text_file: Path
    instructions_file: Path
    output: Path

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    def pretrained(self, *, lora: bool = False) -> Any:
        transformers.set_seed(self.seed)
        model = transformers.AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)
        if not lora:
            return model
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))

    def untrained(self) -> Any:
        """A small Llama that reads bytes."""
        transformers.set_seed(self.seed)
        sizes = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=3, **sizes)
        return transformers.LlamaForCausalLM(config)

    def shuffled(self, rows: list[Any]) -> list[Any]:
        return random.Random(self.seed).sample(rows, len(rows))

    def dialogues(self) -> list[tuple[str, str]]:
        records = json.loads(self.instructions_file.read_text(encoding="utf-8"))
        return self.shuffled([(each["instruction"] + "\n", each["output"]) for each in records])

    def instructions(self) -> list[Row]:
        """Only the answers are scored, so some rows have one or two labels."""
        rows = []
        for dialogue in self.dialogues():
            prompt, answer = self.tokenizer(list(dialogue))["input_ids"]
            prompt, answer = prompt[-24:], answer[:40]
            rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
        return rows

    def text(self) -> list[Row]:
        return self._pieces(self.tokenizer(self.text_file.read_text(encoding="utf-8"))["input_ids"])

    def text_as_bytes(self) -> list[Row]:
        return self._pieces(list(self.text_file.read_bytes()))

    def code(self) -> list[Row]:
        """Some of Python's standard library, whose loss is far from that of prose."""
        source = "".join(map(inspect.getsource, (inspect, random, json.decoder, json.encoder)))
        return self._pieces(self.tokenizer(source)["input_ids"] * 3)

    def _pieces(self, tokens: list[int], length: int = 48) -> list[Row]:
        pieces = [tokens[start : start + length] for start in range(0, len(tokens), length)]
        return self.shuffled([{"input_ids": piece, "labels": piece} for piece in pieces[:-1]])

    def arguments(self, batch: int, lr: float, **others: Any) -> dict[str, Any]:
        return {
            "output_dir": str(self.output),
            "per_device_train_batch_size": batch,
            "learning_rate": lr,
            "max_steps": self.steps,
            "warmup_steps": 10,
            "seed": self.seed,
            "use_cpu": True,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        } | others

    def trainer(self, model: Any, rows: list[Any], batch: int, lr: float, **others: Any) -> Any:
        arguments = transformers.TrainingArguments(**self.arguments(batch, lr, **others))
        return transformers.Trainer(model, arguments, train_dataset=rows, data_collator=collate)


def collate(rows: list[Row]) -> dict[str, torch.Tensor]:
    """Pads on the right, which a causal model needs no mask for."""

    def padded(key: str, value: int) -> torch.Tensor:
        tensors = [torch.tensor(row[key]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    return {"input_ids": padded("input_ids", 0), "labels": padded("labels", -100)}
