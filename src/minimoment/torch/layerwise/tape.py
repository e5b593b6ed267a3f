"""Cuts autograd's graph after each block, and keeps the pieces until `optimizer.step()`.

What a block returns is replaced by the output of a `_Cut`, whose backward pass only stores the
gradient. So `loss.backward()` ends at the top block. The graph between a cut and the cuts below it
is a `Segment`, and can be run later by itself.

A tensor may also leave a block by another way, as a router's logits do for their loss. It is cut
when a module around the blocks returns it, or anything that was computed from it.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from minimoment.torch import dispatch
from minimoment.torch.callers import autograd
from minimoment.torch.layerwise.errors import layerwise_error
from minimoment.torch.layerwise.host import Waiting, WaitingRoom


@dataclass(eq=False)
class Segment:
    """The graph from one cut down to the cuts and the leaves below it. It holds no activation.

    Attributes:
        call: The number of the block's call with which it runs. Calls are numbered in order.
        block: The index of that block.
        blocks: The indices of all the blocks that it may recompute.
        edges: Where its backward pass begins: one edge for each tensor that was cut.
        inputs: The block's checkpointed inputs that may be on the host.
        gradients: What has arrived at the cut so far, by the index of the edge.
        below: The segments to whose cuts it passes gradients.
        leaves: The parameters and inputs to which it passes gradients.
        before_block: Its nodes outside the block, such as an embedding's.
        in_backward: It was made during a backward pass.
        on_gradient: Called when a gradient arrives.
    """

    call: int
    block: int
    blocks: set[int]
    edges: list[GradientEdge]
    below: list["Segment"]
    leaves: list[Tensor]
    before_block: list[Node]
    in_backward: bool
    on_gradient: Callable[["Segment", Sequence[Tensor | None]], None]
    inputs: list[Waiting]
    gradients: dict[int, Waiting] = field(default_factory=dict)

    def release(self) -> None:
        """Free the graph and the checkpointed inputs. A loss may still refer to the cut."""
        self.edges, self.below, self.leaves, self.before_block = [], [], [], []
        self.inputs, self.gradients = [], {}


class _Cut(torch.autograd.Function):
    """The tensors come in a list, so that autograd makes no edge to them.

    Its only edges go to `anchors`, which make its outputs require a gradient, and get none.
    """

    @staticmethod
    def forward(ctx: Any, segment: Segment, tensors: list[Tensor], *anchors: Tensor) -> Any:
        ctx.segment = segment
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        ctx.segment.on_gradient(ctx.segment, gradients)
        return (None,) * len(ctx.needs_input_grad)


class _Graph(NamedTuple):
    nodes: list[Node]
    below: list[Segment]
    leaves: list[Tensor]


def _walk(tensors: Iterable[Tensor]) -> _Graph:
    """What a backward pass from these tensors would reach."""
    graph = _Graph([], [], [])
    todo: list[Any] = [get_gradient_edge(tensor).node for tensor in tensors]
    seen = {None}
    while todo:
        if (node := todo.pop()) in seen:
            continue
        seen.add(node)
        if hasattr(node, "segment"):
            graph.below.append(node.segment)
        elif hasattr(node, "variable"):
            graph.leaves.append(node.variable)
        else:
            graph.nodes.append(node)
            todo += [after for after, _ in node.next_functions]
    return graph


class Tape:
    """Makes the cuts, and collects those that the user's backward passes reach.

    Args:
        on_backward: Called with a segment when the user's backward pass reaches its cut.

    Attributes:
        reached: Those segments. Any other is freed with its graph, as after an evaluation.
        replaying: `optimizer.step()` is running the segments.
        first_window: No step has run any yet. The checks that cost time are made only then.
    """

    def __init__(self, room: WaitingRoom, on_backward: Callable[[Segment], None]) -> None:
        self.reached: dict[Segment, None] = {}
        self.replaying, self.first_window = False, True
        self.room, self._on_backward = room, on_backward
        #: What the running block has checkpointed. Its graph keeps them alive.
        self._inputs: list[weakref.ref[Waiting]] = []
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)
        self._calls = itertools.count()
        #: During a forward pass: the first segment that each node belongs to.
        self._owners: dict[Node, Segment] | None = None

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Wrap the forward pass of each module that has blocks below it."""
        outer = self._owners
        self._owners = {} if outer is None else outer
        try:
            yield
        finally:
            self._owners = outer

    def keep_input(self, tensor: Tensor) -> Waiting:
        """Checkpoint a hidden state for the block that is running."""
        waiting = self.room.add(tensor)
        self._inputs.append(weakref.ref(waiting))
        return waiting

    def cut_block(self, block: int, inputs: Any, output: Any) -> Any:
        """Return a block's output, with its tensors cut from the graph."""
        tensors = _differentiable(output)
        if not tensors:
            return output
        before_block = _walk(_differentiable(inputs)).nodes
        cut = self._cut(tensors, _walk(tensors), next(self._calls), block, before_block)
        return _replaced(output, cut)

    def cut_side_outputs(self, output: Any) -> Any:
        """Return an outer module's output, with each tensor cut whose graph enters a segment."""
        cut: dict[int, Tensor] = {}
        for tensor in _differentiable(output):
            graph = _walk([tensor])
            if entered := self._entered(graph):
                last = max(entered, key=lambda segment: segment.call)
                cut |= self._cut([tensor], graph, last.call, last.block, [])
        return _replaced(output, cut) if cut else output

    def _entered(self, graph: _Graph) -> set[Segment]:
        owners = self._owners or {}
        return {owners[node] for node in owners.keys() & graph.nodes}

    def _cut(
        self, tensors: list[Tensor], graph: _Graph, call: int, block: int, before_block: list[Node]
    ) -> dict[int, Tensor]:
        """The replacement of each tensor, by its id."""
        segment = Segment(
            call=call,
            block=block,
            blocks={block}.union(*(other.blocks for other in self._entered(graph))),
            edges=list(map(get_gradient_edge, tensors)),
            below=graph.below,
            leaves=graph.leaves,
            before_block=before_block,
            in_backward=autograd.in_backward_pass(),
            on_gradient=self._on_gradient,
            inputs=[waiting for each in self._inputs if (waiting := each())],
        )
        self._inputs = []
        if self._owners is not None:
            for node in graph.nodes:
                self._owners.setdefault(node, segment)
        replacements = _Cut.apply(segment, tensors, *self._anchors(segment))
        return dict(zip(map(id, tensors), replacements, strict=True))

    def _anchors(self, segment: Segment) -> list[Tensor]:
        """With edges to the leaves below, `torch.autograd.grad` reaches a cut, and can be refused.

        A user's hook on a leaf would be called without a gradient.
        """
        below = all_below([segment]) if self.first_window else ()
        leaves = {id(leaf): leaf for each in below for leaf in each.leaves}.values()
        return [self._anchor, *(leaf for leaf in leaves if not autograd.has_hooks(leaf))]

    def _on_gradient(self, segment: Segment, gradients: Sequence[Tensor | None]) -> None:
        if segment.in_backward:
            raise layerwise_error(
                "reentrant activation checkpointing around a block",
                "Take it out, since layerwise checkpoints each block, or pass use_reentrant=False",
            )
        if not self.replaying:
            self._on_backward(segment)
            self.reached[segment] = None
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                if earlier := segment.gradients.get(index):
                    gradient = earlier.get() + gradient
                segment.gradients[index] = self.room.add(gradient)

    def clear(self) -> None:
        """Drop the window."""
        for segment in all_below(self.reached):
            segment.release()
        self.reached = {}


def all_below(segments: Iterable[Segment]) -> list[Segment]:
    """These segments, and all that get a gradient from them."""
    found, todo = dict[Segment, None](), list(segments)
    while todo:
        if (segment := todo.pop()) not in found:
            found[segment] = None
            todo += segment.below
    return list(found)


def _replaced(values: Any, by_id: dict[int, Tensor]) -> Any:
    return dispatch.map_tensors(Tensor, lambda tensor: by_id.get(id(tensor), tensor), values)


def _differentiable(values: Any) -> list[Tensor]:
    tensors = (each for each in dispatch.leaves_of(values) if isinstance(each, Tensor))
    return list({id(tensor): tensor for tensor in tensors if tensor.requires_grad}.values())
