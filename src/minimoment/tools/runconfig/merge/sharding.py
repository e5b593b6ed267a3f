"""Which engine runs, and what it shards."""

import re
from typing import Any

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.merge.devices import shard_group
from minimoment.tools.runconfig.merge.fsdp import HYBRID, fsdp_cause, resolve_fsdp
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.origins import Origin, Sourced, assumed, default
from minimoment.tools.runconfig.translate.deepspeed import (
    ZERO,
    ZERO_SETTINGS,
    from_model,
    get,
    uses,
)

_OLD_OFFLOADS = {"offload_optimizer": "cpu_offload", "offload_param": "cpu_offload_param"}


def resolve_sharding(run: Resolution) -> None:
    arguments = run.arguments
    for name, (_, _, value) in ZERO_SETTINGS.items():
        run.decide(name, default(value, "DeepSpeed's default"))
    run.decide("fsdp_version", default(0, "no FSDP"))

    fsdp = fsdp_cause(run)
    if fsdp and fsdp.origin.kind == "flag" and run.deepspeed:
        run.deepspeed = None  # The flag overrides the file, and --zero_stage is FSDP's.
    elif fsdp and run.deepspeed and run.deepspeed.whole.kind == "default":
        run.deepspeed = None  # Only --zero_stage spoke of DeepSpeed.
    sharding = arguments.find(_paddle_stage, "sharding")
    if run.framework.paddle:
        run.deepspeed = None
        sharding = arguments.find(values.stage, "zero_stage") or sharding
    if megatron := _megatron_cause(run):
        run.deepspeed = None
        run.decide("engine", Sourced("megatron", megatron.origin))
        run.decide("zero_stage", default(1, "Megatron's distributed optimizer"))
    elif run.deepspeed:
        _resolve_deepspeed(run)
    elif fsdp:
        resolve_fsdp(run, fsdp)
    elif sharding and sharding.value:
        run.decide("engine", Sourced("paddle_sharding", sharding.origin))
        run.decide("zero_stage", sharding)
        offload = "offload" in arguments.value(values.words, "sharding", otherwise=())
        if offload and sharding.value > 1:
            run.decide("offload_optimizer", Sourced("cpu", arguments["sharding"].origin))
    else:
        replicas = run["gpus"] > 1 and not run["device_map"]
        run.decide("engine", run.following("gpus", "ddp" if replicas else "single"))
        run.decide("zero_stage", sharding, default(0, "no sharding was asked for"))
    if not run.deepspeed and run.fsdp is None:
        for entry in filter(None, map(arguments.get, ZERO_SETTINGS)):
            if entry.origin.kind == "flag":
                raise entry.origin.error("needs DeepSpeed: add its JSON or --zero_stage.")
            run.doubt(entry.origin, "was left out, since the run does not seem to use DeepSpeed")
    _check_spread(run)
    _resolve_loading(run)


def _check_spread(run: Resolution) -> None:
    """Name the ways of spreading a run that do not go with its engine, or with the plan's."""
    if run["device_map"] and run["engine"] != "single":
        origin = run.decided["device_map"].origin
        if run.decided["engine"].origin.kind != "flag":
            why = "has one process split the layers over GPUs, which a sharded run cannot"
            run.doubt(origin if origin.stated else run.decided["gpus"].origin, why)
        run.decide("device_map", run.following("engine", False))
    group = shard_group(run)
    if group and run["zero_stage"] and run["gpus"] > group.value * run.ranks_per_batch:
        run.doubt(group.origin, f"shards over only some of the {run['gpus']} GPUs. {HYBRID}")


def _megatron_cause(run: Resolution) -> Sourced | None:
    cause = run.stated("megatron") or uses(run.launcher, "megatron_lm") or run.default("megatron")
    if cause.origin.kind == "default" and cause.value:
        return Sourced(True, Origin("file", file=next(iter(run.sources.files), "--framework")))
    return cause if cause.value else None


def _resolve_deepspeed(run: Resolution) -> None:
    config = run.deepspeed
    assert config is not None
    auto = get(config.written, f"{ZERO}.stage") == "auto"
    run.decide(
        "zero_stage",
        config.find(values.stage, f"{ZERO}.stage"),
        default(2, "Accelerate's default") if auto else default(0, "DeepSpeed's default"),
    )
    run.decide("engine", run.following("zero_stage", "deepspeed"))
    stage = run["zero_stage"]
    run.decide("overlap_comm", default(stage == 3, f"DeepSpeed's default at stage {stage}"))
    sizes = from_model(run.hidden_size or 0)
    for name, (key, convert, usual) in ZERO_SETTINGS.items():
        keys = [f"{ZERO}.{key}", f"{ZERO}.{_OLD_OFFLOADS.get(name, name)}"]
        if keys[0] in sizes and get(config.written, keys[0]) == "auto":
            run.decide(name, Sourced(sizes[keys[0]] or None, config.origin(keys[0])))
        else:
            is_size = type(usual) is int
            run.decide(name, config.find(_size if is_size else convert, *keys), run.decided[name])
    for name, least in (("offload_optimizer", 1), ("offload_param", 3)):
        if stage < least and run[name] != "none":
            run.decide(name, default("none", f"stage {stage} ignores {name}"))


def _size(value: Any) -> int:
    """A fraction is let through, so that the doctor can report it."""
    return int(values.amount(value))


def _paddle_stage(value: Any) -> int:
    words = [word for word in values.words(value) if word != "offload"]
    if len(words) > 1 or (words and not re.fullmatch("stage[123]", words[0])):
        raise ValueError('stage1, stage2 or stage3, with or without "offload"')
    return int(words[0][-1]) if words else int(value is True)


def _resolve_loading(run: Resolution) -> None:
    sharded = run["zero_stage"] == 3 and run["engine"] != "paddle_sharding"
    early_swift = sharded and "deepspeed_config_path" in run.arguments
    run.settle(
        "sharded_loading",
        run.launcher.find(values.switch, "zero3_init_flag") if sharded and run.deepspeed else None,
        assumed(False, "ms-swift of the time of --deepspeed_config_path ran without zero.Init")
        if early_swift
        else run.as_default(sharded),
    )
