"""FSDP as Accelerate sets it up, with each layer a unit. Paddle's stage 3 is counted as FSDP1.

A unit's weights are gathered for its forward pass, and again for its backward pass. At the end of
that, its gradients are reduce-scattered together: in the step's last micro-batch, or in every
micro-batch with `step_in_backward`.

FSDP2 gathers into a buffer and copies the weights out of it. FSDP1 uses the buffer itself.
"""

from dataclasses import dataclass, field

from minimoment.core.integers import ceil_div
from minimoment.tools.plan.engines.base import EngineSimulator
from minimoment.tools.plan.optimizer_memory import SteppedTensor
from minimoment.tools.plan.timeline import TEMPORARY_GRADIENTS
from minimoment.tools.plan.tracing.meta_model import Weight


@dataclass(eq=False)
class _Unit:
    """Weights that are gathered together.

    Attributes:
        reshard_after_forward: Whether they are freed between the forward and the backward pass.
        gathered_bytes: Their size when gathered.
        gradient_bytes: The size of their unsharded gradients that are not yet reduced.
        in_flight: Whether their all-gather has started, but they are not yet in use.
    """

    reshard_after_forward: bool
    weights: list[Weight] = field(default_factory=list)
    gathered_bytes: int = 0
    gradient_bytes: int = 0
    gathered: bool = False
    in_flight: bool = False


class FsdpSimulator(EngineSimulator):
    """Any rank under FSDP. The job's `zero_stage` is the sharding strategy, and 0 is none."""

    @property
    def _shard_count(self) -> int:
        return self.job.gpus if self.job.zero_stage else 1

    @property
    def _is_fsdp2(self) -> bool:
        return self.job.fsdp_version == 2

    def shard_bytes(self, size: int) -> int:
        return ceil_div(size, self._shard_count)

    def gathered_for_auxiliary_forward(self, *, generating: bool) -> int:
        """The root unit, and the largest other unit or all of them. FSDP2's buffers double that."""
        if self.job.offload and not generating:
            return self.two_largest_blocks()
        others = set(self._unit_by_module.values()) - {self._root}
        sizes = [unit.gathered_bytes for unit in others]
        # Under FSDP2, TRL wraps a reference model as a single unit. LLaMA-Factory does not.
        is_llamafactory = self.job.framework.startswith("llamafactory")
        is_one_unit = self._is_fsdp2 and not generating and not is_llamafactory
        if is_one_unit or self.job.zero_stage < 3:
            gathered = self._root.gathered_bytes + sum(sizes)
        else:
            gathered = self._root.gathered_bytes + max(sizes, default=0)
        return 2 * gathered if self._is_fsdp2 else gathered

    def load(self) -> None:
        job, device = self.job, self.device_timeline
        # FSDP offloads the optimizer along with the weights.
        if job.offload_param != "none" or job.offload:
            self.offloads_optimizer = True
            self.optimizer_timeline = self.host_timeline
        self._make_units()
        shards = sum(self._local_bytes(weight) for weight in self.trace.weights)
        self.optimizer_timeline.allocate("weights", shards)
        if job.sharded_loading:  # One unit is unsharded at a time.
            extra = max(self.total_bytes(unit.weights) for unit in self._unit_by_module.values())
        else:
            extra = self.total_bytes(self.trace.weights) - device.current["weights"]
        device.allocate_briefly("weights", max(extra, 0))
        self._tensors = [[self._shard(weight) for weight in group] for group in self.groups]
        self.allocate_optimizer_state(self._tensors)
        # The latest buffer of each collective stays alive until the next one, for overlap.
        self._all_gather_buffer = 0
        self._reduce_scatter_buffer = 0
        self._has_gradient: set[Weight] = set()

    def _shard(self, weight: Weight) -> SteppedTensor:
        """FSDP2 shards a weight by rows, and FSDP1 flattens it."""
        if self._is_fsdp2:
            rows, *rest = weight.role.shape or (1,)
            shape = (ceil_div(rows, self._shard_count), *rest)
        else:
            shape = (ceil_div(weight.numel, self._shard_count),)
        return SteppedTensor(shape, self.storage_dtype(weight), (weight,))

    def _local_bytes(self, weight: Weight) -> int:
        if weight.quantized:
            return self.shard_bytes(self.weight_bytes(weight))
        return self._shard(weight).nbytes

    def _make_units(self) -> None:
        """Make a unit of each layer and, under FSDP2, of an untied embedding.

        All other weights form the root unit.
        """
        trace = self.trace
        reshard = self.job.zero_stage >= 3
        self._root = _Unit(reshard_after_forward=False)
        #: The unit that each module's forward pass gathers.
        self._unit_by_module = {name: _Unit(reshard_after_forward=reshard) for name in trace.layers}
        self._unit_by_weight: dict[Weight, _Unit] = {}
        modules_by_weight: dict[Weight, list[str]] = {}
        for module, weights in trace.module_weights.items():
            for weight in weights:
                modules_by_weight.setdefault(weight, []).append(module)

        for weight in trace.weights:
            modules = modules_by_weight[weight]
            if weight.layer is not None:
                unit = self._unit_by_module[trace.layers[weight.layer]]
            elif self._is_fsdp2 and weight.role.kind == "embedding" and len(modules) == 1:
                new_unit = _Unit(reshard_after_forward=reshard)
                unit = self._unit_by_module.setdefault(modules[0], new_unit)
            else:
                unit = self._root
                # FSDP1 gathers its root when the whole model, whose name is "", begins to run.
                for module in modules if self._is_fsdp2 else [""]:
                    self._unit_by_module[module] = unit
            unit.weights.append(weight)
            self._unit_by_weight[weight] = unit
            if self.job.zero_stage or weight.dtype != self.storage_dtype(weight):
                unit.gathered_bytes += self.weight_bytes(weight, weight.dtype)

    def begin_pass(self) -> None:
        self._forward_order: list[_Unit] = []
        self._unit_in_backward: _Unit | None = None
        self._reached_in_backward: set[_Unit] = set()

    def _start_all_gather(self, unit: _Unit) -> None:
        if not unit.gathered and not unit.in_flight:
            unit.in_flight = True
            self.device_timeline.allocate("buffers", unit.gathered_bytes)

    def _unshard(self, unit: _Unit, *, forward: bool) -> None:
        if unit.gathered:
            return
        self._start_all_gather(unit)
        unit.gathered = True
        unit.in_flight = False
        if self._is_fsdp2 and forward:
            self.device_timeline.free("buffers", self._all_gather_buffer)
            self.device_timeline.allocate("buffers", unit.gathered_bytes)
            self._all_gather_buffer = unit.gathered_bytes
        elif self._is_fsdp2:
            self.device_timeline.allocate_briefly("buffers", unit.gathered_bytes)

    def _reshard(self, unit: _Unit) -> None:
        if unit.gathered or unit.in_flight:
            self.device_timeline.free("buffers", unit.gathered_bytes)
        unit.gathered = False
        unit.in_flight = False

    def pre_forward(self, module: str) -> None:
        unit = self._unit_by_module.get(module)
        if unit and self.device_timeline.phase == "forward":
            self._unshard(unit, forward=True)

    def post_forward(self, module: str) -> None:
        if self.device_timeline.phase != "forward":  # A checkpoint is being recomputed.
            return
        unit = self._unit_by_module.get(module)
        if unit:
            if unit in self._forward_order:
                self._forward_order.remove(unit)
            self._forward_order.append(unit)
            if unit.reshard_after_forward:
                self._reshard(unit)
        if module == "":
            self.device_timeline.free("buffers", self._all_gather_buffer)
            self._all_gather_buffer = 0

    def pre_backward(self, module: str) -> None:
        """On reaching another unit: reduce the previous one, gather this one, prefetch the next."""
        unit = self._unit_by_module.get(module)
        weights = self.trace.module_weights.get(module)
        if unit is None and weights:
            unit = self._unit_by_weight[weights[0]]
        previous = self._unit_in_backward
        if unit is None or unit is previous:
            return
        # A root that holds the embedding (a tied one, or any under FSDP1) gets its last gradient
        # only at the end of the backward pass.
        root_ends_last = any(weight.role.kind == "embedding" for weight in self._root.weights)
        if previous and not (previous is self._root and root_ends_last):
            self._finish_backward(previous)
        self._unit_in_backward = unit
        if unit in self._reached_in_backward:
            return
        self._reached_in_backward.add(unit)
        self._unshard(unit, forward=False)
        index = self._forward_order.index(unit)
        if index > 0:
            self._start_all_gather(self._forward_order[index - 1])

    def gradient_ready(self, weight: Weight, size: int) -> None:
        if weight in self._has_gradient:  # The new gradient is added to the earlier one.
            self.device_timeline.free("buffers", size)
            return
        self._has_gradient.add(weight)
        self._unit_by_weight[weight].gradient_bytes += size
        if not self.last_pass:
            self.device_timeline.recategorise(size, source="buffers", target="gradients")

    def _finish_backward(self, unit: _Unit) -> None:
        self._reshard(unit)
        # The Trainer reduces only in the last micro-batch. Until then gradients stay unsharded.
        if self.last_pass and unit.gradient_bytes:
            self._reduce_scatter(unit)

    def _reduce_scatter(self, unit: _Unit) -> None:
        device = self.device_timeline
        trainable = [weight for weight in unit.weights if weight.trainable]
        unsharded = unit.gradient_bytes
        unit.gradient_bytes = 0

        # The gradients are copied into one input buffer and freed. FSDP2 holds on to the last one
        # until the reduction is over.
        device.free("buffers", self._reduce_scatter_buffer)
        device.allocate("buffers", unsharded)
        self._reduce_scatter_buffer = unsharded
        freed_late = 0
        if self._is_fsdp2 and self._shard_count > 1:
            freed_late = self.weight_bytes(trainable[-1], trainable[-1].dtype)
        category = "buffers" if self.first_pass else "gradients"
        device.free(category, unsharded - freed_late)

        # The output becomes the sharded gradients, unless it must be cast or offloaded.
        output = self.shard_bytes(unsharded)
        sharded = sum(self._local_bytes(weight) for weight in trainable)
        device.allocate(TEMPORARY_GRADIENTS, output)
        if self.job.device == "cpu" and self._shard_count > 1:  # gloo reduces a copy.
            device.allocate_briefly("buffers", unsharded)
        if self.offloads_optimizer or self.job.trained_dtype != self.job.pass_spec.trained_dtype:
            self.optimizer_timeline.allocate("gradients", sharded)
            device.free(TEMPORARY_GRADIENTS, output)
        else:
            device.free(TEMPORARY_GRADIENTS, output)
            device.allocate("gradients", sharded)
        device.free(category, freed_late)

        if self.ours_steps_in_backward:
            self.orthogonalise(trainable)
            self.optimizer_timeline.free("gradients", sharded)

    def end_pass(self) -> None:
        if self._unit_in_backward:
            self._finish_backward(self._unit_in_backward)
        for unit in self._unit_by_module.values():
            self._finish_backward(unit)
        self.device_timeline.free("buffers", self._reduce_scatter_buffer)
        self._reduce_scatter_buffer = 0

    def step(self) -> None:
        for group in self._tensors:
            self.step_group(group)
        self.device_timeline.free_all("gradients")
