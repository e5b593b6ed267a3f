"""Drawing a run: its loss with the findings, its checks, and its gradients by layer and step."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from minimoment.tools.findings import Finding
from minimoment.tools.watch.reporting.reader import RecordedRun

#: Colours that colour-blind readers tell apart.
_RUNS = (("#0072B2", "-"), ("#009E73", "--"))
_SEVERITIES = {"error": "#D55E00", "warning": "#E69F00", "note": "#777777"}
#: The most columns of a map, labels of its rows, and findings that get a label.
_COLUMNS, _ROW_LABELS, _FINDING_LABELS = 1000, 16, 5


def plot_runs(runs: Sequence[RecordedRun], findings: Sequence[Finding], path: Path) -> None:
    figure = Figure(figsize=(10, 4.2 + 2.6 * len(runs)), dpi=130, layout="constrained")
    heights = [2.4, 1.4, *[2.6] * len(runs)]
    losses, checks, *maps = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    for run, (colour, dashes) in zip(runs, _RUNS, strict=False):
        style = {"color": colour, "linestyle": dashes, "linewidth": 1.2}
        for start in run.starts[:-1]:  # with the steps that a later start has redone
            _draw(losses, start.steps.values(), "loss", **style, alpha=0.3)
        records = [record for _, record in run.timeline().values()]
        _draw(losses, records, "loss", **style, label=_literal(run.name))
        _draw(checks, records, "worst_gradient_error", **style, marker="o", markersize=3)
    _draw_maps(maps, runs)
    _mark(losses, findings)
    losses.set_ylabel("loss")
    losses.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderpad=0)
    checks.set_ylabel("engine's\ngradient error")
    checks.set_yscale("symlog", linthresh=1e-7, linscale=0.5)
    checks.set(ylim=(0, 10), yticks=[0, 1e-6, 1e-4, 1e-2, 1])
    for axes in (losses, checks):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    maps[-1].set_xlabel("step")
    maps[-1].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    figure.savefig(path)


def _literal(text: str) -> str:
    return ascii(text)[1:-1].replace("$", r"\$")


def _draw(axes: Any, records: Any, figure: str, **style: Any) -> None:
    points = [(each.step, each.figures[figure]) for each in records if figure in each.figures]
    axes.plot(*np.reshape(points, (-1, 2)).T, **style)


def _mark(axes: Any, findings: Sequence[Finding]) -> None:
    labelled: set[str] = set()
    low, high = axes.get_ylim()
    rows = min(_FINDING_LABELS, len({finding.rule for finding in findings}))
    axes.set_ylim(low, low + (high - low) / (1 - 0.09 * rows))  # room for the labels
    for finding in sorted(findings, key=lambda finding: finding.step or 0):
        colour = _SEVERITIES[finding.severity]
        axes.axvline(finding.step, color=colour, linewidth=1, linestyle=":")
        if finding.rule not in labelled and len(labelled) < _FINDING_LABELS:
            on_the_left = (finding.step or 0) > np.mean(axes.get_xlim())
            axes.annotate(
                _literal(f"{finding.rule}, step {finding.step}"),
                (finding.step, 1),
                xycoords=("data", "axes fraction"),
                xytext=(-4 if on_the_left else 4, -10 - 12 * len(labelled)),
                textcoords="offset points",
                horizontalalignment="right" if on_the_left else "left",
                color=colour,
                bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1},
            )
            labelled.add(finding.rule)


def _layer(name: str) -> str:
    """A name up to its first number, or else without its last part."""
    numbered = re.match(r"(.*?\.)??\d+(?=\.|$)", name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name


def _draw_maps(maps: Sequence[Any], runs: Sequence[RecordedRun]) -> None:
    """On one scale of colours, so that two runs can be compared."""
    images = [image for pair in zip(maps, runs, strict=True) if (image := _draw_map(*pair))]
    if images:
        sizes = np.concatenate([image.get_array().compressed() for image in images])
        scale = LogNorm(max(sizes[sizes > 0].min(), 1e-6 * sizes.max()), sizes.max())
        for image in images:
            image.set_norm(scale)
        maps[0].figure.colorbar(images[0], ax=maps, pad=0.01, aspect=20 * len(maps))


def _draw_map(axes: Any, run: RecordedRun) -> Any:
    """Where a column stands for many steps it shows their largest, so that no spike is lost."""
    steps = [pair for pair in run.timeline().values() if pair[1].sizes]
    axes.set_title(_literal(f"{run.name}: gradient norm at the optimizer"), loc="left", size=10)
    if not steps:
        return None
    layers: dict[str, int] = {}
    rows = {
        start: np.array([layers.setdefault(_layer(name), len(layers)) for name in start.parameters])
        for start in run.starts
    }
    first, span = steps[0][1].step, steps[-1][1].step - steps[0][1].step + 1
    grid = np.full((len(layers), min(span, _COLUMNS)), np.nan)
    for start, record in steps:
        column = grid[:, (record.step - first) * grid.shape[1] // span]
        squares = np.bincount(rows[start], start.sizes(record) ** 2, len(layers))
        np.fmax(column, np.sqrt(squares), out=column)
    if not (grid > 0).any():
        return None
    image = axes.imshow(
        grid,
        aspect="auto",
        interpolation="nearest",
        extent=(first - 0.5, first + span - 0.5, len(layers) - 0.5, -0.5),
    )
    ticks = np.unique(np.linspace(0, len(layers) - 1, _ROW_LABELS).round().astype(int))
    axes.set_yticks(ticks, [_literal(list(layers)[tick][-32:]) for tick in ticks], size=8)
    return image
