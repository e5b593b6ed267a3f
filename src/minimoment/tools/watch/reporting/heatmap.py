"""Draws the gradient norms by layer and step, for the bottom of `minimoment report --plot`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.ticker import LogFormatter

from minimoment.tools.watch import norm_codec
from minimoment.tools.watch.layers import Layers
from minimoment.tools.watch.readings import Array
from minimoment.tools.watch.runs import RecordedRun

NOT_FINITE_COLOUR = "#CC0066"
_MAX_COLUMNS = 1000
_MAX_LAYER_LABELS = 12


class _Grid(NamedTuple):
    """[layer, column]. A norm that was not finite is inf, and one that was not recorded NaN."""

    norms: Array
    layers: list[str]
    first_step: int
    last_step: int


def escaped(text: str) -> str:
    """The text in ASCII, with nothing that matplotlib would read as a formula."""
    return ascii(text)[1:-1].replace("$", r"\$")


def label_plainly(axis: Any) -> None:
    """Label a logarithmic axis with 0.1 and 20, and not with powers of ten."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))


def draw_heatmaps(all_axes: Sequence[Any], runs: Sequence[RecordedRun]) -> None:
    """Draw one for each run. They share one colour scale, so that they can be compared."""
    grids = [_grid_of(run) for run in runs]
    norms = np.concatenate([np.zeros(0), *(grid.norms.ravel() for grid in grids if grid)])
    norms = norms[np.isfinite(norms) & (norms > 0)]
    # A few tiny layers must not use up the colours.
    low, high = np.quantile(norms, [0.15, 1]) if len(norms) else (0.1, 1)
    low = max(low, 1e-6 * high)
    scale, image = LogNorm(low, max(high, 1.01 * low)), None
    for axes, run, grid in zip(all_axes, runs, grids, strict=True):
        is_before_clip = all(start.layers for start in run.starts if start.parameters)
        place = "before the clip" if is_before_clip else "at the optimizer, after any clip"
        if grid and np.isinf(grid.norms).any():
            place += " (magenta is NaN or inf)"
        axes.set_title(
            escaped(f"{run.name[-40:]}: gradient norm by layer, {place}"), loc="left", size=10
        )
        if grid is None:
            continue
        extent = grid.first_step - 0.5, grid.last_step + 0.5, len(grid.layers) - 0.5, -0.5
        options = {"aspect": "auto", "interpolation": "nearest", "extent": extent}
        image = axes.imshow(grid.norms.clip(low), colormaps["viridis"], scale, **options)
        not_finite = np.where(np.isinf(grid.norms), 1, np.nan)
        axes.imshow(not_finite, ListedColormap([NOT_FINITE_COLOUR]), **options)
        ticks = np.unique(
            np.linspace(0, len(grid.layers) - 1, _MAX_LAYER_LABELS).round().astype(int)
        )
        axes.set_yticks(ticks, [escaped(grid.layers[tick][-32:]) for tick in ticks], size=8)
    if image:
        bar = all_axes[0].figure.colorbar(image, ax=all_axes, pad=0.01, aspect=15 * len(all_axes))
        label_plainly(bar.ax.yaxis)


def _grid_of(run: RecordedRun) -> _Grid | None:
    """Records of version 1 have only the norms at the optimizer."""
    is_before_clip = all(start.layers for start in run.starts if start.parameters)
    layers_of = {start: Layers(start.parameters) for start in run.starts}
    rows: dict[str, int] = {}
    rows_of = {
        start: [rows.setdefault(name, len(rows)) for name in start.layers if is_before_clip]
        or [rows.setdefault(name, len(rows)) for name in layers_of[start].names]
        for start in reversed(run.starts)
    }
    timeline = run.timeline()
    if not (timeline and rows):
        return None
    first, last = min(timeline), max(timeline)
    grid = np.full((len(rows), min(last - first + 1, _MAX_COLUMNS)), np.nan)
    for step, (start, record) in timeline.items():
        if is_before_clip and record.encoded_layers:
            norms = norm_codec.decode(record.encoded_layers, len(start.layers))
        elif not is_before_clip and record.encoded_norms:
            norms = layers_of[start].norms(start.grad_norms(record))
        else:
            continue
        # A column that stands for many steps shows their largest norm, so that no spike is lost.
        cells = rows_of[start], (step - first) * grid.shape[1] // (last - first + 1)
        grid[cells] = np.fmax(grid[cells], np.where(np.isnan(norms), np.inf, norms))
    return _Grid(grid, list(rows), first, last)
