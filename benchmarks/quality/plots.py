"""The results as pictures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.quality.results import Results
from benchmarks.quality.sweep import ENTRANTS, TORCH, Entrant, Task
from benchmarks.quality.tables import rate_text

# Colours that colour-blind readers tell apart.
_COLOURS = ("#555555", "#0072B2", "#009E73", "#56B4E9", "#D55E00", "#E69F00", "#CC79A7")
_MARKERS = "osDXv^P"


def plot_curves(results: Results, task: Task, path: Path) -> None:
    """The loss along each entrant's run."""
    figure = Figure(figsize=(7.2, 3.6), dpi=110, layout="constrained")
    axes = figure.subplots()
    for entrant in ENTRANTS:
        record = results.best(task, entrant)
        # The loss of the untrained model would squeeze the curves together.
        steps, losses = zip(*record["curve"][1:], strict=True)
        axes.plot(steps, losses, label=f"{entrant}: {losses[-1]:.3f}", **_style(entrant))
    title = f"Pre-training a Llama of {record['parameters'] / 1e6:.1f}M parameters"
    _dress(axes, title, "step", "held-out loss")
    axes.legend(frameon=False)
    figure.savefig(path)


def plot_sizes(results: Results, tasks: Sequence[Task], path: Path) -> None:
    """Each entrant's gap to torch's AdamW against the size of the model."""
    figure = Figure(figsize=(7.2, 3.6), dpi=110, layout="constrained")
    axes = figure.subplots()
    sizes = [results.best(task, TORCH)["parameters"] for task in tasks]
    noise = [results.noise(task) for task in tasks]
    band = {"color": "#DDDDDD", "linewidth": 0, "label": "seed noise"}
    axes.fill_between(sizes, [-each for each in noise], noise, **band)
    for entrant in ENTRANTS:
        gaps = [results.gap(task, entrant) for task in tasks]
        axes.plot(sizes, gaps, label=str(entrant), **_style(entrant))
    _dress(axes, "The gap to AdamW, by size", "parameters", "loss minus AdamW's")
    _log_ticks(axes, {size: f"{size / 1e6:.2f}M" for size in sizes})
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path)


def plot_rates(results: Results, tasks: Sequence[Task], path: Path) -> None:
    """Each sweep's last loss against the rate."""
    figure = Figure(figsize=(2.9 * max(len(tasks), 3), 3.8), dpi=100, layout="constrained")
    lines = {}
    for task, axes in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        sweeps = {entrant: results.sweep(task, entrant) for entrant in task.sweeps}
        for entrant, sweep in sweeps.items():
            (lines[str(entrant)],) = axes.plot(list(sweep), list(sweep.values()), **_style(entrant))
        _dress(axes, task.title, "learning rate", "held-out loss" * (task is tasks[0]))
        _log_ticks(axes, {rate: rate_text(rate) for sweep in sweeps.values() for rate in sweep})
        axes.tick_params("x", labelsize=8)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


def _style(entrant: Entrant) -> dict[str, Any]:
    index = ENTRANTS.index(entrant)
    width = 3 if entrant == TORCH else 1.3
    return {"color": _COLOURS[index], "marker": _MARKERS[index], "ms": 4.5, "linewidth": width}


def _dress(axes: Axes, title: str, across: str, up: str) -> None:
    axes.set(title=title, xlabel=across, ylabel=up)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _log_ticks(axes: Axes, labels: dict[float, str]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(list(labels), labels.values())
    axes.minorticks_off()
