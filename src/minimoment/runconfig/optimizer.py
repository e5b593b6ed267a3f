"""Which optimizer steps, and with which rates."""

from difflib import get_close_matches
from typing import Any

from minimoment.core.errors import InputError
from minimoment.core.recipes import NAMES, parse_options
from minimoment.runconfig import values
from minimoment.runconfig.arguments import when_on
from minimoment.runconfig.deepspeed import get
from minimoment.runconfig.origins import Entry, brief
from minimoment.runconfig.resolution import Resolution

_OTHER_OPTIMIZERS = """
adamw_torch adamw_torch_fused adamw_torch_xla adamw_torch_npu_fused adamw_hf adamw_apex_fused
adamw_anyprecision adamw_torch_4bit adamw_torch_8bit adamw_bnb_8bit adamw_8bit paged_adamw_8bit
paged_adamw_32bit adafactor adagrad sgd rmsprop rmsprop_bnb rmsprop_bnb_8bit rmsprop_bnb_32bit
ademamix ademamix_8bit paged_ademamix_8bit paged_ademamix_32bit lion_8bit lion_32bit paged_lion_8bit
paged_lion_32bit galore_adamw galore_adamw_8bit galore_adafactor galore_adamw_layerwise
galore_adamw_8bit_layerwise galore_adafactor_layerwise apollo_adamw apollo_adamw_layerwise lomo
adalomo grokadamw stable_adamw schedule_free_adamw schedule_free_radam schedule_free_sgd
adamw adam_mini_package paddle_adamw deepspeed_adam badam muon
""".split()  # noqa: SIM905


def resolve_optimizer(run: Resolution) -> None:
    arguments = run.arguments
    run.decide(
        "requested_optim",
        arguments.choose(
            use_galore=when_on("galore_adamw"),
            use_apollo=when_on("apollo_adamw"),
            use_badam=when_on("badam"),
            use_adam_mini=when_on("adam_mini_package"),
            use_muon=when_on("muon"),
            optimizer=lambda name: "muon" if "muon" in str(name) else ...,
            optim=values.word,
        ),
        run.default("adamw_torch_fused", paddlenlp="adamw"),
    )
    asked, origin = run["requested_optim"], run.decided["requested_optim"].origin
    choices = [*NAMES, *_OTHER_OPTIMIZERS]
    if asked not in choices and origin.kind == "flag":
        close = get_close_matches(asked, choices, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Ours are {', '.join(NAMES)}."
        raise origin.error(f"names {brief(asked)}, which is not an optimizer. {hint}")
    if asked == "adamw":
        asked = "paddle_adamw" if run.framework == "paddlenlp" else "adamw_torch"
        run.decide("requested_optim", Entry(asked, origin))
    if asked == "adamw_mini" and run.framework == "paddlenlp":
        run.notes.append(
            "adamw_mini was read as minimoment's AdamMini. PaddleNLP's built-in optimizer of that "
            "name differs: it keeps one second moment for each tensor."
        )
    run.decide("optim", _replacement(run), run.decided["requested_optim"])
    run.decide("optim_args", arguments.find(values.text, "optim_args"), run.default(""))
    if asked in NAMES:
        try:
            parse_options(run["optim_args"])
        except InputError as error:
            raise run.decided["optim_args"].origin.error(f"is not valid: {error}") from None
    run.decide(
        "step_in_backward", arguments.find(values.switch, "step_in_backward"), run.default(False)
    )
    _resolve_rates(run)


def _replacement(run: Resolution) -> Entry | None:
    """The optimizer that DeepSpeed puts in the place of the one that was asked for."""
    if run.deepspeed is None:
        return None
    if "optimizer" in run.deepspeed.written:
        kind = str(get(run.deepspeed.written, "optimizer.type", "adam")).lower()
        kind = "adam" if kind in ("adamw", "fusedadam", "cpuadam") else kind
        return Entry(f"deepspeed_{kind}", run.deepspeed.origin("optimizer"))
    forced = run.in_json(values.switch, "zero_force_ds_cpu_optimizer")
    # Registering our names with the Trainer is what stops Accelerate from replacing ours.
    if run["offload_optimizer"] == "none" or run["requested_optim"] in NAMES:
        return None
    kind = {"adagrad": "adagrad", "lion_32bit": "lion"}.get(run["requested_optim"], "adam")
    swapped = run.following("offload_optimizer", f"deepspeed_{kind}")
    return swapped if forced is None or forced.value else None


def _resolve_rates(run: Resolution) -> None:
    def beta(index: int) -> Entry | None:
        def pick(pair: Any) -> float:
            if not isinstance(pair, list) or len(pair) != 2:
                raise ValueError("a pair such as [0.9, 0.999]")
            return values.fraction(pair[index])

        return run.in_json(pick, "optimizer.params.betas")

    def parameter(name: str) -> Entry | None:
        return run.in_json(values.amount, f"optimizer.params.{name}")

    rate = run.default(5e-5, paddlenlp=2e-5, swift=1e-4 if run["lora_rank"] else 1e-5)
    for name, convert, literal, usual in (
        ("learning_rate", values.amount, parameter("lr"), rate),
        ("adam_beta1", values.fraction, beta(0), run.default(0.9)),
        ("adam_beta2", values.fraction, beta(1), run.default(0.999, swift=0.95)),
        ("adam_epsilon", values.amount, parameter("eps"), run.default(1e-8)),
        ("weight_decay", values.amount, parameter("weight_decay"), run.default(0.0, swift=0.1)),
    ):
        run.decide(name, run.arguments.find(convert, name), literal, usual)
    run.decide(
        "max_grad_norm",
        run.arguments.find(lambda value: max(values.number(value), 0.0), "max_grad_norm"),
        run.in_json(values.amount, "gradient_clipping"),
        run.default(1.0),
    )
