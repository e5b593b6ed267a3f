"""What is trained, by which optimizers, at which rates and seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
#: The options of each format. The trained weights are bf16 with `master_bits`, and else fp32.
FORMATS: dict[str, dict[str, Any]] = {
    "default": {},
    "smallest": {"moments": "fp8", "master_bits": 16},
    "bf16 weights": {"master_bits": 32},
    "fp8": {"moments": "fp8", "master_bits": 24},
    "no momentum": {"momentum": False, "master_bits": 20},
    "unfactored embeddings": {"factor_embeddings": False},
    "unfactored embeddings, fp8": {"factor_embeddings": False, "moments": "fp8", "master_bits": 24},
    "fp32": {"moments": "fp32"},
}


def llama(width: int, layers: int, vocabulary: int = 512) -> dict[str, int]:
    """The config of a Llama with the usual proportions."""
    head = next((size for size in (128, 24) if width % size == 0), width)
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": width * 8 // 3 // 16 * 16,
        "num_hidden_layers": layers,
        "num_attention_heads": width // head,
    }


class Entrant(NamedTuple):
    """An optimizer, by its class's name, in one of the `FORMATS`."""

    optimizer: str
    format: str = "default"

    def __str__(self) -> str:
        return self.optimizer if self.format == "default" else ", ".join(self)


TORCH = Entrant("torch.optim.AdamW")
BITSANDBYTES = Entrant("bitsandbytes.AdamW8bit")
FACTORED, SMALLEST = Entrant("AdamFactored"), Entrant("AdamFactored", "smallest")
BF16_WEIGHTS, FP8 = Entrant("AdamFactored", "bf16 weights"), Entrant("AdamFactored", "fp8")
NO_MOMENTUM = Entrant("AdamFactored", "no momentum")
UNFACTORED = Entrant("AdamFactored", "unfactored embeddings")
UNFACTORED_FP8 = Entrant("AdamFactored", "unfactored embeddings, fp8")
ADAMW = Entrant("AdamW", "smallest")
MINI, MUON = Entrant("AdamMini"), Entrant("Muon", "smallest")
ENTRANTS = (TORCH, FACTORED, SMALLEST, UNFACTORED, NO_MOMENTUM, MINI, MUON)


@dataclass(frozen=True)
class Task:
    """One job, which every entrant runs from the same weights on the same batches.

    Attributes:
        sweeps: The entrants that get a sweep of the rate with seed 0, and its first rates. A
            sweep widens until its best is inside it. The other entrants run at the best rate of
            torch's AdamW, as they do when only a flag is changed.
        factor: The ratio of neighbouring rates in a sweep.
        seeds: How many seeds each entrant runs at its rate.
        noise_seeds: How many torch's AdamW runs, to measure the noise.
        model: What is fine-tuned. None pre-trains a `llama`.
        passes: The dtype of the forward and backward passes, whatever that of the weights.
    """

    name: str
    title: str
    sweeps: Mapping[Entrant, Sequence[float]] = field(hash=False)
    steps: int
    batch_size: int
    sequence_length: int
    held_out_batches: int
    entrants: tuple[Entrant, ...] = ENTRANTS
    factor: float = 2
    seeds: int = 1
    noise_seeds: int = 3
    evaluations: int = 1
    model: str | None = None
    lora_rank: int | None = None
    width: int = 96
    layers: int = 2
    vocabulary: int = 512
    accumulation: int = 1
    passes: str = "fp32"


class Run(NamedTuple):
    task: Task
    entrant: Entrant
    rate: float
    seed: int = 0


_SMALL = Task(
    *("small", "Pre-training, small"),
    {TORCH: [4e-3], MINI: [2e-3], MUON: [8e-3]},
    *(2048, 16, 64, 48),
    entrants=(
        TORCH,
        ADAMW,
        FACTORED,
        SMALLEST,
        UNFACTORED,
        UNFACTORED_FP8,
        NO_MOMENTUM,
        MINI,
        MUON,
    ),
    seeds=8,
    evaluations=8,
    width=48,
)
#: A shorter run has a whole schedule of its own, so that it too ends at a decayed rate.
_FEWER = replace(
    _SMALL,
    name="fewer",
    title="Pre-training, small, in 0.8 of the steps",
    sweeps={MUON: [8e-3]},
    entrants=(MUON,),
    steps=1638,
    seeds=1,
    noise_seeds=0,
)
_MEDIUM = replace(
    _SMALL,
    name="medium",
    title="Pre-training, medium",
    entrants=(*ENTRANTS, BF16_WEIGHTS, FP8, BITSANDBYTES),
    seeds=6,
    width=96,
)
_LARGE = replace(
    _MEDIUM,
    name="large",
    title="Pre-training, large",
    sweeps={TORCH: [2e-3], MINI: [5e-4, 1e-3]},
    entrants=ENTRANTS,
    seeds=1,
    width=144,
    layers=4,
)
_FULL = Task(
    *("full", "Full fine-tuning"),
    {TORCH: [9e-5], MINI: [3e-5, 9e-5]},
    *(300, 1, 64, 32),
    entrants=(TORCH, FACTORED, SMALLEST, NO_MOMENTUM, MINI),
    factor=3,
    model=SMOLLM,
)
_LORA = replace(
    _FULL,
    name="lora",
    title="LoRA",
    sweeps={TORCH: [9e-4], MINI: [3e-4, 9e-4]},
    entrants=(*_FULL.entrants, MUON),
    lora_rank=8,
)
TASKS = (_SMALL, _FEWER, _MEDIUM, _LARGE, _FULL, _LORA)
