"""Which engine runs, on how many GPUs, and what it shards."""

import re
from typing import Any

from minimoment.runconfig import values
from minimoment.runconfig.arguments import Arguments, Layer
from minimoment.runconfig.merge.resolution import Resolution
from minimoment.runconfig.origins import Sourced, assumed, brief, default
from minimoment.runconfig.parse.documents import read_section
from minimoment.runconfig.translate.deepspeed import ZERO, ZERO_SETTINGS, from_model, get, uses

_OLD_OFFLOADS = {"offload_optimizer": "cpu_offload", "offload_param": "cpu_offload_param"}
#: Accelerate also numbers the strategies, from 1.
_FSDP_STRATEGIES = {
    **dict.fromkeys(("full_shard", "true", "1", "hybrid_shard", "4"), 3),
    **dict.fromkeys(("shard_grad_op", "false", "2", "hybrid_shard_zero2", "5"), 2),
    **dict.fromkeys(("no_shard", "3"), 0),
}


def resolve_sharding(run: Resolution) -> None:
    arguments = run.arguments
    run.settle("tensor_parallel")
    run.settle("pipeline_parallel")
    run.settle(
        "gpus",
        run.launcher.find(values.whole(1), "num_processes"),
        _gpus_of_batch(run),
        assumed(run["tensor_parallel"] * run["pipeline_parallel"], "no --gpus was given"),
    )
    run.settle("gpu_memory")
    for name, (_, _, value) in ZERO_SETTINGS.items():
        run.decide(name, default(value, "DeepSpeed's default"))
    run.decide("fsdp_version", default(0, "no FSDP"))

    fsdp = _fsdp_cause(run)
    if fsdp and fsdp.origin.kind == "flag" and run.deepspeed:
        run.deepspeed = None  # The flag overrides the file, and --zero_stage is FSDP's.
    elif fsdp and run.deepspeed and run.deepspeed.whole.kind == "default":
        run.deepspeed = None  # Only --zero_stage spoke of DeepSpeed.
    sharding = arguments.find(_paddle_stage, "sharding")
    if run.framework.paddle:
        run.deepspeed = None
        sharding = arguments.find(values.stage, "zero_stage") or sharding
    if run.deepspeed:
        _resolve_deepspeed(run)
    elif fsdp:
        _resolve_fsdp(run, fsdp)
    elif sharding and sharding.value:
        run.decide("engine", Sourced("paddle_sharding", sharding.origin))
        run.decide("zero_stage", sharding)
        offload = "offload" in arguments.value(_words, "sharding", otherwise=())
        if offload and sharding.value > 1:
            run.decide("offload_optimizer", Sourced("cpu", arguments["sharding"].origin))
    else:
        run.decide("engine", run.following("gpus", "ddp" if run["gpus"] > 1 else "single"))
        run.decide("zero_stage", sharding, default(0, "no sharding was asked for"))
    if not run.deepspeed and run.fsdp is None:
        for name in ZERO_SETTINGS:
            if name in arguments and arguments[name].origin.kind == "flag":
                raise arguments[name].origin.error("needs DeepSpeed: add its JSON or --zero_stage.")
    _resolve_loading(run)


def _gpus_of_batch(run: Resolution) -> Sourced | None:
    """Three literal batch sizes leave DeepSpeed one possible number of GPUs."""
    total = run.in_json(values.whole(1), "train_batch_size")
    micro = run.in_json(values.whole(1), "train_micro_batch_size_per_gpu")
    steps = run.in_json(values.whole(1), "gradient_accumulation_steps")
    if not (total and micro and steps) or total.value % (micro.value * steps.value):
        return None
    return assumed(total.value // (micro.value * steps.value), f"from {total.origin}")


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


def _words(value: Any) -> tuple[str, ...]:
    return () if isinstance(value, bool) else tuple(word.lower() for word in values.names(value))


def _paddle_stage(value: Any) -> int:
    words = [word for word in _words(value) if word != "offload"]
    if len(words) > 1 or (words and not re.fullmatch("stage[123]", words[0])):
        raise ValueError('stage1, stage2 or stage3, with or without "offload"')
    return int(words[0][-1]) if words else int(value is True)


def _fsdp_cause(run: Resolution) -> Sourced | None:
    def is_on(value: Any) -> bool:
        return value is True or _words(value) not in ((), ("false",))

    asked = run.arguments.choose(fsdp=is_on, fsdp_version=lambda value: values.whole(0)(value) > 0)
    return uses(run.launcher, "fsdp") if asked is None else asked if asked.value else None


def _resolve_fsdp(run: Resolution, cause: Sourced) -> None:
    arguments = run.arguments
    layers = [{name: entry for name, entry in run.launcher.items() if name.startswith("fsdp_")}]
    if "fsdp" in arguments:
        layers.append(_fsdp_words(arguments["fsdp"], arguments.value(_words, "fsdp", otherwise=())))
    if (reference := arguments.get("fsdp_config")) and reference.value:
        if document := read_section(reference):
            layers.append(document.entries())
        else:
            run.notes.append(f"{reference.origin} names a file that was not found.")
    options = run.fsdp = Arguments(
        [{name.removeprefix("fsdp_"): entry for name, entry in layer.items()} for layer in layers]
    )
    version = values.one_of({"1": 1, "2": 2})
    run.decide("engine", Sourced("fsdp", cause.origin))
    run.decide(
        "fsdp_version",
        arguments.find(version, "fsdp_version"),
        options.find(version, "version"),
        run.as_default(2) if "fsdp" in arguments else default(1, "Accelerate's default"),
    )
    run.decide(
        "zero_stage",
        arguments.find(values.one_of({"0": 0, "2": 2, "3": 3}), "zero_stage"),
        options.find(values.one_of(_FSDP_STRATEGIES), "reshard_after_forward", "sharding_strategy"),
        default(3, "FSDP's default"),
    )
    if any("hybrid" in str(entry.value).lower() for entry in options.values()):
        run.notes.append("Hybrid sharding shards within one node: give --gpus for one node.")
    # FSDP has one offload, which moves the weights and so the optimizer's work with them.
    offload = arguments.find(values.device, "offload_param", "offload_optimizer") or options.find(
        values.when_on("cpu", "none"), "offload_params", "cpu_offload"
    )
    for name in ("offload_optimizer", "offload_param"):
        run.decide(name, offload, default("none", "FSDP's default"))


def _fsdp_words(entry: Sourced, words: tuple[str, ...]) -> Layer:
    found: dict[str, Any] = {}
    for word in words:
        if word == "offload":
            found["cpu_offload"] = True
        elif word == "fsdp2":  # ms-swift's preset
            found |= {"activation_checkpointing": True, "state_dict_type": "SHARDED_STATE_DICT"}
        elif word in _FSDP_STRATEGIES:
            found["reshard_after_forward"] = word
        elif word != "auto_wrap":
            raise entry.origin.error(
                f"has no option {brief(word)}. Choose from: full_shard, shard_grad_op, no_shard, "
                "hybrid_shard, hybrid_shard_zero2, offload, auto_wrap."
            )
    return {name: Sourced(value, entry.origin) for name, value in found.items()}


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
