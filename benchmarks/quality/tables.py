"""The results as Markdown tables."""

from collections.abc import Sequence

from benchmarks.markdown import table
from benchmarks.quality.results import Results
from benchmarks.quality.sweep import TORCH, Entrant, Task


def rate_text(rate: float) -> str:
    """3e-4, as people write a learning rate."""
    digits, exponent = f"{rate:e}".split("e")
    return f"{float(digits):.3g}e{int(exponent)}"


def gap_table(results: Results, tasks: Sequence[Task]) -> str:
    """torch's loss and seed noise in each task, and how far above that loss the others end."""
    records = [results.best(task, TORCH) for task in tasks]
    rows = [
        ["trained parameters", *(f"{each['parameters'] / 1e6:.2f}M" for each in records)],
        ["seeds", *(str(task.seeds) for task in tasks)],
        ["held-out loss at the start", *(f"{each['curve'][0][1]:.3f}" for each in records)],
        [f"{_name(TORCH)} at the end", *(f"{results.final(task, TORCH):.3f}" for task in tasks)],
        ["seed noise", *(f"{results.noise(task):.3f}" for task in tasks)],
    ]
    for entrant in dict.fromkeys(each for task in tasks for each in task.entrants if each != TORCH):
        rows.append([_name(entrant), *(_gap(results, task, entrant) for task in tasks)])
    return table(["", *(task.title for task in tasks)], rows)


def sweep_table(results: Results, task: Task) -> str:
    """The loss at each rate that ran, with each row's best in bold."""
    sweeps = {entrant: results.sweep(task, entrant) for entrant in task.sweeps}
    rates, rows = sorted({rate for sweep in sweeps.values() for rate in sweep}), []
    for entrant, sweep in sweeps.items():
        cells = {rate: f"{loss:.3f}" for rate, loss in sweep.items()}
        best = results.rate(task, entrant)
        cells[best] = f"**{cells[best]}**"
        rows.append([_name(entrant), *(cells.get(rate, "") for rate in rates)])
    return table([task.title, *map(rate_text, rates)], rows)


def _name(entrant: Entrant) -> str:
    return str(entrant).replace(entrant.optimizer, f"`{entrant.optimizer}`")


def _gap(results: Results, task: Task, entrant: Entrant) -> str:
    """Bold marks a loss that is higher by more than the noise."""
    if entrant not in task.entrants:
        return ""
    gap = results.gap(task, entrant)
    text = f"{gap:+.3f}" if gap <= results.noise(task) else f"**{gap:+.3f}**"
    return text if task.seeds == 1 else f"{text} ± {results.gap_error(task, entrant):.3f}"
