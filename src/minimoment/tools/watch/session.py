"""Measures one fixed set of parameters from step to step. The hooks in handle.py call it.

Every rank has a session and measures. Only that of rank 0 has a `Judge`, which writes the records.
"""

from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.tools.watch.judging.judge import Judge
from minimoment.tools.watch.layers import Layers
from minimoment.tools.watch.measuring.backward_steps import BackwardStepCounter
from minimoment.tools.watch.measuring.batches import Batch
from minimoment.tools.watch.measuring.buffers import Buffers, StepInfo, to_reading
from minimoment.tools.watch.measuring.meter import Meter
from minimoment.tools.watch.measuring.optimizer_state import (
    can_lose_updates,
    counted_steps,
    has_state,
)
from minimoment.tools.watch.measuring.passes import PassSurvey
from minimoment.tools.watch.measuring.ranks import Exchange, RankAgreement, rank_and_world_size
from minimoment.tools.watch.measuring.watched_model import WatchedModel, optimizer_params
from minimoment.tools.watch.readings import Reading
from minimoment.tools.watch.records import RecordWriter
from minimoment.tools.watch.run_settings import collect_settings, loaded_releases
from minimoment.torch.engines.deepspeed import RunningEngine
from minimoment.trainers.identify import is_ours
from minimoment.trainers.layerwise import trainers_limit


class AllRanksStop(Exception):
    """The watch must end. Every rank raises this at the same step, so each may remove its hooks."""


class Session:
    """The methods stand in the order in which a step calls them.

    Args:
        trainer: The Hugging Face Trainer that runs the loop, or None.
        previous: The session that this one replaces, because a parameter was unfrozen.

    Attributes:
        meter: The measurements of the step that is under way. None between two steps.
        judge: None on every rank but 0.
    """

    def __init__(
        self,
        model: WatchedModel,
        optimizer: Any,
        *,
        deepspeed: RunningEngine | None,
        trainer: Any,
        folder: Path,
        every: int,
        previous: "Session | None",
        on_write_failure: Callable[[str], None],
    ) -> None:
        if not deepspeed and not model.find_stepped(optimizer_params(optimizer)):
            raise InputError("the optimizer has none of the model's trained parameters")
        if previous:
            steps_taken = previous.steps_taken
        else:
            steps_taken = _steps_before_resuming(optimizer, deepspeed, trainer)
        self.model = model
        self.steps_taken: int = steps_taken
        self.meter: Meter | None = None
        self.judge: Judge | None = None
        self._optimizer = optimizer
        self._deepspeed = deepspeed
        self._every = every
        self._parameters = model.describe()
        self._device = model.gradient_device()
        self._exchange = Exchange()
        self._passes_before = 0  # `layerwise`'s count, when the current backward pass began.
        self._survey, self._counter = PassSurvey(), BackwardStepCounter()
        # DeepSpeed steps once at its start, only to create the state.
        blank_counts = (0, 1) if deepspeed and steps_taken != 1 else (0,)
        self._state_is_blank = not previous and counted_steps(optimizer) in blank_counts
        self._rank, self._ranks = rank_and_world_size()
        if self._rank == 0:
            header = {
                "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
                "every": every,
                "ranks": self._ranks,
                "releases": loaded_releases(),
                "settings": collect_settings(model, optimizer, deepspeed, trainer),
                "parameters": self._parameters.names,
                "layers": Layers(self._parameters.names).names,
            }
            writer = RecordWriter(folder, header, on_write_failure)
            history = previous.judge.history if previous and previous.judge else None
            self.judge = Judge(self._parameters, writer, history)
        subject = self._parameters.names, self._parameters.numels.tolist(), every, steps_taken
        #: The ranks' vote on what they watch. The first `send` waits for the result.
        self._agreement: RankAgreement | None = RankAgreement(subject)

    def is_outdated(self) -> bool:
        """Whether a frozen parameter has become trainable. A step under way is finished first."""
        return self.meter is None and any(tensor.requires_grad for tensor in self.model.frozen)

    def current_meter(self) -> Meter:
        """The meter of this step. The first call after `send` creates it."""
        if self.meter is None:
            self.meter = Meter(self.model, *self._empty_step())
            self.meter.may_discard_passes = self._survey.has_side_passes
        return self.meter

    def _empty_step(self) -> tuple[Buffers, StepInfo]:
        info = StepInfo(self.steps_taken + 1, self._rank, self._ranks, self._is_check)
        return Buffers(len(self._parameters.names), self._device, info), info

    @property
    def _is_check(self) -> bool:
        return (self.steps_taken + 1) % self._every == 0

    @property
    def _layerwise(self) -> Any:
        """The handle of `layerwise`, or None."""
        return self._optimizer._layerwise if is_ours(self._optimizer) else None

    @property
    def is_resuming_passes(self) -> bool:
        """Whether `layerwise` has begun its step, which runs the rest of the backward passes."""
        return bool(self._layerwise and self.meter and self.meter.info.optimizer_called)

    @property
    def _steps_in_backward(self) -> bool:
        return is_ours(self._optimizer) and self._optimizer.steps_in_backward

    @property
    def has_nothing_to_step(self) -> bool:
        """Whether a call of `step()` would only follow a step that the backward pass has ended."""
        return self._steps_in_backward and self._counter.has_ended_step

    def begin_backward(self) -> None:
        if self._layerwise:
            self._passes_before = self._layerwise.backward_passes
        if self._steps_in_backward:
            # The weights will change during this pass, before `step()` is called.
            self.current_meter().before_update(optimizer_params(self._optimizer))
            self.current_meter().info.optimizer_called = True
        elif self.meter and self._is_check and self._survey.have_weights_moved():
            # The script has used the earlier passes' gradients itself, as SAM does.
            self.meter.info.side_passes.update(range(self.meter.info.passes))

    def add_gradient(self, rows: Sequence[int], grad: Tensor, accumulated: Tensor | None) -> None:
        if not self.is_resuming_passes:
            self.current_meter().add_backward_grad(rows, grad, accumulated)
        elif not self._layerwise.repeating:
            self.current_meter().add_deferred_grad(rows, grad)

    def end_backward(self, roots: Any, batch: Batch) -> None:
        """`roots` is the first argument of `torch.autograd.backward`. Scalars are the loss."""
        if self._layerwise and self._layerwise.backward_passes > self._passes_before:
            self.current_meter().pass_has_gradients = True  # With a frozen head, all come later.
        roots = roots if isinstance(roots, list | tuple) else [roots]
        meter = self.meter if self.meter and self.meter.pass_has_gradients else None
        is_side_pass = self._survey_pass(roots, in_model=meter is not None)
        if meter is None:  # It was another model's pass.
            return
        if is_side_pass:
            meter.info.side_passes.add(meter.info.passes)
        are_losses = all(isinstance(root, Tensor) and root.numel() == 1 for root in roots)
        if are_losses and self._deepspeed and self._deepspeed.is_unscaled_loss(roots[0]):
            meter.info.scale_omitted = True
        meter.end_pass(roots if are_losses else [], batch)
        if self._is_check and not (self._deepspeed or self._layerwise):  # They move weights about.
            self._survey.note_weights(optimizer_params(self._optimizer))

    def ends_with_pass(self) -> bool:
        """Whether `step_in_backward()` has taken a step with the pass that has just run."""
        return self._steps_in_backward and self._counter.count_pass(self._optimizer._backward_steps)

    def _survey_pass(self, roots: Sequence[Any], *, in_model: bool) -> bool:
        """Whether the pass served something else too. DeepSpeed lets a script discard no pass."""
        if self._deepspeed or not (self._is_check or self._survey.is_young):
            return False
        stepped = self.model.stepped_leaves(optimizer_params(self._optimizer))
        return self._survey.add([x for x in roots if isinstance(x, Tensor)], stepped, in_model)

    def record_loss_scale(self, get_loss_scale: Callable[[], Any]) -> None:
        """Of nested wrappers, the outermost that has a scale gives it."""
        meter = self.current_meter()
        if meter.info.has_loss_scale:
            return
        scale = get_loss_scale()
        if scale is not None:
            meter.add_scalar("loss_scale", scale)
            meter.info.has_loss_scale = True
            meter.info.skips_nonfinite = True

    def measure_optimizer_input(self, step_kwargs: dict[str, Any]) -> None:
        """Measure the weights and gradients that the optimizer is about to step with."""
        meter, optimizer = self.current_meter(), self._optimizer
        meter.info.optimizer_called = True
        meter.before_update(optimizer_params(optimizer))

        # A fused optimizer gets scaled gradients, and `GradScaler.step` gives it the scale:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/amp/grad_scaler.py#L459
        grad_scale = getattr(optimizer, "grad_scale", None)
        if grad_scale is not None:
            meter.grad_multiplier = 1 / grad_scale
        elif self._layerwise and meter.info.has_loss_scale:  # `unscale_` has changed nothing.
            meter.grad_multiplier = 1 / meter.buffers.summed["loss_scale"]
        elif self._deepspeed:
            factor = self._deepspeed.grad_scale_argument(step_kwargs)
            if factor is not None:
                meter.grad_multiplier = factor

        if is_ours(optimizer):
            # Its update hook will bring the norms, so the gradients need not be read here.
            meter.info.skips_nonfinite |= optimizer.max_grad_norm is not None
            return
        for group in optimizer.param_groups:
            count_lost = meter.info.is_check and can_lose_updates(optimizer, group)
            meter.add_optimizer_grads(group["params"], count_lost_updates=count_lost)

    def finish_measuring(self) -> None:
        meter = self.current_meter()
        lr = self._optimizer.param_groups[0].get("lr")
        if lr is not None:
            meter.add_scalar("lr", lr)
        if is_ours(self._optimizer) and (limit := trainers_limit(self._optimizer)):
            meter.info.skips_nonfinite = True
            meter.apply_trainers_clip(limit, self._optimizer.grad_norm)
        meter.info.drops_non_finite = is_ours(self._optimizer)
        meter.info.adversarial = self._survey.is_adversarial
        if self._state_is_blank and has_state(self._optimizer):
            meter.info.fresh_optimizer, self._state_is_blank = True, False
        meter.before_update(optimizer_params(self._optimizer))  # if a scaler has skipped the step
        meter.finish()

    def send(self, *, failed: bool) -> None:
        """End the step: sum its buffers over the ranks, and start their copy to the host.

        A rank that has `failed` sends empty buffers with a flag, until all stop at the next check.
        """
        if self._agreement and not self._agreement.holds():
            raise AllRanksStop(
                "needs every rank to watch the same parameters, from the same step and with the "
                "same `every`, and has stopped"
            )
        self._agreement = None
        self._counter.end_step()
        meter, self.meter = self.meter, None
        if failed or meter is None:
            buffers, info = self._empty_step()
        else:
            buffers, info = meter.buffers, meter.info
        buffers.summed["failed"] += failed
        self.steps_taken += 1
        self._exchange.send(info, buffers)

    def arrived_readings(self, *, wait: bool) -> list[Reading]:
        """The readings that have reached the host. After a check it always waits for them."""
        after_check = self.steps_taken % self._every == 0
        readings = []
        for info, summed, per_rank in self._exchange.arrived(wait=wait or after_check):
            reading = to_reading(info, self._parameters.numels, summed, per_rank)
            if reading:
                readings.append(reading)
            elif info.is_check or info.ranks == 1:
                # Only a check is read by all ranks at the same step, so only there can they stop.
                raise AllRanksStop(
                    "has failed on another rank, whose log has the cause, and has stopped"
                )
        return readings


def _steps_before_resuming(optimizer: Any, deepspeed: RunningEngine | None, trainer: Any) -> int:
    """The steps that the run has already taken, so that a resumed run continues the count."""
    if trainer:
        return int(trainer.state.global_step)
    if deepspeed:
        return deepspeed.steps_taken
    return counted_steps(optimizer) or 0
