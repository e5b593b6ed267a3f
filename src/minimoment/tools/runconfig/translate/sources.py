"""A set-up's files: what each one is, by its content, and the files that it leads to."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.arguments import Layer, Unknown
from minimoment.tools.runconfig.frameworks import FRAMEWORKS, KNOWN, SECTIONS
from minimoment.tools.runconfig.origins import NotUnderstood, Origin, Sourced, brief
from minimoment.tools.runconfig.parse.documents import (
    Document,
    parse_json,
    parse_yaml,
    read_section,
    syntax_of,
)
from minimoment.tools.runconfig.parse.flags import check_names
from minimoment.tools.runconfig.parse.launch import Launch, read_launch
from minimoment.tools.runconfig.read import decode, locate, read_file, read_stdin
from minimoment.tools.runconfig.translate.launcher import PASSED_ON, accelerate_layer
from minimoment.tools.runconfig.translate.recognition import by_sure_signs, kind_of, recognise

#: What stands for the file of a command that was given in quotes.
COMMAND_LINE = "the command line"
_COMMANDS = "|".join(name for framework in FRAMEWORKS.values() for name in framework.commands)
_A_COMMAND = re.compile(
    rf"\s--?\w|^(\w+=\S*\s+)*\S*({_COMMANDS}|python[\d.]*|torchrun|accelerate|deepspeed) "
)


@dataclass
class Sources:
    """Everything that was written, before any default is applied.

    Attributes:
        program, task, launched_by: Those of the command, as `Launch` has them.
        complete: Whether a file or script gave the run's arguments, so that one which is missing
            has its default. Lone flags say nothing about the arguments that they leave out.
        launcher: Accelerate's config and the launcher's flags, with their sections flattened.
        overrides: The options of `minimoment run`. Only flags typed for `plan` win over them.
        deepspeed: A JSON that was passed as a file, which stands for any path to one.
        documents: The JSON and YAML files, by name.
        missing: The configs that a script names and that were not found.
    """

    files: dict[str, str] = field(default_factory=dict)
    framework: str | None = None
    program: str = ""
    task: str = ""
    launched_by: str = ""
    complete: bool = False
    arguments: list[Layer] = field(default_factory=list)
    launcher: list[Layer] = field(default_factory=list)
    overrides: Layer = field(default_factory=dict)
    deepspeed: Document | None = None
    documents: dict[str, Document] = field(default_factory=dict)
    missing: list[Sourced] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_understood: list[NotUnderstood] = field(default_factory=list)
    #: Whether `--framework` or a command named the framework, so that no keys need to.
    told: bool = False

    def with_layer(self, flags: Layer) -> "Sources":
        framework = self.framework or by_sure_signs(flags)
        return replace(self, framework=framework, arguments=[*self.arguments, _flattened(flags)])


def read_sources(files: Sequence[str | Path], framework: str | None = None) -> Sources:
    sources = Sources(framework=framework, told=bool(framework))
    for file in map(str, files):
        if file == "-":
            _add_text(sources, read_stdin(), "stdin")
        elif _A_COMMAND.search(file) and not os.path.exists(file.replace("\0", "")):
            text = decode(file.encode(errors="replace"), COMMAND_LINE)
            _add_script(sources, text, COMMAND_LINE, depth=0)
        else:
            _add_text(sources, read_file(file), file)
    for reference in sources.missing:
        written = str(reference.value)
        lost = f"names {brief(written)}, which was not found"
        given = (name for layer in sources.arguments for name in layer if not name.isupper())
        if sources.files.keys() <= {reference.origin.file} and not any(given):
            raise InputError(f"{reference.origin} {lost}. Pass it as a file.")
        if not any(Path(file).name == Path(written).name for file in sources.files):
            why = f"{lost}, so its settings are missing. Pass it as a file"
            sources.not_understood.append(NotUnderstood(reference.origin, why))
            sources.complete = False
    configured = sources.missing or "accelerate" in sources.files.values()
    if sources.launched_by == "accelerate" and not configured:
        sources.notes.append(
            "accelerate launch has no --config_file, so it takes what `accelerate config` saved on "
            "that machine. Pass that YAML too, if there is one."
        )
    return sources


def _add_text(sources: Sources, text: str, file: str, depth: int = 0) -> None:
    if file in sources.files:
        return
    syntax = syntax_of(text, file)
    if syntax == "script":
        _add_script(sources, text, file, depth)
        return
    document = sources.documents[file] = (parse_json if syntax == "json" else parse_yaml)(
        text, file
    )
    sources.notes += document.notes
    kind = kind_of(document)
    if kind == "accelerate":
        sources.launcher.append(accelerate_layer(document))
    elif kind == "deepspeed":
        if sources.deepspeed:
            raise InputError(
                f"{sources.deepspeed.file} and {file} are both DeepSpeed configs, and a run has "
                "one. Pass one at a time."
            )
        sources.deepspeed = document
    elif kind == "model":
        sources.arguments.append({"model": Sourced(file, document.origin())})
    else:
        _add_arguments(sources, document.entries(), file, syntax)
    sources.files[file] = kind if kind != "arguments" else sources.framework or "trainer"


def _add_arguments(sources: Sources, layer: Layer, file: str, syntax: str) -> None:
    if not sources.told:
        _settle_framework(sources, recognise(layer, file, syntax))
    if _passes_on(sources.framework):
        sources.launcher.append({name: layer.pop(name) for name in PASSED_ON & layer.keys()})
    sources.complete = True
    sources.arguments.append(_flattened(layer, sources.documents.get(file)))


def _passes_on(framework: str | None) -> bool:
    return framework is not None and FRAMEWORKS[framework].passes_on


def _settle_framework(sources: Sources, framework: str | None) -> None:
    if framework and sources.framework not in (None, framework):
        raise InputError(
            f"The files belong to two frameworks, {sources.framework} and {framework}. Pass one "
            "run at a time, or add --framework."
        )
    sources.framework = framework or sources.framework


def _flattened(layer: Layer, document: Document | None = None) -> Layer:
    """A layer with the keys of its sections one by one, and its environment's variables."""
    flat: Layer = {}
    for name, entry in layer.items():
        if name not in SECTIONS and name.lower() != "env":
            flat[name] = entry
            continue
        if isinstance(entry.value, dict) and document:
            inner = document.entries(name)
        elif isinstance(entry.value, dict) or str(entry.value).lstrip().startswith("{"):
            inner = (read_section(entry) or Document("")).entries()
        else:
            flat |= {} if entry.value is None else {name: entry}
            continue
        if name in SECTIONS:
            flat |= {f"{name}.{key}": each for key, each in inner.items()}
        else:
            flat |= {key: each for key, each in inner.items() if key.isupper() and key in KNOWN}
    return flat


def _add_script(sources: Sources, text: str, file: str, depth: int) -> None:
    launch = read_launch(text, file)
    sources.files[file] = "script"
    sources.notes += launch.notes
    sources.not_understood += launch.not_understood
    if launch.framework and not sources.told:
        _settle_framework(sources, launch.framework)
        sources.told = True
    for reference in _references(launch):
        found = locate(reference) if isinstance(reference.value, str | Unknown) else None
        if found and depth < 2:
            _add_text(sources, read_file(found), found, depth + 1)
        elif launch.program:
            sources.missing.append(reference)
        else:
            raise InputError(f"{reference.value} does not exist. Check the path.")
        if reference.origin.doubtful and not reference.origin.key.endswith("config_file"):
            why = f"names {brief(reference.value)} under a condition that only a run would decide"
            sources.not_understood.append(NotUnderstood(reference.origin, why))
    if launch.program:
        sources.program, sources.task = launch.program, launch.task
        sources.launched_by = launch.launched_by
        sources.launcher.append(launch.launcher)
        _add_arguments(sources, launch.arguments, file, "script")
        sources.arguments.append(launch.environment)
        sources.overrides = launch.overrides
        return
    # Files and flags in one pair of quotes, or flags alone in a file.
    if not os.path.exists(file):
        launch.arguments = {
            name: Sourced(entry.value, Origin("flag", entry.origin.key))
            for name, entry in launch.arguments.items()
        }
        check_names(launch.arguments)
        del sources.files[file]
    sources.framework = sources.framework or by_sure_signs(launch.arguments)
    sources.arguments.append(_flattened(launch.arguments))


def _references(launch: Launch) -> list[Sourced]:
    """The configs that a command names, with Accelerate's."""
    passed_on = launch.arguments if _passes_on(launch.framework) else {}
    options = launch.launcher if launch.launched_by == "accelerate" else passed_on
    return [*launch.files, *filter(None, [options.get("config_file")])]
