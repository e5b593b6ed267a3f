"""The training command of a script: its launcher, its program, its flags and the files it names."""

import re
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import PurePosixPath

from minimoment.core.errors import InputError
from minimoment.runconfig import values
from minimoment.runconfig.arguments import Arguments, Layer, Unknown
from minimoment.runconfig.frameworks import FRAMEWORKS, KNOWN
from minimoment.runconfig.origins import Origin, Sourced
from minimoment.runconfig.parse.flags import is_flag, names_a_file, read_flags
from minimoment.runconfig.parse.shell import UNKNOWN, ShellCommand, ShellScript, Word

_LAUNCHERS = re.compile(r"torchrun|deepspeed|accelerate|python[\d.]*|minimoment")
_TOOLS = {name: framework for framework in FRAMEWORKS.values() for name in framework.commands}
_NOT_TRAINING = ("echo", "printf", "pip", "pip3", "cat", "cp", "mv", "rm", "source", "[", "[[")
_LAUNCHING_MODULES = re.compile(r"(torch|paddle)\.distributed\.\w+|accelerate\.\S+|minimoment")


@dataclass
class Launch:
    """One command.

    Attributes:
        program: The training script or tool. Empty for files and flags with no command.
        launcher: The flags that come before it.
        files: The configs that it names.
    """

    line: int
    program: str = ""
    framework: str | None = None
    accelerate: bool = False
    launcher: Layer = field(default_factory=dict)
    arguments: Layer = field(default_factory=dict)
    files: list[Sourced] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def weight(self) -> int:
        """How much it says about training."""
        configs = len(self.files) + ("config_file" in self.launcher)
        return sum(name in KNOWN for name in self.arguments) + 2 * configs


def read_launch(text: str, file: str) -> Launch:
    script = ShellScript(text, file)
    found = [
        (launch, command)
        for outer in script.commands
        for command in _inside(outer, file)
        if (launch := _launch(command, file)) and launch.weight
    ]
    if not found:
        raise InputError(
            f"{file} is not a JSON or YAML config, and no line of it is a training command with "
            "flags or a config file."
        )
    launch, command = max(found, key=lambda pair: (bool(pair[0].program), pair[0].weight))
    launch.notes += script.notes
    if sum(other.program == launch.program for other, _ in found) > 1:
        launch.notes.append(
            f"{file} runs {launch.program} more than once. Line {launch.line} was read."
        )
    if gpus := _gpus(launch, command, file):
        launch.launcher["num_processes"] = gpus
    return launch


def _inside(command: ShellCommand, file: str) -> list[ShellCommand]:
    """The commands of `bash -c "..."` or `eval "..."`, or else the command itself."""
    texts = [word.text for word in command.words]
    if texts[-3:-1] not in (["bash", "-c"], ["sh", "-c"]) and texts[:-1] != ["eval"]:
        return [command]
    line = command.words[-1].line
    return [
        ShellCommand([Word(word.text, line) for word in words], command.variables | variables)
        for words, variables in ShellScript(texts[-1].replace(UNKNOWN, ""), file).commands
    ]


def _launch(command: ShellCommand, file: str) -> Launch | None:
    def origin(key: str, line: int) -> Origin:
        return Origin("file", key, file, line)

    words = command.words
    names = [PurePosixPath(word.text).name for word in words]
    if names[0] in _NOT_TRAINING:
        return None
    launch = Launch(words[0].line)
    start = next((at for at, name in enumerate(names) if _LAUNCHERS.fullmatch(name)), 0)
    at = _program(words, names)
    if at is None:
        leading = takewhile(lambda word: not is_flag(word.text), words)
        if not all(names_a_file(word.text) for word in leading):
            return None
    else:
        launch.program = names[at].replace(UNKNOWN, "")
        launch.accelerate = any(name.startswith("accelerate") for name in names[:at])
        launch.launcher = read_flags(words[start:at], origin)[0]
        launch.framework = _framework(" ".join(word.text for word in words[: at + 1]))
        if launch.program in _TOOLS:
            tool = _TOOLS[launch.program]
            launch.framework, subcommands = tool.name, tool.commands[launch.program]
            at += 1
            if at == len(words) or words[at].text not in subcommands:
                return None
        words = words[at + 1 :]
    launch.arguments, rest = read_flags(words, origin)
    for word in rest:
        text = word.text.replace(UNKNOWN, "")
        if found := re.fullmatch(r"(\w+)=(.*)", word.text):  # LLaMA-Factory's overrides
            override = read_flags([Word(f"--{word.text}", word.line)], origin)[0]
            for name, entry in override.items():
                launch.arguments[name] = Sourced(entry.value, origin(found[1], word.line))
        elif names_a_file(text):
            launch.files.append(Sourced(text, origin("", word.line)))
        elif UNKNOWN in word.text and not re.fullmatch(r"\$\{?[@*].*", text):
            launch.notes.append(
                f"{file}, line {word.line}: the script does not set {text}, so any flags in it "
                "were not read."
            )
    config = launch.arguments.get("config")
    if config and isinstance(config.value, str) and names_a_file(config.value):
        launch.files.append(config)
    return launch


def _program(words: list[Word], names: list[str]) -> int | None:
    """The place of the word that names what trains."""
    for at, name in enumerate(names):
        before = words[at - 1].text if at else ""
        if name.endswith(".py") and not is_flag(words[at].text) and before != "--external_plugins":
            return at
        if name in _TOOLS and not is_flag(before):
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


def _framework(command: str) -> str | None:
    for name, framework in FRAMEWORKS.items():
        if framework.entry_points and re.search(framework.entry_points, command):
            return name
    return None


def _gpus(launch: Launch, command: ShellCommand, file: str) -> Sourced | None:
    """The number of processes on all nodes, as the launcher or its variables give it."""
    variables = {
        name.lower(): Sourced(
            Unknown(word.text.replace(UNKNOWN, "")) if UNKNOWN in word.text else word.text,
            Origin("file", name, file, word.line),
        )
        for name, word in command.variables.items()
    }
    if "num_processes" in launch.launcher:
        return None
    given = Arguments([variables, launch.launcher])
    # A plain `python train.py` is one process, however many GPUs it can see.
    spreads = launch.launcher or FRAMEWORKS[launch.framework or "trainer"].launches_itself
    spreads = spreads or any(word.text in ("deepspeed", "torchrun") for word in command.words)
    each = given.choose(
        nproc_per_node=_count,
        num_gpus=_count,
        include=_listed,
        gpus=_listed,
        devices=_listed,
        cuda_visible_devices=_listed if spreads and not launch.accelerate else lambda _: ...,
    )
    nodes = given.find(lambda value: _count(str(value).split(":")[-1]), "nnodes", "num_nodes")
    if unknown := next(iter(given.unknown.values()), None):
        if each is None:
            return unknown
        launch.notes.append(
            f"{unknown.origin} is {unknown.value.text}, which only a run would tell, so the count "
            "of GPUs may be wrong. Pass --gpus."
        )
    return each and Sourced(each.value * (nodes.value if nodes else 1), each.origin)


def _count(value: object) -> object:
    return ... if value in ("auto", "gpu", "cpu", "xpu", "-1") else values.whole(1)(value)


def _listed(value: object) -> object:
    """The devices in "0,1", or in DeepSpeed's "host:0,1@other:0,1"."""
    hosts = str(value).split("@")
    return sum(len(re.findall(r"[^,\s]+", host.split(":")[-1])) for host in hosts) or ...
