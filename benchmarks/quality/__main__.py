"""`python -m benchmarks.quality run` trains, and `report` makes the tables and plots."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.quality.plots import plot_curves, plot_rates
from benchmarks.quality.results import Results
from benchmarks.quality.sweep import TASKS, Task
from benchmarks.quality.tables import format_table, task_table
from minimoment.core.errors import InputError


def report(results: Results, tasks: Sequence[Task]) -> None:
    """Print the tables of the finished tasks, and draw their plots beside the results file."""
    done = [task for task in tasks if not results.missing(task)]
    if not done:
        raise InputError(f"{results.path} holds no finished task. Use `run` first.")
    for task in tasks:
        if task in done:
            print(f"### {task.title}\n\n{task_table(results, task)}\n")
        else:
            print(f"{task.title} lacks {len(results.missing(task))} run(s).", file=sys.stderr)
    print(f"### Formats\n\n{format_table(results, done)}")
    if swept := [task for task in done if len(task.rates) > 1]:
        plot_rates(results, swept, results.path.with_name("rates.png"))
    if followed := [task for task in done if task.evaluations > 1]:
        plot_curves(results, followed[0], results.path.with_name("loss.png"))


def main(argv: Sequence[str] | None = None, tasks: Sequence[Task] = TASKS) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("command", choices=["run", "report"])
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("build/quality/results.jsonl"),
        help="runs that this file holds are not repeated (default: %(default)s)",
    )
    parser.add_argument("--data", type=Path, help="a data file to fine-tune on")
    parser.add_argument(
        "--tasks", nargs="+", choices=[task.name for task in tasks], help="default: all"
    )
    args = parser.parse_args(argv)
    chosen = [task for task in tasks if not args.tasks or task.name in args.tasks]
    try:
        results = Results(args.results)
        if args.command == "run":
            from benchmarks.quality.runner import complete  # A report needs no torch.

            complete(results, chosen, args.data)
        report(results, chosen)
    except InputError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
