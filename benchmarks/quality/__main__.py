"""`python -m benchmarks.quality run` trains, and `report` makes the tables and plots."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from pathlib import Path

from benchmarks.quality.plots import plot_curves, plot_rates, plot_sizes
from benchmarks.quality.results import Results
from benchmarks.quality.sweep import TASKS, TORCH, Task
from benchmarks.quality.tables import gap_table, sweep_table
from minimoment.core.errors import InputError

#: The fields of a task that a flag of the same name replaces.
_SIZES = {
    "steps": "steps of a run",
    "batch_size": "sequences in a step",
    "accumulation": "backward passes that share them",
    "sequence_length": "tokens in a sequence",
    "seeds": "seeds for each optimizer",
    "width": "of the Llama that is pre-trained",
    "layers": "of that Llama",
    "vocabulary": "of that Llama",
}


def tables(results: Results, tasks: Sequence[Task]) -> list[str]:
    compared = [task for task in tasks if TORCH in task.entrants]
    gaps = [gap_table(results, compared)] if compared else []
    return [*gaps, *(sweep_table(results, task) for task in tasks)]


def report(results: Results, tasks: Sequence[Task]) -> None:
    """Print the tables of the finished tasks, and draw their plots beside the results file."""
    done = [task for task in tasks if results.finished(task)]
    if not done:
        raise InputError(f"{results.path} holds no finished task. Use `run` first.")
    for task in tasks:
        if task not in done:
            print(f"{task.title} is not finished.", file=sys.stderr)
    print("\n\n".join(tables(results, done)))
    if compared := [task for task in done if TORCH in task.entrants]:
        plot_rates(results, compared, results.path.with_name("rates.png"))
    if pretrained := [task for task in compared if not task.model]:
        plot_curves(results, pretrained[-1], results.path.with_name("loss.png"))
    if len(pretrained) > 1:
        plot_sizes(results, pretrained, results.path.with_name("sizes.png"))


def _parser(tasks: Sequence[Task]) -> argparse.ArgumentParser:
    def above_zero(text: str) -> float:
        if not 0 < float(text) < inf:
            raise argparse.ArgumentTypeError(f"{text} is not above 0 and finite")
        return float(text)

    def count(text: str) -> int:
        return int(above_zero(str(int(text))))

    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("command", choices=["run", "report"])
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("build/quality/results.jsonl"),
        help="runs that this file holds are not repeated (default: %(default)s)",
    )
    parser.add_argument("--data", type=Path, help="the text, in a file that `compare` reads")
    parser.add_argument(
        "--tasks", nargs="+", choices=[task.name for task in tasks], help="default: all"
    )
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N")
    parser.add_argument("--compile", action="store_true", help="torch.compile the Llama")
    scale = parser.add_argument_group("to change the size of the tasks")
    scale.add_argument("--model", help="what is fine-tuned, by Hub name or folder")
    scale.add_argument("--rate", type=above_zero, help="where each sweep begins")
    scale.add_argument("--passes", choices=["fp32", "bf16"], help="forward and backward in this")
    for name, meaning in _SIZES.items():
        scale.add_argument(f"--{name}", type=count, help=meaning)
    return parser


def _scaled(task: Task, args: argparse.Namespace) -> Task:
    changes = {name: value for name in (*_SIZES, "passes") if (value := getattr(args, name))}
    if args.model and task.model:
        changes["model"] = args.model
    if args.rate:
        changes["sweeps"] = dict.fromkeys(task.sweeps, (args.rate,))
    return replace(task, **changes)


def main(argv: Sequence[str] | None = None, tasks: Sequence[Task] = TASKS) -> None:
    parser = _parser(tasks)
    args = parser.parse_args(argv)
    chosen = [_scaled(task, args) for task in tasks if not args.tasks or task.name in args.tasks]
    try:
        results = Results(args.results)
        if args.command == "run":
            if args.data is None:
                raise InputError("run needs --data FILE. docs/quality.md says which text it used.")
            from benchmarks.quality.runner import complete  # A report needs no torch.

            complete(results, chosen, args.data, args.device, args.compile)
        report(results, chosen)
    except InputError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
