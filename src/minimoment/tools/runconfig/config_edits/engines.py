"""A change of DeepSpeed, FSDP or Paddle's sharding, in whichever file configures it."""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from minimoment.tools.runconfig.arguments import Arguments
from minimoment.tools.runconfig.config_edits.echoes import in_json
from minimoment.tools.runconfig.config_edits.edits import Edit, Editor, changes_in, entry_in
from minimoment.tools.runconfig.frameworks._writers import NEW_JSON
from minimoment.tools.runconfig.merge.setup import Setup
from minimoment.tools.runconfig.origins import Origin
from minimoment.tools.runconfig.parse.documents import Document
from minimoment.tools.runconfig.translate.deepspeed import (
    GATHER_ON_SAVE,
    ZERO_SETTINGS,
    DeepSpeedConfig,
    put,
    uses,
)

ENGINE_FLAGS = {"deepspeed", "deepspeed_optimizer", "fsdp", "fsdp_version", "sharded_loading"}
ENGINE_FLAGS |= {"zero_stage", *ZERO_SETTINGS}
_STRATEGIES = {3: "FULL_SHARD", 2: "SHARD_GRAD_OP", 0: "NO_SHARD"}
_OF_ACCELERATE = {"zero_stage": "zero_stage", "sharded_loading": "zero3_init_flag"}
_OF_ACCELERATE |= {name: f"{name}_device" for name in ("offload_optimizer", "offload_param")}


def spell_engine(editor: Editor, after: Setup) -> Iterator[Edit]:
    setup, old, new = editor.setup, editor.setup.settings, editor.new
    if old.engine != new.engine and (origin := _cause(setup)):
        yield editor.say(f"Remove {origin.key or 'this file'}.", origin)
    if after.deepspeed:
        yield from spell_deepspeed(editor, after.deepspeed)
    elif new.engine == "fsdp":
        yield from _fsdp(editor)
    elif editor.framework.paddle:
        words = f"stage{new.zero_stage}" + " offload" * (new.offload_optimizer != "none")
        yield from editor.write({"sharding": words if new.zero_stage else ""})
    by_default = not after.origins["sharded_loading"].stated
    if new.sharded_loading != old.sharded_loading and not by_default:
        if after.deepspeed and (cause := uses(setup.launcher, "deepspeed")):
            yield _to_launcher(editor, cause.origin, "zero3_init_flag", new.sharded_loading)
        else:
            yield editor.say(
                "Build the model after the training arguments, so that it loads sharded."
            )
    if old.device_map and not new.device_map:
        yield editor.export("NPROC_PER_NODE", new.gpus)


def _cause(setup: Setup) -> Origin | None:
    """What turns the present engine on."""
    engine = setup.settings.engine
    entry = setup.arguments.get(engine) or uses(setup.launcher, engine)
    if entry and entry.value:
        return entry.origin
    return setup.deepspeed.whole if setup.deepspeed and setup.deepspeed.whole.stated else None


def spell_deepspeed(editor: Editor, config: DeepSpeedConfig) -> Iterator[Edit]:
    setup, old = editor.setup, editor.setup.deepspeed
    cause = uses(setup.launcher, "deepspeed")
    names = ("zero_stage", *ZERO_SETTINGS)
    changed = [name for name in names if config.changed_by_flag(name)]
    written = deepcopy(config.written)
    echoes = in_json(config, setup.settings, editor.new) if config.source == "json" else {}
    # Without it, a run that moves to stage 3 would end with no plain weights.
    gathers = editor.new.zero_stage == 3 != setup.settings.zero_stage and not config.raw
    for key, value in (echoes | ({GATHER_ON_SAVE: True} if gathers else {})).items():
        put(written, key, value)
    if old and old.written == written:
        return
    if old and old.source == "json" and not old.whole.key:
        lines = {keys: origin.line for keys, origin in old.origins.items()}
        document = Document(old.file, old.written, lines, syntax="json")
        yield from changes_in(document, written)
        for key in old.written.keys() - written.keys():
            yield editor.say(f'Remove the "{key}" section.', old.origin(key))
    elif old and old.source == "accelerate" and cause and set(changed) <= _OF_ACCELERATE.keys():
        for name in changed:
            value = getattr(editor.new, name)
            if value != getattr(setup.settings, name):
                yield _to_launcher(editor, cause.origin, _OF_ACCELERATE[name], value)
        if gathers and not setup.launcher.on("zero3_save_16bit_model"):
            yield _to_launcher(editor, cause.origin, "zero3_save_16bit_model", True)
    elif editor.framework.name == "swift" and (preset := config.preset):
        yield from editor.write({"deepspeed": preset})
    else:
        yield Edit(NEW_JSON, "json", _json_text(written))
        writer: Any = editor.framework.writes.get("deepspeed")
        yield from editor.write(writer(editor.new) if writer else {"deepspeed": NEW_JSON})
    if old or editor.new.gpus > 1:
        return
    if editor.framework.one_rank:
        yield editor.export(editor.framework.one_rank, 1)
    elif not (setup.launcher or editor.framework.launches_itself):
        yield editor.say("DeepSpeed needs a launcher, such as torchrun --nproc_per_node 1.")


def _json_text(config: dict[str, Any]) -> str:
    """Indented, with each section of one key on one line."""
    return re.sub(r"\{\s+([^\n]*)\s+\}", r"{\1}", json.dumps(config, indent=2))


def _fsdp(editor: Editor) -> Iterator[Edit]:
    setup, old, new = editor.setup, editor.setup.settings, editor.new
    whole = new.zero_stage == 3
    strategy = _STRATEGIES[new.zero_stage]
    # Each option under the names that it goes by, the usual one first.
    options = {
        ("version",): ("fsdp_version", new.fsdp_version),
        ("reshard_after_forward", "sharding_strategy"): (
            "zero_stage",
            whole if new.fsdp_version == 2 else strategy,
        ),
        ("offload_params", "cpu_offload"): ("offload_param", new.offload_param != "none"),
    }
    cause = uses(setup.launcher, "fsdp")
    present, written = setup.fsdp or Arguments(), {}
    for names, (setting, value) in options.items():
        reworded = setting == "zero_stage" and old.fsdp_version != new.fsdp_version
        if getattr(old, setting) == getattr(new, setting) and not reworded:
            continue
        entry = next(filter(None, map(present.get, names)), None)
        name = entry.origin.key.rpartition(".")[2].lstrip("-") if entry else ""
        if cause and "fsdp" not in setup.arguments:
            yield _to_launcher(editor, cause.origin, name or f"fsdp_{names[0]}", value)
        elif entry and "fsdp_config" in setup.arguments and name.endswith(names):
            written[f"fsdp_config.{name}"] = value
    if not cause or "fsdp" in setup.arguments:
        writer: Any = editor.framework.writes.get("fsdp", _fsdp_of_trainer)
        if keys := writer(new):
            same = {key.replace(".fsdp_", ".") for key in written}
            yield from editor.write({k: v for k, v in keys.items() if k not in same} | written)
        else:
            offload = ", and offload to the CPU" * (new.offload_param != "none")
            yield editor.say(f"Launch with FSDP{new.fsdp_version} and {strategy}{offload}.")


def _fsdp_of_trainer(new: Any) -> dict[str, Any]:
    strategy = _STRATEGIES[new.zero_stage].lower()
    offload = " offload" * (new.offload_param != "none")
    return {"fsdp": f"{strategy} auto_wrap{offload}", "fsdp_config.version": new.fsdp_version}


def _to_launcher(editor: Editor, cause: Origin, name: str, value: object) -> Edit:
    """An option of Accelerate, in its config or among its flags. `cause` names its engine."""
    entry = editor.setup.launcher.get(name)
    if document := editor.setup.documents.get(cause.file):
        section = "fsdp_config" if name.startswith("fsdp_") else "deepspeed_config"
        if document.values.get("distributed_type"):
            return entry_in(document, f"{section}.{name}", value)
    if entry and entry.origin.key == f"--{name}":
        return editor.replace(entry.origin, value)
    return editor.say(f"Give accelerate launch --{name} {str(value).lower()}.", cause)
