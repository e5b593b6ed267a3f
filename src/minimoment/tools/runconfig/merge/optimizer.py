"""Decides which optimizer the run really uses, and its hyperparameters."""

from difflib import get_close_matches
from typing import Any

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.errors import InputError
from minimoment.step.recipes import OPTIONS, parse_recipe
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.origins import Sourced, short_repr
from minimoment.tools.runconfig.translate.deepspeed import get

#: The optimizers beside ours that `--optim` accepts.
_OTHER_OPTIMIZERS = """
adamw_torch adamw_torch_fused adamw_torch_xla adamw_torch_npu_fused adamw_hf adamw_apex_fused
adamw_anyprecision adamw_torch_4bit adamw_torch_8bit adamw_bnb_8bit adamw_8bit paged_adamw_8bit
paged_adamw_32bit adafactor adagrad sgd rmsprop rmsprop_bnb rmsprop_bnb_8bit rmsprop_bnb_32bit
ademamix ademamix_8bit paged_ademamix_8bit paged_ademamix_32bit lion_8bit lion_32bit paged_lion_8bit
paged_lion_32bit galore_adamw galore_adamw_8bit galore_adafactor galore_adamw_layerwise
galore_adamw_8bit_layerwise galore_adafactor_layerwise apollo_adamw apollo_adamw_layerwise lomo
adalomo grokadamw stable_adamw schedule_free_adamw schedule_free_radam schedule_free_sgd
adamw adam_mini_package paddle_adamw deepspeed_adam badam muon adamw_torchao_fp8
""".split()  # noqa: SIM905
#: The Trainer's name for each of axolotl's names, and for each class's path in lower case.
_ALIASES = {
    **dict.fromkeys(("ao_adamw_4bit", "torchao.optim.adamw4bit"), "adamw_torch_4bit"),
    **dict.fromkeys(("ao_adamw_8bit", "torchao.optim.adamw8bit"), "adamw_torch_8bit"),
    **dict.fromkeys(("ao_adamw_fp8", "torchao.optim.adamwfp8"), "adamw_torchao_fp8"),
    "torch.optim.muon": "muon",
}


def resolve_optimizer(run: Resolution) -> None:
    run.decide_from_arguments("requested_optim")
    if canonical := _ALIASES.get(run["requested_optim"]):
        run.decide("requested_optim", run.derived_from("requested_optim", canonical))
    if run["requested_optim"] == "adam_mini_package" and _has_our_patches(run):
        run.decide("requested_optim", run.derived_from("requested_optim", "adamw_mini"))
    asked, origin = run["requested_optim"], run.decided["requested_optim"].origin
    choices = [*OPTIM_NAMES, *_OTHER_OPTIMIZERS]
    if asked not in choices and origin.kind == "flag":
        close = get_close_matches(asked, choices, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Ours are {', '.join(OPTIM_NAMES)}."
        raise origin.error(f"names {short_repr(asked)}, which is not an optimizer. {hint}")
    if asked == "adamw":
        asked = "paddle_adamw" if run.framework.paddle else "adamw_torch"
        run.decide("requested_optim", Sourced(asked, origin))
    if asked == "adamw_mini" and run.framework.paddle:
        run.notes.append(
            "adamw_mini was read as minimoment's AdamMini. PaddleNLP's built-in optimizer of that "
            "name differs: it keeps one second moment for each tensor."
        )
    run.decide("optim", _deepspeed_replacement(run), run.decided["requested_optim"])
    run.decide_from_arguments("optim_args")
    try:
        options = parse_recipe(asked, run["optim_args"]).options if asked in OPTIM_NAMES else {}
    except InputError as error:
        raise run.decided["optim_args"].origin.error(f"is not valid: {error}") from None
    _resolve_step_in_backward(run, options.get("step_in_backward"))
    _resolve_hyperparameters(run)


def _has_our_patches(run: Resolution) -> bool:
    """Whether `use_adam_mini` gives our AdamMini, as it does under `minimoment run`."""
    options = run.stated("optim_args")
    has_our_option = options and any(f"{name}=" in options.value for name in OPTIONS)
    is_switch = run.decided["requested_optim"].origin.key.endswith("use_adam_mini")
    return is_switch and bool(run.sources.registered or has_our_option)


def _resolve_step_in_backward(run: Resolution, in_options: bool | None) -> None:
    flag = run.stated("step_in_backward")
    option = None if in_options is None else run.derived_from("optim_args", in_options)
    if flag and option and flag.value != option.value:
        raise flag.origin.error(f"contradicts {option.origin}. Keep one of them.")
    run.decide("step_in_backward", option, flag)


def _deepspeed_replacement(run: Resolution) -> Sourced | None:
    """The optimizer that DeepSpeed uses in place of the requested one, if it replaces it."""
    if run.deepspeed is None:
        return None
    if "optimizer" in run.deepspeed.written:
        kind = str(get(run.deepspeed.written, "optimizer.type", "adam")).lower()
        kind = "adam" if kind in ("adamw", "fusedadam", "cpuadam") else kind
        return Sourced(f"deepspeed_{kind}", run.deepspeed.origin("optimizer"))
    forced = run.from_deepspeed(values.switch, "zero_force_ds_cpu_optimizer")
    # Under offload Accelerate swaps in a CPU optimizer, but `minimoment.register()` exempts ours.
    if run["offload_optimizer"] == "none" or run["requested_optim"] in OPTIM_NAMES:
        return None
    kind = {"adagrad": "adagrad", "lion_32bit": "lion"}.get(run["requested_optim"], "adam")
    swapped = run.derived_from("offload_optimizer", f"deepspeed_{kind}")
    return swapped if forced is None or forced.value else None


def _resolve_hyperparameters(run: Resolution) -> None:
    def beta(index: int) -> Sourced | None:
        def pick(pair: Any) -> float:
            if not isinstance(pair, list) or len(pair) != 2:
                raise ValueError("a pair such as [0.9, 0.999]")
            return values.fraction(pair[index])

        return run.from_deepspeed(pick, "optimizer.params.betas")

    run.decide_from_arguments(
        "learning_rate", run.from_deepspeed(values.amount, "optimizer.params.lr")
    )
    run.decide_from_arguments("adam_beta1", beta(0))
    run.decide_from_arguments("adam_beta2", beta(1))
    run.decide_from_arguments(
        "adam_epsilon", run.from_deepspeed(values.amount, "optimizer.params.eps")
    )
    run.decide_from_arguments(
        "weight_decay", run.from_deepspeed(values.amount, "optimizer.params.weight_decay")
    )
    run.decide_from_arguments(
        "max_grad_norm", run.from_deepspeed(values.amount, "gradient_clipping")
    )
