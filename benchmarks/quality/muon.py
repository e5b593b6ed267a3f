"""A short full fine-tune with Muon, which is too slow on a CPU for the long one: docs/muon.md."""

import argparse
from pathlib import Path

from benchmarks.quality.results import Results
from benchmarks.quality.sweep import SMOLLM, TORCH, Entrant, Task
from benchmarks.quality.tables import sweep_table
from minimoment.core.errors import InputError

_SWEEPS = {TORCH: (3e-5, 1e-4, 3e-4), Entrant("Muon", "fp32"): (1e-4, 3e-4, 1e-3)}
TASK = Task(
    *("muon-full", "Full fine-tuning", _SWEEPS, 20, 4, 64, 12),
    entrants=tuple(_SWEEPS),
    factor=3,
    noise_seeds=0,
    model=SMOLLM,
)


def main() -> None:
    from benchmarks.quality.runner import complete

    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality.muon", description=__doc__)
    parser.add_argument("data", type=Path, help="a data file to fine-tune on")
    parser.add_argument("--results", type=Path, default=Path("build/quality/muon.jsonl"))
    args = parser.parse_args()
    try:
        complete(results := Results(args.results), [TASK], args.data)
    except InputError as error:
        parser.exit(2, f"{error}\n")
    print(sweep_table(results, TASK))


if __name__ == "__main__":
    main()
