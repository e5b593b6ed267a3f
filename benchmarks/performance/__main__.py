"""Measure the parts that are named, keep the figures as JSON, and print them as tables.

The exit status is 1 if a figure is below its floor.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.performance import (
    host,
    instructions,
    memory,
    muon,
    offload,
    planning,
    speed,
    start,
    trainers,
)


class Part(NamedTuple):
    measure: Callable[[], Any]
    as_table: Callable[[Any], str]
    below_floor: Callable[[Any], Iterable[str]] = lambda figures: ()
    page: str = "performance.md"


PARTS = {
    "trainers": Part(trainers.measure, trainers.as_table, trainers.below_floor),
    "steps": Part(speed.measure_steps, speed.steps_table, speed.below_floor),
    "avx2": Part(speed.measure_avx2, speed.steps_table, speed.below_floor),
    "offload": Part(offload.measure, offload.as_table, offload.below_floor),
    "muon": Part(muon.measure, muon.as_table, muon.below_floor),
    "plan": Part(planning.measure, planning.as_table, planning.below_floor),
    "peers": Part(speed.measure_peers, speed.peers_table),
    "scale": Part(speed.measure_scale, speed.scale_table),
    "start": Part(start.measure, start.as_table, start.below_floor),
    "memory": Part(memory.measure, memory.as_table),
    "host": Part(host.measure, host.as_table, host.below_floor, "internals.md"),
    "instructions": Part(instructions.measure, instructions.as_table, page="internals.md"),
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
