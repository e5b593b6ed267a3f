"""Read five projects' training examples, and compare each with what the project's own parser gives.

    python -m integration.setups.survey FOLDER [REPOSITORY ...]

FOLDER holds a clone of each under examples/ and its packages under parsers/. This prints the table
of docs/testing.md, then each example that was refused, differs or could not be compared. It fails
if a setting differs, or if less than 95% are read.
"""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import get_args

from integration.setups.commands import Command, commands_of
from integration.setups.examples import REPOSITORIES, Example
from minimoment.core.errors import InputError
from minimoment.tools.runconfig import Setup, read_setup
from minimoment.tools.runconfig.settings import Objective

COLUMNS = ("Examples", "Read", "Megatron", "With a doubt", "Compared", "Settings", "Differ")
_TRAINS = re.compile(r"(swift|megatron) (sft|pt|rlhf)|llamafactory-cli train|(?!swift).*\.py( |$)")


def _training_command(example: Example) -> Command:
    """An example's training command. Of several, minimoment reads the one with the most flags."""
    if not example.text:
        return Command([example.name], {})
    commands = commands_of(example.text, example.name)
    training = [command for command in commands if _TRAINS.match(" ".join(command.words))]
    return max(training, key=lambda command: len(command.words), default=Command([], {}))


def _ask_parser(examples: list[Example], repository: str, folder: Path) -> list[dict | str]:
    """For each example, the settings that the project's parser gives, or the text of its error."""
    _, packages, name = REPOSITORIES[repository]
    process = subprocess.run(
        [sys.executable, Path(__file__).parent / "parsers" / f"of_{name}.py"],
        input=json.dumps([_training_command(example) for example in examples]),
        env=os.environ | {"PYTHONPATH": str(folder / "parsers" / packages), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        sys.exit(process.stderr)
    return json.loads(process.stdout.splitlines()[-1])


def _settings_side_by_side(setup: Setup, parsed: dict) -> dict[str, tuple]:
    """The pair (our value, their value) for each setting that the parser has a value for."""
    ours = json.loads(json.dumps(vars(setup.settings)))
    ours["engine"] = "plain" if ours["engine"] in ("single", "ddp") else ours["engine"]
    if parsed.get("objective", "sft") not in get_args(Objective):  # Such as PPO, which has no plan
        parsed = parsed | {"objective": "not understood"}
        ours["objective"] = "not understood" if _has_doubt(setup) else ours["objective"]
    return {name: (ours[name], theirs) for name, theirs in parsed.items() if theirs is not None}


def _has_doubt(setup: Setup) -> bool:
    return any(item.could_change_memory and not item.only_saves for item in setup.not_understood)


def survey(repository: str, folder: Path, remarks: list[str]) -> Counter:
    os.chdir(folder / "examples" / repository)
    examples = list(REPOSITORIES[repository].examples(Path()))
    count = Counter(Examples=len(examples))
    for example, parsed in zip(examples, _ask_parser(examples, repository, folder), strict=True):
        place = f"{repository}/{example.name}"
        try:
            setup = read_setup([example.name if os.path.exists(example.name) else example.text])
        except InputError as error:
            remarks.append(f"refused: {place}: {error}")
            continue
        megatron = setup.settings.engine == "megatron"
        count.update({"Read": 1, "Megatron": megatron})
        count["With a doubt"] += _has_doubt(setup) and not megatron
        if isinstance(parsed, str):
            remarks.append(f"not compared: {place}: {' '.join(parsed.split())[:200]}")
            continue
        pairs = _settings_side_by_side(setup, parsed)
        differing = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
        count.update(Compared=1, Settings=len(pairs), Differ=len(differing))
        for name, (ours, theirs) in differing.items():
            remarks.append(f"differs: {place}: {name} is {ours}, and {theirs} to its parser")
    return count


def main(folder: str, *repositories: str) -> bool:
    remarks: list[str] = []
    root = Path(folder).resolve()
    counts = {name: survey(name, root, remarks) for name in repositories or REPOSITORIES}
    total = counts["All"] = sum(counts.values(), Counter())
    print(f"| Repository | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    for name, count in counts.items():
        print(f"| {name} | {' | '.join(f'{count[column]:,}' for column in COLUMNS)} |")
    print("", *sorted(remarks), sep="\n")
    return total["Differ"] > 0 or total["Read"] < 0.95 * total["Examples"]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
