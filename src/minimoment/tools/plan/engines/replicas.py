"""Engines with unsharded weights: one process, DDP, ZeRO-0, and Paddle's stages 1 and 2."""

from minimoment.core.dtypes import ITEM_BYTES
from minimoment.core.integers import ceil_div
from minimoment.step.backward import BUCKET_SHARE
from minimoment.tools.plan.engines.base import EngineSimulator, total_numel
from minimoment.tools.plan.optimizer_memory import MinimomentMemory, SteppedTensor
from minimoment.tools.plan.timeline import TEMPORARY_GRADIENTS
from minimoment.tools.plan.tracing.meta_model import Weight

#: Without ZeRO, DeepSpeed reduces gradients through flat copies of this many elements:
#: https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py#L156
_ALL_REDUCE_NUMEL = 500_000_000


class ReplicaSimulator(EngineSimulator):
    """A device that holds every weight of its trace. A `zero_stage` here is Paddle's sharding."""

    def load(self) -> None:
        job = self.job
        self.load_weights()
        self._trainable = [weight for group in self.groups for weight in group]
        if job.engine == "ddp":  # DDP's buckets are a second copy of the gradients.
            self.device_timeline.allocate("buffers", self.total_bytes(self._trainable))
            if job.layerwise:  # It frees them in the first forward pass.
                self.device_timeline.free_all("buffers")

        # Under Paddle, minimoment's optimizers step the 16-bit weights and keep remainders.
        uses_remainders = job.paddle and isinstance(self.optimizer, MinimomentMemory)
        self._has_master_weights = (
            job.master_weights and job.trained_dtype != "float32" and not uses_remainders
        )
        self._tensors = [[self._stepped(weight) for weight in group] for group in self.groups]
        self._stepped_bytes = sum(tensor.nbytes for group in self._tensors for tensor in group)
        if self._has_master_weights:
            self.optimizer_timeline.allocate("master_weights", self._stepped_bytes)
        self.allocate_optimizer_state(self._tensors)

        # With `ours_steps_in_backward`, gradients collect in a bucket, which steps when full.
        self._bucket: list[Weight] = []
        self._bucket_capacity = BUCKET_SHARE * total_numel(self._trainable)

    def load_weights(self) -> None:
        self.device_timeline.allocate("weights", self.total_bytes(self.trace.weights))

    def _stepped(self, weight: Weight) -> SteppedTensor:
        """The tensor that the optimizer steps for a weight."""
        shape = weight.role.shape
        if self.job.zero_stage:  # Paddle assigns whole tensors to ranks, about evenly.
            shape = (ceil_div(weight.numel, self.job.gpus),)
        dtype = "float32" if self._has_master_weights else self.storage_dtype(weight)
        return SteppedTensor(shape, dtype, (weight,))

    def _gradient_bytes(self, weight: Weight) -> int:
        """The bytes of the accumulated gradient that this rank keeps."""
        size = weight.numel * ITEM_BYTES[self.job.grad_dtype or self.storage_dtype(weight)]
        return ceil_div(size, self.job.gpus) if self.job.zero_stage == 2 else size

    def begin_pass(self) -> None:
        job = self.job
        neither_sharded_nor_cast = job.zero_stage < 2 and job.grad_dtype in (
            None,
            job.trained_dtype,
        )
        if self.first_pass and neither_sharded_nor_cast:
            self.new_gradient_category = "gradients"
        else:
            self.new_gradient_category = TEMPORARY_GRADIENTS

    def gradient_ready(self, weight: Weight, size: int) -> None:
        if self.job.step_in_backward and not self.ours_steps_in_backward:
            # Another library's optimizer steps in the backward pass as one instance per weight.
            self.step_group([self._stepped(weight)])
            self.device_timeline.free(self.new_gradient_category, size)
        elif self.new_gradient_category == TEMPORARY_GRADIENTS:
            if self.first_pass:
                self.device_timeline.allocate("gradients", self._gradient_bytes(weight))
            self.device_timeline.free(TEMPORARY_GRADIENTS, size)
        if self.ours_steps_in_backward:
            self._bucket.append(weight)
            if total_numel(self._bucket) >= self._bucket_capacity:
                self._step_bucket()

    def _step_bucket(self) -> None:
        self.orthogonalise(self._bucket)
        self.device_timeline.free(
            "gradients", sum(self._gradient_bytes(weight) for weight in self._bucket)
        )
        self._bucket = []

    def end_pass(self) -> None:
        if self.ours_steps_in_backward:
            self._step_bucket()
        if self.job.engine == "deepspeed" and self.last_pass:
            numel = min(total_numel(self._trainable), _ALL_REDUCE_NUMEL)
            self.device_timeline.allocate_briefly(
                "buffers", numel * ITEM_BYTES[self.job.trained_dtype]
            )

    def step(self) -> None:
        if self._has_master_weights and self.job.engine == "deepspeed":
            # DeepSpeed copies all gradients to float32.
            self.optimizer_timeline.allocate("optimizer_temporaries", self._stepped_bytes)
        if not self.job.step_in_backward:
            for group in self._tensors:
                self.step_group(group)
        self.optimizer_timeline.free_all("optimizer_temporaries")
        self.device_timeline.free_all("gradients")
