"""Lists the input that neither went into a setting nor is known to leave memory alone.

While this list has something that could raise the peak, `plan` does not say that the run fits.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from itertools import islice
from typing import Any

from minimoment.tools.runconfig.arguments import Arguments, Unknown
from minimoment.tools.runconfig.frameworks import (
    ALL_ARGUMENTS,
    FRAMEWORKS,
    HYPERPARAMETER_KEYS,
    KEYS_OF_SETTING,
    TRAINER,
    can_change_memory,
    look_up,
    rejects_key,
    setting_of,
    takes,
)
from minimoment.tools.runconfig.identify.launcher import FSDP_OPTIONS, LAUNCHER_OPTIONS
from minimoment.tools.runconfig.merge.own_arguments import judge, suggests_tensors
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.origins import NotUnderstood, Origin, Sourced
from minimoment.tools.runconfig.translate.deepspeed import ZERO, DeepSpeedConfig, get
from minimoment.tools.runconfig.translate.deepspeed_keys import COMMENT_KEY, dotted, unknown_keys
from minimoment.tools.runconfig.vocabulary import ArgumentInfo, load_vocabulary

_DEEPSPEED_EFFECTS = load_vocabulary("deepspeed_memory")
#: Arguments that name another config, whose keys are checked separately.
_CONFIG_REFERENCES = ("deepspeed", "deepspeed_config", "fsdp_config", "config_file")
_MAX_SUGGESTIONS, _MAX_DEEPSPEED_KEYS = 50, 200


def find_unmodelled(run: Resolution) -> Iterator[NotUnderstood]:
    if run["engine"] == "megatron":
        why = "runs Megatron, whose memory and other arguments are not modelled"
        yield NotUnderstood(run.decided["engine"].origin, why)
        return
    for name, entry in run.ignored.items():
        kind = f"an argument of {run.framework.title}"
        ignored = _unknown_name(entry, kind, run.framework.vocabulary)
        is_harmless = name in TRAINER.vocabulary and not can_change_memory(name)
        yield replace(ignored, could_change_memory=False) if is_harmless else ignored
    # A script's own switch for the engine that it runs on says nothing new.
    used = {f"use_{run['engine']}": ArgumentInfo(True, "not_modelled", ("true",))}
    yield from _check_entries(
        run.arguments, lambda name: used.get(name) or look_up(run.framework, name), ALL_ARGUMENTS
    )
    yield from _keys_of_other_frameworks(run)
    yield from _defaults_of_unknown_release(run)
    if run.framework is TRAINER or run.framework.is_library:
        yield from _borrowed_names(run)
    if run.framework is TRAINER:
        yield from _conflicting_keys(run)
    # FSDP's options have their own list, and do nothing without it.
    known = LAUNCHER_OPTIONS | {
        name: ArgumentInfo(switch=False) for name in run.launcher if name.startswith("fsdp_")
    }
    yield from _check_entries(run.launcher, known.get, LAUNCHER_OPTIONS)
    if run.fsdp is not None:
        yield from _check_entries(run.fsdp, FSDP_OPTIONS.get, FSDP_OPTIONS)
    if run.deepspeed:
        yield from _check_deepspeed(run.deepspeed)


def _check_entries(
    written: Arguments, look_up: Callable[[str], ArgumentInfo | None], known: Mapping[str, Any]
) -> Iterator[NotUnderstood]:
    """Report unknown names, uncertain values, and effects on memory that are not counted."""
    unknown_count = 0
    for name, entry in written.items():
        info = look_up(name)
        if info is None:
            unknown_count += 1
            if entry.value is not None and not COMMENT_KEY.match(name):
                # Looking for a close name is slow, so only the first few get a suggestion.
                suggestions = known if unknown_count < _MAX_SUGGESTIONS else {}
                yield _unknown_name(entry, "a known argument", suggestions)
            continue
        matters = name in written.consulted or info.effect != "none"
        affects_memory = name not in HYPERPARAMETER_KEYS
        if entry.origin.doubtful and (matters or name in (*_CONFIG_REFERENCES, "fsdp")):
            was_read = name in _CONFIG_REFERENCES or not isinstance(entry.value, Unknown)
            outcome = "read with its first value" if was_read else "left out"
            why = f"depends on a condition that only a run would decide. It was {outcome}"
            yield NotUnderstood(entry.origin, why, could_change_memory=affects_memory)
        elif isinstance(entry.value, Unknown):
            if matters:
                why = f"is {entry.value}, which only a run would tell. {_remedy(name)}"
                yield NotUnderstood(entry.origin, why, could_change_memory=affects_memory)
        elif effect := info.uncounted_effect(entry):
            yield effect


def _keys_of_other_frameworks(run: Resolution) -> Iterator[NotUnderstood]:
    for name, entry in run.arguments.items():
        if entry.origin.kind == "file" and entry.origin.key and rejects_key(run.framework, name):
            why = f"is not an argument of {run.framework.title}. "
            why += "It was read with the meaning that it has in other frameworks"
            is_harmless = name in HYPERPARAMETER_KEYS or _is_degree_of_one(name, entry)
            yield NotUnderstood(entry.origin, why, could_change_memory=not is_harmless)


def _defaults_of_unknown_release(run: Resolution) -> Iterator[NotUnderstood]:
    """Report the switches that are off in an old TRL and on in a recent one, if either may run."""
    if not (run.framework.is_library and run.sources.complete):
        return
    for setting, flag, only_saves in (
        ("gradient_checkpointing", "--gradient_checkpointing", True),
        ("mixed_precision", "--bf16", False),
    ):
        if run.decided[setting].origin.kind == "assumed":
            why = "is not given. It is off in an old TRL, as planned, and on in a recent one"
            yield NotUnderstood(Origin("flag", flag), why, only_saves=only_saves)


def _is_degree_of_one(name: str, entry: Sourced) -> bool:
    return str(entry.value) == "1" and judge(name, entry.value) == "harmless"


def _borrowed_names(run: Resolution) -> Iterator[NotUnderstood]:
    """Report the names of a user's own script that happen to be a framework's, and suggest sizes.

    What such a name does in that framework says nothing about the script.
    """
    libraries = [framework for framework in FRAMEWORKS.values() if framework.is_library]
    for name, entry in run.arguments.items():
        info = ALL_ARGUMENTS.get(name)
        if entry.origin.kind != "file" or not info or info.effect != "none":
            continue
        is_read = name in run.arguments.consulted or setting_of(name, entry.value)
        if is_read or any(takes(each, name) for each in libraries):
            continue
        if suggests_tensors(name) and judge(name, entry.value) != "harmless":
            yield _unknown_name(entry, "an argument of the Trainer", {})


def _conflicting_keys(run: Resolution) -> Iterator[NotUnderstood]:
    """Report two keys for one size in a user's own script. Only its code knows which one wins."""
    for setting in ("batch_size", "seq_len", "lora_rank"):
        used = run.decided[setting].origin
        if used.kind != "file" or not run[setting]:
            continue
        for name in KEYS_OF_SETTING[setting]:
            entry = run.arguments.get(name)
            if not entry or entry.origin == used or entry.origin.file != used.file:
                continue
            if str(entry.value) not in (str(run[setting]), "None"):
                why = f"and {used.key} could both give {setting}. {used.key} was used"
                yield NotUnderstood(entry.origin, why)


def _remedy(name: str) -> str:
    counts_gpus = re.search("nodes|nproc|num_processes|gpus|devices|hostfile", name.lower())
    return "The count of GPUs may be wrong: add --gpus" if counts_gpus else "Give it as a flag"


def _unknown_name(entry: Sourced, kind: str, known: Mapping[str, Any]) -> NotUnderstood:
    name = entry.origin.key.lstrip("-").replace("-", "_")[:60]
    close = get_close_matches(name, known, n=1, cutoff=0.9)
    why = f"is not {kind}" + (f". It may be a typo for {close[0]}" if close else "")
    judgement = judge(name, entry.value)
    if judgement == "only_saves":
        why += ". By its name, it can only save memory"
    return NotUnderstood(entry.origin, why, judgement != "harmless", judgement == "only_saves")


def _check_deepspeed(config: DeepSpeedConfig) -> Iterator[NotUnderstood]:
    for section, key, _ in islice(unknown_keys(config.written), _MAX_DEEPSPEED_KEYS):
        if not COMMENT_KEY.match(key):
            can_change_memory = section.partition(".")[0] in (
                "",
                ZERO,
                "fp16",
                "bf16",
                "data_types",
            )
            origin: Origin = config.origin(dotted(section, key))
            yield NotUnderstood(origin, "is not a known key of DeepSpeed", can_change_memory)
    for key, info in _DEEPSPEED_EFFECTS.items():
        entry = Sourced(get(config.written, key), config.origin(key))
        if effect := info.uncounted_effect(entry):
            yield effect
