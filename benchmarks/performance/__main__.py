"""Measure the parts that are named, keep the figures as JSON, and print them as tables.

The exit status is 1 if a step is slower than its floor.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.performance import memory, speed, start

PARTS = {
    "steps": (speed.measure_steps, speed.steps_table),
    "peers": (speed.measure_peers, speed.peers_table),
    "scale": (speed.measure_scale, speed.scale_table),
    "start": (start.measure, start.as_table),
    "memory": (memory.measure, memory.as_table),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.performance", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--results", type=Path, default=Path("build/performance"), metavar="FOLDER")
    args = parser.parse_args()
    args.results.mkdir(parents=True, exist_ok=True)
    slow = []
    for part in args.parts:
        measure, as_table = PARTS[part]
        figures = measure()
        (args.results / f"{part}.json").write_text(json.dumps(figures) + "\n")
        print(f"{as_table(figures)}\n", flush=True)
        slow += speed.below_floor(figures) if part == "steps" else []
    for line in slow:
        print(f"Below its floor: {line}", file=sys.stderr)
    return bool(slow)


if __name__ == "__main__":
    sys.exit(main())
