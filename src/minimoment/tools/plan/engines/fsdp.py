"""FSDP as Accelerate sets it up, with each layer a unit. Paddle's stage 3 is counted as FSDP1.

A unit's weights are gathered for its forward pass and again for its backward pass, at whose end
its gradients are reduced together. With `step_in_backward` that happens in every pass.
"""

from dataclasses import dataclass, field

from minimoment.tools.plan.engines.base import EngineSimulator, share
from minimoment.tools.plan.ledger import PASSING
from minimoment.tools.plan.optimizer_memory import SteppedTensor
from minimoment.tools.plan.skeleton import Weight


@dataclass(eq=False)
class _Unit:
    """Weights that are gathered together.

    Attributes:
        stays: Whether it is left gathered between its forward and its backward pass.
        size: Its gathered bytes.
        gradients: The bytes of its whole gradients that wait to be reduced.
    """

    stays: bool
    weights: list[Weight] = field(default_factory=list)
    size: int = 0
    gradients: int = 0
    gathered: bool = False
    fetched: bool = False


class FsdpSimulator(EngineSimulator):
    @property
    def _ranks(self) -> int:
        return self.job.gpus if self.job.zero_stage else 1

    def shard_size(self, size: int) -> int:
        return share(size, self._ranks)

    def gathered_aside(self, generating: bool) -> int:
        """The root and a layer, each with FSDP2's buffer. TRL makes a reference all one unit."""
        sizes = [unit.size for unit in set(self._units.values()) if unit is not self._rest]
        whole = self._copies and not generating and not self.job.framework.startswith("llamaf")
        units = sum(sizes) if whole or self.job.zero_stage < 3 else max(sizes, default=0)
        return (self._rest.size + units) * (1 + self._copies)

    def load(self) -> None:
        job, device = self.job, self.device
        #: FSDP2 gathers into a buffer and copies the weights out. FSDP1 uses the buffer itself.
        self._copies = job.fsdp_version == 2
        if job.offload_param != "none":
            self.offloads, self.home = True, self.host
        self._make_units()
        shards = sum(self._shard_size(weight) for weight in self.trace.weights)
        self.home.add("weights", shards)
        largest = max(sum(map(self.size, unit.weights)) for unit in self._units.values())
        whole = largest if job.sharded_loading else self.whole_size() - device.now["weights"]
        device.spike("weights", max(whole, 0))
        self._tensors = [[self._shard(weight) for weight in group] for group in self.groups]
        self.keep_state(self._tensors)
        self._staged = self._scattered = 0
        self._summing: set[Weight] = set()

    def _shard(self, weight: Weight) -> SteppedTensor:
        rows, *rest = weight.role.shape or (1,)
        by_rows = (share(rows, self._ranks), *rest)
        shape = by_rows if self._copies else (share(weight.numel, self._ranks),)
        return SteppedTensor(shape, self.dtype(weight), (weight,))

    def _shard_size(self, weight: Weight) -> int:
        if weight.quantized:
            return self.shard_size(self.size(weight))
        return self._shard(weight).size

    def _make_units(self) -> None:
        """FSDP2 gets the embedding as a unit, unless it is tied; what is left is the last one."""
        trace, keeps = self.trace, self.job.zero_stage < 3
        self._units = {name: _Unit(keeps) for name in trace.layers}
        self._rest = rest = _Unit(True)
        holders: dict[Weight, list[str]] = {}
        for name, weights in trace.owned.items():
            for weight in weights:
                holders.setdefault(weight, []).append(name)
        self._unit_of = {}
        for weight in trace.weights:
            names = holders[weight]
            if weight.layer is not None:
                unit = self._units[trace.layers[weight.layer]]
            elif self._copies and weight.role.kind == "embedding" and len(names) == 1:
                unit = self._units.setdefault(names[0], _Unit(keeps))
            else:
                unit = rest
                self._units.update(dict.fromkeys(names if self._copies else [""], rest))
            unit.weights.append(weight)
            in_place = not self.job.zero_stage and weight.dtype == self.dtype(weight)
            unit.size += 0 if in_place else self.size(weight, weight.dtype)
            self._unit_of[weight] = unit

    def begin_pass(self) -> None:
        self._order: list[_Unit] = []
        self._active: _Unit | None = None
        self._returned: set[_Unit] = set()

    def _fetch(self, unit: _Unit) -> None:
        if not unit.gathered and not unit.fetched:
            unit.fetched = True
            self.device.add("buffers", unit.size)

    def _gather(self, unit: _Unit, forward: bool) -> None:
        if unit.gathered:
            return
        self._fetch(unit)
        unit.gathered, unit.fetched = True, False
        if self._copies and forward:  # The buffer lives on, so that the next gather can overlap.
            self.device.add("buffers", -self._staged)
            self.device.add("buffers", unit.size)
            self._staged = unit.size
        elif self._copies:
            self.device.spike("buffers", unit.size)

    def _let_go(self, unit: _Unit) -> None:
        if unit.gathered or unit.fetched:
            self.device.add("buffers", -unit.size)
        unit.gathered = unit.fetched = False

    def enter(self, module: str) -> None:
        if (unit := self._units.get(module)) and self.device.phase == "forward":
            self._gather(unit, forward=True)

    def leave(self, module: str) -> None:
        if self.device.phase != "forward":
            return
        if unit := self._units.get(module):
            self._order = [*(each for each in self._order if each is not unit), unit]
            if not unit.stays:
                self._let_go(unit)
        if not module:
            self.device.add("buffers", -self._staged)
            self._staged = 0

    def come_back(self, module: str) -> None:
        owned = self.trace.owned.get(module)
        unit = self._units.get(module) or (self._unit_of[owned[0]] if owned else None)
        if unit is None or unit is self._active:
            return
        # A tied embedding, and FSDP1's root, wait for the end of the backward pass.
        ends_last = any(weight.role.kind == "embedding" for weight in self._rest.weights)
        if self._active and not (self._active is self._rest and ends_last):
            self._reduce(self._active)
        self._active = unit
        if unit in self._returned:
            return
        self._returned.add(unit)
        self._gather(unit, forward=False)
        if at := self._order.index(unit):
            self._fetch(self._order[at - 1])

    def take(self, weight: Weight, size: int) -> None:
        if weight in self._summing:
            self.device.add("buffers", -size)
        else:
            self._unit_of[weight].gradients += size
            self._summing.add(weight)
            if not self.last:
                self.device.move(size, "buffers", "gradients")

    def _reduce(self, unit: _Unit) -> None:
        """The Trainer reduces only after the last micro-batch. Until then gradients stay whole."""
        device, whole = self.device, unit.gradients
        self._let_go(unit)
        if not self.last or not whole:
            return
        device.add("buffers", -self._scattered)
        device.add("buffers", whole)
        # FSDP2 frees the gradients once it has joined them, but holds on to the last.
        last = next(weight for weight in reversed(unit.weights) if weight.trains)
        late = self.size(last, last.dtype) if self._copies and self._ranks > 1 else 0
        line = "buffers" if self.first else "gradients"
        device.add(line, late - whole)
        self._scattered, unit.gradients = whole, 0
        part = share(whole, self._ranks)
        kept = sum(self._shard_size(weight) for weight in unit.weights if weight.trains)
        device.add(PASSING, part)
        if self.job.device == "cpu" and self._ranks > 1:  # gloo reduces a copy
            device.spike("buffers", whole)
        cast = self.offloads or self.job.trained_dtype != self.job.one_pass.trained_dtype
        device.add(PASSING, 0 if cast else -part)
        self.home.add("gradients", kept)
        device.add(PASSING, -part if cast else 0)
        device.add(line, -late)
        if self.small_steps:  # The unit steps at once.
            self.orthogonalise([weight for weight in unit.weights if weight.trains])
            self.home.add("gradients", -kept)

    def end_pass(self) -> None:
        for unit in filter(None, dict.fromkeys([self._active, *self._units.values()])):
            self._reduce(unit)
        self.device.add("buffers", -self._scattered)
        self._scattered = 0

    def step(self) -> None:
        for group in self._tensors:
            self.update(group)
        self.device.clear("gradients")
