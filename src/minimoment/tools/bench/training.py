"""Train a causal language model once, and measure its loss, its memory and its step time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import torch
from torch.nn.functional import cross_entropy

from minimoment.tools.bench.batches import IGNORED, Batch, Batches
from minimoment.tools.bench.devices import time_call
from minimoment.tools.bench.optimizer_choice import OptimizerChoice
from minimoment.tools.profiling.memory import PeakMeter, tensor_bytes


@dataclass(frozen=True)
class TrainingConfig:
    """The settings that are the same for every optimizer in a comparison.

    Attributes:
        learning_rate: The peak. The rate rises linearly over the first `warmup` share of the
            steps, and then falls along a cosine to `final_rate` times the peak.
        seed: Seeds dropout, and our optimizers' stochastic rounding.
        evaluations: How many times the held-out loss is measured after the start. The last time
            is after the final step.
        upcast: Run the forward and backward passes on an fp32 copy of 16-bit weights. The
            optimizer still sees 16-bit weights and gradients.
        autocast: Run those passes in bf16 on fp32 weights, as mixed precision does.
        accumulation: The backward passes of a step. Each takes an equal part of its batch.
    """

    learning_rate: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    max_grad_norm: float | None = 1.0
    warmup: float = 0.1
    final_rate: float = 0.1
    seed: int = 0
    evaluations: int = 10
    upcast: bool = False
    autocast: bool = False
    accumulation: int = 1

    def rate_factor(self, step: int, steps: int) -> float:
        """The learning rate at a step, which is counted from 0, as a fraction of the peak."""
        warmup_steps = max(1, round(self.warmup * steps))
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        progress = min(1.0, (step + 1 - warmup_steps) / max(1, steps - warmup_steps))
        return self.final_rate + (1 - self.final_rate) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class TrainingResult:
    """The measurements of one training run.

    Attributes:
        curve: (steps done, held-out loss), from before the first step to after the last.
        training_loss: The loss on each step's batch.
        grad_norms: Each step's norm before clipping, if the optimizer reports it.
        state_bytes: The memory allocated for the optimizer's state.
        peak_bytes: The most tensor memory in use during a step on the largest batch, or None if
            it was not asked for or torch does not record it on the device.
        step_seconds: The median time to clip and step, without the first step, which compiles.
            It is None if the optimizer steps inside the backward pass, or runs that pass itself.
    """

    backend: str
    parameters: int
    curve: list[tuple[int, float]]
    training_loss: list[float]
    grad_norms: list[float]
    state_bytes: int
    peak_bytes: int | None
    step_seconds: float | None

    @property
    def initial_loss(self) -> float:
        _, loss = self.curve[0]
        return loss

    @property
    def final_loss(self) -> float:
        _, loss = self.curve[-1]
        return loss


def train(
    model: torch.nn.Module,
    choice: OptimizerChoice,
    batches: Batches,
    config: TrainingConfig,
    on_step: Callable[[int], object] = lambda done: None,
    *,
    initial_loss: float | None = None,
    measure_peak: bool = True,
) -> TrainingResult:
    """Train the model in place, with one step for each batch.

    Args:
        model: Maps `input_ids` to an output with `logits`, as transformers' models do.
        on_step: Called with the number of steps done.
        initial_loss: The held-out loss of the untrained model, if known. It saves an evaluation.
        measure_peak: Measure the peak memory. That takes one more step after the last evaluation,
            so the model's weights are then not those that were evaluated.
    """
    steps = len(batches.training)
    device = next(model.parameters()).device
    seed_option = {"seed": config.seed} if choice.recipe else {}  # Only ours take a seed.
    optimizer, step = choice.build(
        model,
        lr=config.learning_rate,
        betas=config.betas,
        eps=config.eps,
        weight_decay=config.weight_decay,
        max_grad_norm=config.max_grad_norm,
        accumulation=config.accumulation,
        **seed_option,
    )
    evaluation_steps = {
        math.ceil(steps * n / config.evaluations) for n in range(1, config.evaluations + 1)
    }
    if initial_loss is None:
        initial_loss = held_out_loss(model, batches.held_out, config)
    curve = [(0, initial_loss)]
    losses, norms, step_times = [], [], []
    torch.manual_seed(config.seed)
    for index, batch in enumerate(batches.training):
        for group in optimizer.param_groups:
            group["lr"] = config.learning_rate * config.rate_factor(index, steps)
        losses.append(_backward(model, batch, config))
        step_times.append(time_call(step, device))
        if (norm := getattr(optimizer, "grad_norm", None)) is not None:
            norms.append(float(norm))
        optimizer.zero_grad()
        if index + 1 in evaluation_steps:
            curve.append((index + 1, held_out_loss(model, batches.held_out, config)))
        on_step(index + 1)

    # The meter slows a step down, so it measures an extra step that is not timed.
    peak_bytes = None
    if measure_peak and PeakMeter.supports(device):
        largest = max(batches.training, key=lambda batch: batch.inputs.numel())
        # The step replaces `grad_norm`. Keep the old one alive, because torch's profiler warns when
        # a tensor that is older than the profile is freed.
        held = [model, optimizer, getattr(optimizer, "grad_norm", None)]
        with PeakMeter(device, held=held) as meter:
            _backward(model, largest, config)
            step()
            optimizer.zero_grad()
        peak_bytes = meter.peak_bytes
    warm_times = step_times[1:]
    return TrainingResult(
        backend=choice.backend(optimizer),
        parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        curve=curve,
        training_loss=losses,
        grad_norms=norms,
        state_bytes=tensor_bytes(optimizer),
        peak_bytes=peak_bytes,
        step_seconds=median(warm_times)
        if warm_times and not choice.steps_during_backward
        else None,
    )


@torch.no_grad()
def held_out_loss(
    model: torch.nn.Module, batches: Sequence[Batch], config: TrainingConfig | None = None
) -> float:
    """The mean loss over the scored tokens, in nats."""
    model.eval()
    config = config or TrainingConfig(learning_rate=0.0)
    total = sum(_summed_loss(model, batch, config).item() for batch in batches)
    return total / sum(_count_scored_tokens(batch) for batch in batches)


def _count_scored_tokens(batch: Batch) -> int:
    return int((batch.targets != IGNORED).sum())


def _backward(model: torch.nn.Module, batch: Batch, config: TrainingConfig) -> float:
    """Backpropagate the mean loss of the batch's scored tokens, and return it."""
    model.train()
    scored_count, total = _count_scored_tokens(batch), 0.0
    input_parts = batch.inputs.chunk(config.accumulation)
    target_parts = batch.targets.chunk(config.accumulation)
    for inputs, targets in zip(input_parts, target_parts, strict=True):
        loss = _summed_loss(model, Batch(inputs, targets), config) / scored_count
        loss.backward()
        total += loss.item()
    return total


def _summed_loss(model: torch.nn.Module, batch: Batch, config: TrainingConfig) -> torch.Tensor:
    """The sum of the losses of the batch's scored tokens."""
    device = next(model.parameters()).device
    # Padding is on the right, where a causal model never looks, so no mask is needed.
    inputs = {"input_ids": batch.inputs.to(device), "use_cache": False}
    copies = {}
    if config.upcast:
        copies = {name: p.float() for name, p in model.named_parameters() if p.itemsize == 2}
    if copies:
        logits = torch.func.functional_call(model, copies, kwargs=inputs).logits
    else:
        with torch.autocast(device.type, torch.bfloat16, enabled=config.autocast):
            logits = model(**inputs).logits
    targets = batch.targets.to(device).flatten()
    return cross_entropy(
        logits.flatten(0, 1).float(), targets, ignore_index=IGNORED, reduction="sum"
    )
