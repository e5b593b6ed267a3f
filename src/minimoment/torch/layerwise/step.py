"""`optimizer.step()` under `layerwise`: the rest of the window's backward passes, and the updates.

No block may be updated before the global norm is known, or predicted. `WindowStep.run` takes one of
three ways:

1. Nothing waits for the norm. One pass updates each bucket as soon as its gradients are complete.
2. One pass measures each bucket and keeps its gradients, on the host if need be. Then all step.
3. One pass only measures. A second computes the same gradients again, and updates as in 1.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import compress, pairwise
from typing import Any

import torch
from torch import Tensor

from minimoment.step.kernel_cache import CachedKernel
from minimoment.step.signals import deferred_signals
from minimoment.step.update import own_norm
from minimoment.torch.engines import dtensor, fsdp2
from minimoment.torch.layerwise import free_memory, host
from minimoment.torch.layerwise.buckets import Bucket
from minimoment.torch.layerwise.clipping import GradientNorms, NormPredictor
from minimoment.torch.layerwise.host_steps import Gradients, Steps
from minimoment.torch.layerwise.offloading import Offloading
from minimoment.torch.layerwise.ranks import Ranks
from minimoment.torch.layerwise.schedule import schedule
from minimoment.torch.layerwise.tape import Segment, Tape


class WindowStep:
    """One step.

    Attributes:
        repeating: The second pass is running.
        half_done: Some weights have changed, and others have yet to.
    """

    def __init__(
        self,
        optimizer: Any,
        tape: Tape,
        buckets: Sequence[Bucket],
        ranks: Ranks,
        *,
        predict: bool,
        has_scaler: bool,
        loss_scale: Tensor | None,
        offloading: Offloading | None,
    ) -> None:
        self.repeating = self.half_done = False
        self._optimizer, self._tape, self._buckets, self._ranks = optimizer, tape, buckets, ranks
        self._predict, self._has_scaler, self._loss_scale = predict, has_scaler, loss_scale
        self._offloading = offloading
        self._steps = offloading.steps if offloading else Steps()
        self._stages = schedule(tape.reached)
        uses = ranks.maximum([bucket.last_use(self._stages) for bucket in buckets], buckets)
        self._last_uses = dict(zip(buckets, uses, strict=True))
        self._norms = GradientNorms()
        #: Finished gradients that wait for the norm.
        self._waiting: dict[Bucket, list[host.Waiting | None]] = {}

    def run(self) -> Tensor:
        """Update every bucket, and return the true norm of all the gradients."""
        optimizer = self._optimizer
        max_norm, shares = optimizer.max_grad_norm, optimizer._gradient_shares
        if max_norm is None and self._has_scaler:
            max_norm = math.inf  # An overflow skips the step, so the norm still matters.
        trained = [
            layout.fragments[0].info.ordinal
            for bucket in self._buckets
            for tensor, layout, *_ in bucket.params
            if tensor.requires_grad
        ]
        if max_norm is None:
            self._update_all(None)
        elif self._predict and shares.keys() == set(trained):
            self._update_all(max_norm, partial(self._predicted_norm, NormPredictor(shares)))
        else:
            norm = self._measure_all()
            self._update_all(max_norm, lambda *_: norm)
        predicting = self._predict and max_norm is not None
        optimizer._gradient_shares = self._norms.next_shares(shares, trained) if predicting else {}
        return self._norms.norm()

    def _predicted_norm(
        self, predictor: NormPredictor, bucket: Bucket, kernels: Sequence[CachedKernel]
    ) -> Tensor:
        stage = self._last_uses[bucket]
        return predictor.predict(kernels, stage=stage, is_block=bool(bucket.blocks))

    def _measure_all(self) -> Tensor:
        """The first pass. It returns the norm, and puts into `_waiting` what is not repeated."""
        waiting, norms, room = self._buckets_that_wait(), GradientNorms(), self._tape.room
        from_loss = {segment: dict(segment.gradients) for segment in self._tape.reached}

        def measure(bucket: Bucket, gradients: Gradients) -> None:
            kernels = self._optimizer._measure(
                groups=bucket.groups,
                params=bucket.params,
                gradients=gradients,
                loss_scale=self._loss_scale,
            )
            norms.add(kernels)
            if bucket in waiting:
                self._waiting[bucket] = [
                    None if each is None else room.add_finished(dtensor.local_part(tensor, each))
                    for tensor, each in zip(bucket.params.tensors, gradients, strict=True)
                ]

        with self._steps.running():
            for bucket in self._backward(last=len(waiting) == len(self._buckets)):
                self._steps.run(measure, bucket, bucket.take_gradients(), keep=bucket in waiting)
        self.repeating = len(waiting) < len(self._buckets)
        for segment, saved in from_loss.items():
            segment.gradients = saved
        return norms.norm()

    def _buckets_that_wait(self) -> set[Bucket]:
        """All of them, if the host has room. Else those to which `loss.backward()` contributes.

        On a CPU the host is the memory that must be saved. A predicted clip measures only in its
        first step, and takes no memory for that.
        """
        tensors = [tensor for bucket in self._buckets for tensor in bucket.params.tensors]
        size = sum(dtensor.local(tensor).nbytes for tensor in tensors if tensor.requires_grad)
        size += self._offloading.host.missing_state() if self._offloading else 0
        size -= self._tape.room.free_on_host + self._steps.kept_bytes
        arrived = (each for segment in self._tape.reached for each in segment.gradients.values())
        on_cpu = all(each.device.type == "cpu" for each in arrived)
        no_room = on_cpu or self._predict or not free_memory.host_has_room(size)
        must_wait = [not bucket.blocks or bucket.has_gradients() for bucket in self._buckets]
        any_lacks_room, *waits = self._ranks.maximum([no_room, *must_wait], self._buckets)
        return set(compress(self._buckets, waits) if any_lacks_room else self._buckets)

    def _update_all(
        self, max_norm: float | None, norm_of: Callable[..., Tensor] | None = None
    ) -> None:
        """`norm_of(bucket, kernels)` gives the norm that a bucket is clipped by."""
        all_wait = len(self._waiting) == len(self._buckets)
        buckets = self._buckets if all_wait else self._backward(last=True, known=set(self._waiting))

        def update(bucket: Bucket, gradients: Gradients) -> None:
            kernels = self._optimizer._update(
                groups=bucket.groups,
                params=bucket.params,
                gradients=gradients,
                max_grad_norm=max_norm,
                norm_of=partial(norm_of, bucket) if norm_of else own_norm,
                loss_scale=self._loss_scale,
                partial=True,
            )
            self._norms.add(kernels)

        with ExitStack() as stack:
            with self._steps.running():
                for bucket in buckets:
                    if not self.half_done:
                        stack.enter_context(deferred_signals())  # Ctrl-C waits for the whole step.
                        self.half_done = True
                    self._steps.run(update, bucket, self._gradients_of(bucket))
            self._optimizer._skips.end_step()
            self.half_done = False

    def _gradients_of(self, bucket: Bucket) -> Gradients:
        if bucket in self._waiting:
            return [each.get() if each else None for each in self._waiting.pop(bucket)]
        return bucket.take_gradients()

    def _backward(self, *, last: bool, known: Collection[Bucket] = ()) -> Iterator[Bucket]:
        """Run the stages, and yield each bucket when its `.grad`s are complete.

        Args:
            last: No pass follows, so each segment is freed when it has run.
            known: The buckets whose new gradients are dropped, because theirs are waiting.
        """
        ranks, stages = self._ranks, self._stages
        unit_ends = ranks.last_uses(stages, self._last_uses)
        complete_after = defaultdict(list)
        for bucket in sorted(self._buckets, key=self._last_uses.__getitem__):
            ends = [self._last_uses[bucket], *(unit_ends[unit] for unit in bucket.units)]
            complete_after[max(ends)].append(bucket)
        with fsdp2.one_backward_pass(ranks.units):
            for index in range(max(len(stages), max(complete_after) + 1)):
                if index < len(stages):  # Another rank may have more stages.
                    self._run_stage(index, last, known)
                for unit in (unit for unit, end in unit_ends.items() if end == index):
                    unit.reduce()
                ranks.average([each for each in complete_after[index] if each not in known])
                yield from complete_after[index]

    def _run_stage(self, index: int, last: bool, known: Collection[Bucket]) -> None:
        stage, *later = self._stages[index:]
        units = self._ranks.units_for(stage)
        for unit in units:
            unit.unshard()
        passes = pairwise([*stage.passes, later[0].passes[0] if later else []])
        with self._offloading.visit(stage, later) if self._offloading else nullcontext():
            for segments, next_segments in passes:
                for segment in (*segments, *next_segments):
                    for waiting in (*segment.inputs, *segment.gradients.values()):
                        waiting.prefetch()
                run_segments(segments, last)
                for bucket in known:
                    bucket.drop_gradients()
                for unit in units:
                    unit.accumulate()


def run_segments(segments: Sequence[Segment], last: bool) -> None:
    """One backward pass, from the cuts of one call of a block down to the next cuts."""
    edges = [each.edges[index] for each in segments for index in each.gradients]
    gradients = [waiting.get() for each in segments for waiting in each.gradients.values()]
    if edges:
        # Segments may share nodes, such as those of an encoder's last norm.
        torch.autograd.backward(edges, gradients, retain_graph=True)
    for segment in segments:
        segment.gradients = {}
        if last:
            segment.release()
