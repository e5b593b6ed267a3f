"""Lists what a user's Python script does to the run that no setting describes.

Such a run is not the one that was planned, so `plan` gives no verdict. The dry run can.
"""

import re
from collections.abc import Iterator

from minimoment.tools.runconfig.frameworks import KEYS_OF_SETTING
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.origins import NotUnderstood, Origin
from minimoment.tools.runconfig.parse.program import Program, Statement
from minimoment.tools.runconfig.translate.program import LOADS_MODEL

#: For each class, the setting that the script may change with it.
_CONFIG_CLASSES = {"LoraConfig": "lora_rank", "BitsAndBytesConfig": "quantization_bit"}
_CASTS_TO_FLOAT32 = re.compile(r"prepare_model_for_\w+_training$|model\.float$")


def find_unplanned_code(run: Resolution, program: Program) -> Iterator[NotUnderstood]:
    for statement in program.statements:
        if statement.condition != "option":
            yield from _check_statement(run, statement)
    yield from _check_models(run, program)
    for name in ("compute_loss", "training_step"):
        if origin := program.methods.get(name):
            yield NotUnderstood(origin, "is the script's own, so its memory is not known")
    for name, package in program.imports.items():
        if re.search("Trainer$|reward", name) and package.value not in ("transformers", "trl"):
            why = "comes from another file, which may have its own loss or load a model"
            yield NotUnderstood(package.origin, why)
    yield from _check_length(run, program)


def _check_length(run: Resolution, program: Program) -> Iterator[NotUnderstood]:
    used = run.decided["seq_len"].origin
    unread = [run.arguments[name].origin for name in program.unread & run.arguments.keys()]
    if used.kind == "assumed" or (used in unread and used.kind != "flag"):
        why = "does not seem to cut its examples, so its data decide their length. Add --seq_len"
        yield NotUnderstood(Origin("file", file=program.file), why)


def _check_statement(run: Resolution, statement: Statement) -> Iterator[NotUnderstood]:
    setting = _CONFIG_CLASSES.get(statement.target.rpartition(".")[2])
    if setting and not (run[setting] or run.decided[setting].origin.stated):
        yield NotUnderstood(statement.origin, f"is not planned. If it is used, add --{setting}")
    if _CASTS_TO_FLOAT32.search(statement.target) and not (
        run["quantization_bit"] or run.deepspeed
    ):
        yield NotUnderstood(statement.origin, "may cast the whole model to float32")
    trains = statement.constants.get("requires_grad")
    if trains and not trains.value:
        why = "freezes weights that the plan may count as training"
        yield NotUnderstood(statement.origin, why, only_saves=True)
    elif trains and run["lora_rank"]:
        yield NotUnderstood(statement.origin, "may train weights beside the adapters")


def _check_models(run: Resolution, program: Program) -> Iterator[NotUnderstood]:
    loads = [each for each in program.statements if LOADS_MODEL.fullmatch(each.target)]
    certain = [each for each in loads if each.condition != "option"]
    if further := certain[1 + run["reference_model"] :]:
        yield NotUnderstood(further[0].origin, "may load a further model")
    for load in loads:
        package = program.package_of(load.target.partition(".")[0])
        if not (re.match("Auto[A-Z]", load.target) or package == "transformers"):
            yield NotUnderstood(load.origin, "loads a class of model that is not transformers'")
            return
    dtype_keys = {None, *KEYS_OF_SETTING["dtype"]}
    is_assumed = run.decided["dtype"].origin.kind == "assumed" and not run.deepspeed
    if is_assumed and loads and not any(load.keywords & dtype_keys for load in loads):
        why = "has no dtype, which means float32 before transformers 5. Add --dtype"
        yield NotUnderstood(loads[0].origin, why)
