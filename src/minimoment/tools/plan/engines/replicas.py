"""Whole weights on every device: one process, DDP, ZeRO-0, and Paddle's stages 1 and 2."""

from minimoment.core.dtypes import ITEM_BYTES
from minimoment.step.backward import BUCKET_SHARE
from minimoment.tools.plan.engines.base import EngineSimulator, share
from minimoment.tools.plan.ledger import PASSING
from minimoment.tools.plan.optimizer_memory import MinimomentMemory, SteppedTensor
from minimoment.tools.plan.skeleton import Weight

#: Without ZeRO, DeepSpeed reduces gradients through flat copies of this many elements.
_ALL_REDUCE_SIZE = 500_000_000


class ReplicaSimulator(EngineSimulator):
    def load(self) -> None:
        job = self.job
        self.device.add("weights", self.whole_size())
        self._trained = [weight for group in self.groups for weight in group]
        if job.engine == "ddp":  # Its buckets are a second copy of the gradients.
            self.device.add("buffers", sum(map(self.size, self._trained)))
        # Under Paddle, ours step the 16-bit weights themselves and keep remainders.
        replaced = job.paddle and isinstance(self.optimizer, MinimomentMemory)
        self._copies = job.master_weights and job.trained_dtype != "float32" and not replaced
        self._tensors = [[self._held(weight) for weight in group] for group in self.groups]
        self._copy_size = sum(held.size for group in self._tensors for held in group)
        if self._copies:
            self.home.add("master_weights", self._copy_size)
        self.keep_state(self._tensors)
        self._bucket_size = BUCKET_SHARE * sum(weight.numel for weight in self._trained)
        self._waiting: list[Weight] = []

    def _held(self, weight: Weight) -> SteppedTensor:
        shape = weight.role.shape
        if self.job.zero_stage:  # Paddle deals whole tensors out, about evenly.
            shape = (share(weight.numel, self.job.gpus),)
        return SteppedTensor(shape, "float32" if self._copies else self.dtype(weight), (weight,))

    def _kept(self, weight: Weight) -> int:
        size = weight.numel * ITEM_BYTES[self.job.grad_dtype or self.dtype(weight)]
        return share(size, self.job.gpus) if self.job.zero_stage == 2 else size

    def begin_pass(self) -> None:
        job = self.job
        as_it_is = job.zero_stage < 2 and job.grad_dtype in (None, job.trained_dtype)
        self.arriving = "gradients" if self.first and as_it_is else PASSING

    def take(self, weight: Weight, size: int) -> None:
        if self.job.step_in_backward and not self.small_steps:  # an optimizer for each weight
            self.update([self._held(weight)])
            self.device.add(self.arriving, -size)
        elif self.arriving == PASSING:
            self.device.add("gradients", self._kept(weight) if self.first else 0)
            self.device.add(PASSING, -size)
        if self.small_steps:
            self._waiting.append(weight)
            if sum(each.numel for each in self._waiting) >= self._bucket_size:
                self._step_bucket()

    def _step_bucket(self) -> None:
        self.orthogonalise(self._waiting)
        self.device.add("gradients", -sum(map(self._kept, self._waiting)))
        self._waiting = []

    def end_pass(self) -> None:
        if self.small_steps:
            self._step_bucket()
        if self.job.engine == "deepspeed" and self.last:
            count = min(sum(weight.numel for weight in self._trained), _ALL_REDUCE_SIZE)
            self.device.spike("buffers", count * ITEM_BYTES[self.job.trained_dtype])

    def step(self) -> None:
        if self._copies and self.job.engine == "deepspeed":
            self.home.add("optimizer_temporaries", self._copy_size)  # float32 gradients
        for group in () if self.job.step_in_backward else self._tensors:
            self.update(group)
        self.home.clear("optimizer_temporaries")
        self.device.clear("gradients")
