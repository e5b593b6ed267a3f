"""Trains the sound and the faulty runs under `minimoment run --watch`, and scores their reports.

A run that has ended is not repeated, so the command resumes. It exits with 1 if any is misjudged.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.markdown import table
from benchmarks.watching.faults import FAULTS
from benchmarks.watching.sound import RUNS

MINIMOMENT = [sys.executable, "-m", "minimoment"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a file of prose")
    parser.add_argument("instructions", help="a JSON file in Alpaca's format")
    parser.add_argument("--faulty_model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--sound_model", default="EleutherAI/pythia-14m")
    parser.add_argument("--seed", default="13")
    parser.add_argument("--steps", default="300")
    parser.add_argument("--only", nargs="+", choices=[*FAULTS, *RUNS], default=[*FAULTS, *RUNS])
    parser.add_argument("--folder", type=Path, default=Path("build/watch-alarms"))
    parser.add_argument("--jobs", type=int, default=2)
    return parser.parse_args()


def train(name: str, options: argparse.Namespace) -> None:
    folder = options.folder / name
    if (folder / "done").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    model = options.faulty_model if name in FAULTS else options.sound_model
    command = [*MINIMOMENT, "run", "--watch", str(folder), "-m", "benchmarks.watching.train", name]
    command += [model, options.seed, options.steps, options.text, options.instructions]
    with (folder / "log.txt").open("w") as log:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        command.append(str(folder / "output"))
        subprocess.run(command, stdout=log, stderr=log, env=environment, check=True)
    (folder / "done").touch()


def report(folder: Path) -> Any:
    done = subprocess.run([*MINIMOMENT, "report", str(folder), "--json"], capture_output=True)
    return json.loads(done.stdout)


def score_fault(name: str, folder: Path) -> tuple[bool, list[str]]:
    fault, findings = FAULTS[name], report(folder)["findings"]
    stories = [each for each in findings if each["severity"] != "note" and "caused_by" not in each]
    is_right = len(stories) == 1 and fault.is_told_by(stories[0])
    told = ", ".join(f"{each['rule']} at step {each['step']}" for each in stories)
    return is_right, [name, told or "nothing", "right" if is_right else "WRONG"]


def score_sound(name: str, folder: Path) -> tuple[bool, list[str]]:
    """The live log counts too, since it judges without hindsight."""
    result, log = report(folder), (folder / "log.txt").read_text()
    severities = [finding["severity"] for finding in result["findings"]]
    notes = severities.count("note")
    alarms = len(severities) - notes
    logged = sum(map(log.count, ("minimoment: error", "minimoment: warning", "watch has stopped")))
    figures = result["runs"][-1]["steps"], alarms, logged, notes
    return alarms + logged == 0, [name, *map(str, figures)]


def main() -> None:
    options = parse_arguments()
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda name: train(name, options), options.only))
    faults = [score_fault(x, options.folder / x) for x in options.only if x in FAULTS]
    sound = [score_sound(x, options.folder / x) for x in options.only if x in RUNS]
    print(table(["Fault", "Report", "Step and cause"], [row for _, row in faults], labels=3))
    print()
    header = ["Sound run", "Steps", "Errors and warnings", "In the log", "Notes"]
    print(table(header, [row for _, row in sound]))
    sys.exit(not all(is_right for is_right, _ in (*faults, *sound)))


if __name__ == "__main__":
    main()
