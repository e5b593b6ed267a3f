"""Measure the parts that are named, keep the figures as JSON, and print them as tables.

The exit status is 1 if a figure is below its floor.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.performance import host, instructions, memory, speed, start


class Part(NamedTuple):
    measure: Callable[[], Any]
    as_table: Callable[[Any], str]
    below_floor: Callable[[Any], Iterable[str]] = lambda figures: ()
    page: str = "performance.md"


PARTS = {
    "steps": Part(speed.measure_steps, speed.steps_table, speed.below_floor),
    "avx2": Part(speed.measure_avx2, speed.steps_table, speed.below_floor),
    "peers": Part(speed.measure_peers, speed.peers_table),
    "scale": Part(speed.measure_scale, speed.scale_table),
    "start": Part(start.measure, start.as_table),
    "memory": Part(memory.measure, memory.as_table),
    "host": Part(host.measure, host.as_table, host.below_floor, "gpu.md"),
    "instructions": Part(
        instructions.measure, instructions.as_table, instructions.below_floor, "gpu.md"
    ),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.performance", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--results", type=Path, default=Path("build/performance"), metavar="FOLDER")
    args = parser.parse_args()
    args.results.mkdir(parents=True, exist_ok=True)
    slow: list[str] = []
    for name in args.parts:
        part = PARTS[name]
        if figures := part.measure():
            (args.results / f"{name}.json").write_text(json.dumps(figures) + "\n")
            print(f"{part.as_table(figures)}\n", flush=True)
            slow += part.below_floor(figures)
    for line in slow:
        print(f"Below its floor: {line}", file=sys.stderr)
    return bool(slow)


if __name__ == "__main__":
    sys.exit(main())
