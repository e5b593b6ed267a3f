"""What is trained, by which optimizers, at which rates and seeds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minimoment.core.optimizers import CLASS_NAMES
from minimoment.step.recipes import Recipe

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
#: The model that is pre-trained.
LLAMA = {
    "vocab_size": 512,
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
#: Every trained weight is bf16 in the small format, and fp32 otherwise.
FORMATS = {"fp32": {"moments": "fp32"}, "fp8": {"moments": "fp8", "master_bits": 16}}


class Entrant(NamedTuple):
    """An optimizer, by its class's name, in one of the `FORMATS`."""

    optimizer: str
    format: str

    @property
    def recipe(self) -> Recipe | None:
        algorithm = next((key for key, name in CLASS_NAMES.items() if name == self.optimizer), None)
        return Recipe(algorithm, FORMATS[self.format]) if algorithm else None


TORCH = Entrant("torch.optim.AdamW", "fp32")
OURS = ("AdamW", "AdamFactored", "AdamMini")
ENTRANTS = (TORCH, *(Entrant(name, form) for name in OURS for form in FORMATS))


@dataclass(frozen=True)
class Task:
    """One job. Every entrant runs it at each of the `rates` with each of the `seeds`.

    Attributes:
        model: What is fine-tuned. None pre-trains `LLAMA`.
        noise_seeds: More seeds for torch's AdamW alone, which measure the noise.
    """

    name: str
    title: str
    rates: tuple[float, ...]
    seeds: tuple[int, ...]
    steps: int
    batch_size: int
    sequence_length: int
    held_out_batches: int
    evaluations: int = 1
    noise_seeds: tuple[int, ...] = ()
    model: str | None = None
    lora_rank: int | None = None


class Run(NamedTuple):
    task: Task
    entrant: Entrant
    rate: float
    seed: int


_PRE = {"batch_size": 8, "sequence_length": 64, "held_out_batches": 32, "noise_seeds": (2, 3)}
_FINE = {
    "model": SMOLLM,
    "steps": 30,
    "batch_size": 2,
    "sequence_length": 48,
    "held_out_batches": 12,
}
TASKS = (
    Task("pretrain", "Pre-training", (1e-3, 3e-3, 1e-2), (0, 1), steps=400, **_PRE),
    Task("long", "Longer pre-training", (3e-3,), (0,), steps=2000, evaluations=10, **_PRE),
    Task("full", "Full fine-tuning", (3e-5, 1e-4), (0,), noise_seeds=(1, 2), **_FINE),
    Task("lora", "LoRA", (1e-3, 3e-3), (0, 1), noise_seeds=(2,), lora_rank=8, **_FINE),
)


def runs(tasks: Sequence[Task]) -> Iterator[Run]:
    """Every run, in an order that finishes one seed's sweep before it begins the next."""
    for task in tasks:
        for seed in (*task.seeds, *task.noise_seeds):
            for rate in task.rates:
                for entrant in ENTRANTS if seed in task.seeds else (TORCH,):
                    yield Run(task, entrant, rate, seed)
