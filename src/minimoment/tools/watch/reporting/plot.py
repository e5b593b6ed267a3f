"""Draws `minimoment report --plot`: the loss with the findings, the checks, and gradient norms."""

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
_RUN_STYLES = (("#0072B2", "-"), ("#009E73", "--"))
_SEVERITY_COLOURS = {"error": "#D55E00", "warning": "#E69F00", "note": "#777777"}
_MAX_COLUMNS = 1000
_MAX_LAYER_LABELS = 16
_MAX_FINDING_LABELS = 5


def plot_runs(runs: Sequence[RecordedRun], findings: Sequence[Finding], path: Path) -> None:
    figure = Figure(figsize=(10, 4.2 + 2.6 * len(runs)), dpi=130, layout="constrained")
    heights = [2.4, 1.4, *[2.6] * len(runs)]
    losses, checks, *heatmaps = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    for run, (colour, dashes) in zip(runs, _RUN_STYLES, strict=False):
        style = {"color": colour, "linestyle": dashes, "linewidth": 1.2}
        for start in run.starts[:-1]:  # Draw the steps that a later start has redone, faintly.
            _draw_metric(losses, start.steps.values(), "loss", **style, alpha=0.3)
        records = [record for _, record in run.timeline().values()]
        _draw_metric(losses, records, "loss", **style, label=_escaped(run.name))
        _draw_metric(checks, records, "worst_gradient_error", **style, marker="o", markersize=3)
    _draw_heatmaps(heatmaps, runs)
    _mark_findings(losses, findings)
    losses.set_ylabel("loss")
    losses.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderpad=0)
    checks.set_ylabel("engine's\ngradient error")
    checks.set_yscale("symlog", linthresh=1e-7, linscale=0.5)
    checks.set(ylim=(0, 10), yticks=[0, 1e-6, 1e-4, 1e-2, 1])
    for axes in (losses, checks):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    heatmaps[-1].set_xlabel("step")
    heatmaps[-1].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    figure.savefig(path)


def _escaped(text: str) -> str:
    """The text in ASCII, with nothing that matplotlib would read as a formula."""
    return ascii(text)[1:-1].replace("$", r"\$")


def _draw_metric(axes: Any, records: Any, metric: str, **style: Any) -> None:
    points = [
        (record.step, record.metrics[metric]) for record in records if metric in record.metrics
    ]
    steps, values = np.reshape(points, (-1, 2)).T
    axes.plot(steps, values, **style)


def _mark_findings(axes: Any, findings: Sequence[Finding]) -> None:
    """Draw a vertical line at each finding, and label the first finding of each rule."""
    labelled: set[str] = set()
    low, high = axes.get_ylim()
    rows = min(_MAX_FINDING_LABELS, len({finding.rule for finding in findings}))
    axes.set_ylim(low, low + (high - low) / (1 - 0.09 * rows))  # room for the labels
    for finding in sorted(findings, key=lambda finding: finding.step or 0):
        colour = _SEVERITY_COLOURS[finding.severity]
        axes.axvline(finding.step, color=colour, linewidth=1, linestyle=":")
        if finding.rule not in labelled and len(labelled) < _MAX_FINDING_LABELS:
            label_on_left = (finding.step or 0) > np.mean(axes.get_xlim())
            axes.annotate(
                _escaped(f"{finding.rule}, step {finding.step}"),
                (finding.step, 1),
                xycoords=("data", "axes fraction"),
                xytext=(-4 if label_on_left else 4, -10 - 12 * len(labelled)),
                textcoords="offset points",
                horizontalalignment="right" if label_on_left else "left",
                color=colour,
                bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1},
            )
            labelled.add(finding.rule)


def _layer_of(name: str) -> str:
    """A parameter's name up to its first number, as in "model.layers.3", or else its module."""
    numbered = re.match(r"(.*?\.)??\d+(?=\.|$)", name)
    if numbered:
        return numbered[0]
    return name.rpartition(".")[0] or name


def _draw_heatmaps(all_axes: Sequence[Any], runs: Sequence[RecordedRun]) -> None:
    """Draw one heatmap for each run. They share one colour scale, so that they can be compared."""
    images = []
    for axes, run in zip(all_axes, runs, strict=True):
        image = _draw_heatmap(axes, run)
        if image:
            images.append(image)
    if not images:
        return
    norms = np.concatenate([image.get_array().compressed() for image in images])
    scale = LogNorm(max(norms[norms > 0].min(), 1e-6 * norms.max()), norms.max())
    for image in images:
        image.set_norm(scale)
    all_axes[0].figure.colorbar(images[0], ax=all_axes, pad=0.01, aspect=20 * len(all_axes))


def _draw_heatmap(axes: Any, run: RecordedRun) -> Any:
    """Draw the gradient norms by layer and step. Returns the image, or None if there are none."""
    entries = [entry for entry in run.timeline().values() if entry.record.encoded_norms]
    axes.set_title(_escaped(f"{run.name}: gradient norm at the optimizer"), loc="left", size=10)
    if not entries:
        return None
    layers: dict[str, int] = {}
    layer_indices = {}
    for start in run.starts:
        indices = [layers.setdefault(_layer_of(name), len(layers)) for name in start.parameters]
        layer_indices[start] = np.array(indices)

    first_step = entries[0].record.step
    span = entries[-1].record.step - first_step + 1
    grid = np.full((len(layers), min(span, _MAX_COLUMNS)), np.nan)
    for start, record in entries:
        squares = np.bincount(layer_indices[start], start.grad_norms(record) ** 2, len(layers))
        # A column that stands for many steps shows their largest norm, so that no spike is lost.
        column = grid[:, (record.step - first_step) * grid.shape[1] // span]
        np.fmax(column, np.sqrt(squares), out=column)
    if not (grid > 0).any():
        return None
    image = axes.imshow(
        grid,
        aspect="auto",
        interpolation="nearest",
        extent=(first_step - 0.5, first_step + span - 0.5, len(layers) - 0.5, -0.5),
    )
    ticks = np.unique(np.linspace(0, len(layers) - 1, _MAX_LAYER_LABELS).round().astype(int))
    layer_names = list(layers)
    axes.set_yticks(ticks, [_escaped(layer_names[tick][-32:]) for tick in ticks], size=8)
    return image
