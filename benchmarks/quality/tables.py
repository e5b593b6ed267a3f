"""The results as Markdown tables."""

from collections.abc import Sequence

from benchmarks.markdown import table
from benchmarks.quality.results import Results
from benchmarks.quality.sweep import ENTRANTS, OURS, TORCH, Entrant, Task


def rate_text(rate: float) -> str:
    """3e-4, as people write a learning rate."""
    digits, exponent = f"{rate:e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


def task_table(results: Results, task: Task) -> str:
    """torch's loss and seed noise at each rate, and how far above that loss each of ours ends."""
    noise = [results.noise(task, rate) for rate in task.rates]
    base = [results.loss(task, TORCH, rate) for rate in task.rates]
    rows = [
        [f"`{TORCH.optimizer}`, loss", *(f"{loss:.4f}" for loss in base)],
        ["seed noise", *(f"{each:.4f}" for each in noise)],
    ]
    for entrant in ENTRANTS[1:]:
        losses = (results.loss(task, entrant, rate) for rate in task.rates)
        gaps = (_gap(a - b, limit) for a, b, limit in zip(losses, base, noise, strict=True))
        rows.append([f"`{entrant.optimizer}`, {entrant.format}", *gaps])
    return table(["Learning rate", *map(rate_text, task.rates)], rows)


def format_table(results: Results, tasks: Sequence[Task]) -> str:
    """How far each optimizer in the small format ends above itself in fp32."""
    rows = []
    for task in tasks:
        for rate in task.rates:
            noise = results.noise(task, rate)
            costs = (
                results.loss(task, Entrant(name, "fp8"), rate)
                - results.loss(task, Entrant(name, "fp32"), rate)
                for name in OURS
            )
            gaps = (_gap(cost, noise) for cost in costs)
            rows.append([f"{task.title}, {rate_text(rate)}", f"{noise:.4f}", *gaps])
    return table(["fp8 minus fp32", "seed noise", *(f"`{name}`" for name in OURS)], rows)


def _gap(gap: float, noise: float) -> str:
    """Bold marks a loss that is higher by more than the noise, or is not a number."""
    return f"{gap:+.4f}" if gap <= noise else f"**{gap:+.4f}**"
