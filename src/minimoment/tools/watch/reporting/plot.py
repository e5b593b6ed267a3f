"""Draws `minimoment report --plot`: the loss with its stories, the rate, and the gradients."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from minimoment.tools.watch.reporting.heatmap import (
    NOT_FINITE_COLOUR,
    draw_heatmaps,
    escaped,
    label_plainly,
)
from minimoment.tools.watch.reporting.story import Story
from minimoment.tools.watch.runs import RecordedRun
from minimoment.tools.watch.step_record import StepRecord

#: Colours that colour-blind readers tell apart.
_RUN_STYLES = (("#0072B2", "-"), ("#009E73", "--"))
_SEVERITY_COLOURS = {"error": "#D55E00", "warning": "#B87A00", "note": "#777777"}
_MAX_LABELS = 5
#: About the least error that engine-gradients-wrong reports.
_TOLERANCE = 0.03
#: The panels above the heatmaps: each one's metric, label and height.
_CURVES = (
    ("loss", "loss", 2.6),
    ("lr", "learning\nrate", 1.0),
    ("backward_norm", "gradient norm\nbefore the clip", 1.3),
    ("worst_gradient_error", "engine's\ngradient error", 1.0),
)


def plot_runs(runs: Sequence[RecordedRun], stories: Sequence[Story], path: Path) -> None:
    heights = [*(height for *_, height in _CURVES), *[2.4] * len(runs)]
    figure = Figure(figsize=(10, 0.6 + sum(heights)), dpi=110, layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    for axes, (metric, label, _) in zip(panels, _CURVES, strict=False):
        _draw_curves(axes, runs, metric)
        axes.set_ylabel(label)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    losses, rates, norms, checks, *heatmaps = panels
    draw_heatmaps(heatmaps, runs)
    _use_log_scale_if_wide(losses, ratio=20)
    _use_log_scale_if_wide(norms, ratio=10)
    rates.set_ylim(0, 1.05 * rates.get_ylim()[1])
    rates.yaxis.set_major_formatter("{x:g}")
    checks.set_yscale("symlog", linthresh=1e-7, linscale=0.5)
    checks.set(ylim=(0, 10), yticks=[0, 1e-4, 1])
    checks.minorticks_off()
    checks.axhline(_TOLERANCE, color="#777777", linewidth=0.8, linestyle="--")
    place = {"transform": checks.get_yaxis_transform(), "ha": "left", "va": "bottom"}
    checks.text(0.005, _TOLERANCE, "tolerance", size=8, color="#555555", **place)
    _mark_stories(panels[: len(_CURVES)], stories)
    _mark_checkpoints(losses, runs)
    handles = dict(zip(*reversed(losses.get_legend_handles_labels()), strict=True))
    losses.legend(
        handles.values(),
        handles,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=4,
        frameon=False,
        borderpad=0,
    )
    heatmaps[-1].set_xlabel("step")
    heatmaps[-1].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    figure.savefig(path)


def _draw_curves(axes: Any, runs: Sequence[RecordedRun], metric: str) -> None:
    for run, (colour, dashes) in zip(runs, _RUN_STYLES, strict=False):
        style: dict[str, Any] = {"color": colour, "linestyle": dashes, "linewidth": 1.2}
        if metric == "worst_gradient_error":
            style |= {"marker": "o", "markersize": 3}
        records = run.records()
        for start in run.starts[:-1]:
            redone = [each for step, each in start.steps.items() if records.get(step) is not each]
            if redone:
                axes.plot(*_series(redone, metric), **style, alpha=0.3, label="steps since redone")
        steps, values = _series(records.values(), metric)
        # matplotlib leaves a label out of the legend if it begins with an underscore.
        axes.plot(steps, values, **style, label=f" {escaped(run.name[-40:])}")
        if metric in ("loss", "backward_norm") and np.isnan(values).any():
            bad = steps[np.isnan(values)]
            top = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(
                bad, np.ones_like(bad), "x", color=NOT_FINITE_COLOUR, label="NaN or inf", **top
            )
    if metric == "loss" and not any(len(line.get_xdata()) for line in axes.lines):
        axes.text(0.5, 0.5, "The loss is missing.", transform=axes.transAxes, ha="center")


def _series(records: Iterable[StepRecord], metric: str) -> Any:
    points = [(record.step, record[metric]) for record in records if metric in record.metrics]
    return np.reshape(points, (-1, 2)).T


def _use_log_scale_if_wide(axes: Any, ratio: float) -> None:
    """On a linear scale, one huge value would flatten all the others."""
    curves = [line.get_ydata() for line in axes.lines if line.get_marker() != "x"]
    values = np.concatenate(curves)
    values = values[np.isfinite(values) & (values != 0)]
    if len(values) and values.min() > 0 and values.max() > ratio * np.quantile(values, 0.02):
        axes.set_yscale("log", nonpositive="mask")
        label_plainly(axes.yaxis)


def _mark_stories(panels: Sequence[Any], stories: Sequence[Story]) -> None:
    """Draw a line through all curves where each story begins, and label the worst few."""
    losses = panels[0]
    labelled = sorted(stories, key=lambda story: story.finding.severity == "note")[:_MAX_LABELS]
    scale = losses.yaxis.get_transform()
    low, high = scale.transform(np.array(losses.get_ylim()))
    top = low + (high - low) / (0.97 - 0.09 * len(labelled))  # room for the labels
    if math.isfinite(top):
        losses.set_ylim(scale.inverted().transform(np.array([low, top])))
    for story in stories:
        colour = _SEVERITY_COLOURS[story.finding.severity]
        for axes in panels:
            axes.axvline(story.finding.step, color=colour, linewidth=1, linestyle=":")
    for row, story in enumerate(sorted(labelled, key=lambda story: story.finding.step or 0)):
        finding = story.finding
        is_on_left = (finding.step or 0) > np.mean(losses.get_xlim())
        losses.annotate(
            escaped(f"{finding.rule}, step {finding.step}"),
            (finding.step, 1),
            xycoords=("data", "axes fraction"),
            xytext=(-4 if is_on_left else 4, -15 - 13 * row),
            textcoords="offset points",
            horizontalalignment="right" if is_on_left else "left",
            color=_SEVERITY_COLOURS[finding.severity],
            bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1},
        )


def _mark_checkpoints(axes: Any, runs: Sequence[RecordedRun]) -> None:
    steps = sorted(
        {each.step for run in runs for start in run.starts for each in start.checkpoints}
    )
    if steps:
        bottom = {"transform": axes.get_xaxis_transform(), "clip_on": False, "scaley": False}
        axes.plot(steps, np.zeros(len(steps)), "^", color="#333333", label="checkpoint", **bottom)
