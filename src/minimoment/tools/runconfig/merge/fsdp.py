"""Whether a run uses FSDP, and with which options."""

from typing import Any

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import Arguments, Layer
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.origins import Sourced, brief, default
from minimoment.tools.runconfig.parse.documents import read_section
from minimoment.tools.runconfig.parse.flags import names_a_file
from minimoment.tools.runconfig.translate.deepspeed import uses

HYBRID = "That is not modelled: give --gpus for one such group"
#: Accelerate also numbers the strategies, from 1.
_STRATEGIES = {
    **dict.fromkeys(("full_shard", "true", "1", "hybrid_shard", "4"), 3),
    **dict.fromkeys(("shard_grad_op", "false", "2", "hybrid_shard_zero2", "5"), 2),
    **dict.fromkeys(("no_shard", "3"), 0),
}


def fsdp_cause(run: Resolution) -> Sourced | None:
    def is_on(value: Any) -> bool:
        return value is True or values.words(value) not in ((), ("false",))

    asked = run.arguments.choose(fsdp=is_on, fsdp_version=lambda value: values.whole(0)(value) > 0)
    return uses(run.launcher, "fsdp") if asked is None else asked if asked.value else None


def resolve_fsdp(run: Resolution, cause: Sourced) -> None:
    arguments = run.arguments
    layers = [{name: entry for name, entry in run.launcher.items() if name.startswith("fsdp_")}]
    own: Arguments = arguments
    if (named := arguments.get("fsdp")) and names_a_file(str(named.value)):  # ms-swift's way
        if not (document := read_section(named)):
            raise named.origin.error(f"names {brief(str(named.value))}, which was not found.")
        own = Arguments([document.entries()])
    if "fsdp" in own:
        layers.append(_fsdp_words(own["fsdp"], own.value(values.words, "fsdp", otherwise=())))
    if (reference := own.get("fsdp_config")) and reference.value:
        if document := read_section(reference):
            layers.append(document.entries())
        else:
            run.doubt(reference.origin, "names a file that was not found")
    options = run.fsdp = Arguments(
        [{name.removeprefix("fsdp_"): entry for name, entry in layer.items()} for layer in layers]
    )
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
        arguments.find(values.one_of({"0": 0, "2": 2, "3": 3}), "zero_stage"),
        options.find(values.one_of(_STRATEGIES), "reshard_after_forward", "sharding_strategy"),
        default(3, "FSDP's default"),
    )
    for entry in options.values() if run.decided["gpus"].origin.kind != "flag" else ():
        if "hybrid" in str(entry.value).lower():
            run.doubt(entry.origin, f"shards within each node. {HYBRID}")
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
        elif word in _STRATEGIES:
            found["reshard_after_forward"] = word
        elif word != "auto_wrap":
            raise entry.origin.error(
                f"has no option {brief(word)}. Choose from: full_shard, shard_grad_op, no_shard, "
                "hybrid_shard, hybrid_shard_zero2, offload, auto_wrap."
            )
    return {name: Sourced(value, entry.origin) for name, value in found.items()}
