"""Picks each repository's training examples for `survey.py`, by patterns and without minimoment."""

import ast
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

_TRAINS = re.compile(
    r"(?m)^[^#\n]*(\b(swift|megatron) (sft|pt|rlhf)\b|swift/cli/(_megatron/)?(sft|pt|rlhf)\.py"
    r"|\b(llamafactory-cli|lmf|axolotl) train\b|src/train\.py)"
)
_IN_A_DOCSTRING = re.compile(r"(?m)^(?:\w+=\S+ )*(?:python|accelerate launch) (?:.*\\\n)+.*")


class Example(NamedTuple):
    """`text` is a script, or empty if `name` is a config file."""

    name: str
    text: str = ""


def _configs(folder: Path, under: str, *keys: str) -> Iterator[tuple[str, dict]]:
    """The YAML and JSON files that set at least one of `keys`."""
    for path in sorted((folder / under).rglob("*")):
        if path.suffix in (".yaml", ".yml", ".json"):
            config = yaml.safe_load(path.read_text(encoding="utf-8"))
            if isinstance(config, dict) and any(map(config.get, keys)):
                yield str(path.relative_to(folder)), config


def _scripts(folder: Path) -> Iterator[Example]:
    for path in sorted((folder / "examples").rglob("*.sh")):
        if _TRAINS.search(text := path.read_text(encoding="utf-8")):
            yield Example(str(path.relative_to(folder)), text)


def llamafactory(folder: Path) -> Iterator[Example]:
    for name, _ in _configs(folder, "examples", "do_train", "train_dataset"):
        yield Example(name)
    yield from _scripts(folder)


def swift(folder: Path) -> Iterator[Example]:
    for name, _ in _configs(folder, "examples", "dataset"):
        if not name.startswith("examples/sampler"):
            yield Example(name)
    yield from _scripts(folder)


def trl(folder: Path) -> Iterator[Example]:
    """TRL has one config file. Its other examples are the commands in its scripts' docstrings."""
    for name, _ in _configs(folder, "examples/cli_configs", "model_name_or_path"):
        yield Example(name)
    for path in sorted([*folder.glob("trl/scripts/*.py"), *folder.glob("examples/scripts/*.py")]):
        source = path.read_text(encoding="utf-8")
        if "trainer.train(" in source:
            docstring = ast.get_source_segment(source, ast.parse(source).body[0]) or ""
            for number, command in enumerate(_IN_A_DOCSTRING.findall(docstring), 1):
                yield Example(f"{path.relative_to(folder)}#{number}", command)


def axolotl(folder: Path) -> Iterator[Example]:
    return (Example(name) for name, _ in _configs(folder, "examples", "base_model"))


def handbook(folder: Path) -> Iterator[Example]:
    return (Example(name) for name, _ in _configs(folder, "recipes", "model_name_or_path"))


class Repository(NamedTuple):
    """`packages` names a requirements file here, and `parser` a file in parsers/."""

    examples: Callable[[Path], Iterator[Example]]
    packages: str
    parser: str


REPOSITORIES = {
    "LlamaFactory": Repository(llamafactory, "llamafactory", "llamafactory"),
    "ms-swift": Repository(swift, "swift", "swift"),
    "trl": Repository(trl, "trl", "trl"),
    "axolotl": Repository(axolotl, "axolotl", "axolotl"),
    "alignment-handbook": Repository(handbook, "handbook", "trl"),
}
