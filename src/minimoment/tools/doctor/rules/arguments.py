"""Arguments that do not reach the Trainer."""

import re
from collections.abc import Iterator

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.tools.doctor.evidence import source
from minimoment.tools.doctor.installed_trainer import TrainerNames, installed_names
from minimoment.tools.doctor.rule import MissingInput, Problem, Problems, RunCase, error_if, rule
from minimoment.tools.runconfig import Origin, values
from minimoment.tools.runconfig.frameworks import FRAMEWORKS
from minimoment.tools.runconfig.frameworks.trainer import TRAINING_ARGUMENTS

#: The first release of transformers without an argument, and what to write instead.
_REMOVED = {
    "evaluation_strategy": ("4.51.0", "Rename it to eval_strategy."),
    "overwrite_output_dir": ("5.0.0", "Remove it."),
    "save_safetensors": ("5.0.0", "Remove it."),
    "no_cuda": ("5.0.0", "Rename it to use_cpu."),
    "group_by_length": ("5.2.0", "Write train_sampling_strategy group_by_length."),
    "warmup_ratio": ("5.15.0", "Give the same fraction to warmup_steps."),
    "logging_dir": ("5.15.0", "Remove it."),
}
#: The first release with an argument, and its name before that.
_ADDED = {
    "activation_checkpointing": ("5.23.0", "gradient_checkpointing"),
    "activation_checkpointing_kwargs": ("5.23.0", "gradient_checkpointing_kwargs"),
}
#: The removed arguments that a framework defines again itself.
_REDEFINED = {
    "llamafactory": ("overwrite_output_dir",),
    "swift": ("warmup_ratio", "logging_dir", "group_by_length"),
}
#: Flags that a script is unlikely to have unless the Trainer's own class parses them.
_ONLY_THE_TRAINERS = re.compile(
    r"(save|eval|evaluation|logging)_strategy|save_total_limit|save_only_model|tf32|optim|fsdp\w*"
    r"|ddp_\w+|remove_unused_columns|group_by_length|load_best_model_at_end|logging_first_step"
)


@rule(
    "The run's transformers does not have an argument, such as `warmup_ratio`, or an optimizer, "
    "such as `adamw_hf`. The installed release is asked. Of another, only the commonest changes "
    "are known. It is a warning if the script may have a parser of its own.",
    "Remove it, or install a transformers that has it.",
    source("transformers", "training_args.py"),
)
def argument_removed(case: RunCase) -> Problems:
    framework, release = FRAMEWORKS[case.setup.framework], case.transformers
    if not framework.extends_trainer or framework.paddle:  # Its keys never reach transformers.
        return
    for origin, fact, affected, fix in _missing_names(case):
        if affected is False:
            continue
        message = (
            f"{fact} {release} will refuse it" if affected else f"{fact} The run may refuse it"
        )
        if framework.name != "trainer" and not release.given:
            # A framework pins its own transformers, which may not be the one installed here.
            affected, message = None, f"{message}. Give the run's own release with --versions."
        elif framework.name == "trainer":
            message += ", unless the script defines it."
            uses_trainer = any(map(_ONLY_THE_TRAINERS.fullmatch, case.arguments))
            affected = affected and (uses_trainer or not case.setup.program)
        else:
            message += "."
        yield Problem(error_if(affected), origin, message, fix)


def _missing_names(case: RunCase) -> Iterator[tuple[Origin, str, bool | None, str]]:
    """Each name that some release lacks: its place, that fact, whether this one does, and a fix."""
    release, framework = case.transformers, FRAMEWORKS[case.setup.framework]
    installed = _installed_names() if release.is_installed else None
    written = {name.partition(".")[0]: entry.origin for name, entry in case.arguments.items()}
    for name, origin in written.items():
        is_its_own = framework.name != "trainer" and name in framework.names
        if name in _REDEFINED.get(framework.name, ()):
            continue
        if name in _REMOVED:
            first, fix = _REMOVED[name]
            fact = f"transformers removed this argument in {first}."
            yield origin, fact, release.within(first), fix
        elif name in _ADDED and release.text:
            first, old_name = _ADDED[name]
            fact = f"transformers added this argument in {first}."
            yield origin, fact, release.within(fixed=first), f"Rename it to {old_name}."
        elif installed and name in TRAINING_ARGUMENTS and not (name.isupper() or is_its_own):
            fact = "Only other releases of transformers have this argument."
            yield origin, fact, name not in installed.arguments, ""
    optim = case.arguments.find(values.word, "optim")
    if installed and optim and optim.origin.kind == "file" and optim.value not in OPTIM_NAMES:
        fact = "The installed Trainer has no optimizer of this name."
        fix = "Choose one that it has, such as adamw_torch."
        yield optim.origin, fact, optim.value not in installed.optimizers, fix


def _installed_names() -> TrainerNames:
    try:
        return installed_names()
    except OSError as error:
        raise MissingInput(f"the source of the installed transformers ({error.strerror})") from None


@rule(
    "A line of the training command ends in a carriage return, or has a space or a comment after "
    "its backslash. minimoment reads it as a clean line, and bash does not.",
    "Save the script with Unix line ends, and put nothing after a backslash.",
    "https://www.gnu.org/software/bash/manual/html_node/Escape-Character.html",
)
def bad_line_end(case: RunCase) -> Problems:
    if not (end := case.setup.bad_line_end):
        return
    if end.value.startswith("\\"):
        after = "a carriage return" if end.value == "\\\r" else "a space"
        message = f"The backslash has {after} after it, so bash would end the command on line "
        message += f"{end.origin.line}, without the flags below."
    else:
        message = "The line ends in a carriage return, which bash would keep in its last word."
    yield Problem("warning", end.origin, message)
