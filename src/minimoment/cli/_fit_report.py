"""Prints what `minimoment run --fit` has chosen, with its figures and its cost."""

from typing import TYPE_CHECKING, Any

from minimoment.cli._advice import has_thin_margin
from minimoment.cli._output import say_wrapped
from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.sizes import format_bytes

if TYPE_CHECKING:
    from minimoment.tools.fit.choice import Choice
    from minimoment.tools.plan.from_trainer.run import LiveRun
    from minimoment.tools.plan.planner import MemoryPlan


def choice_json(choice: "Choice") -> dict[str, Any]:
    """`flags` is null if nothing that `--fit` may do is enough."""
    flags = None if choice.way is None else " ".join(choice.way.flags)
    return {"flags": flags, "needed_before": choice.before.needed}


def print_choice(run: "LiveRun", choice: "Choice") -> None:
    way, plan = choice.way, choice.plan
    if way is None:
        say_wrapped(f"minimoment --fit cannot make this run fit. It needs {_needs(plan)}.", "bold")
        _detail(_why_not(run, plan))
        if smallest := choice.smallest:
            _detail(f"With {smallest.job.mode or 'checkpointing'} it needs {_needs(smallest)}.")
    elif not way.flags:
        say_wrapped(f"minimoment --fit leaves this run as it is. It needs {_needs(plan)}.", "bold")
    else:
        name = plan.job.mode or "activation checkpointing"
        before = choice.before
        size = format_bytes(before.needed if before.job.gpu_memory else before.host_needed)
        say_wrapped(f"minimoment --fit turns on {name}. Without it the run needs {size}.", "bold")
        _detail(f"Now it needs {_needs(plan)}.")
        _detail(f"Time: {_cost(choice)}.")
        if way.optim and before.job.optim not in OPTIM_NAMES:
            _detail(f"torch's AdamW becomes minimoment's: {' '.join(way.flags)}")
    if way is not None and has_thin_margin(plan):
        _detail("That margin is thin: a plan can be a few percent low.")
    for entry in plan.not_understood:
        _detail(f"Not counted: {entry}")


def _detail(text: str) -> None:
    say_wrapped(text, indent="  ", hanging="  ")


def _needs(plan: "MemoryPlan") -> str:
    job, parts = plan.job, []
    if job.gpu_memory:
        parts.append(f"{format_bytes(plan.needed)} of the GPU's {format_bytes(job.gpu_memory)}")
    if plan.host_needed:
        whole = f"'s {format_bytes(job.host_memory)}" if job.host_memory else "'s memory"
        parts.append(f"{format_bytes(plan.host_needed)} of the host{whole}")
    return ", and ".join(parts)


def _why_not(run: "LiveRun", plan: "MemoryPlan") -> str:
    job = plan.job
    if job.engine == "deepspeed" or job.fsdp_version == 1:
        engine = "DeepSpeed" if job.engine == "deepspeed" else "FSDP1"
        return f"Under {engine} it can only turn on checkpointing, which is not enough."
    if run.subject.keeps_optimizer:
        return f"It cannot use layerwise or offload, since {run.subject.keeps_optimizer}."
    return "It never changes the algorithm, and neither layerwise nor offload is enough."


def _cost(choice: "Choice") -> str:
    """Counted, not measured: a forward pass is a third of a step's arithmetic."""
    plan, before = choice.plan, choice.before.job
    costs = []
    if not (before.gradient_checkpointing or before.layerwise):
        costs.append("a second forward pass, which is about a third more arithmetic")
    if plan.second_pass:
        costs.append("a pass for the clip's norm, which is about 1.75 times the arithmetic")
    if bus := plan.bus:
        seconds = max(bus.to_gpu, bus.to_host) / bus.assumed.bytes_per_second
        costs.append(
            f"the blocks step on the CPU, and up to {format_bytes(bus.to_gpu)} go to the GPU in "
            f"each step ({seconds:.2g} s at an assumed {bus.assumed.bytes_per_second / 1e9:g} GB/s)"
        )
    elif plan.host_peak:
        costs.append(f"up to {format_bytes(plan.host_peak)} wait on the host in each step")
    return "; ".join(costs) or "the same arithmetic, in another order"
