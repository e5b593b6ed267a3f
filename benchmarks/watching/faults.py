"""Faults that are planted in a fine-tune, and what the report's first finding must say of each."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.watching.language import Row, Setup, collate
from benchmarks.watching.sound import IN_ORDER

STEPS, BATCH, LR = 36, 2, 5e-5
#: The step at which a fault is planted, its first row, and the last checkpoint before it.
STEP, ROW, SAVED = 24, 23 * BATCH, 20
SAVING = {"save_strategy": "steps", "save_steps": SAVED}


class Fault(NamedTuple):
    """The finding must have one of the rules and one of the steps, and say all of the phrases."""

    train: Callable[[Setup], None]
    rules: list[str]
    steps: range
    phrases: tuple[str, ...]

    def is_told_by(self, finding: dict[str, Any]) -> bool:
        text = f"{finding['message']} {finding['fix']}"
        is_placed = finding["rule"] in self.rules and finding["step"] in self.steps
        return is_placed and all(phrase in text for phrase in self.phrases)


def _trainer(setup: Setup, rows: list[Row], lr: float = LR, **others: Any) -> Any:
    options = {"max_steps": STEPS, **IN_ORDER, **others}
    return setup.trainer(setup.pretrained(), rows, BATCH, lr, **options)


def high_rate(setup: Setup) -> None:
    """The warm-up passes through the rates that the model bears."""
    options = {"warmup_steps": 24, "lr_scheduler_type": "constant_with_warmup"}
    _trainer(setup, setup.instructions(), 2e-2, **options).train()


def no_warm_up(setup: Setup) -> None:
    _trainer(setup, setup.instructions(), 4e-3, warmup_steps=0).train()


def garbage(setup: Setup) -> None:
    rows = setup.instructions()
    for row in rows[ROW : ROW + BATCH]:
        row["input_ids"] = row["labels"] = random.choices(range(len(setup.tokenizer)), k=48)
    _trainer(setup, rows, **SAVING).train()


def no_labels(setup: Setup) -> None:
    rows = setup.instructions()
    for row in rows[ROW : ROW + BATCH]:
        row["labels"] = [-100] * len(row["labels"])
    _trainer(setup, rows, **SAVING).train()


def nan_input(setup: Setup) -> None:
    """The model is fed embeddings, as it is fed an image's. One row has a NaN."""
    rows = setup.instructions()
    trainer = _trainer(setup, rows, **SAVING, remove_unused_columns=False)
    embed = trainer.model.get_input_embeddings().requires_grad_(False)

    def embedded(batch: list[Row]) -> dict[str, torch.Tensor]:
        tensors = collate(batch)
        tensors["inputs_embeds"] = embed(tensors.pop("input_ids"))
        if batch[0] is rows[ROW]:
            tensors["inputs_embeds"][0, 3, 5] = math.nan
        return tensors

    trainer.data_collator = embedded
    trainer.train()


def resume_without_optimizer(setup: Setup) -> None:
    rows, checkpoint = setup.instructions(), setup.output / f"checkpoint-{SAVED}"
    _trainer(setup, rows, 2e-4, **SAVING, save_only_model=True).train()
    _trainer(setup, rows, 2e-4).train(resume_from_checkpoint=str(checkpoint))


def fp16_overflow(setup: Setup) -> None:
    """A layer's activations grow past 65,504, and the next layer scales them back."""
    model, rows = setup.pretrained(), setup.instructions()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), LR), torch.amp.GradScaler("cpu", 64)
    mlp = next(module for name, module in model.named_modules() if name.endswith("2.mlp"))
    *_, up, down = (each for each in mlp.children() if isinstance(each, torch.nn.Linear))
    for step in range(1, STEP + 3):
        if step == STEP:
            up.weight.data *= 1e5
            down.weight.data /= 1e5
        with torch.autocast("cpu", torch.float16):
            loss = model(**collate([{key: row[-12:] for key, row in rows[step].items()}])).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step == SAVED:
            model.save_pretrained(setup.output / f"checkpoint-{SAVED}")


_AT_THE_STEP = range(STEP, STEP + 1)
_ROWS, _CHECKPOINT = f"rows {ROW} and {ROW + 1}", f"checkpoint-{SAVED}"
FAULTS = {
    "high-rate": Fault(
        high_rate, ["loss-diverged"], range(2, 9), ("learning rate is too high", "still warming up")
    ),
    "no-warm-up": Fault(no_warm_up, ["loss-diverged"], range(2, 4), ("no warm-up",)),
    "garbage": Fault(
        garbage, ["loss-spike"], _AT_THE_STEP, ("The batch is to blame", _ROWS, _CHECKPOINT)
    ),
    "no-labels": Fault(no_labels, ["non-finite-loss"], _AT_THE_STEP, ("has no labels", _ROWS)),
    "nan-input": Fault(
        nan_input, ["non-finite-loss"], _AT_THE_STEP, ("in its inputs", _ROWS, _CHECKPOINT)
    ),
    "resume": Fault(
        resume_without_optimizer,
        ["resume-incomplete", "loss-spike", "loss-diverged"],
        range(SAVED + 1, SAVED + 4),
        ("optimizer's state did not come back", _CHECKPOINT),
    ),
    "fp16-overflow": Fault(
        fp16_overflow, ["non-finite-loss"], _AT_THE_STEP, ("overflowed fp16", _CHECKPOINT)
    ),
}
