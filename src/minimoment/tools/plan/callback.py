"""`minimoment.MemoryCallback`, which measures a step of transformers' Trainer with `live`."""

from typing import Any

from minimoment.core.errors import InputError
from minimoment.core.extras import require
from minimoment.tools.plan.live import Breakdown, StepMeter

require("transformers", extra="hf")

from transformers import TrainerCallback  # noqa: E402


class MemoryCallback(TrainerCallback):
    """Measures one training step as `memory_breakdown` does, and prints it on the first rank.

    Args:
        step: Which step of this run to measure. The first creates the optimizer's state, so the
            default is the second. If the run is shorter, its last step is measured.

    Attributes:
        breakdown: This rank's bytes by category, once the step is over.
    """

    def __init__(self, step: int = 2) -> None:
        if not isinstance(step, int) or step < 1:
            raise InputError(f"step must be a whole number of 1 or more, not {step!r}.")
        self.breakdown: Breakdown | None = None
        self._step_to_measure = step
        self._steps_begun = 0
        self._meter: StepMeter | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()  # The meter is still on if an earlier run raised inside its step.
        self._steps_begun = 0

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._steps_begun += 1
        is_last = state.global_step + 1 == state.max_steps
        steps_to_go = self._step_to_measure - self._steps_begun
        if steps_to_go == 0 or (is_last and steps_to_go > 0):
            self._meter = StepMeter(kwargs["model"], kwargs["optimizer"]).__enter__()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        meter = self._stop()
        if meter:
            self.breakdown = meter.result()
            if state.is_world_process_zero:
                print(f"Tensor memory in step {state.global_step}:\n{self.breakdown}")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    def _stop(self) -> StepMeter | None:
        meter, self._meter = self._meter, None
        if meter:
            meter.__exit__()
        return meter
