"""Draw the loss curves for `minimoment compare --plot`."""

import os
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from minimoment.core.errors import InputError

# (colour, line style, marker). Colour-blind readers can tell these colours apart. The curves often
# coincide, so each also has its own line style.
_STYLES = (("#0072B2", "--", "s"), ("#E69F00", "-.", "^"), ("#009E73", ":", "D"))
_BASELINE_STYLE = ("#444444", "-", "o")


def check_plot_path(path: Path) -> None:
    """Check that the plot can be written. Call this before the work whose result it shows."""
    if path.suffix.lower().lstrip(".") not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"--plot {path}: end the name in .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise InputError(f"--plot {path}: the folder {path.parent} does not exist. Create it.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"--plot {path} cannot be written. Choose another file.")


def plot_curves(comparison: dict[str, Any], path: Path) -> None:
    """Draw the held-out losses. A second panel shows their often tiny gaps to torch's AdamW."""
    settings, results = comparison["settings"], comparison["results"]
    figure = Figure(figsize=(10, 4.2), dpi=150, layout="constrained")
    losses, gaps = figure.subplots(1, 2, sharex=True)
    baseline = results[0]
    baseline_curve = [point["loss"] for point in baseline["curve"]]
    styles = cycle(_STYLES)
    for result in results:
        colour, dashes, marker = _BASELINE_STYLE if result is baseline else next(styles)
        style = {"color": colour, "linestyle": dashes, "marker": marker, "markersize": 4}
        steps = [point["step"] for point in result["curve"]]
        curve = [point["loss"] for point in result["curve"]]
        bytes_per_parameter = result["state_bytes"] / settings["trained_parameters"]
        label = f"{result['optimizer']} ({bytes_per_parameter:.1f} B)"
        losses.plot(steps, curve, label=label, **style)
        gap = [loss - reference for loss, reference in zip(curve, baseline_curve, strict=True)]
        gaps.plot(steps, gap, **style)
    losses.set_ylabel("held-out loss")
    gaps.set_ylabel(f"loss minus that of {baseline['optimizer']}")
    for axes in (losses, gaps):
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    losses.legend(title="optimizer (state for each parameter)", frameon=False)
    model = Path(settings["model"] or "small Llama").name
    data = Path(settings["data"] or "Python's reference").name
    title = f"{model} on {data}, learning rate {settings['learning_rate']:g}"
    figure.suptitle(title, parse_math=False)
    figure.savefig(path)
