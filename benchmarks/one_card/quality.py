"""Held-out loss with small steps, against torch's AdamW with accumulation and clipping.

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

Losses = dict[Run, float]

RATES, SEEDS, SMALL_RATE = (1e-5, 3e-5, 1e-4), (0, 1, 2), 1e-4
SWEPT = ("mixed", "bfloat16 20")
SMALL = ("bfloat16 32", "bfloat16 24", "bfloat16 20", "bfloat16 16", "float16 20", "float16 16")


def read(path: Path) -> Losses:
    records = map(json.loads, path.read_text("utf-8").splitlines() if path.exists() else ())
    return {Run(*(record[key] for key in Run._fields)): record["loss"] for record in records}


def best_rate(losses: Losses, weights: str) -> float:
    return min(RATES, key=lambda rate: losses[Run("smollm", weights, rate, SEEDS[0])])


def runs(losses: Losses) -> Iterator[Run]:
    """Every run. Each sweep must be in `losses` by the time that its other seeds are asked for."""
    for weights in SWEPT:
        yield from (Run("smollm", weights, rate, SEEDS[0]) for rate in RATES)
        yield from (Run("smollm", weights, best_rate(losses, weights), s) for s in SEEDS[1:])
    yield from (Run("small", "mixed", SMALL_RATE, seed) for seed in SEEDS)
    yield from (Run("small", weights, SMALL_RATE, SEEDS[0]) for weights in SMALL)


def _label(weights: str) -> str:
    if weights == "mixed":
        return "torch's AdamW, fp32 masters"
    return "small steps, {}, `master_bits={}`".format(*weights.split())


def _spread(values: list[float]) -> str:
    return f"{mean(values):.4f} ± {stdev(values):.4f}"


def sweep_table(losses: Losses) -> str:
    rows = []
    for weights in SWEPT:
        swept = [f"{losses[Run('smollm', weights, rate, SEEDS[0])]:.4f}" for rate in RATES]
        best = [losses[Run("smollm", weights, best_rate(losses, weights), s)] for s in SEEDS]
        rows.append([_label(weights), *swept, _spread(best)])
    return table(["SmolLM2-135M, 300 steps", *map("{:.0e}".format, RATES), "Best, 3 seeds"], rows)


def small_table(losses: Losses) -> str:
    theirs = [losses[Run("small", "mixed", SMALL_RATE, seed)] for seed in SEEDS]
    ours = {weights: losses[Run("small", weights, SMALL_RATE, SEEDS[0])] for weights in SMALL}
    rows = [[_label("mixed"), _spread(theirs), ""]]
    rows += [[_label(w), f"{x:.4f}", f"{x - ours[SMALL[0]]:+.4f}"] for w, x in ours.items()]
    return table(["A small Llama, 3,000 steps", "Held-out loss", "From rounding"], rows)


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
    print(f"{sweep_table(losses)}\n\n{small_table(losses)}")


if __name__ == "__main__":
    main()
