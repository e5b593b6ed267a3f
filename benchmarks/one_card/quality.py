"""Held-out loss with a predicted clip and with small steps, against the exact clip.

`python -m benchmarks.one_card.quality FILE` fine-tunes on that text. It trains the runs that the
results lack, and prints the tables.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, stdev

from benchmarks.markdown import table
from benchmarks.one_card.runs import Run, measure
from minimoment.step.recipes import CLIPS

Losses = dict[Run, float]

THEIRS, UNCLIPPED, OURS, SEEDS = "mixed", "mixed unclipped", "bfloat16 20", (0, 1, 2)
RATES = {"smollm": (1e-5, 3e-5, 1e-4), "small": (1e-4, 1e-3, 3e-3)}
#: Rounding matters most where the updates are smallest.
LOW_RATE = RATES["small"][0]
FORMATS = ("bfloat16 32", "bfloat16 24", OURS, "bfloat16 16", "float16 16")
#: The weights of the runs that compare the clips. In fp32, no rounding hides a difference.
CLIP_WEIGHTS = "float32 32"


def read(path: Path) -> Losses:
    records = map(json.loads, path.read_text("utf-8").splitlines() if path.exists() else ())
    return {Run(*(record[key] for key in Run._fields)): record["loss"] for record in records}


def best_rate(losses: Losses) -> float:
    """AdamW's best rate on SmolLM2. Our optimizer uses it too, so no tuning favours ours."""
    return min(RATES["smollm"], key=lambda rate: losses[Run("smollm", THEIRS, rate, SEEDS[0])])


def runs(losses: Losses) -> Iterator[Run]:
    """Every run. AdamW's sweep must be in `losses` by the time that the next one is asked for."""
    yield from (Run("smollm", THEIRS, rate, SEEDS[0]) for rate in RATES["smollm"])
    for weights in (THEIRS, OURS):
        yield from (Run("smollm", weights, best_rate(losses), seed) for seed in SEEDS)
        yield from (Run("small", weights, rate, SEEDS[0]) for rate in RATES["small"])
    yield from (Run("small", THEIRS, LOW_RATE, seed) for seed in SEEDS)
    yield from (Run("small", weights, LOW_RATE, SEEDS[0]) for weights in (UNCLIPPED, *FORMATS))
    for task, rate in _clip_rates(losses).items():
        for clip in CLIPS:
            yield from (Run(task, f"{CLIP_WEIGHTS} {clip}", rate, seed) for seed in SEEDS)


def _clip_rates(losses: Losses) -> dict[str, float]:
    return {"smollm": best_rate(losses), "small": LOW_RATE}


def _label(weights: str) -> str:
    if weights == THEIRS:
        return "torch's AdamW, fp32 masters"
    return "small steps, {}, `master_bits={}`".format(*weights.split())


def _spread(losses: Losses, task: str, weights: str, rate: float) -> str:
    values = [losses[Run(task, weights, rate, seed)] for seed in SEEDS]
    return f"{mean(values):.4f} ± {stdev(values):.4f}"


def _sweep(losses: Losses, task: str, weights: str) -> list[str]:
    found = (losses.get(Run(task, weights, rate, SEEDS[0])) for rate in RATES[task])
    return [_label(weights), *("not run" if loss is None else f"{loss:.4f}" for loss in found)]


def _clip_row(losses: Losses, label: str, weights: str) -> list[str]:
    rates = _clip_rates(losses).items()
    return [label, *(_spread(losses, task, weights, rate) for task, rate in rates)]


def tables(losses: Losses) -> Iterator[str]:
    rows = {_label(THEIRS): THEIRS} | {f"`clip={clip}`": f"{CLIP_WEIGHTS} {clip}" for clip in CLIPS}
    yield table(
        ["Held-out loss, 3 seeds", "SmolLM2-135M, 300 steps", "A small Llama, 3,000 steps"],
        [_clip_row(losses, label, weights) for label, weights in rows.items()],
    )
    rate, both = best_rate(losses), (THEIRS, OURS)
    rates = {task: [f"{each:.0e}" for each in RATES[task]] for task in RATES}
    yield table(
        ["SmolLM2-135M, 300 steps", *rates["smollm"], f"{rate:.0e}, 3 seeds"],
        [[*_sweep(losses, "smollm", w), _spread(losses, "smollm", w, rate)] for w in both],
    )
    yield table(
        ["A small Llama, 3,000 steps", *rates["small"]], [_sweep(losses, "small", w) for w in both]
    )
    unclipped = losses[Run("small", UNCLIPPED, LOW_RATE, SEEDS[0])]
    ours = {weights: losses[Run("small", weights, LOW_RATE, SEEDS[0])] for weights in FORMATS}
    yield table(
        [f"The same, at {LOW_RATE:.0e}", "Held-out loss", "From rounding"],
        [
            [f"{_label(THEIRS)}, 3 seeds", _spread(losses, "small", THEIRS, LOW_RATE), ""],
            ["the same, with no clipping", f"{unclipped:.4f}", ""],
            *([_label(w), f"{x:.4f}", f"{x - ours[FORMATS[0]]:+.4f}"] for w, x in ours.items()),
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--results", type=Path, default=Path("build/one_card/quality.jsonl"))
    args = parser.parse_args()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    losses = read(args.results)
    for run in (run for run in runs(losses) if run not in losses):
        record = measure(run, args.data)
        losses[run] = record["loss"]
        with args.results.open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)
    print(*tables(losses), sep="\n\n")


if __name__ == "__main__":
    main()
