"""The arguments and optimizers of the installed Trainer, read from its source.

Importing transformers would take seconds, and would need torch.
"""

import ast
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

_FILES = ("transformers/training_args.py", "transformers/training_args_seq2seq.py")


class TrainerNames(NamedTuple):
    arguments: frozenset[str]
    optimizers: frozenset[str]


@cache
def installed_names() -> TrainerNames:
    """Raises OSError if the installed transformers does not have its source files."""
    bodies: dict[str, list[ast.stmt]] = {}
    for file in _FILES:
        path = Path(str(metadata.distribution("transformers").locate_file(file)))
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef):
                bodies[node.name] = node.body
    fields = [*bodies["TrainingArguments"], *bodies["Seq2SeqTrainingArguments"]]
    members = bodies["OptimizerNames"]
    return TrainerNames(
        frozenset(ast.unparse(node.target) for node in fields if isinstance(node, ast.AnnAssign)),
        frozenset(ast.literal_eval(node.value) for node in members if isinstance(node, ast.Assign)),
    )
