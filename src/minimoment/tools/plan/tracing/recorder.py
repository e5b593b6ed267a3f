"""Logs each allocation and release of a pass on fake tensors, and where in the model it happens.

torch's `MemTracker` follows storages in the same way, but it keeps only peaks. The engine
simulators need the whole sequence, to put their own buffers between the model's allocations.
"""

import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from minimoment.tools.plan.job import PassSpec
from minimoment.tools.plan.timeline import TEMPORARY_GRADIENTS
from minimoment.tools.plan.tracing import gpu_ops
from minimoment.tools.plan.tracing.losses import TILE_VOCABULARY
from minimoment.tools.plan.tracing.meta_model import MetaModel, SkippedLayer, output_head
from minimoment.torch.dispatch import is_fake
from minimoment.torch.layerwise.lazy_tensor import LazyLogits

aten = torch.ops.aten

EventKind = Literal[
    "memory",  # The category `name` changes by `size` bytes.
    "pre_forward",  # The forward pass of the module `name` begins, or its recomputation does.
    "post_forward",  # That forward pass ends.
    "backward",  # The backward pass begins.
    "pre_backward",  # The backward pass reaches the module `name`.
    "gradient",  # The gradient of the weight `name` is complete. The engine must free it.
    "generate",  # An auxiliary forward pass begins, in which the model generates completions.
    "reference",  # An auxiliary forward pass begins, in which the reference model runs.
    "forward",  # The auxiliary forward pass ends. Its modules logged no events.
    # Under `layerwise`:
    "block",  # The deferred backward pass of the block `name` begins.
    "release",  # That pass has ended, and its checkpointed inputs are released.
    "host",  # The category `name` changes by `size` bytes on the host.
]
#: A position in the model is the index of a layer, or this value for what precedes the layers, or
#: the number of layers for what follows them.
BEFORE_LAYERS = -1


class BlockId(NamedTuple):
    """Pairs an allocation with its release. `position` is where the model allocated it."""

    position: int = BEFORE_LAYERS
    key: Hashable = None


class Event(NamedTuple):
    """One thing that happens in a pass. `EventKind` says what `name` and `size` mean."""

    kind: EventKind
    name: str = ""
    size: int = 0
    block_id: BlockId = BlockId()


@dataclass(eq=False)
class Allocation:
    """One storage of the traced pass.

    Attributes:
        position: Where the shortened model allocated it.
        freed_by_another_layer: True for a tensor that passes between layers, such as an output.
        is_weight_gradient: If so, the engine frees it, and its release is not logged.
    """

    size: int
    category: str
    position: int
    freed_by_another_layer: bool = False
    is_weight_gradient: bool = False


class MemoryChange(NamedTuple):
    """An allocation or its release. It becomes an `Event` only when the pass is over.

    Until then its category can change, as when a tensor turns out to be a weight's gradient.
    """

    allocation: Allocation
    freed: bool


@dataclass
class LayerSegment:
    """The log of one traced layer's forward or backward pass. `layer` is None outside layers."""

    layer: int | None
    entries: list[Event | MemoryChange] = field(default_factory=list)


class _LiveStorage(NamedTuple):
    """`finalizer` is a weak reference whose callback logs the release. It must be kept alive."""

    allocation: Allocation
    finalizer: Any


class Recorder(TorchDispatchMode):
    """Logs each storage when an operator returns it, and again when it is garbage-collected.

    Args:
        resident: Tensors that exist before the pass, such as the weights. They are not logged.
    """

    def __init__(self, meta: MetaModel, spec: PassSpec, resident: Iterable[Tensor]) -> None:
        super().__init__()
        self.segments = [LayerSegment(layer=None)]
        self._meta = meta
        self._spec = spec
        self._in_backward = False
        #: True from the end of the layers until the backward pass reaches them.
        self._in_head_or_loss = False
        #: True from the return of the last layer until the segment after it is started.
        self._last_layer_returned = False
        self._auxiliary: EventKind | None = None
        self._position_outside_layers = BEFORE_LAYERS
        self._live: dict[int, _LiveStorage] = {}
        # The storages are kept, so that their ids stay valid.
        self._resident = [tensor.untyped_storage() for tensor in resident]
        self._resident_ids = {id(storage) for storage in self._resident}

        self._head = output_head(meta.model)
        # Logits are recognised by these sizes, which differ under tensor parallelism. A head with
        # one output gives a reward, not logits.
        head_rows = self._head.weight.shape[0] if self._head is not None else 1
        self._vocabulary_sizes = {head_rows, getattr(self._head, "out_features", head_rows)} - {1}

        for name, module in meta.model.named_modules():
            if not isinstance(module, SkippedLayer):
                module.register_forward_pre_hook(partial(self._pre_forward, name))
                module.register_forward_hook(partial(self._post_forward, name), always_call=True)
        for name, tensor in meta.model.named_parameters():
            if tensor.requires_grad:
                tensor.register_post_accumulate_grad_hook(partial(self._gradient_ready, name))

    @contextmanager
    def auxiliary_forward(self, kind: Literal["generate", "reference"]) -> Iterator[None]:
        """Mark a forward pass for which the trained model's engine gets no module events."""
        self.log(Event(kind))
        self._auxiliary = kind
        yield
        self._auxiliary = None
        self.log(Event("forward"))

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        self._in_backward = True
        self.log(Event("backward"))
        yield
        self.segments.append(LayerSegment(layer=None))
        self._in_backward = self._spec.layerwise  # Its blocks' backward passes are still to come.

    def begin_block(self, name: str) -> None:
        """Under `layerwise`, the deferred backward pass of this block begins."""
        self._in_head_or_loss = False
        self.segments.append(LayerSegment(self._meta.layer_index(name)))
        self.log(Event("block", name))

    def free_remaining(self) -> None:
        """Log the release of what the model still holds, such as a cached table of positions."""
        self.segments.append(LayerSegment(layer=None))
        for storage_id in list(self._live):
            self._free(storage_id)

    def log(self, entry: Event | MemoryChange) -> None:
        # The last layer's input is freed after that layer has returned, and still belongs to its
        # segment. So the next segment starts with the first entry that is not a release.
        is_release = isinstance(entry, MemoryChange) and entry.freed
        if self._last_layer_returned and not is_release:
            self._last_layer_returned = False
            self.segments.append(LayerSegment(layer=None))
        self.segments[-1].entries.append(entry)

    def _allocate(self, size: int, category: str) -> Allocation:
        layer = None if self._last_layer_returned else self.segments[-1].layer
        position = self._position_outside_layers if layer is None else layer
        if self._auxiliary == "generate":
            category = "generation"
        allocation = Allocation(size, category, position)
        self.log(MemoryChange(allocation, freed=False))
        return allocation

    def _free(self, storage_id: int) -> None:
        allocation = self._live.pop(storage_id).allocation
        current_layer = self.segments[-1].layer
        allocation.freed_by_another_layer = current_layer not in (None, allocation.position)
        if not allocation.is_weight_gradient:
            self.log(MemoryChange(allocation, freed=True))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if LazyLogits in types:
            return NotImplemented  # They handle it, and we see the operators that they run.
        if func is aten._local_scalar_dense.default and is_fake(args[0]):
            # The model reads a value, for instance to drop a layer or to extend a rotary table.
            # A fake tensor has none, so the answer is False or 0. A float may become a divisor.
            if args[0].is_floating_point():
                return 1.0
            return False if args[0].dtype == torch.bool else 0
        if self._accumulates_in_place(func, args):
            return args[0]
        operator = func._schema.name
        if operator == "aten::_grouped_mm":
            offsets = args[2] if len(args) > 2 else kwargs.get("offs")
            result = _grouped_mm_result(args[0], args[1], offsets)
        elif func in _NLL_RESULTS:
            result = _NLL_RESULTS[func](*args)
        else:
            result = func(*args, **(kwargs or {}))
        outputs = [result] if isinstance(result, Tensor) else tree_leaves(result)
        for output in outputs:
            if isinstance(output, Tensor):
                self._track(func, output)
        if "attention_for_cpu" in operator:
            sizes = gpu_ops.attention_workspace(self._spec, args, backward="backward" in operator)
            workspace = [self._allocate(size, "activations") for size in sizes]
            for allocation in workspace:
                self.log(MemoryChange(allocation, freed=True))
        return result

    def _accumulates_in_place(self, func: Any, args: Any) -> bool:
        """Whether this operator adds to a gradient that a real run would update in place.

        With fake tensors, autograd makes a copy instead.
        """
        if not self._in_backward:
            return False
        if func is aten.scatter_add.default:
            return self._category_of(args[0]) == "logits"
        if func is not aten.add.Tensor:
            return False
        categories = {self._category_of(arg) for arg in args}
        if categories == {"logits"}:
            return bool(args[0].shape == args[1].shape)
        # Two temporary gradients come from the two uses of a tied weight.
        return categories == {TEMPORARY_GRADIENTS} and self._spec.sums_in_place

    def _category_of(self, value: Any) -> str | None:
        if not isinstance(value, Tensor):
            return None
        live = self._live.get(id(value.untyped_storage()))
        return live.allocation.category if live else None

    def _track(self, func: Any, tensor: Tensor) -> None:
        """Log an operator's output, unless it is a view of a known storage."""
        storage = tensor.untyped_storage()
        storage_id = id(storage)
        if storage_id in self._live or storage_id in self._resident_ids:
            return
        allocation = self._allocate(storage.nbytes(), self._classify(func, tensor.shape))
        finalizer = weakref.ref(storage, lambda _: self._free(storage_id))
        self._live[storage_id] = _LiveStorage(allocation, finalizer)

    def _classify(self, func: Any, shape: torch.Size) -> str:
        """The category of a new tensor. `_gradient_ready` corrects it for a weight's gradient."""
        is_backward_matmul = self._in_backward and func is aten.mm.default
        shaped_like_logits = shape and shape[-1] in (*self._vocabulary_sizes, TILE_VOCABULARY)
        if self._in_head_or_loss and shaped_like_logits and not is_backward_matmul:
            return "logits"
        if self._in_backward and not self._vocabulary_sizes.isdisjoint(shape):
            return TEMPORARY_GRADIENTS  # of the embedding or the output head
        return "activations"

    def _pre_forward(self, name: str, module: nn.Module, args: Any) -> None:
        if module is self._head:
            self._in_head_or_loss = True
        if name == "":  # A forward pass of the whole model begins.
            self._in_head_or_loss = False
            self._position_outside_layers = BEFORE_LAYERS
        layer = self._meta.layer_index(name)
        if layer is not None and not self._in_backward:
            self.segments.append(LayerSegment(layer))
        if not self._auxiliary:
            self.log(Event("pre_forward", name))

    def _post_forward(self, name: str, module: nn.Module, args: Any, result: Any) -> None:
        if not self._auxiliary:
            self.log(Event("post_forward", name))
        if self._in_backward:
            return
        outputs = [t for t in tree_leaves(result) if isinstance(t, Tensor) and t.requires_grad]
        # A hook on lazy logits would make them real.
        if outputs and torch.is_grad_enabled() and not isinstance(outputs[0], LazyLogits):
            outputs[0].register_hook(partial(self._pre_backward, name))
        layer_count = len(self._meta.representatives)
        if self._meta.layer_index(name) == layer_count - 1:
            self._last_layer_returned = self._in_head_or_loss = True
            self._position_outside_layers = layer_count

    def _pre_backward(self, name: str, gradient: Tensor) -> None:
        layer = self._meta.layer_index(name)
        if layer is not None:
            if self._spec.layerwise:  # The gradient has only reached the cut above this layer.
                return
            self._in_head_or_loss = False
            self.segments.append(LayerSegment(layer))
        self.log(Event("pre_backward", name))

    def _gradient_ready(self, name: str, weight: Tensor) -> None:
        assert weight.grad is not None
        size = weight.numel() * weight.element_size()
        allocation = self._live[id(weight.grad.untyped_storage())].allocation
        if self._spec.tensor_parallel > 1 and allocation.category == TEMPORARY_GRADIENTS:
            size = max(size, allocation.size)  # A split embedding keeps its whole gradient.
        if allocation.size == size and not allocation.is_weight_gradient:
            allocation.category = "gradients"
            allocation.is_weight_gradient = True
        else:  # The gradient shares its storage, so it is counted as a copy.
            self._allocate(size, "gradients")
        self.log(Event("gradient", name, size))
        weight.grad = None


def _nll_forward_result(
    scores: Tensor, target: Tensor, _weight: Any, reduction: int, _ignored: int
) -> tuple[Tensor, Tensor]:
    """The loss, which is one for each token if `reduction` is 0, and the sum of the weights."""
    return scores.new_empty(() if reduction else target.shape), scores.new_empty(())


#: Fake tensors run these two anew for each chunk of a loss, which took a third of a long trace.
_NLL_RESULTS: dict[Any, Any] = {
    aten.nll_loss_forward.default: _nll_forward_result,
    aten.nll_loss_backward.default: lambda _gradient, scores, *_: scores.new_empty(scores.shape),
}


def _grouped_mm_result(left: Tensor, right: Tensor, offsets: Any) -> Tensor:
    """An empty result for a product with a stack of experts, or for its gradient.

    torch's `_meta_grouped_mm_common` accepts only bfloat16:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_meta_registrations.py#L8647
    """
    if left.dim() == right.dim():
        groups = len(offsets) if left.dim() == 2 else len(left)
        return left.new_empty(groups, left.shape[-2], right.shape[-1])
    return left.new_empty(left.shape[-2], right.shape[-1])
