"""Drawing the loss curves of a comparison."""

import os
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from minimoment.core.errors import InputError

# Colours that colour-blind readers tell apart. Curves often coincide, so each has its own dashes.
_STYLES = (("#0072B2", "--", "s"), ("#E69F00", "-.", "^"), ("#009E73", ":", "D"))
_BASELINE_STYLE = ("#444444", "-", "o")


def check_plot_path(path: Path) -> None:
    """Refuse a file that could not be written, before the training that it would show."""
    if path.suffix.lower().lstrip(".") not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"--plot {path}: end the name in .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise InputError(f"--plot {path}: the folder {path.parent} does not exist. Create it.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"--plot {path} cannot be written. Choose another file.")


def plot_curves(comparison: dict[str, Any], path: Path) -> None:
    """Draw each held-out loss, and beside it the gap to torch's AdamW, which is often tiny."""
    settings, results = comparison["settings"], comparison["results"]
    figure = Figure(figsize=(10, 4.2), dpi=150, layout="constrained")
    losses, gaps = figure.subplots(1, 2, sharex=True)
    styles = cycle(_STYLES)
    for result in results:
        colour, dashes, marker = _BASELINE_STYLE if result is results[0] else next(styles)
        style = {"color": colour, "linestyle": dashes, "marker": marker, "markersize": 4}
        steps, curve = ([point[key] for point in result["curve"]] for key in ("step", "loss"))
        each = result["state_bytes"] / settings["trained_parameters"]
        losses.plot(steps, curve, label=f"{result['optimizer']} ({each:.1f} B)", **style)
        baseline = (point["loss"] for point in results[0]["curve"])
        gaps.plot(steps, [a - b for a, b in zip(curve, baseline, strict=True)], **style)
    losses.set_ylabel("held-out loss")
    gaps.set_ylabel(f"loss minus that of {results[0]['optimizer']}")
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
