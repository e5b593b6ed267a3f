"""Decides the training objective, and what it needs: a reference model, generation and vLLM."""

import re
from pathlib import PurePath

from minimoment.tools.runconfig.frameworks._base import objective_from_name
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.origins import Origin, Sourced, assumed, default

_WITHOUT_GENERATION = {
    "num_generations": 1,
    "completion_len": 0,
    "vllm_share": 0.0,
    "vllm_sleeps": False,
}
#: Keys that only one objective's trainer has.
_OBJECTIVE_OF_KEY = {
    **dict.fromkeys(("num_generations", "reward_funcs", "use_vllm"), "grpo"),
    **dict.fromkeys(("desirable_weight", "undesirable_weight"), "kto"),
    **dict.fromkeys(("simpo_gamma", "cpo_alpha"), "orpo"),
    **dict.fromkeys(("dataset_text_field", "packing", "assistant_only_loss"), "sft"),
    "center_rewards_coefficient": "reward",
}
_PREFERENCE_KEYS = ("beta", "pref_beta", "max_prompt_length", "precompute_ref_log_probs")
_UNMODELLED_TRAINERS = re.compile(
    r"(?<![a-z])(ppo|gkd|bco|xpo|tpo|sdft|sdpo|ssd|nash_md|prm|gold"
    r"|distill\w*|online_dpo|async_grpo)(?![a-z])"
)
_GENERATION_SIZES = ("generation_batch_size", "steps_per_generation", "trl.generation_batch_size")


def resolve_objective(run: Resolution) -> None:
    stated = run.stated("objective")
    if not stated and run.framework.objective_by_command:
        stated = _infer_objective(run)
    run.decide("objective", stated)
    reference_free = run.stated("reference_free")
    if run["objective"] == "dpo" and reference_free and reference_free.value:
        run.decide("objective", Sourced("orpo", reference_free.origin))
    _resolve_reference(run)
    if run["objective"] == "grpo":
        _resolve_generation(run)
        return
    for name, absent in _WITHOUT_GENERATION.items():
        run.decide(name, run.derived_from("objective", absent))


def _infer_objective(run: Resolution) -> Sourced | None:
    """Infer the objective from the command, else from the keys, else from a config file's name."""
    sources = run.sources
    script = next((file for file, kind in sources.files.items() if kind == "script"), "")
    if _UNMODELLED_TRAINERS.search(sources.task.lower()):
        why = f"runs {sources.task}, whose name suggests a trainer that is not modelled"
        run.report_not_understood(
            Origin("file", file=script), f"{why}. Add --objective if it is another"
        )
        return None
    by_command = objective_from_name(sources.task)
    if sources.task != sources.program:  # A subcommand
        return default(by_command or "sft", f"{sources.program} {sources.task}")
    for name, implied in _OBJECTIVE_OF_KEY.items():
        if name in run.arguments and not by_command:
            return Sourced(implied, run.arguments[name].origin)
    recipes = [file for file, kind in sources.files.items() if kind == run.framework.name]
    names = [sources.task]
    for recipe in map(PurePath, recipes):
        names += [recipe.name, str(PurePath(*recipe.parts[-2:]))]  # Alone, then with its folder
    for name in names:
        if objective := objective_from_name(name):
            if objective == "sft":
                return run.as_default(objective)
            return assumed(objective, f"from the name {name}")
    for name in _PREFERENCE_KEYS:
        if entry := run.arguments.get(name):
            why = "belongs to a loss on preferences, but nothing says which. DPO was assumed"
            run.report_not_understood(entry.origin, f"{why}: add --objective dpo, kto or orpo")
            return assumed("dpo", f"from {entry.origin}")
    return None


def _resolve_reference(run: Resolution) -> None:
    needed = run.derived_from("objective", run["objective"] in ("dpo", "kto"))
    if run["objective"] == "grpo":
        kl_weight = run.stated("kl_weight") or run.default("kl_weight")
        needed = Sourced(kl_weight.value > 0, kl_weight.origin)
    # Under LoRA, the model with its adapters turned off is the reference.
    separate_copy = Sourced(needed.value and not run["lora_rank"], needed.origin)
    stated = run.stated("reference_model")
    applies = stated and (needed.value or stated.origin.key == "--reference_model")
    run.decide("reference_model", stated if applies else None, separate_copy)


def _resolve_generation(run: Resolution) -> None:
    run.decide_from_arguments("num_generations")
    run.decide_from_arguments("completion_len")
    use_vllm = run.stated("use_vllm")
    share = _vllm_share(run) if use_vllm and use_vllm.value else run.derived_from("objective", 0.0)
    run.decide_from_arguments("vllm_share", share)
    run.decide_from_arguments("vllm_sleeps")
    if not (run["vllm_share"] or (use_vllm and use_vllm.value)):
        for name in _GENERATION_SIZES:
            if (entry := run.arguments.get(name)) and entry.value is not None:
                run.report_not_understood(
                    entry.origin, "sets how much is generated at once, which is not modelled"
                )


def _vllm_share(run: Resolution) -> Sourced:
    """The share that vLLM takes of a GPU that also trains."""
    utilization, device = run.stated("vllm_utilization"), run.stated("vllm_device")
    mode = run.stated("vllm_mode")
    if mode or not device:
        mode = mode or run.default("vllm_mode")
        if mode.value != "colocate":
            return Sourced(0.0, mode.origin)
        return utilization or run.default("vllm_utilization")
    # "auto" is the card after those that train, or the only card that there is.
    index = re.fullmatch(r"cuda:(\d{1,9})", device.value)
    if int(index[1]) < run["gpus"] if index else run["gpus"] == 1:
        return utilization or Sourced(0.9, device.origin)
    run.notes.append(
        f"{device.origin} gives vLLM a card of its own, beside the {run['gpus']} that train. "
        "That card is not planned."
    )
    return Sourced(0.0, device.origin)
