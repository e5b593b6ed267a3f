"""The results as pictures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.quality.results import Results
from benchmarks.quality.sweep import ENTRANTS, TORCH, Entrant, Run, Task
from benchmarks.quality.tables import rate_text

# Colours that colour-blind readers tell apart.
_COLOURS = {"AdamW": "#0072B2", "AdamFactored": "#009E73", "AdamMini": "#E69F00"}
_MARKERS = {"AdamW": "s", "AdamFactored": "D", "AdamMini": "^"}
_NOISE = {"color": "#DDDDDD", "linewidth": 0, "zorder": 0}


def plot_curves(results: Results, task: Task, path: Path) -> None:
    """The loss along one run, for torch's AdamW and for ours in the small format."""
    figure = Figure(figsize=(7.2, 3.4), dpi=110, layout="constrained")
    axes, rate = figure.subplots(), results.best_rate(task)
    for entrant in (TORCH, *(each for each in ENTRANTS if each.format == "fp8")):
        # The loss of the untrained model would squeeze the curves together.
        steps, losses = zip(
            *results.curve(Run(task, entrant, rate, task.seeds[0]))[1:], strict=True
        )
        state = results.state_bytes(task, entrant)
        label = f"{_name(entrant)}: {state:.1f} B, loss {losses[-1]:.3f}"
        axes.plot(steps, losses, label=label, **_style(entrant))
    _dress(axes, "Pre-training a small Llama", "step", "held-out loss")
    axes.legend(title="optimizer: state for each parameter", frameon=False, alignment="left")
    figure.savefig(path)


def plot_rates(results: Results, tasks: Sequence[Task], path: Path) -> None:
    """For each task, the last loss against the rate, and below it the gap to torch's AdamW."""
    figure = Figure(figsize=(3.4 * len(tasks), 5.6), dpi=100, layout="constrained")
    grid = figure.subplots(2, len(tasks), sharex="col", squeeze=False)
    for task, (above, below) in zip(tasks, grid.T, strict=True):
        base = [results.loss(task, TORCH, rate) for rate in task.rates]
        for entrant in ENTRANTS:
            losses = [results.loss(task, entrant, rate) for rate in task.rates]
            above.plot(task.rates, losses, label=_name(entrant), **_style(entrant))
            gaps = [loss - theirs for loss, theirs in zip(losses, base, strict=True)]
            below.plot(task.rates, gaps, **_style(entrant))
        noise = [results.noise(task, rate) for rate in task.rates]
        band = below.fill_between(task.rates, [-each for each in noise], noise, **_NOISE)
        first = task is tasks[0]
        _dress(above, task.title, "", "held-out loss" * first)
        _dress(below, "", "learning rate", "loss minus torch's" * first)
        below.set_xscale("log")
        below.set_xticks(task.rates, [rate_text(rate) for rate in task.rates])
        below.minorticks_off()
    lines, names = grid[0, 0].get_legend_handles_labels()
    handles, labels = [lines[0], band, *lines[1:]], [names[0], "seed noise", *names[1:]]
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)


def _name(entrant: Entrant) -> str:
    return entrant.optimizer if entrant == TORCH else f"mm.{entrant.optimizer}, {entrant.format}"


def _style(entrant: Entrant) -> dict[str, Any]:
    if entrant == TORCH:
        return {"color": "#555555", "linewidth": 3}
    colour, small = _COLOURS[entrant.optimizer], entrant.format == "fp8"
    return {
        "color": colour,
        "linewidth": 1.3,
        "linestyle": "-" if small else ":",
        "marker": _MARKERS[entrant.optimizer],
        "markersize": 4.5,
        "markerfacecolor": colour if small else "none",
    }


def _dress(axes: Axes, title: str, across: str, up: str) -> None:
    axes.set(title=title, xlabel=across, ylabel=up)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
