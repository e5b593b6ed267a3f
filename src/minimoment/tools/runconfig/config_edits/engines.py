"""The edits for a change to DeepSpeed, FSDP or Paddle's sharding, in whichever file sets it up."""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from minimoment.tools.runconfig.arguments import Arguments
from minimoment.tools.runconfig.config_edits.duplicated_values import deepspeed_updates
from minimoment.tools.runconfig.config_edits.editor import Edit, Editor, changes_in, entry_in
from minimoment.tools.runconfig.frameworks._writers import NEW_JSON
from minimoment.tools.runconfig.origins import Origin
from minimoment.tools.runconfig.parse.documents import Document
from minimoment.tools.runconfig.settings import RunSettings
from minimoment.tools.runconfig.setup import Setup
from minimoment.tools.runconfig.translate.deepspeed import (
    GATHER_ON_SAVE,
    ZERO_SETTINGS,
    DeepSpeedConfig,
    put,
)
from minimoment.tools.runconfig.translate.deepspeed_lookup import (
    launches_with,
    matching_swift_preset,
)

ENGINE_FLAGS = {"deepspeed", "deepspeed_optimizer", "fsdp", "fsdp_version", "sharded_loading"}
ENGINE_FLAGS |= {"zero_stage", *ZERO_SETTINGS}
_STRATEGIES = {3: "FULL_SHARD", 2: "SHARD_GRAD_OP", 0: "NO_SHARD"}
_ACCELERATE_OPTIONS = {"zero_stage": "zero_stage", "sharded_loading": "zero3_init_flag"}
_ACCELERATE_OPTIONS |= {name: f"{name}_device" for name in ("offload_optimizer", "offload_param")}


def engine_edits(editor: Editor, after: Setup) -> Iterator[Edit]:
    """The edits that move the run to the engine and the sharding of `after`."""
    setup, old, new = editor.setup, editor.setup.settings, editor.new
    if old.engine != new.engine and (origin := _engine_origin(setup)):
        yield editor.instruct(f"Remove {origin.key or 'this file'}.", origin)
    if after.deepspeed:
        yield from deepspeed_edits(editor, after.deepspeed)
    elif new.engine == "fsdp":
        yield from _fsdp_edits(editor)
    elif editor.framework.paddle:
        words = f"stage{new.zero_stage}"
        if new.offload_optimizer != "none":
            words += " offload"
        yield from editor.write({"sharding": words if new.zero_stage else ""})
    by_default = not after.origins["sharded_loading"].stated
    if new.sharded_loading != old.sharded_loading and not by_default:
        if after.deepspeed and (cause := launches_with(setup.launcher, "deepspeed")):
            yield _set_accelerate_option(
                editor, cause.origin, "zero3_init_flag", new.sharded_loading
            )
        else:
            yield editor.instruct(
                "Build the model after the training arguments, so that it loads sharded."
            )
    if old.device_map and not new.device_map:
        yield editor.export("NPROC_PER_NODE", new.gpus)


def _engine_origin(setup: Setup) -> Origin | None:
    """The argument, option or file that turns the current engine on."""
    engine = setup.settings.engine
    entry = setup.arguments.get(engine) or launches_with(setup.launcher, engine)
    if entry and entry.value:
        return entry.origin
    return (
        setup.deepspeed.config_origin
        if setup.deepspeed and setup.deepspeed.config_origin.stated
        else None
    )


def deepspeed_edits(editor: Editor, config: DeepSpeedConfig) -> Iterator[Edit]:
    """The edits that give the run the DeepSpeed config `config`."""
    setup, old = editor.setup, editor.setup.deepspeed
    written = deepcopy(config.written)
    if config.source == "json":
        for key, value in deepspeed_updates(config, setup.settings, editor.new).items():
            put(written, key, value)
    # Without this key, a run that moves to stage 3 would save no weights that can be loaded.
    moves_to_stage_3 = editor.new.zero_stage == 3 and setup.settings.zero_stage != 3
    gather_on_save = moves_to_stage_3 and not config.no_trainer
    if gather_on_save:
        put(written, GATHER_ON_SAVE, True)
    if old and old.written == written:
        return

    cause = launches_with(setup.launcher, "deepspeed")
    changed = [name for name in ("zero_stage", *ZERO_SETTINGS) if config.changed_by_flag(name)]
    accelerate_suffices = set(changed) <= _ACCELERATE_OPTIONS.keys()
    if old and old.has_own_file:
        yield from _edit_json_file(editor, old, written)
    elif old and old.source == "accelerate" and cause and accelerate_suffices:
        for name in changed:
            value = getattr(editor.new, name)
            if value != getattr(setup.settings, name):
                yield _set_accelerate_option(editor, cause.origin, _ACCELERATE_OPTIONS[name], value)
        if gather_on_save and not setup.launcher.on("zero3_save_16bit_model"):
            yield _set_accelerate_option(editor, cause.origin, "zero3_save_16bit_model", True)
    elif editor.framework.name == "swift" and (preset := matching_swift_preset(config)):
        yield from editor.write({"deepspeed": preset})
    else:
        yield Edit(NEW_JSON, "json", _json_text(written))
        writer: Any = editor.framework.writers.get("deepspeed")
        yield from editor.write(writer(editor.new) if writer else {"deepspeed": NEW_JSON})
    if not old and editor.new.gpus == 1:
        yield from _add_launcher(editor)


def _edit_json_file(editor: Editor, old: DeepSpeedConfig, new: dict[str, Any]) -> Iterator[Edit]:
    lines = {keys: origin.line for keys, origin in old.origins.items()}
    yield from changes_in(Document(old.file, old.written, lines, syntax="json"), new)
    for key in old.written.keys() - new.keys():
        yield editor.instruct(f'Remove the "{key}" section.', old.origin(key))


def _add_launcher(editor: Editor) -> Iterator[Edit]:
    """DeepSpeed needs a distributed launcher even on one GPU."""
    if editor.framework.single_rank_variable:
        yield editor.export(editor.framework.single_rank_variable, 1)
    elif not (editor.setup.launcher or editor.framework.launches_itself):
        yield editor.instruct("DeepSpeed needs a launcher, such as torchrun --nproc_per_node 1.")


def _json_text(config: dict[str, Any]) -> str:
    """Indented JSON, in which a section that has only one key takes one line."""
    return re.sub(r"\{\s+([^\n]*)\s+\}", r"{\1}", json.dumps(config, indent=2))


def _fsdp_edits(editor: Editor) -> Iterator[Edit]:
    """Change FSDP's options in Accelerate's config if they are there, else in the arguments."""
    setup, new = editor.setup, editor.new
    cause = launches_with(setup.launcher, "fsdp")
    in_accelerate = cause if "fsdp" not in setup.arguments else None
    current = setup.fsdp or Arguments()
    existing_keys = {}
    for names, value in _changed_fsdp_options(setup.settings, new).items():
        entry = next((current[name] for name in names if name in current), None)
        users_name = entry.origin.key.rpartition(".")[2].lstrip("-") if entry else ""
        if in_accelerate:
            name = users_name or f"fsdp_{names[0]}"
            yield _set_accelerate_option(editor, in_accelerate.origin, name, value)
        elif "fsdp_config" in setup.arguments and users_name.endswith(names):
            existing_keys[f"fsdp_config.{users_name}"] = value
    if in_accelerate:
        return

    writer: Any = editor.framework.writers.get("fsdp", _write_trainer_fsdp)
    keys = writer(new)
    if keys:
        covered = {key.replace(".fsdp_", ".") for key in existing_keys}
        new_keys = {key: value for key, value in keys.items() if key not in covered}
        yield from editor.write(new_keys | existing_keys)
    else:
        offload = ", and offload to the CPU" if new.offload_param != "none" else ""
        strategy = _STRATEGIES[new.zero_stage]
        yield editor.instruct(f"Launch with FSDP{new.fsdp_version} and {strategy}{offload}.")


def _changed_fsdp_options(old: RunSettings, new: RunSettings) -> dict[tuple[str, ...], Any]:
    """The new value of each option that changes. Its key lists its names, the usual one first."""
    options: dict[tuple[str, ...], Any] = {}
    version_changes = old.fsdp_version != new.fsdp_version
    if version_changes:
        options["version",] = new.fsdp_version
    # FSDP2 takes a boolean where FSDP1 takes a strategy's name.
    if version_changes or old.zero_stage != new.zero_stage:
        strategy = new.zero_stage == 3 if new.fsdp_version == 2 else _STRATEGIES[new.zero_stage]
        options["reshard_after_forward", "sharding_strategy"] = strategy
    if old.offload_param != new.offload_param:
        options["offload_params", "cpu_offload"] = new.offload_param != "none"
    return options


def _write_trainer_fsdp(new: RunSettings) -> dict[str, Any]:
    words = f"{_STRATEGIES[new.zero_stage].lower()} auto_wrap"
    if new.offload_param != "none":
        words += " offload"
    return {"fsdp": words, "fsdp_config.version": new.fsdp_version}


def _set_accelerate_option(editor: Editor, cause: Origin, name: str, value: object) -> Edit:
    """Set an option in Accelerate's config or flags, whichever `cause` is in."""
    entry = editor.setup.launcher.get(name)
    if document := editor.setup.documents.get(cause.file):
        section = "fsdp_config" if name.startswith("fsdp_") else "deepspeed_config"
        if document.values.get("distributed_type"):
            return entry_in(document, f"{section}.{name}", value)
    if entry and entry.origin.key == f"--{name}":
        return editor.replace(entry.origin, value)
    return editor.instruct(f"Give accelerate launch --{name} {str(value).lower()}.", cause)
