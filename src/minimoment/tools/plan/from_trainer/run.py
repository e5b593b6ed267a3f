"""`LiveRun`: a live trainer as a set-up, which can be planned with any further flags."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from minimoment.tools.plan.from_trainer.batches import LongestBatch, find_longest
from minimoment.tools.plan.from_trainer.subject import Subject
from minimoment.tools.plan.from_trainer.tracer import LiveTracer
from minimoment.tools.plan.job import TrainingJob, build_job
from minimoment.tools.plan.planner import MemoryPlan, make_plan
from minimoment.tools.runconfig import Setup, read_setup
from minimoment.tools.runconfig.settings import PAIRED_OBJECTIVES

#: Advice repeats the names that a set-up uses, and a script knows only these.
_TRAINERS_NAMES = {"batch_size": "per_device_train_batch_size", "chunked_loss": "use_liger_kernel"}
_TRAINERS_NAMES["model"] = "model_name_or_path"


class LiveRun:
    """Reads a trainer and its longest batch.

    Args:
        flags: More flags of `minimoment plan`, such as `--gpu`.
        memory: The bytes of `gpu_memory` and `host_memory`, where they were measured.
        isolated: Whether the run will really train afterwards, so that no example may be used up.
    """

    def __init__(
        self,
        subject: Subject,
        flags: Sequence[str] = (),
        *,
        isolated: bool,
        memory: Mapping[str, Any] | None = None,
    ) -> None:
        self.subject, self._memory = subject, memory or {}
        self.batch = find_longest(subject.loader, subject.epochs, isolated=isolated)
        settings = {"seq_len": _length(self.batch, subject.settings), **subject.settings}
        self._tracer = LiveTracer(subject, self.batch, settings)
        self.setup = read_setup(flags=[*_flags(settings), *flags])

    def build_job(self, setup: Setup) -> TrainingJob:
        job = build_job(setup, self._tracer)
        return replace(
            job, not_understood=(*job.not_understood, *self.subject.doubts), **self._memory
        )

    def plan(self, flags: Sequence[str] = ()) -> MemoryPlan:
        return make_plan(self.build_job(self.setup.with_flags(flags)))


def _length(batch: LongestBatch, settings: dict[str, Any]) -> int:
    """The tokens in a sequence. A batch without padding has one long row for all of them."""
    tokens = {key: shape for key, shape in batch.shapes.items() if key.endswith("input_ids")}
    shape = max(tokens.values(), key=lambda each: each[-1], default=None)
    shape = shape or next(iter(batch.shapes.values()), torch.Size((1, 1)))
    if settings["objective"] == "dpo" and "prompt_input_ids" in tokens:  # Older TRL joins them.
        answers = [each[-1] for key, each in tokens.items() if key != "prompt_input_ids"]
        return tokens["prompt_input_ids"][-1] + max(answers, default=0)
    if settings["objective"] == "grpo":  # Its batch is the longest prompt.
        return shape[-1]
    sequences = settings["batch_size"] * (2 if settings["objective"] in PAIRED_OBJECTIVES else 1)
    return max(math.ceil(shape[-1] / sequences) if shape[0] == 1 else shape[-1], 1)


def _flags(settings: dict[str, Any]) -> list[str]:
    left_out: tuple[str, ...] = ()
    if "deepspeed" in settings:  # It casts the weights, and its config may turn on 16 bits.
        left_out = ("dtype", "trainable_dtype")
        left_out += ("mixed_precision",) if settings["mixed_precision"] == "no" else ()
    elif "fsdp" in settings and settings["mixed_precision"] != "no":
        left_out = ("trainable_dtype",)  # Accelerate casts them up.
    return [
        f"--{_TRAINERS_NAMES.get(k, k)}={v}"
        for k, v in settings.items()
        if v is not None and k not in left_out
    ]
