"""Decides whether a run uses FSDP, and collects its options. `sharding.py` calls it."""

from typing import Any

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import ArgumentLayer, Arguments
from minimoment.tools.runconfig.identify.flags import names_a_file
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.origins import Sourced, default, short_repr
from minimoment.tools.runconfig.parse.documents import read_section
from minimoment.tools.runconfig.translate.deepspeed_lookup import launches_with

HYBRID_SHARDING_ADVICE = "That is not modelled: give --gpus for one such group"
#: The ZeRO stage that each strategy equals. Accelerate also accepts their numbers, from 1.
_STRATEGIES = {
    **dict.fromkeys(("full_shard", "true", "1", "hybrid_shard", "4"), 3),
    **dict.fromkeys(("shard_grad_op", "false", "2", "hybrid_shard_zero2", "5"), 2),
    **dict.fromkeys(("no_shard", "3"), 0),
}


def fsdp_cause(run: Resolution) -> Sourced | None:
    """The argument or launcher option that turns FSDP on, if there is one."""

    def is_on(value: Any) -> bool:
        return value is True or values.words(value) not in ((), ("false",))

    asked = run.arguments.choose(
        fsdp=is_on, fsdp_version=lambda value: values.integer(0)(value) > 0
    )
    if asked is None:
        return launches_with(run.launcher, "fsdp")
    return asked if asked.value else None


def resolve_fsdp(run: Resolution, cause: Sourced) -> None:
    arguments = run.arguments
    options = run.fsdp = _collect_options(run)
    version = values.one_of({"1": 1, "2": 2})
    run.decide("engine", Sourced("fsdp", cause.origin))
    run.decide(
        "fsdp_version",
        arguments.find(version, "fsdp_version"),
        options.find(version, "version"),
        run.default("fsdp_version") if "fsdp" in arguments else default(1, "Accelerate's default"),
    )
    run.decide(
        "zero_stage",
        Sourced(3, run.offload) if run.offload else None,  # It reshards, whatever is set.
        arguments.find(values.one_of({"0": 0, "2": 2, "3": 3}), "zero_stage"),
        options.find(values.one_of(_STRATEGIES), "reshard_after_forward", "sharding_strategy"),
        default(3, "FSDP's default"),
    )
    if run.decided["gpus"].origin.kind != "flag":
        for entry in options.values():
            if "hybrid" in str(entry.value).lower():
                why = f"shards within each node. {HYBRID_SHARDING_ADVICE}"
                run.report_not_understood(entry.origin, why)
    # FSDP has a single offload option. It moves the weights, and the optimizer's work with them.
    offload = arguments.find(values.device, "offload_param", "offload_optimizer")
    if not offload:
        offload = options.find(values.when_on("cpu", off="none"), "offload_params", "cpu_offload")
    for name in ("offload_optimizer", "offload_param"):
        run.decide(name, offload, default("none", "FSDP's default"))


def _collect_options(run: Resolution) -> Arguments:
    """FSDP's options from the launcher, then from `fsdp`, then from `fsdp_config`."""
    layers = [{name: entry for name, entry in run.launcher.items() if name.startswith("fsdp_")}]
    arguments = run.arguments
    fsdp = arguments.get("fsdp")
    if fsdp and names_a_file(str(fsdp.value)):
        # In ms-swift, `--fsdp` can name a file that holds both `fsdp` and `fsdp_config`.
        document = read_section(fsdp)
        if not document:
            raise fsdp.origin.error(f"names {short_repr(str(fsdp.value))}, which was not found.")
        arguments = Arguments([document.entries()])
    if "fsdp" in arguments:
        words = arguments.value(values.words, "fsdp", otherwise=())
        layers.append(_options_of_words(arguments["fsdp"], words))
    reference = arguments.get("fsdp_config")
    if reference and reference.value:
        if document := read_section(reference):
            layers.append(document.entries())
        else:
            run.report_not_understood(reference.origin, "names a file that was not found")
    return Arguments(
        [{name.removeprefix("fsdp_"): entry for name, entry in layer.items()} for layer in layers]
    )


def _options_of_words(entry: Sourced, words: tuple[str, ...]) -> ArgumentLayer:
    """The options that the words in `--fsdp "full_shard auto_wrap"` stand for."""
    options: dict[str, Any] = {}
    for word in words:
        if word == "offload":
            options["cpu_offload"] = True
        elif word == "fsdp2":  # ms-swift's preset
            options |= {"activation_checkpointing": True, "state_dict_type": "SHARDED_STATE_DICT"}
        elif word in _STRATEGIES:
            options["reshard_after_forward"] = word
        elif word != "auto_wrap":
            raise entry.origin.error(
                f"has no option {short_repr(word)}. Choose from: full_shard, shard_grad_op, "
                "no_shard, hybrid_shard, hybrid_shard_zero2, offload, auto_wrap."
            )
    return {name: Sourced(value, entry.origin) for name, value in options.items()}
