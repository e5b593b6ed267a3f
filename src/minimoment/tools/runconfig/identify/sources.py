"""The entry point of stage 3: sorts the parsed files into `Sources`, and follows their links."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from minimoment.core.errors import InputError
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import ArgumentLayer, Arguments, Unknown
from minimoment.tools.runconfig.frameworks import (
    ENVIRONMENT_VARIABLES,
    FRAMEWORKS,
    SECTIONS,
)
from minimoment.tools.runconfig.identify.flags import check_names
from minimoment.tools.runconfig.identify.launch import Launch, find_launch
from minimoment.tools.runconfig.identify.launcher import FORWARDED_OPTIONS, accelerate_layer
from minimoment.tools.runconfig.identify.recognition import (
    framework_of_file,
    framework_of_flags,
    kind_of,
)
from minimoment.tools.runconfig.origins import NotUnderstood, Origin, Sourced, short_repr
from minimoment.tools.runconfig.parse.documents import (
    Document,
    read_section,
)
from minimoment.tools.runconfig.parse.inputs import parse_input
from minimoment.tools.runconfig.parse.program import Program, parse_program
from minimoment.tools.runconfig.parse.shell import Script
from minimoment.tools.runconfig.read import COMMAND_LINE, locate, read_file, read_input

#: How many scripts deep the files that scripts name are followed.
_MAX_SCRIPT_DEPTH = 2


@dataclass
class Sources:
    """Everything that the user wrote, sorted by kind, before any default is applied.

    Attributes:
        files: The kind of each file, by its name: "script", "deepspeed", "accelerate", "model",
            or the name of a framework.
        program, task, launched_by, registered, bad_line_end: As in `Launch`, for the training
            command.
        code: What the user's own Python script spells out, if it was found.
        complete: Whether a file or script gave the run's arguments, so that a missing one has its
            default. Flags alone say nothing about the arguments that they leave out.
        arguments: One layer for each file or set of flags, lowest priority first.
        launcher: Accelerate's config and the launcher's flags, with their sections flattened.
        overrides: The options of a `minimoment run` in the command. They override the files, and
            only the flags given to `plan` or `doctor` itself override them.
        deepspeed: A DeepSpeed JSON that was passed directly. It replaces any that a file names.
        documents: The JSON and YAML files, by name.
        missing: The configs that a script names and that were not found.
    """

    files: dict[str, str] = field(default_factory=dict)
    framework: str | None = None
    program: str = ""
    task: str = ""
    launched_by: str = ""
    registered: bool = False
    bad_line_end: Sourced | None = None
    code: Program | None = None
    complete: bool = False
    arguments: list[ArgumentLayer] = field(default_factory=list)
    launcher: list[ArgumentLayer] = field(default_factory=list)
    overrides: ArgumentLayer = field(default_factory=dict)
    deepspeed: Document | None = None
    documents: dict[str, Document] = field(default_factory=dict)
    missing: list[Sourced] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_understood: list[NotUnderstood] = field(default_factory=list)
    #: Whether `--framework` or a command named the framework, so that keys need not identify it.
    framework_is_explicit: bool = False

    def with_layer(self, flags: ArgumentLayer) -> "Sources":
        """A copy that has `flags` as its highest layer."""
        framework = self.framework or framework_of_flags(flags)
        return replace(self, framework=framework, arguments=[*self.arguments, _flattened(flags)])


def identify_sources(inputs: Sequence[Document | Script], typed_flags: ArgumentLayer) -> Sources:
    """Sort the parsed files in order, so that a later one overrides, with the flags on top."""
    framework = Arguments([typed_flags]).value(values.one_of(FRAMEWORKS), "framework")
    sources = Sources()
    if framework:
        sources.framework, sources.framework_is_explicit = framework.name, True
    for parsed in inputs:
        _add_input(sources, parsed, depth=0)
    _report_missing_files(sources)
    has_accelerate_config = sources.missing or "accelerate" in sources.files.values()
    if sources.launched_by == "accelerate" and not has_accelerate_config:
        sources.notes.append(
            "accelerate launch has no --config_file, so it takes what `accelerate config` saved on "
            "that machine. Pass that YAML too, if there is one."
        )
    return sources.with_layer(typed_flags)


def _report_missing_files(sources: Sources) -> None:
    """A config that is not found is an error if nothing else describes the run, else a remark."""
    has_arguments = any(not name.isupper() for layer in sources.arguments for name in layer)
    for reference in sources.missing:
        path = str(reference.value)
        problem = f"names {short_repr(path)}, which was not found"
        if sources.files.keys() <= {reference.origin.file} and not has_arguments:
            raise InputError(f"{reference.origin} {problem}. Pass it as a file.")
        passed_directly = any(Path(file).name == Path(path).name for file in sources.files)
        if not passed_directly:
            why = f"{problem}, so its settings are missing. Pass it as a file"
            sources.not_understood.append(NotUnderstood(reference.origin, why))
            sources.complete = False


def _add_input(sources: Sources, parsed: Document | Script, depth: int) -> None:
    if parsed.file in sources.files and parsed.file != COMMAND_LINE:
        return
    if isinstance(parsed, Script):
        _add_script(sources, parsed, depth)
    else:
        _add_document(sources, parsed)


def _add_document(sources: Sources, document: Document) -> None:
    file = document.file
    sources.documents[file] = document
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
        _add_arguments(sources, document.entries(), file, document.syntax)
    sources.files[file] = (sources.framework or "trainer") if kind == "arguments" else kind


def _add_arguments(sources: Sources, layer: ArgumentLayer, file: str, syntax: str) -> None:
    """Add a file's or a command's arguments as a layer, and identify their framework."""
    if not sources.framework_is_explicit:
        _set_framework(sources, framework_of_file(layer, file, syntax))
    if _forwards_launcher_options(sources.framework):
        sources.launcher.append(
            {name: layer.pop(name) for name in FORWARDED_OPTIONS & layer.keys()}
        )
    sources.complete = True
    sources.arguments.append(_flattened(layer, sources.documents.get(file)))


def _forwards_launcher_options(framework: str | None) -> bool:
    return framework is not None and FRAMEWORKS[framework].forwards_launcher_options


def _set_framework(sources: Sources, framework: str | None) -> None:
    if framework and sources.framework not in (None, framework):
        raise InputError(
            f"The files belong to two frameworks, {sources.framework} and {framework}. Pass one "
            "run at a time, or add --framework."
        )
    sources.framework = framework or sources.framework


def _flattened(layer: ArgumentLayer, document: Document | None = None) -> ArgumentLayer:
    """Replace each section by its keys, as "section.key", and an `env` section by its variables."""
    flat: ArgumentLayer = {}
    for name, entry in layer.items():
        if name not in SECTIONS and name.lower() != "env":
            flat[name] = entry
            continue
        if isinstance(entry.value, dict) and document:
            section = document.entries(name)
        elif isinstance(entry.value, dict) or str(entry.value).lstrip().startswith("{"):
            section = (read_section(entry) or Document("")).entries()
        else:
            if entry.value is not None:
                flat[name] = entry
            continue
        for key, inner_entry in section.items():
            if name in SECTIONS:
                flat[f"{name}.{key}"] = inner_entry
            elif key in ENVIRONMENT_VARIABLES:
                flat[key] = inner_entry
    return flat


def _add_script(sources: Sources, script: Script, depth: int) -> None:
    launch = find_launch(script)
    sources.files[script.file] = "script"
    sources.notes += launch.notes
    sources.not_understood += launch.not_understood
    if launch.framework and not sources.framework_is_explicit:
        _set_framework(sources, launch.framework)
        sources.framework_is_explicit = True
    _add_named_configs(sources, launch, depth)
    if not launch.program:
        _add_flags_without_command(sources, launch.arguments, script.file)
        return
    sources.program = launch.program
    sources.task = launch.task
    sources.launched_by = launch.launched_by
    sources.registered = launch.registered
    sources.bad_line_end = launch.bad_line_end
    sources.launcher.append(launch.launcher)
    _add_arguments(sources, launch.arguments, script.file, "script")
    sources.arguments.append(launch.environment)
    sources.overrides = launch.overrides
    if not launch.framework and sources.framework in (None, "trainer", "trl"):
        _add_code(sources, Sourced(launch.path, Origin("file", file=script.file, line=launch.line)))


def _add_code(sources: Sources, reference: Sourced) -> None:
    """Look into the user's own Python script, if it is on this machine."""
    if not (file := locate(reference)):
        return
    try:
        sources.code = parse_program(read_file(file), file)
    except InputError as error:
        why = f"runs a script whose code was not checked. {str(error).rstrip('.')}"
        sources.not_understood.append(NotUnderstood(reference.origin, why))
        return
    if sources.code.package_of("ModelConfig") == "trl":  # It has the flags of TRL's own scripts.
        sources.framework = sources.framework or "trl"


def _add_named_configs(sources: Sources, launch: Launch, depth: int) -> None:
    """Read, parse and add each config that the training command names."""
    for reference in _named_configs(launch):
        file = locate(reference) if isinstance(reference.value, str | Unknown) else None
        if file and depth < _MAX_SCRIPT_DEPTH:
            parsed = parse_input(read_input(file), ENVIRONMENT_VARIABLES)
            _add_input(sources, parsed, depth + 1)
        elif launch.program:
            sources.missing.append(reference)
        else:
            raise InputError(f"{reference.value} does not exist. Check the path.")
        if reference.origin.doubtful and not reference.origin.key.endswith("config_file"):
            path = short_repr(reference.value)
            why = f"names {path} under a condition that only a run would decide"
            sources.not_understood.append(NotUnderstood(reference.origin, why))


def _add_flags_without_command(sources: Sources, flags: ArgumentLayer, file: str) -> None:
    """Add a file that holds only flags, or files and flags that were typed in one quoted string."""
    if not os.path.exists(file):
        flags = {
            name: Sourced(entry.value, Origin("flag", entry.origin.key))
            for name, entry in flags.items()
        }
        check_names(flags)
        del sources.files[file]
    sources.framework = sources.framework or framework_of_flags(flags)
    sources.arguments.append(_flattened(flags))


def _named_configs(launch: Launch) -> list[Sourced]:
    """The config files that a command names, including Accelerate's `--config_file`."""
    accelerate_config = None
    if launch.launched_by == "accelerate":
        accelerate_config = launch.launcher.get("config_file")
    elif _forwards_launcher_options(launch.framework):
        accelerate_config = launch.arguments.get("config_file")
    return [*launch.files, accelerate_config] if accelerate_config else launch.files
