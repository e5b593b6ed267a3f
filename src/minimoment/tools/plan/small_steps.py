"""What a plan says of a job in which our optimizer steps in the backward pass."""

from collections.abc import Iterator

from minimoment.step.recipes import parse_recipe
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.runconfig.backward import sixteen_bit_flags


def differences(job: TrainingJob) -> Iterator[str]:
    """How its training differs from that with ordinary accumulation and clipping."""
    recipe, passes = parse_recipe(job.optim, job.optim_args), job.gradient_accumulation_steps
    if not recipe.options.get("momentum", True):
        yield "there is no momentum"
    if passes > 1:
        yield f"each of the {passes} micro-batches takes a small step at lr / sqrt({passes})"
    if job.max_grad_norm and (ratio := recipe.arguments(job.max_grad_norm).get("max_grad_ratio")):
        yield f"max_grad_norm becomes max_grad_ratio={ratio:g}, a clip for each tensor"
    elif job.max_grad_norm:
        yield "max_grad_norm is not applied"


def small_step_notes(job: TrainingJob) -> Iterator[str]:
    if found := "; ".join(differences(job)):
        yield f"With step_in_backward the training differs: {found}."
    form = parse_recipe(job.optim, job.optim_args).format_of(job.trained_dtype)
    noisy = job.gradient_accumulation_steps > 1 or not form.has_momentum
    if form.weight == "float32":
        if not job.lora_rank:
            yield (
                "The weights train in float32, which undoes much of step_in_backward's saving. "
                f"Add {sixteen_bit_flags(job, job.framework)}."
            )
    elif form.master_bits == 16 and noisy:
        yield (
            "With step_in_backward, master_bits=16 adds rounding noise that costs loss over a "
            "long run. Use master_bits=20 if it fits: see docs/one-card.md."
        )
