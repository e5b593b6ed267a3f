"""Watching one set of tensors under one engine, from step to step."""

from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from minimoment.core.errors import InputError
from minimoment.step.state import records_of
from minimoment.tools.watch.judging.judge import Judge
from minimoment.tools.watch.measuring.buffers import Buffers, Facts, read
from minimoment.tools.watch.measuring.meter import Meter
from minimoment.tools.watch.measuring.model import WatchedModel
from minimoment.tools.watch.measuring.ranks import Agreement, Exchange, place
from minimoment.tools.watch.records import Journal
from minimoment.tools.watch.settings import releases, settings_of
from minimoment.torch.engines.deepspeed import RunningEngine


class Stopped(Exception):
    """The watch must end, and all ranks know it."""


class Session:
    """All ranks measure, and the first judges and writes.

    Attributes:
        meter: That of the step under way, if one is.
    """

    def __init__(
        self,
        model: WatchedModel,
        optimizer: Any,
        engine: RunningEngine | None,
        trainer: Any,
        folder: Path,
        every: int,
        steps_taken: int | None,
        on_failure: Callable[[str], None],
    ) -> None:
        if not engine and model.stepped.keys().isdisjoint(map(id, tensors_of(optimizer))):
            raise InputError("the optimizer has none of the model's trained parameters")
        self.model, self._every, self._parameters = model, every, model.describe()
        self.steps = (
            _steps_taken(optimizer, engine, trainer) if steps_taken is None else steps_taken
        )
        leaves = (use.leaf() for use in model.uses)
        devices = [leaf.device for leaf in leaves if leaf is not None]
        self._device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
        self._exchange, (rank, self._ranks) = Exchange(), place()
        self.meter: Meter | None = None
        self.judge: Judge | None = None
        if rank == 0:
            header = {
                "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
                "every": every,
                "ranks": self._ranks,
                "releases": releases(),
                "settings": settings_of(model, optimizer, engine, trainer),
                "parameters": self._parameters.names,
            }
            self.judge = Judge(self._parameters, Journal(folder, header, on_failure))
        subject = self._parameters.names, self._parameters.numels.tolist(), every, self.steps
        self._agreement: Agreement | None = Agreement(subject)

    def _blank(self) -> tuple[Buffers, Facts]:
        facts = Facts(self.steps + 1, self._ranks, checking=(self.steps + 1) % self._every == 0)
        return Buffers(len(self._parameters.names), facts.checking, self._device), facts

    def measuring(self) -> Meter:
        """The meter of this step, which begins with the first call."""
        self.meter = self.meter or Meter(self.model, *self._blank())
        return self.meter

    def send(self, *, failed: bool) -> None:
        """End the step. A rank that has failed says so until the next check, where all stop."""
        if self._agreement and not self._agreement.holds():
            raise Stopped(
                "needs every rank to watch the same parameters, from the same step and with the "
                "same `every`, and has stopped"
            )
        meter, self.meter, self._agreement = self.meter, None, None
        buffers, facts = self._blank() if failed or not meter else (meter.buffers, meter.facts)
        buffers.sums["failed"] += failed
        self.steps += 1
        self._exchange.send(facts, buffers)

    def arrived(self, *, wait: bool = False) -> list[Any]:
        """The readings that have reached the host. It waits only for a check."""
        readings = []
        for facts, sums, own in self._exchange.arrived(wait=wait or self.steps % self._every == 0):
            if reading := read(facts, self._parameters.numels, sums, own):
                readings.append(reading)
            elif facts.checking or facts.ranks == 1:
                raise Stopped(
                    "has failed on another rank, whose log has the cause, and has stopped"
                )
        return readings


def tensors_of(optimizer: Any) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _steps_taken(optimizer: Any, engine: RunningEngine | None, trainer: Any) -> int:
    """So that a resumed run goes on counting."""
    if trainer:
        return int(trainer.state.global_step)
    if engine:
        return engine.steps_taken
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    records = [*optimizer.param_groups, *(record for s in states for record in records_of(s))]
    return max(int(record.get("step", 0)) // record.get("passes", 1) for record in records)
