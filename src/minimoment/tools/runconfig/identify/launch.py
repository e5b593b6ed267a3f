"""Finds the training command among a script's commands, and splits it into a `Launch`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import PurePosixPath
from typing import NamedTuple

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.arguments import ArgumentLayer
from minimoment.tools.runconfig.frameworks import (
    ALL_ARGUMENTS,
    COMMAND_NAMES,
    FRAMEWORKS,
    can_change_memory,
)
from minimoment.tools.runconfig.identify.flags import is_flag, names_a_file, read_flags
from minimoment.tools.runconfig.identify.unsupported import (
    DRY_RUN,
    refuse_unsupported,
    unsupported_error,
)
from minimoment.tools.runconfig.origins import NotUnderstood, Origin, Sourced
from minimoment.tools.runconfig.parse import slurm
from minimoment.tools.runconfig.parse.expansion import Word
from minimoment.tools.runconfig.parse.grammar import UNKNOWN
from minimoment.tools.runconfig.parse.shell import Script, ShellCommand

_LAUNCHERS = re.compile(r"torchrun|deepspeed|accelerate|python[\d.]*|minimoment")
_LAUNCHING_MODULES = re.compile(r"(torch|paddle)\.distributed\.\w+|accelerate\.\S+|minimoment")
#: The prefixes of each launcher's command or module. "python" is last, as it can start the others.
_LAUNCHED_BY = {
    "torchrun": ("torchrun", "torch.distributed"),
    "deepspeed": ("deepspeed",),
    "accelerate": ("accelerate",),
    "paddle": ("paddle.distributed",),
    "python": ("python",),
}
#: The framework of each pair of a command and a subcommand that trains, such as `swift sft`.
_TOOLS = {
    (tool, subcommand): framework.name
    for framework in FRAMEWORKS.values()
    for tool, subcommands in framework.commands.items()
    for subcommand in subcommands
}
_NOT_TRAINING = ("echo", "printf", "pip", "pip3", "cat", "cp", "mv", "rm", "source", "[", "[[")
_NODE_COUNT_KEYS = {"nnodes", "NNODES", "num_nodes", "num_machines", "num_processes", "config_file"}
#: The options of `minimoment run` that override the program's, and those that change no setting.
_RUN_OVERRIDES = ("optim", "optim_args", "dtype", "gpu", "gpu_memory", "host_memory")
_RUN_OTHER_OPTIONS = ("watch", "every", "dry_run", "json")
#: Sourced files with such a name only set paths, so it does not matter that they are not read.
_ENVIRONMENT_SCRIPTS = re.compile(r"activate|conda|bashrc|profile|set_?env|setvars")

#: Builds the origin of a key, given the key and the line of the command that receives it.
Locator = Callable[[str, int], Origin]


@dataclass
class Launch:
    """A command that may start training, split into its parts.

    Attributes:
        program: The training script or tool. Empty for files and flags with no command.
        path: The file that the program would be, if it is a Python script or module.
        task: The tool's subcommand, or else the name of the script.
        launched_by: What starts the program, such as "torchrun". Empty if nothing does.
        registered: Whether `minimoment run` starts it.
        launcher: The flags that come before the program, and what Slurm gives it.
        overrides: The options of `minimoment run`, which win over all that the program is given.
        environment: The environment variables that the program gets and that a framework reads.
        arguments: The flags that come after the program.
        files: The config files that the command names.
        bad_line_end: The command's first line that bash would end otherwise than it was read.
    """

    line: int
    program: str = ""
    path: str = ""
    task: str = ""
    launched_by: str = ""
    registered: bool = False
    framework: str | None = None
    launcher: ArgumentLayer = field(default_factory=dict)
    overrides: ArgumentLayer = field(default_factory=dict)
    environment: ArgumentLayer = field(default_factory=dict)
    arguments: ArgumentLayer = field(default_factory=dict)
    files: list[Sourced] = field(default_factory=list)
    bad_line_end: Sourced | None = None
    notes: list[str] = field(default_factory=list)
    not_understood: list[NotUnderstood] = field(default_factory=list)

    @property
    def score(self) -> int:
        """How much the command looks like training: it counts known flags and config files."""
        configs = len(self.files) + ("config_file" in self.launcher)
        known = sum(name in ALL_ARGUMENTS for name in self.arguments | self.overrides)
        return known + 2 * configs + self.uses_hydra

    @property
    def uses_hydra(self) -> bool:
        if self.framework:
            return False
        keys = [entry.origin.key for entry in self.arguments.values()]
        has_hydra_keys = any(re.match(r"--config-(name|path)|\w+[./]", key) for key in keys)
        only_overrides = bool(keys) and not self.files and not any(is_flag(key) for key in keys)
        return has_hydra_keys or (bool(self.program) and only_overrides)

    @property
    def memory_settings(self) -> tuple[object, ...]:
        """The parts of the command that can change memory, to compare it with another command."""
        written = self.launcher | self.environment | self.arguments | self.overrides
        given = {name: entry.value for name, entry in written.items() if can_change_memory(name)}
        return self.task, given, [reference.value for reference in self.files]


class _Candidate(NamedTuple):
    launch: Launch
    command: ShellCommand

    def rank(self) -> tuple[int, ...]:
        """The candidate with the highest rank is taken as the training command."""
        launch = self.launch
        return bool(launch.program), bool(launch.framework), self.command.called, launch.score


def find_launch(script: Script) -> Launch:
    """The training command of a script.

    Raises:
        InputError: If there is none, or if it is for a framework that is not supported.
    """
    origin = _make_locator(script.text, script.file)
    candidates = []
    for command in script.commands:
        launch = _split_command(command, origin)
        if launch and launch.score:
            candidates.append(_Candidate(launch, command))
    if not candidates:
        # An unsupported framework's command may be in a here-document, which is not parsed.
        refuse_unsupported(re.sub("#.*", "", script.text), origin("", 0))
        raise InputError(
            f"{script.file} is not a JSON or YAML config, and no line of it is a training command "
            f"with flags or a config file. {DRY_RUN}"
        )
    launch, command = max(candidates, key=_Candidate.rank)
    if launch.uses_hydra:
        raise unsupported_error("a Hydra program", origin("", launch.line))
    _add_slurm(launch, command, script.directives, script.file)
    for other, other_command in candidates:
        runs_too = other.program == launch.program and other_command.called == command.called
        if other is not launch and runs_too and other.memory_settings != launch.memory_settings:
            why = f"also runs {launch.program}, with other settings. "
            why += f"Only line {launch.line} was read"
            launch.not_understood.append(NotUnderstood(origin("", other.line), why))
            break
    _add_remarks(launch, command, script, origin)
    last_line = max(word.line for word in command.words)
    for line, ending in script.bad_line_ends.items():
        if launch.line <= line <= last_line and not launch.bad_line_end:
            launch.bad_line_end = Sourced(ending, origin("", line))
    return launch


def _add_remarks(launch: Launch, command: ShellCommand, script: Script, origin: Locator) -> None:
    """Report the places where the script may not do what it seems to do."""
    if not command.called:
        launch.notes.append(
            f"{origin('', launch.line)} is in a function that is never called. It was read."
        )
    for words, *_ in takewhile(lambda before: before is not command, script.commands):
        if (
            words[0].text in ("source", ".")
            and words[1:]
            and not _ENVIRONMENT_SCRIPTS.search(words[1].text)
        ):
            place, name = origin("", words[0].line), words[1].text.replace(UNKNOWN, "")
            launch.notes.append(f"{place} sources {name}, whose variables were not read.")
            break
    if script.unparsed_line:
        why = "has a condition or loop that could not be parsed, so its last values were read"
        launch.not_understood.append(NotUnderstood(origin("", script.unparsed_line), why))
    for word in script.stray_flags:
        if any(word.unmarked() == passed for passed in command.words):
            why = (
                "and the flags after it would not be passed, because a comment, a blank line or a "
                "missing backslash ends the command above. They were read as part of it"
            )
            launch.not_understood.append(NotUnderstood(origin(word.text, word.line), why))
            break
    for name in script.unexported.keys() - launch.environment.keys():
        is_used = re.search(rf"\$\{{?{name}\b", script.text)
        if is_used and launch.launched_by not in ("", "python"):
            continue  # A launcher gets it as a flag.
        place = origin(name, script.unexported[name].line)
        launch.notes.append(f"{place} is not exported, so {launch.program} will not see it.")


def _make_locator(text: str, file: str) -> Locator:
    """Locate a flag on the line where it is written, even if a variable carries it to its command.

    A flag that is written on several lines is located at its command.
    """
    lines_of_flag: dict[str, set[int]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.lstrip().startswith("#"):
            for flag in re.findall(r"--[\w.-]+", line):
                lines_of_flag.setdefault(flag, set()).add(number)

    def origin(key: str, line: int) -> Origin:
        lines = lines_of_flag.get(key, ())
        return Origin("file", key, file, min(lines) if len(lines) == 1 else line)

    return origin


def _split_command(command: ShellCommand, origin: Locator) -> Launch | None:
    """Split `LAUNCHER FLAGS... PROGRAM FLAGS...`. None if the command cannot be one that trains."""
    words = command.words
    names = [PurePosixPath(word.text).name for word in words]
    if names[0] in _NOT_TRAINING:
        return None
    launch = Launch(words[0].line)
    refuse_unsupported(" ".join(word.text for word in words), origin("", launch.line))
    program_index = _find_program(words, names)
    if program_index is None:  # Only config files and flags are acceptable without a program.
        leading = takewhile(lambda word: not is_flag(word.text), words)
        if not all(names_a_file(word.text) for word in leading):
            return None
        argument_words = words
    else:
        launch.program = launch.task = names[program_index].replace(UNKNOWN, "")
        written = words[program_index].text.replace(UNKNOWN, "")
        launch.path = written if written.endswith(".py") else f"{written.replace('.', '/')}.py"
        _read_launcher(launch, words[:program_index], names[:program_index], origin)
        launch.framework = _framework_of_entry_point(words[: program_index + 1])
        argument_words = words[program_index + 1 :]
        if launch.program in COMMAND_NAMES:
            launch.task = names[program_index + 1] if argument_words else ""
            launch.framework = _TOOLS.get((launch.program, launch.task))
            if not launch.framework:
                return None
            argument_words = argument_words[1:]

    variables = [
        word._replace(text=f"{name}={word.text}") for name, word in command.variables.items()
    ]
    launch.environment = _read_assignments(variables, origin)
    use_v1 = launch.environment.get("USE_V1")
    if launch.framework == "llamafactory" and use_v1 and use_v1.value not in ("0", "false"):
        launch.framework = "llamafactory_v1"
    _read_arguments(launch, argument_words, origin)
    return launch


def _read_launcher(launch: Launch, words: list[Word], names: list[str], origin: Locator) -> None:
    """Read the words before the program. Those of `srun` are left to `_add_slurm`."""
    start = len(names) if "srun" in names else 0
    for index, name in enumerate(names):
        if _LAUNCHERS.fullmatch(name):
            start = index
            break
    launch.launched_by = _launched_by(names[start:])
    launch.launcher, _ = read_flags(words[start:], origin)
    launch.registered = "minimoment" in names[start:]
    if launch.registered:
        # Without --dry-run, --gpus is the list of devices for Paddle's launcher.
        for name in (*_RUN_OVERRIDES, "gpus") if "dry_run" in launch.launcher else _RUN_OVERRIDES:
            if name in launch.launcher:
                launch.overrides[name] = launch.launcher.pop(name)
        for name in _RUN_OTHER_OPTIONS:
            launch.launcher.pop(name, None)
        if fit := launch.launcher.pop("fit", None):
            why = "turns on what the run needs to fit, which only its dry run can tell"
            launch.not_understood.append(NotUnderstood(fit.origin, why, only_saves=True))


def _read_assignments(words: list[Word], origin: Locator) -> ArgumentLayer:
    """Read words of the form `name=value` as if they were `--name=value`."""
    flags = [word._replace(text=f"--{word.text}") for word in words]
    layer, _ = read_flags(flags, lambda key, line: origin(key.removeprefix("--"), line))
    return layer


def _read_arguments(launch: Launch, words: list[Word], origin: Locator) -> None:
    launch.arguments, positional = read_flags([word for word in words if word.text != "--"], origin)
    for word in positional:
        text, place = word.text.replace(UNKNOWN, ""), origin("", word.line)
        if re.fullmatch(r"(?s)\+*[A-Za-z][\w./]*=.*", word.text):
            # LLaMA-Factory and Hydra take `key=value` after a config, to override it.
            override = word._replace(text=word.text.lstrip("+"))
            launch.arguments |= _read_assignments([override], origin)
        elif names_a_file(text):
            launch.files.append(Sourced(text, replace(place, doubtful=bool(word.marker))))
        elif UNKNOWN in word.text and not re.fullmatch(r"\$\{?[@*].*", text):
            why = f"passes {text}, which the script does not set, so any flags in it were not read"
            launch.not_understood.append(NotUnderstood(place, why))
    config = launch.arguments.get("config")
    if config and names_a_file(str(config.value)):
        launch.files.append(launch.arguments.pop("config"))
    elif config and not isinstance(config.value, str | bool):
        why = f"is {config.value}, which only a run would tell. Pass that file too"
        launch.not_understood.append(NotUnderstood(config.origin, why))


def _find_program(words: list[Word], names: list[str]) -> int | None:
    """The index of the training script, module or tool. `names` are the words without folders."""
    for index, name in enumerate(names):
        previous = words[index - 1].text if index else ""
        if (
            name.endswith(".py")
            and not is_flag(words[index].text)
            and previous != "--external_plugins"
        ):
            return index
        if name in COMMAND_NAMES and (
            not is_flag(previous) or tuple(names[index : index + 2]) in _TOOLS
        ):
            return index
        if previous in ("-m", "--module") and not _LAUNCHING_MODULES.fullmatch(name):
            return index
    # A program that a variable names, as in `torchrun $SCRIPT --bf16`.
    if _LAUNCHERS.fullmatch(names[0]) or UNKNOWN in words[0].text:
        for index, word in enumerate(words):
            is_value = index and is_flag(words[index - 1].text) and "=" not in words[index - 1].text
            if UNKNOWN in word.text and not is_flag(word.text) and not is_value:
                return index
    return None


def _launched_by(names: list[str]) -> str:
    launchers = [
        name for name in names if _LAUNCHERS.fullmatch(name) or _LAUNCHING_MODULES.fullmatch(name)
    ]
    for launched_by, prefixes in _LAUNCHED_BY.items():
        if any(name.startswith(prefixes) for name in launchers):
            return launched_by
    return ""


def _framework_of_entry_point(words: list[Word]) -> str | None:
    command = " ".join(word.text for word in words)
    for name, framework in FRAMEWORKS.items():
        if framework.entry_points and re.search(framework.entry_points, command):
            return name
    return None


def _add_slurm(launch: Launch, command: ShellCommand, directives: list[Word], file: str) -> None:
    """Add Slurm's allocation to the launcher's options.

    The options of `srun` override the `#SBATCH` lines. Without `srun`, Slurm starts only one task.
    """
    words = [*command.outer, *command.words]
    before = list(takewhile(lambda word: not word.text.endswith((".py", launch.program)), words))
    before = list(takewhile(lambda word: not _LAUNCHERS.fullmatch(word.text), before))
    uses_srun = any(word.text == "srun" for word in before)
    srun_options = (
        [Word(" ".join(word.text for word in before), before[0].line)] if uses_srun else []
    )
    allocation = slurm.read_allocation([*directives, *srun_options], file)
    nodes = allocation.get("slurm_nodes")
    given_keys = launch.launcher.keys() | launch.environment.keys() | launch.arguments.keys()
    if (
        nodes
        and nodes.value > 1
        and not given_keys & _NODE_COUNT_KEYS
        and launch.launched_by != "python"
    ):
        why = f"asks for {nodes.value} nodes, but no flag of the command tells it so"
        launch.notes.append(f"{nodes.origin} {why}. Add --gpus if the count is wrong.")
    if not uses_srun:
        allocation.pop("slurm_tasks", None)
    launch.launcher = allocation | launch.launcher
