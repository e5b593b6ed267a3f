"""The training command of a script: its launcher, its program, its flags and the files it names."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import PurePosixPath

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.arguments import Layer
from minimoment.tools.runconfig.frameworks import FRAMEWORKS, KNOWN, can_change_memory
from minimoment.tools.runconfig.origins import NotUnderstood, Origin, Sourced
from minimoment.tools.runconfig.parse import slurm
from minimoment.tools.runconfig.parse.flags import is_flag, names_a_file, read_flags
from minimoment.tools.runconfig.parse.grammar import UNKNOWN
from minimoment.tools.runconfig.parse.shell import ShellCommand, ShellScript
from minimoment.tools.runconfig.parse.words import Word
from minimoment.tools.runconfig.unread import refusal, refuse_unread

_LAUNCHERS = re.compile(r"torchrun|deepspeed|accelerate|python[\d.]*|minimoment")
_LAUNCHING_MODULES = re.compile(r"(torch|paddle)\.distributed\.\w+|accelerate\.\S+|minimoment")
#: How each launcher begins, as a command or a module. The last is what any of them can follow.
_LAUNCHED_BY = {
    "torchrun": ("torchrun", "torch.distributed"),
    "deepspeed": ("deepspeed",),
    "accelerate": ("accelerate",),
    "paddle": ("paddle.distributed",),
    "python": ("python",),
}
#: Each framework's own command with a subcommand that trains.
_TOOLS = {
    (tool, subcommand): framework.name
    for framework in FRAMEWORKS.values()
    for tool, subcommands in framework.commands.items()
    for subcommand in subcommands
}
_TOOL_NAMES = {tool for tool, _ in _TOOLS}
_NOT_TRAINING = ("echo", "printf", "pip", "pip3", "cat", "cp", "mv", "rm", "source", "[", "[[")
_COUNT_NODES = {"nnodes", "NNODES", "num_nodes", "num_machines", "num_processes", "config_file"}
#: The options of `minimoment run`.
_OVERRIDES, _WATCHING = ("optim", "optim_args", "dtype"), ("watch", "every")
_SETS_PATHS = re.compile(r"activate|conda|bashrc|profile|set_?env|setvars")
_WATCHED = [name for name in KNOWN if name.isupper()]

#: The origin of a key that reaches a command on some line.
Locator = Callable[[str, int], Origin]


@dataclass
class Launch:
    """One command.

    Attributes:
        program: The training script or tool. Empty for files and flags with no command.
        task: The tool's subcommand, or else the name of the script.
        launched_by: What starts the program, such as "torchrun". Empty for a tool on its own.
        launcher: The flags that come before the program, and what Slurm gives it.
        overrides: The options of `minimoment run`, which win over all that the program is given.
        environment: The variables that it gets and that a framework reads.
        files: The configs that it names.
    """

    line: int
    program: str = ""
    task: str = ""
    launched_by: str = ""
    framework: str | None = None
    launcher: Layer = field(default_factory=dict)
    overrides: Layer = field(default_factory=dict)
    environment: Layer = field(default_factory=dict)
    arguments: Layer = field(default_factory=dict)
    files: list[Sourced] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_understood: list[NotUnderstood] = field(default_factory=list)

    @property
    def weight(self) -> int:
        """How much it says about training."""
        configs = len(self.files) + ("config_file" in self.launcher)
        known = sum(name in KNOWN for name in self.arguments | self.overrides)
        return known + 2 * configs + self.uses_hydra

    @property
    def uses_hydra(self) -> bool:
        keys = [entry.origin.key for entry in self.arguments.values()]
        told = any(re.match(r"--config-(name|path)|\w+[./]", key) for key in keys)
        only_overrides = keys and not self.files and not any(map(is_flag, keys))
        return bool((self.program and only_overrides) or told) and not self.framework

    @property
    def sizes(self) -> tuple[object, ...]:
        """All in it that can change memory."""
        written = self.launcher | self.environment | self.arguments | self.overrides
        given = {name: entry.value for name, entry in written.items() if can_change_memory(name)}
        return self.task, given, [reference.value for reference in self.files]


def read_launch(text: str, file: str) -> Launch:
    directives = slurm.directives(text)
    given = slurm.variables(slurm.read_allocation(directives, file))
    script, origin = ShellScript(text, file, _WATCHED, given), _locator(text, file)
    found = []
    for command in script.commands:
        if (launch := _launch(command, origin)) and launch.weight:
            found.append((launch, command))
    if not found:  # The command may lie in a here-document.
        refuse_unread(re.sub("#.*", "", text), origin("", 0))
        raise InputError(
            f"{file} is not a JSON or YAML config, and no line of it is a training command with "
            "flags or a config file."
        )
    launch, command = max(found, key=_preference)
    if launch.uses_hydra:
        raise refusal("a Hydra program", origin("", launch.line))
    _add_slurm(launch, command, directives, file)
    others = [
        other
        for other, its in found
        if other is not launch and other.program == launch.program and its.called == command.called
    ]
    if differing := [other for other in others if other.sizes != launch.sizes]:
        why = f"also runs {launch.program}, with other settings. Only line {launch.line} was read"
        launch.not_understood.append(NotUnderstood(origin("", differing[0].line), why))
    _add_remarks(launch, command, script, origin)
    return launch


def _add_remarks(
    launch: Launch, command: ShellCommand, script: ShellScript, origin: Locator
) -> None:
    """Where the script may not do what it seems to."""
    if not command.called:
        launch.notes.append(
            f"{origin('', launch.line)} is in a function that is never called. It was read."
        )
    for words, *_ in takewhile(lambda before: before is not command, script.commands):
        if words[0].text in ("source", ".") and words[1:] and not _SETS_PATHS.search(words[1].text):
            place, name = origin("", words[0].line), words[1].text.replace(UNKNOWN, "")
            launch.notes.append(f"{place} sources {name}, whose variables were not read.")
            break
    if script.unparsed:
        why = "has a condition or loop that could not be parsed, so its last values were read"
        launch.not_understood.append(NotUnderstood(origin("", script.unparsed), why))
    for word in script.strays:
        if any(word.unmarked() == passed for passed in command.words):
            why = (
                "and the flags after it would not be passed, because a comment, a blank line or a "
                "missing backslash ends the command above. They were read as part of it"
            )
            launch.not_understood.append(NotUnderstood(origin(word.text, word.line), why))
            break
    for name in script.unexported.keys() - launch.environment.keys():
        place = origin(name, script.unexported[name].line)
        launch.notes.append(f"{place} is not exported, so {launch.program} will not see it.")


def _preference(found: tuple[Launch, ShellCommand]) -> tuple[int, ...]:
    launch, command = found
    return bool(launch.program), bool(launch.framework), command.called, launch.weight


def _locator(text: str, file: str) -> Locator:
    """A flag that reaches its command through a variable is placed where it was written."""
    lines: dict[str, set[int]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        for flag in () if line.lstrip().startswith("#") else re.findall(r"--[\w.-]+", line):
            lines.setdefault(flag, set()).add(number)

    def origin(key: str, line: int) -> Origin:
        written = lines.get(key, ())
        return Origin("file", key, file, min(written) if len(written) == 1 else line)

    return origin


def _launch(command: ShellCommand, origin: Locator) -> Launch | None:
    words = command.words
    names = [PurePosixPath(word.text).name for word in words]
    if names[0] in _NOT_TRAINING:
        return None
    launch = Launch(words[0].line)
    refuse_unread(" ".join(word.text for word in words), origin("", launch.line))
    at = _program(words, names)
    if at is None:
        leading = takewhile(lambda word: not is_flag(word.text), words)
        if not all(names_a_file(word.text) for word in leading):
            return None
    else:
        starts = (at for at, name in enumerate(names[:at]) if _LAUNCHERS.fullmatch(name))
        start = next(starts, at if "srun" in names[:at] else 0)
        launch.program = launch.task = names[at].replace(UNKNOWN, "")
        launch.launcher = read_flags(words[start:at], origin)[0]
        if "minimoment" in names[start:at]:
            launch.overrides = {
                n: launch.launcher.pop(n) for n in _OVERRIDES if n in launch.launcher
            }
            launch.launcher = {n: e for n, e in launch.launcher.items() if n not in _WATCHING}
        launch.launched_by = _launched_by(names[start:at])
        launch.framework = _framework(" ".join(word.text for word in words[: at + 1]))
        if launch.program in _TOOL_NAMES:
            at += 1
            launch.task = "".join(names[at : at + 1])
            launch.framework = _TOOLS.get((launch.program, launch.task))
            if not launch.framework:
                return None
        words = words[at + 1 :]
    assignments = [
        word._replace(text=f"--{name}={word.text}") for name, word in command.variables.items()
    ]
    launch.environment = read_flags(assignments, lambda key, line: origin(key[2:], line))[0]
    if launch.framework == "llamafactory" and "USE_V1" in launch.environment:
        on = launch.environment["USE_V1"].value not in ("0", "false")
        launch.framework = "llamafactory_v1" if on else launch.framework
    _read_arguments(launch, words, origin)
    return launch


def _read_arguments(launch: Launch, words: list[Word], origin: Locator) -> None:
    launch.arguments, rest = read_flags([word for word in words if word.text != "--"], origin)
    for word in rest:
        text, place = word.text.replace(UNKNOWN, ""), origin("", word.line)
        if re.fullmatch(r"(?s)\+*[A-Za-z][\w./]*=.*", word.text):  # As LLaMA-Factory's overrides
            flag = word._replace(text=f"--{word.text.lstrip('+')}")
            launch.arguments |= read_flags([flag], lambda key, line: origin(key[2:], line))[0]
        elif names_a_file(text):
            launch.files.append(Sourced(text, replace(place, doubtful=bool(word.doubt))))
        elif UNKNOWN in word.text and not re.fullmatch(r"\$\{?[@*].*", text):
            why = f"passes {text}, which the script does not set, so any flags in it were not read"
            launch.not_understood.append(NotUnderstood(place, why))
    config = launch.arguments.get("config")
    if config and names_a_file(str(config.value)):
        launch.files.append(launch.arguments.pop("config"))
    elif config and not isinstance(config.value, str | bool):
        why = f"is {config.value}, which only a run would tell. Pass that file too"
        launch.not_understood.append(NotUnderstood(config.origin, why))


def _program(words: list[Word], names: list[str]) -> int | None:
    """The place of the word that names what trains."""
    for at, name in enumerate(names):
        before = words[at - 1].text if at else ""
        if name.endswith(".py") and not is_flag(words[at].text) and before != "--external_plugins":
            return at
        if name in _TOOL_NAMES and (not is_flag(before) or tuple(names[at : at + 2]) in _TOOLS):
            return at
        if before in ("-m", "--module") and not _LAUNCHING_MODULES.fullmatch(name):
            return at
    # A program that a variable names, as in `torchrun $SCRIPT --bf16`.
    if _LAUNCHERS.fullmatch(names[0]) or UNKNOWN in words[0].text:
        for at, word in enumerate(words):
            is_value = at and is_flag(words[at - 1].text) and "=" not in words[at - 1].text
            if UNKNOWN in word.text and not is_flag(word.text) and not is_value:
                return at
    return None


def _launched_by(names: list[str]) -> str:
    names = [n for n in names if _LAUNCHERS.fullmatch(n) or _LAUNCHING_MODULES.fullmatch(n)]
    starts = _LAUNCHED_BY.items()
    return next((by for by, start in starts if any(n.startswith(start) for n in names)), "")


def _framework(command: str) -> str | None:
    for name, framework in FRAMEWORKS.items():
        if framework.entry_points and re.search(framework.entry_points, command):
            return name
    return None


def _add_slurm(launch: Launch, command: ShellCommand, directives: list[Word], file: str) -> None:
    """Only `srun` starts the tasks that were asked for, and its own options come first."""
    words = [*command.outer, *command.words]
    before = list(takewhile(lambda word: not word.text.endswith((".py", launch.program)), words))
    before = list(takewhile(lambda word: not _LAUNCHERS.fullmatch(word.text), before))
    steps = any(word.text == "srun" for word in before)
    own = [Word(" ".join(word.text for word in before), before[0].line)] if steps else []
    allocation = slurm.read_allocation([*directives, *own], file)
    nodes = allocation.get("slurm_nodes")
    counted = launch.launcher.keys() | launch.environment.keys() | launch.arguments.keys()
    if nodes and nodes.value > 1 and not counted & _COUNT_NODES and launch.launched_by != "python":
        why = f"asks for {nodes.value} nodes, but no flag of the command tells it so"
        launch.notes.append(f"{nodes.origin} {why}. Add --gpus if the count is wrong.")
    if not steps:
        allocation.pop("slurm_tasks", None)
    launch.launcher = allocation | launch.launcher
