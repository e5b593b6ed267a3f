"""A set-up's files: what each one is, by its content, and the files that it leads to."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from minimoment.core.errors import InputError
from minimoment.core.text import decode_text
from minimoment.runconfig.arguments import Layer, Unknown
from minimoment.runconfig.documents import Document, parse_json, parse_yaml
from minimoment.runconfig.flags import check_names, known, misspelt
from minimoment.runconfig.launch import read_launch
from minimoment.runconfig.origins import Entry, Origin, brief
from minimoment.runconfig.settings import Framework

LARGEST = 1 << 20

_DEEPSPEED_KEYS = {
    *("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"),
    *("gradient_clipping", "steps_per_print", "zero_allow_untested_optimizer"),
}
_DEEPSPEED_SECTIONS = ("fp16", "bf16", "bfloat16", "optimizer", "scheduler", "offload_optimizer")
_ACCELERATE_KEYS = {"distributed_type", "compute_environment", "num_processes", "num_machines"}
#: Arguments that only one framework has. The first few are enough even as a lone flag.
_SURE_SIGNS: dict[Framework, set[str]] = {
    "llamafactory": {"finetuning_type"},
    "swift": {"train_type", "tuner_type", "sft_type"},
    "paddlenlp": {"sharding", "recompute", "tensor_parallel_degree", "pipeline_parallel_degree"},
}
_SIGNS: dict[Framework, set[str]] = {
    "llamafactory": {"cutoff_len", "use_adam_mini", "pure_bf16", "plot_loss", "dataset_dir"},
    "swift": {"attn_impl", "model_id_or_path", "split_dataset_ratio", "quant_bits"},
    "paddlenlp": {"unified_checkpoint", "amp_master_grad", "src_length", "zero_padding"},
}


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
    framework: Framework | None = None
    program: str = ""
    complete: bool = False
    arguments: list[Layer] = field(default_factory=list)
    launcher: list[Layer] = field(default_factory=list)
    deepspeed: Document | None = None
    missing: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def with_layer(self, flags: Layer) -> "Sources":
        return replace(
            self,
            framework=self.framework or _framework(flags, _SURE_SIGNS),
            arguments=[*self.arguments, flags],
            files=dict(self.files),
            notes=list(self.notes),
        )


def read_sources(files: Sequence[str | Path]) -> Sources:
    sources = Sources()
    for file in map(str, files):
        if file == "-":
            _add_text(sources, _decode(sys.stdin.buffer.read(LARGEST + 1), "stdin"), "stdin")
        elif re.search(r"\s--?\w|^\S*(llamafactory-cli|lmf|swift|python\S*) ", file) and not (
            os.path.exists(file.replace("\0", ""))
        ):
            name = "the command line"
            _add_script(sources, _decode(file.encode(errors="replace"), name), name, depth=0)
        else:
            _add_text(sources, read_file(file), file)
    for reference in sources.missing:
        written = getattr(reference.value, "text", reference.value)
        if sources.files.keys() <= {reference.origin.file} and not any(sources.arguments):
            raise InputError(
                f"{reference.origin} names {brief(written)}, which was not found. Pass it as a "
                "file."
            )
        if not any(Path(file).name == Path(str(written)).name for file in sources.files):
            sources.notes.append(
                f"{reference.origin} names {brief(written)}, which was not found, so its settings "
                "are missing. Pass it as a file."
            )
            sources.complete = False
    return sources


def read_file(file: str) -> str:
    if os.path.isdir(path := os.path.expanduser(file.replace("\0", ""))):
        hint = " If it holds the model, pass it as --model."
        raise InputError(f"{file} is a folder. Name a file in it.{hint}")
    try:
        with open(path, "rb") as stream:  # A pipe tells no size, and may never end.
            return _decode(stream.read(LARGEST + 1), file)
    except FileNotFoundError:
        raise InputError(f"{file} does not exist. Check the path.") from None
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "its name is not valid")
        raise InputError(f"{file} cannot be read: {cause}.") from None


def _decode(raw: bytes, file: str) -> str:
    if len(raw) > LARGEST:
        raise InputError(f"{file} is over 1 MB, so it is not a config or a launch script.")
    return decode_text(raw, file)


def locate(reference: Entry) -> str | None:
    """The file that a path in a config means.

    Such a path starts from wherever training is launched, so it is tried from here, from each
    folder above the config, and last by its name alone beside the config.
    """
    written = reference.value.text if isinstance(reference.value, Unknown) else reference.value
    tried = [written]
    if reference.origin.kind == "file" and os.path.isfile(reference.origin.file):
        folder = Path(reference.origin.file).parent
        written = written.replace("\\", "/")
        tried += [str(above / written) for above in (folder, *folder.resolve().parents)]
        tried.append(str(folder / written.rpartition("/")[2]))
    paths = (os.path.expanduser(path) for path in tried if path.isprintable())
    return next(filter(os.path.isfile, paths), None)


def read_section(reference: Entry) -> Document | None:
    """The config that an argument holds, spells out as JSON or names. None if it is not found."""
    origin, value = reference.origin, reference.value
    if isinstance(value, dict):
        return Document(origin.file, value, {(key,): origin.line for key in value})
    if not isinstance(value, str | Unknown):
        raise origin.error(f"must be the path of a config file, not {brief(value)}.")
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return parse_json(value, str(origin))
    file = locate(reference)
    if file is None:
        return None
    text = read_file(file)
    return (parse_yaml if _syntax(text, file) == "yaml" else parse_json)(text, file)


def _syntax(text: str, file: str) -> str:
    """JSON, YAML or a script, by the first line that is not a comment."""
    lines = (line.strip() for line in text.split("\n"))
    first = next((line for line in lines if line and not line.startswith(("#", "//"))), "")
    if not first:
        raise InputError(f"{file} is empty, or holds only comments.")
    ending = os.path.splitext(file)[1].lower()
    if text.startswith("#!"):
        return "script"
    if first.startswith(("{", "/*")):
        return "yaml" if ending in (".yaml", ".yml") else "json"
    if re.match(r"""---|%YAML|- |["']?[\w.-]+["']?\s*(:(\s|$)|：)""", first):
        return "json" if ending == ".json" and first.startswith('"') else "yaml"
    if re.search(r"(^|\s)--\w", text):
        return "script"
    return {".json": "json", ".yaml": "yaml", ".yml": "yaml"}.get(ending, "script")


def _add_text(sources: Sources, text: str, file: str, depth: int = 0) -> None:
    if file in sources.files:
        return
    syntax = _syntax(text, file)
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
        sources.arguments.append({"model": Entry(file, document.origin())})
    elif held.keys() & known().keys():
        layer = document.entries()
        sources.files[file] = _add_arguments(sources, layer, None)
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


def _add_arguments(sources: Sources, layer: Layer, framework: Framework | None) -> Framework:
    framework = framework or _framework(layer, _SURE_SIGNS) or _framework(layer, _SIGNS)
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


def _framework(layer: Layer, signs: dict[Framework, set[str]]) -> Framework | None:
    return next((name for name, keys in signs.items() if keys & layer.keys()), None)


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
            name: Entry(entry.value, Origin("flag", entry.origin.key))
            for name, entry in launch.arguments.items()
        }
        check_names(launch.arguments)
        del sources.files[file]
    sources.framework = sources.framework or _framework(launch.arguments, _SURE_SIGNS)
    sources.arguments.append(launch.arguments)
