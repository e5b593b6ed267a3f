"""Thirty sound runs whose losses are noisy, jump, rise or are negative. None may raise an alarm."""

import random
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import transformers

from benchmarks.watching import images
from benchmarks.watching.language import Row, Setup, collate

ENCODER = "google/bert_uncased_L-2_H-128_A-2"
IN_ORDER = {"train_sampling_strategy": "sequential"}
RESTARTS = {"lr_scheduler_type": "cosine_with_restarts", "lr_scheduler_kwargs": {"num_cycles": 4}}


def tune(setup: Setup, rows: list[Row], batch: int, lr: float = 5e-5, **others: Any) -> None:
    model = setup.pretrained(lora=others.pop("lora", False))
    setup.trainer(model, rows, batch, lr, **others).train()


def pretrain(setup: Setup, lr: float = 3e-3, **others: Any) -> None:
    setup.trainer(setup.untrained(), setup.text_as_bytes(), 8, lr, **others).train()


def mixture(setup: Setup, source_at: Callable[[int], int]) -> None:
    """Each batch of 2 is code (0), prose (1) or instructions (2), as `source_at` its step says."""
    sources = [iter(rows) for rows in (setup.code(), setup.text(), setup.instructions())]
    chosen = [sources[source_at(step)] for step in range(setup.steps)]
    tune(setup, [next(source) for source in chosen for _ in range(2)], 2, **IN_ORDER)


def resumed(setup: Setup) -> None:
    rows, half = setup.instructions(), setup.steps // 2
    options = {"save_strategy": "steps", "save_steps": half}
    setup.trainer(setup.pretrained(), rows, 2, 5e-5, **options).train()
    trainer = setup.trainer(setup.pretrained(), rows, 2, 5e-5)
    trainer.train(resume_from_checkpoint=str(setup.output / f"checkpoint-{half}"))


def loss_scaled(setup: Setup) -> None:
    """The scale doubles so often that a gradient overflows every few dozen steps."""
    model, rows = setup.untrained(), setup.text_as_bytes()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    scaler = torch.amp.GradScaler("cpu", growth_interval=30)
    for step in range(setup.steps):
        with torch.autocast("cpu", torch.float16):
            loss = model(**collate([rows[step]])).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def classify(setup: Setup, batch: int) -> None:
    """Prose or an answer? The loss falls to almost 0, but for a row that the model gets wrong."""
    lines = [line for line in setup.text_file.read_text(encoding="utf-8").split(". ") if line]
    answers = [answer for _, answer in setup.dialogues()]
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    rows = [
        {**tokenizer(text, max_length=24, truncation=True), "labels": label}
        for label, texts in enumerate((setup.shuffled(lines)[: len(answers)], answers))
        for text in texts
    ]
    model = transformers.BertForSequenceClassification.from_pretrained(ENCODER)
    trainer = setup.trainer(model, rows, batch, 3e-4)
    trainer.data_collator = transformers.DataCollatorWithPadding(tokenizer)
    trainer.train()


def dpo(setup: Setup, batch: int, lr: float, *, lora: bool) -> None:
    """The rejected answer is that of another question."""
    import datasets
    import trl

    dialogues = setup.dialogues()
    rows = [
        {"prompt": prompt[-80:], "chosen": answer[:100], "rejected": other[:100]}
        for (prompt, answer), (_, other) in pairwise(dialogues)
    ]
    trl.DPOTrainer(
        setup.pretrained(lora=lora),
        args=trl.DPOConfig(**setup.arguments(batch, lr), bf16=False),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=setup.tokenizer,
    ).train()


def grpo(setup: Setup, reward: Callable[[str], float], **others: Any) -> None:
    import datasets
    import trl

    def rewards(completions: list[str], **_: Any) -> list[float]:
        return [float(reward(completion)) for completion in completions]

    rows = [{"prompt": prompt[-80:]} for prompt, _ in setup.dialogues()]
    options = {"num_generations": 4, "max_completion_length": 8, "bf16": False, **others}
    trl.GRPOTrainer(
        setup.pretrained(),
        rewards,
        trl.GRPOConfig(**setup.arguments(4, 1e-5), **options),
        datasets.Dataset.from_list(rows),
        processing_class=setup.tokenizer,
    ).train()


RUNS: dict[str, Callable[[Setup], None]] = {
    "instructions": lambda s: tune(s, s.instructions(), 3),
    "batch-1-instructions": lambda s: tune(s, s.instructions(), 1),
    "batch-1-code": lambda s: tune(s, s.code(), 1, warmup_steps=0),
    "batch-1-lora": lambda s: tune(s, s.instructions(), 1, 2e-4, lora=True, warmup_steps=0),
    "lora": lambda s: tune(s, s.text(), 2, 1e-3, lora=True),
    "mixed-at-random": lambda s: mixture(s, lambda _: random.randrange(3)),
    "mixed-rarely": lambda s: mixture(s, lambda _: int(random.random() < 0.04)),
    "mixed-in-blocks": lambda s: mixture(s, lambda step: step // 35 % 3),
    "mixed-in-two-phases": lambda s: mixture(s, lambda step: int(step > 0.6 * s.steps)),
    "sorted-by-length": lambda s: tune(
        s, s.instructions(), 2, train_sampling_strategy="group_by_length"
    ),
    "restarts": lambda s: tune(s, s.text(), 2, 1e-4, **RESTARTS),
    "restarts-from-scratch": lambda s: pretrain(s, 5e-3, **RESTARTS),
    "restarts-on-few-rows": lambda s: tune(s, s.instructions()[:24], 2, 2e-4, **RESTARTS),
    "three-epochs": lambda s: tune(s, s.instructions()[: 2 * s.steps // 3], 2, 1e-4),
    "accumulation": lambda s: tune(
        s, s.instructions(), 1, gradient_accumulation_steps=3, optim="adamw_factored"
    ),
    "resumed": resumed,
    "from-scratch": lambda s: pretrain(s, warmup_steps=0),
    "from-scratch-muon": lambda s: pretrain(s, optim="muon_factored"),
    "fp16": loss_scaled,
    "classifier-batch-1": lambda s: classify(s, 1),
    "classifier": lambda s: classify(s, 16),
    "dpo": lambda s: dpo(s, 2, 1e-5, lora=False),
    "dpo-batch-1-lora": lambda s: dpo(s, 1, 2e-4, lora=True),
    "grpo-sparse-reward": lambda s: grpo(s, lambda text: " and" in text),
    "grpo-with-kl": lambda s: grpo(s, len, beta=0.04, loss_type="grpo"),
    "dcgan": lambda s: images.dcgan(2 * s.steps),
    "wgan": lambda s: images.wgan(2 * s.steps),
    "diffusion-batch-1": lambda s: images.diffusion(2 * s.steps, 1),
    "diffusion": lambda s: images.diffusion(2 * s.steps, 8),
    "adversarial": lambda s: images.adversarial(2 * s.steps),
}
