"""One measured training run of a causal language model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import torch
from torch.nn.functional import cross_entropy

from minimoment.tools.bench.batches import IGNORED, Batch, Batches
from minimoment.tools.bench.contenders import OptimizerChoice
from minimoment.tools.bench.devices import seconds
from minimoment.tools.profiling.memory import PeakMeter, tensor_bytes


@dataclass(frozen=True)
class TrainingConfig:
    """What every optimizer of a comparison shares, besides the weights and the batches.

    Attributes:
        learning_rate: The peak. The rate rises linearly over the first `warmup` share of the
            steps, and then falls along a cosine to `final_rate` times the peak.
        seed: Seeds dropout, and our optimizers' stochastic rounding.
        evaluations: How often the held-out loss is taken after the start, the end included.
        upcast: Run the forward and backward passes on an fp32 copy of 16-bit weights. The
            optimizer still sees 16-bit weights and gradients.
        autocast: Run them in bf16 on fp32 weights, as mixed precision does.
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
        """The share of the peak rate at a step, counted from 0."""
        rising = max(1, round(self.warmup * steps))
        if step < rising:
            return (step + 1) / rising
        along = min(1.0, (step + 1 - rising) / max(1, steps - rising))
        return self.final_rate + (1 - self.final_rate) * (1 + math.cos(math.pi * along)) / 2


@dataclass(frozen=True)
class TrainingResult:
    """What a run measured.

    Attributes:
        curve: (steps done, held-out loss), from before the first step to after the last.
        training_loss: The loss on each step's batch.
        state_bytes: The memory allocated for the optimizer's state.
        peak_bytes: The most tensor memory in use during a step on the largest batch, or None if
            it was not asked for or torch does not record it on the device.
        step_seconds: The median time to clip and step, without the first step, which compiles.
            None where the steps are part of the backward passes.
    """

    backend: str
    parameters: int
    curve: list[tuple[int, float]]
    training_loss: list[float]
    state_bytes: int
    peak_bytes: int | None
    step_seconds: float | None


def train(
    model: torch.nn.Module,
    spec: OptimizerChoice,
    batches: Batches,
    settings: TrainingConfig,
    on_step: Callable[[int], object] = lambda done: None,
    *,
    initial_loss: float | None = None,
    measure_peak: bool = True,
) -> TrainingResult:
    """Train a fresh model for one step on each batch. The model is used up.

    It maps `input_ids` to an output with `logits`, as transformers' models do. A caller that
    knows the held-out loss of these weights saves an evaluation by giving it as `initial_loss`.
    """
    steps = len(batches.training)
    device = next(model.parameters()).device
    optimizer, step = spec.build(
        model,
        lr=settings.learning_rate,
        betas=settings.betas,
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        accumulation=settings.accumulation,
        **({"seed": settings.seed} if spec.recipe else {}),
    )
    marks = {math.ceil(steps * (n + 1) / settings.evaluations) for n in range(settings.evaluations)}
    if initial_loss is None:
        initial_loss = held_out_loss(model, batches.held_out, settings)
    curve = [(0, initial_loss)]
    losses, times = [], []
    torch.manual_seed(settings.seed)
    for index, batch in enumerate(batches.training):
        for group in optimizer.param_groups:
            group["lr"] = settings.learning_rate * settings.rate_factor(index, steps)
        losses.append(_backward(model, batch, settings))
        times.append(seconds(step, device))
        optimizer.zero_grad()
        if index + 1 in marks:
            curve.append((index + 1, held_out_loss(model, batches.held_out, settings)))
        on_step(index + 1)

    # The meter slows a step down, so it gets one of its own, after the last evaluation.
    peak = None
    if measure_peak and PeakMeter.supports(device):
        largest = max(batches.training, key=lambda batch: batch.inputs.numel())
        # The step replaces `grad_norm`, and torch warns if an older tensor is freed in a meter.
        held = [model, optimizer, getattr(optimizer, "grad_norm", None)]
        with PeakMeter(device, held=held) as meter:
            _backward(model, largest, settings)
            step()
            optimizer.zero_grad()
        peak = meter.peak_bytes
    return TrainingResult(
        backend=spec.backend(optimizer),
        parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        curve=curve,
        training_loss=losses,
        state_bytes=tensor_bytes(optimizer),
        peak_bytes=peak,
        step_seconds=median(times[1:]) if times[1:] and not spec.in_backward else None,
    )


@torch.no_grad()
def held_out_loss(
    model: torch.nn.Module, batches: Sequence[Batch], settings: TrainingConfig | None = None
) -> float:
    """The mean loss of a scored token, in nats."""
    model.eval()
    total = sum(_loss(model, batch, settings or TrainingConfig(0.0)).item() for batch in batches)
    return total / sum(int((batch.targets != IGNORED).sum()) for batch in batches)


def _backward(model: torch.nn.Module, batch: Batch, settings: TrainingConfig) -> float:
    """Backpropagate the mean loss of the batch's scored tokens, and return it."""
    model.train()
    scored, total = int((batch.targets != IGNORED).sum()), 0.0
    for part in map(Batch, *(tokens.chunk(settings.accumulation) for tokens in batch)):
        loss = _loss(model, part, settings) / scored
        loss.backward()
        total += loss.item()
    return total


def _loss(model: torch.nn.Module, batch: Batch, settings: TrainingConfig) -> torch.Tensor:
    """The sum over the batch's scored tokens."""
    device = next(model.parameters()).device
    # Padding is on the right, where a causal model never looks, so no mask is needed.
    inputs = {"input_ids": batch.inputs.to(device), "use_cache": False}
    narrow = {
        name: p for name, p in model.named_parameters() if settings.upcast and p.itemsize == 2
    }
    if narrow:
        copies = {name: p.float() for name, p in narrow.items()}
        logits = torch.func.functional_call(model, copies, kwargs=inputs).logits
    else:
        with torch.autocast(device.type, torch.bfloat16, enabled=settings.autocast):
            logits = model(**inputs).logits
    targets = batch.targets.to(device).flatten()
    return cross_entropy(
        logits.flatten(0, 1).float(), targets, ignore_index=IGNORED, reduction="sum"
    )
