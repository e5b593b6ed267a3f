"""Which loss is trained, and what it holds beside the model: a reference, completions, vLLM."""

import re
from pathlib import PurePath

from minimoment.tools.runconfig.frameworks._base import objective_named
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.origins import Origin, Sourced, assumed, default

_WITHOUT_GENERATION = {
    "num_generations": 1,
    "completion_len": 0,
    "vllm_share": 0.0,
    "vllm_sleeps": False,
}
#: Keys that only one objective's trainer has.
_TELLING = {
    **dict.fromkeys(("num_generations", "reward_funcs", "use_vllm"), "grpo"),
    **dict.fromkeys(("desirable_weight", "undesirable_weight"), "kto"),
    **dict.fromkeys(("simpo_gamma", "cpo_alpha"), "orpo"),
    **dict.fromkeys(("dataset_text_field", "packing", "assistant_only_loss"), "sft"),
    "center_rewards_coefficient": "reward",
}
_OF_PREFERENCES = ("beta", "pref_beta", "max_prompt_length", "precompute_ref_log_probs")
_OTHER_TRAINERS = re.compile(
    r"(?<![a-z])(ppo|gkd|bco|xpo|tpo|sdft|sdpo|ssd|nash_md|prm|gold"
    r"|distill\w*|online_dpo|async_grpo)(?![a-z])"
)
_GENERATION_SIZES = ("generation_batch_size", "steps_per_generation", "trl.generation_batch_size")


def resolve_objective(run: Resolution) -> None:
    stated = run.stated("objective")
    run.decide("objective", stated or (_told(run) if run.framework.objective_by_command else None))
    free = run.stated("reference_free")
    if run["objective"] == "dpo" and free and free.value:
        run.decide("objective", Sourced("orpo", free.origin))
    _resolve_reference(run)
    if run["objective"] == "grpo":
        _resolve_generation(run)
        return
    for name, absent in _WITHOUT_GENERATION.items():
        run.decide(name, run.following("objective", absent))


def _told(run: Resolution) -> Sourced | None:
    """The objective by the command, else by the keys, else by the name of a config file."""
    sources = run.sources
    script = next((file for file, kind in sources.files.items() if kind == "script"), "")
    if _OTHER_TRAINERS.search(sources.task.lower()):
        why = f"runs {sources.task}, whose name tells of a trainer that is not modelled"
        run.doubt(Origin("file", file=script), f"{why}. Add --objective if it is another")
        return None
    by_command = objective_named(sources.task)
    if sources.task != sources.program:  # A subcommand
        return default(by_command or "sft", f"{sources.program} {sources.task}")
    for name, told in _TELLING.items():
        if name in run.arguments and not by_command:
            return Sourced(told, run.arguments[name].origin)
    recipes = [file for file, kind in sources.files.items() if kind == run.framework.name]
    names = [PurePath(*PurePath(file).parts[-parts:]) for file in recipes for parts in (1, 2)]
    for name in (sources.task, *map(str, names)):
        if objective := objective_named(name):
            usual = objective == "sft" and run.as_default(objective)
            return usual or assumed(objective, f"from the name {name}")
    for name in _OF_PREFERENCES:
        if entry := run.arguments.get(name):
            why = "belongs to a loss on preferences, but nothing says which. DPO was assumed"
            run.doubt(entry.origin, f"{why}: add --objective dpo, kto or orpo")
            return assumed("dpo", f"from {entry.origin}")
    return None


def _resolve_reference(run: Resolution) -> None:
    cause = run.following("objective", run["objective"] in ("dpo", "kto"))
    if run["objective"] == "grpo":
        weight = run.stated("kl_weight") or run.default("kl_weight")
        cause = Sourced(weight.value > 0, weight.origin)
    held = Sourced(cause.value and not run["lora_rank"], cause.origin)
    stated = run.stated("reference_model")
    counts = stated and (cause.value or stated.origin.key == "--reference_model")
    run.decide("reference_model", stated if counts else None, held)


def _resolve_generation(run: Resolution) -> None:
    run.settle("num_generations")
    run.settle("completion_len")
    used, mode = run.stated("use_vllm"), run.stated("vllm_mode")
    if used and used.value and (mode is None or mode.value == "colocate"):
        run.settle("vllm_share", run.stated("vllm_utilization") or run.default("vllm_utilization"))
    else:
        run.settle("vllm_share", run.following("objective", 0.0))
    run.settle("vllm_sleeps")
    if not (run["vllm_share"] or (used and used.value)):
        for name in _GENERATION_SIZES:
            if (entry := run.arguments.get(name)) and entry.value is not None:
                run.doubt(entry.origin, "sets how much is generated at once, which is not modelled")
