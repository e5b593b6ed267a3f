"""Noting each allocation and release of a pass on fake tensors, and where in the model it happens.

torch's `MemTracker` follows them in the same way but keeps only peaks, and an engine's buffers must
be laid over the whole course of the pass.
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

from minimoment.tools.plan import substitutes
from minimoment.tools.plan.job import PassSpec
from minimoment.tools.plan.ledger import PASSING
from minimoment.tools.plan.losses import TILE
from minimoment.tools.plan.skeleton import Skeleton, Skipped

aten = torch.ops.aten
Kind = Literal[
    "memory", "generate", "reference", "forward", "enter", "leave", "backward", "return", "gradient"
]
#: The place of what comes before the stack of layers. What comes after it has the stack's length.
BEFORE = -1


class Event(NamedTuple):
    """One thing that happens in a pass.

    "memory" changes the line `name` by `size`. "enter" and "leave" bracket a module's forward
    pass, also a recomputed one. "backward" begins the backward pass, and "return" is where it
    reaches a module. At "gradient" the engine takes over the gradient of the weight `name`, which
    was allocated on the line "gradients". From "generate" or "reference" until "forward", the
    model makes completions or its frozen copy runs, and no module is named.

    Attributes:
        block: The layer that allocated the memory, and which of its blocks this is.
    """

    kind: Kind
    name: str = ""
    size: int = 0
    block: tuple[int, Hashable] = (BEFORE, None)


@dataclass(eq=False)
class Allocation:
    """One allocation.

    Attributes:
        place: The traced layer that made it, or a place outside the stack.
        passed_on: Whether another layer frees it, as it does a layer's result.
    """

    size: int
    line: str
    place: int
    passed_on: bool = False
    handed_over: bool = False


@dataclass
class Stretch:
    """What happens in one direction of one traced layer, or outside the layers."""

    layer: int | None
    steps: list[Event | tuple[Allocation, int]] = field(default_factory=list)


class Recorder(TorchDispatchMode):
    """Notes each storage when an operator returns it and when it dies."""

    def __init__(self, skeleton: Skeleton, spec: PassSpec, resident: Iterable[Tensor]) -> None:
        super().__init__()
        self.stretches = [Stretch(None)]
        self._backward = self._at_head = self._past_layers = False
        self._aside: Kind | None = None
        self._outside = BEFORE
        self._skeleton, self._spec = skeleton, spec
        self._live: dict[int, tuple[Allocation, Any]] = {}
        model = skeleton.model
        self._resident = [tensor.untyped_storage() for tensor in resident]
        self._known = set(map(id, self._resident))
        self._head = model.get_output_embeddings()
        # One number for each token is a reward, not logits.
        rows = self._head.weight.shape[0] if self._head is not None else 1
        self._vocabulary = {rows, getattr(self._head, "out_features", rows)} - {1}
        for name, module in model.named_modules():
            if not isinstance(module, Skipped):
                module.register_forward_pre_hook(partial(self._enter, name))
                module.register_forward_hook(partial(self._leave, name), always_call=True)
        for name, tensor in model.named_parameters():
            if tensor.requires_grad:
                tensor.register_post_accumulate_grad_hook(partial(self._gradient, name))

    @contextmanager
    def aside(self, kind: Literal["generate", "reference"]) -> Iterator[None]:
        """For forward passes that the engine of the trained model has no part in."""
        self._note(Event(kind))
        self._aside = kind
        yield
        self._aside = None
        self._note(Event("forward"))

    def backward(self, loss: Tensor) -> None:
        self._backward = True
        self._note(Event("backward"))
        loss.backward()
        self.stretches.append(Stretch(None))

    def free_the_rest(self) -> None:
        """What the model keeps, such as a table of positions."""
        for key in list(self._live):
            self._free(key)

    def _note(self, step: Event | tuple[Allocation, int]) -> None:
        # The last layer's input dies after that layer has returned, and still belongs to it.
        if self._past_layers and (isinstance(step, Event) or step[1] > 0):
            self._past_layers = False
            self.stretches.append(Stretch(None))
        self.stretches[-1].steps.append(step)

    def _allocate(self, size: int, line: str) -> Allocation:
        layer = None if self._past_layers else self.stretches[-1].layer
        place = self._outside if layer is None else layer
        block = Allocation(size, "generation" if self._aside == "generate" else line, place)
        self._note((block, 1))
        return block

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten._local_scalar_dense.default:
            # A test of the data, such as for a dropped layer or a longer rotary table.
            return False if args[0].dtype == torch.bool else 0
        if self._in_place(func, args):
            return args[0]
        if func._schema.name == "aten::_grouped_mm":  # Its fake version takes only bfloat16.
            result = _grouped_product(args[0], args[1], args[2] if args[2:] else kwargs.get("offs"))
        else:
            result = func(*args, **(kwargs or {}))
        for tensor in (result,) if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._track(func, tensor)
        if "attention_for_cpu" in (name := func._schema.name):
            sizes = substitutes.attention_workspace(self._spec, args, "backward" in name)
            for block in [self._allocate(size, "activations") for size in sizes]:
                self._note((block, -1))
        return result

    def _in_place(self, func: Any, args: Any) -> bool:
        """Whether autograd, which copies a fake gradient to add to it, would reuse a real one."""
        if func is aten.scatter_add.default:
            return self._backward and self._line_of(args[0]) == "logits"
        if func is not aten.add.Tensor or not self._backward:
            return False
        lines = set(map(self._line_of, args))
        if lines == {"logits"}:
            return bool(args[0].shape == args[1].shape)
        return lines == {PASSING} and self._spec.sums_in_place  # the uses of a tied weight

    def _line_of(self, value: Any) -> str | None:
        found = isinstance(value, Tensor) and self._live.get(id(value.untyped_storage()))
        return found[0].line if found else None

    def _track(self, func: Any, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        key = id(storage)
        if key in self._live or key in self._known:
            return
        line, shape = "activations", tensor.shape
        of_logits = self._at_head and not (self._backward and func is aten.mm.default)
        if of_logits and shape and shape[-1] in (*self._vocabulary, TILE[1]):
            line = "logits"
        elif self._backward and not self._vocabulary.isdisjoint(shape):
            line = PASSING
        block = self._allocate(storage.nbytes(), line)
        self._live[key] = block, weakref.ref(storage, lambda _: self._free(key))

    def _free(self, key: int) -> None:
        block, _ = self._live.pop(key)
        block.passed_on = self.stretches[-1].layer not in (None, block.place)
        if not block.handed_over:
            self._note((block, -1))

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self._at_head |= module is self._head
        if not name:
            self._at_head, self._outside = False, BEFORE
        if not self._backward and (layer := self._skeleton.whole_layer(name)) is not None:
            self.stretches.append(Stretch(layer))
        if not self._aside:
            self._note(Event("enter", name))

    def _leave(self, name: str, module: nn.Module, args: Any, result: Any) -> None:
        if not self._aside:
            self._note(Event("leave", name))
        if self._backward:
            return
        outputs = [t for t in tree_leaves(result) if isinstance(t, Tensor) and t.requires_grad]
        if outputs and torch.is_grad_enabled():
            outputs[0].register_hook(partial(self._return, name))
        if self._skeleton.whole_layer(name) == len(self._skeleton.doubles) - 1:
            self._past_layers, self._outside = True, len(self._skeleton.doubles)

    def _return(self, name: str, gradient: Tensor) -> None:
        if (layer := self._skeleton.whole_layer(name)) is not None:
            self._at_head = False
            self.stretches.append(Stretch(layer))
        self._note(Event("return", name))

    def _gradient(self, name: str, tensor: Tensor) -> None:
        assert tensor.grad is not None
        size = tensor.numel() * tensor.element_size()
        block, _ = self._live[id(tensor.grad.untyped_storage())]
        if self._spec.tensor_parallel > 1 and block.size > size and block.line == PASSING:
            size = block.size  # A split embedding keeps its whole gradient.
        if block.size == size and not block.handed_over:
            block.line, block.handed_over = "gradients", True
        else:
            self._allocate(size, "gradients")
        self._note(Event("gradient", name, size))
        tensor.grad = None


def _grouped_product(left: Tensor, right: Tensor, offsets: Any) -> Tensor:
    """The result of a product with a stack of experts, or of its gradient."""
    if left.dim() == right.dim():
        groups = len(offsets) if left.dim() == 2 else len(left)
        return left.new_empty(groups, left.shape[-2], right.shape[-1])
    return left.new_empty(left.shape[-2], right.shape[-1])
