"""A set-up's files: what each one is, by its content, and the files that it leads to."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from minimoment.core.errors import InputError
from minimoment.runconfig.arguments import Layer, Unknown
from minimoment.runconfig.frameworks import FRAMEWORKS, KNOWN
from minimoment.runconfig.origins import Origin, Sourced, brief
from minimoment.runconfig.parse.documents import Document, parse_json, parse_yaml, syntax_of
from minimoment.runconfig.parse.flags import check_names, misspelt
from minimoment.runconfig.parse.launch import read_launch
from minimoment.runconfig.read import decode, locate, read_file, read_stdin

_DEEPSPEED_KEYS = {
    *("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"),
    *("gradient_clipping", "steps_per_print", "zero_allow_untested_optimizer"),
}
_DEEPSPEED_SECTIONS = ("fp16", "bf16", "bfloat16", "optimizer", "scheduler", "offload_optimizer")
_ACCELERATE_KEYS = {"distributed_type", "compute_environment", "num_processes", "num_machines"}
_COMMANDS = "|".join(name for framework in FRAMEWORKS.values() for name in framework.commands)
_COMMAND_LINE = re.compile(rf"\s--?\w|^\S*({_COMMANDS}|python\S*) ")


@dataclass
class Sources:
    """Everything that was written, before any default is applied.

    Attributes:
        complete: Whether a file or script gave the run's arguments, so that one which is missing
            has its default. Lone flags say nothing about the arguments that they leave out.
        launcher: Accelerate's config and the launcher's flags, with their sections flattened.
        deepspeed: A JSON that was passed as a file, which stands for any path to one.
        missing: The configs that a script names and that were not found.
    """

    files: dict[str, str] = field(default_factory=dict)
    framework: str | None = None
    program: str = ""
    complete: bool = False
    arguments: list[Layer] = field(default_factory=list)
    launcher: list[Layer] = field(default_factory=list)
    deepspeed: Document | None = None
    missing: list[Sourced] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def with_layer(self, flags: Layer) -> "Sources":
        framework = self.framework or _recognise(flags)
        return replace(self, framework=framework, arguments=[*self.arguments, flags])


def read_sources(files: Sequence[str | Path]) -> Sources:
    sources = Sources()
    for file in map(str, files):
        if file == "-":
            _add_text(sources, read_stdin(), "stdin")
        elif _COMMAND_LINE.search(file) and not os.path.exists(file.replace("\0", "")):
            name = "the command line"
            _add_script(sources, decode(file.encode(errors="replace"), name), name, depth=0)
        else:
            _add_text(sources, read_file(file), file)
    for reference in sources.missing:
        written = getattr(reference.value, "text", reference.value)
        lost = f"{reference.origin} names {brief(written)}, which was not found"
        if sources.files.keys() <= {reference.origin.file} and not any(sources.arguments):
            raise InputError(f"{lost}. Pass it as a file.")
        if not any(Path(file).name == Path(str(written)).name for file in sources.files):
            sources.notes.append(f"{lost}, so its settings are missing. Pass it as a file.")
            sources.complete = False
    return sources


def _add_text(sources: Sources, text: str, file: str, depth: int = 0) -> None:
    if file in sources.files:
        return
    syntax = syntax_of(text, file)
    if syntax == "script":
        _add_script(sources, text, file, depth)
        return
    document = (parse_json if syntax == "json" else parse_yaml)(text, file)
    sources.notes += document.notes
    held = document.values
    if held.keys() & _ACCELERATE_KEYS or isinstance(held.get("deepspeed_config"), dict):
        sources.files[file] = "accelerate"
        layer = document.entries()
        for section in ("deepspeed_config", "fsdp_config", "dynamo_config"):
            layer |= document.entries(section)
        sources.launcher.append(layer)
    elif _is_deepspeed(held):
        if sources.deepspeed:
            raise InputError(
                f"{sources.deepspeed.file} and {file} are both DeepSpeed configs, and a run has "
                "one. Pass one at a time."
            )
        sources.files[file], sources.deepspeed = "deepspeed", document
    elif "model_type" in held and held.keys() & {"architectures", "vocab_size", "text_config"}:
        sources.files[file] = "model"
        sources.arguments.append({"model": Sourced(file, document.origin())})
    elif held.keys() & KNOWN.keys():
        sources.files[file] = _add_arguments(sources, document.entries(), None)
    else:
        raise InputError(
            f"{file} has no key of a DeepSpeed, LLaMA-Factory, Accelerate, PaddleNLP or Trainer "
            "config."
        )


def _is_deepspeed(held: dict[str, object]) -> bool:
    sections = any(isinstance(held.get(key), dict) for key in _DEEPSPEED_SECTIONS)
    # Saved training arguments list train_batch_size too.
    marked = held.keys() & _DEEPSPEED_KEYS and "per_device_train_batch_size" not in held
    misspelt = any(re.match(r"zero.?opti", key.lower()) for key in held)
    return bool(sections or marked or misspelt)


def _add_arguments(sources: Sources, layer: Layer, framework: str | None) -> str:
    framework = framework or _recognise(layer) or _recognise(layer, sure=False)
    if framework and sources.framework not in (None, framework):
        raise InputError(
            f"The files belong to two frameworks, {sources.framework} and {framework}. Pass one "
            "run at a time."
        )
    sources.framework = framework or sources.framework
    sources.complete = True
    sources.arguments.append(layer)
    sources.notes += misspelt(layer)
    return framework or "trainer"


def _recognise(layer: Layer, sure: bool = True) -> str | None:
    for name, framework in FRAMEWORKS.items():
        if layer.keys() & (framework.sure_signs if sure else framework.signs):
            return name
    return None


def _add_script(sources: Sources, text: str, file: str, depth: int) -> None:
    launch = read_launch(text, file)
    sources.files[file] = "script"
    sources.notes += launch.notes
    references = list(launch.files)
    if launch.accelerate and "config_file" in launch.launcher:
        references.append(launch.launcher["config_file"])
    for reference in references:
        found = locate(reference) if isinstance(reference.value, str | Unknown) else None
        if found and depth < 2:
            _add_text(sources, read_file(found), found, depth + 1)
        elif launch.program:
            sources.missing.append(reference)
        else:
            raise InputError(f"{reference.value} does not exist. Check the path.")
    if launch.program:
        sources.program = launch.program
        sources.launcher.append(launch.launcher)
        _add_arguments(sources, launch.arguments, launch.framework or sources.framework)
        return
    # Files and flags in one pair of quotes, or flags alone in a file.
    if not os.path.exists(file):
        launch.arguments = {
            name: Sourced(entry.value, Origin("flag", entry.origin.key))
            for name, entry in launch.arguments.items()
        }
        check_names(launch.arguments)
        del sources.files[file]
    sources.framework = sources.framework or _recognise(launch.arguments)
    sources.arguments.append(launch.arguments)
