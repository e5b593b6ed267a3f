"""Decides the engine (DDP, DeepSpeed, FSDP, Paddle's sharding or Megatron), and what it shards."""

import re
from typing import Any

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.merge.devices import shard_group
from minimoment.tools.runconfig.merge.fsdp import HYBRID_SHARDING_ADVICE, fsdp_cause, resolve_fsdp
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.origins import Origin, Sourced, assumed, default
from minimoment.tools.runconfig.translate.deepspeed import (
    ZERO,
    ZERO_SETTINGS,
    from_model,
    get,
)
from minimoment.tools.runconfig.translate.deepspeed_lookup import launches_with

_OLD_OFFLOAD_KEYS = {"offload_optimizer": "cpu_offload", "offload_param": "cpu_offload_param"}


def resolve_sharding(run: Resolution) -> None:
    """Choose one engine, in this order: Megatron, DeepSpeed, FSDP, Paddle's sharding, DDP, none."""
    arguments = run.arguments
    for name, setting in ZERO_SETTINGS.items():
        run.decide(name, default(setting.default, "DeepSpeed's default"))
    run.decide("fsdp_version", default(0, "no FSDP"))

    fsdp = fsdp_cause(run)
    if fsdp and fsdp.origin.kind == "flag" and run.deepspeed:
        run.deepspeed = None  # The flag overrides the file, and --zero_stage is FSDP's.
    elif fsdp and run.deepspeed and run.deepspeed.config_origin.kind == "default":
        run.deepspeed = None  # Only --zero_stage implied DeepSpeed, and FSDP takes that flag too.
    sharding = arguments.find(_paddle_stage, "sharding")
    if run.framework.paddle:
        run.deepspeed = None
        sharding = arguments.find(values.stage, "zero_stage") or sharding
    is_ddp = run["gpus"] > 1 and not run["device_map"]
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
    elif is_ddp and run.offload and run.ranks_per_batch == 1:
        # Our patch of the Trainer turns FSDP2 on in the place of DDP.
        for name, value in {"engine": "fsdp", "fsdp_version": 2, "zero_stage": 3}.items():
            run.decide(name, Sourced(value, run.offload))
    else:
        run.decide("engine", run.derived_from("gpus", "ddp" if is_ddp else "single"))
        run.decide("zero_stage", sharding, default(0, "no sharding was asked for"))
    if not run.deepspeed and run.fsdp is None:
        _check_no_zero_arguments(run)
    _check_parallelism(run)
    _resolve_loading(run)


def _check_no_zero_arguments(run: Resolution) -> None:
    """Report an argument such as `--offload_optimizer` in a run that has no engine to take it."""
    for name in ZERO_SETTINGS:
        if name not in run.arguments or str(run.arguments[name].value).lower() == "none":
            continue
        origin = run.arguments[name].origin
        if origin.kind == "flag":
            raise origin.error("needs DeepSpeed: add its JSON or --zero_stage.")
        why = "was left out, since the run does not seem to use DeepSpeed"
        run.report_not_understood(origin, why)


def _check_parallelism(run: Resolution) -> None:
    """Report a `device_map` beside a sharding engine, and sharding over only some of the GPUs."""
    if run["device_map"] and run["engine"] != "single":
        origin = run.decided["device_map"].origin
        if run.decided["engine"].origin.kind != "flag":
            why = "has one process split the layers over GPUs, which a sharded run cannot"
            run.report_not_understood(origin if origin.stated else run.decided["gpus"].origin, why)
        run.decide("device_map", run.derived_from("engine", False))
    group = shard_group(run)
    if group and run["zero_stage"] and run["gpus"] > group.value * run.ranks_per_batch:
        run.report_not_understood(
            group.origin,
            f"shards over only some of the {run['gpus']} GPUs. {HYBRID_SHARDING_ADVICE}",
        )


def _megatron_cause(run: Resolution) -> Sourced | None:
    """What makes this a Megatron run, if it is one. A default is attributed to the first file."""
    cause = (
        run.stated("megatron")
        or launches_with(run.launcher, "megatron_lm")
        or run.default("megatron")
    )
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
    run.decide("engine", run.derived_from("zero_stage", "deepspeed"))
    stage = run["zero_stage"]
    run.decide("overlap_comm", default(stage == 3, f"DeepSpeed's default at stage {stage}"))
    auto_sizes = from_model(run.hidden_size or 0)
    for name, setting in ZERO_SETTINGS.items():
        key = f"{ZERO}.{setting.key}"
        alias = f"{ZERO}.{_OLD_OFFLOAD_KEYS.get(name, name)}"
        if key in auto_sizes and get(config.written, key) == "auto":
            run.decide(name, Sourced(auto_sizes[key] or None, config.origin(key)))
        else:
            convert = _size if type(setting.default) is int else setting.convert
            run.decide(name, config.find(convert, key, alias), run.decided[name])
    for name, first_stage in (("offload_optimizer", 1), ("offload_param", 3)):
        if stage < first_stage and run[name] != "none":
            run.decide(name, default("none", f"stage {stage} ignores {name}"))


def _size(value: Any) -> int:
    """Round a size down. A fraction is not refused here, so that `doctor` can report it."""
    return int(values.amount(value))


def _paddle_stage(value: Any) -> int:
    """The stage in Paddle's `--sharding "stage2 offload"`. A bare `--sharding` is stage 1."""
    words = [word for word in values.words(value) if word != "offload"]
    if len(words) > 1 or (words and not re.fullmatch("stage[123]", words[0])):
        raise ValueError('stage1, stage2 or stage3, with or without "offload"')
    return int(words[0][-1]) if words else int(value is True)


def _resolve_loading(run: Resolution) -> None:
    shards_weights = run["zero_stage"] == 3 and run["engine"] != "paddle_sharding"
    by_launcher = None
    if shards_weights and run.deepspeed:
        by_launcher = run.launcher.find(values.switch, "zero3_init_flag")
    if shards_weights and "deepspeed_config_path" in run.arguments:
        why = "ms-swift of the time of --deepspeed_config_path ran without zero.Init"
        fallback = assumed(False, why)
    else:
        fallback = run.as_default(shards_weights)
    run.decide_from_arguments("sharded_loading", by_launcher, fallback)
