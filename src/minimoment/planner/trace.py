"""What one forward and backward pass allocates and frees, in order, from the model's own code.

The pass runs on fake tensors. torch's `MemTracker` follows them in the same way but keeps only
peaks, and an engine's buffers must be laid over the whole course of the pass.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import accumulate, groupby
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from minimoment.core.errors import InputError
from minimoment.hf.models import brief, nearest_config, quiet
from minimoment.planner import substitutes
from minimoment.planner.job import PassSpec
from minimoment.planner.ledger import PASSING
from minimoment.planner.skeleton import Skeleton, Skipped, Weight, build_skeleton

aten = torch.ops.aten
Kind = Literal["memory", "enter", "leave", "backward", "return", "gradient"]


class Event(NamedTuple):
    """One thing that happens in a pass.

    "memory" changes the line `name` by `size`. "enter" and "leave" bracket a module's forward
    pass, also a recomputed one. "backward" begins the backward pass, and "return" is where it
    reaches a module. At "gradient" the engine takes over the gradient of the weight `name`, which
    was allocated on the line "gradients".
    """

    kind: Kind
    name: str = ""
    size: int = 0


@dataclass(frozen=True)
class Trace:
    """A pass of the whole model.

    Attributes:
        owned: The weights that each module holds itself. A tied one is held by several.
        layers: The names of the modules in the stack of layers.
        fused_attention: Whether the model took the fused attention, if that was asked for.
    """

    architecture: str
    weights: tuple[Weight, ...]
    owned: dict[str, tuple[Weight, ...]]
    layers: tuple[str, ...]
    events: tuple[Event, ...]
    fused_attention: bool


@dataclass
class _Allocation:
    """One allocation, and the traced layer that made it."""

    size: int
    line: str
    layer: int | None
    handed_over: bool = False


@dataclass
class _Stretch:
    """What happens in one direction of one traced layer, or outside the layers."""

    layer: int | None
    steps: list[Event | tuple[_Allocation, int]] = field(default_factory=list)


class _Recorder(TorchDispatchMode):
    """Notes each storage when an operator returns it and when it dies."""

    def __init__(self, skeleton: Skeleton, spec: PassSpec) -> None:
        super().__init__()
        self.stretches = [_Stretch(None)]
        self.backward = self._at_head = self._past_layers = False
        self._skeleton, self._spec = skeleton, spec
        self._live: dict[int, tuple[_Allocation, Any]] = {}
        model = skeleton.model
        self._resident = [t.untyped_storage() for t in (*model.parameters(), *model.buffers())]
        self._known = set(map(id, self._resident))
        self._head = model.get_output_embeddings()
        self._vocabulary = self._head.weight.shape[0] if self._head is not None else None
        for name, module in model.named_modules():
            if not isinstance(module, Skipped):
                module.register_forward_pre_hook(partial(self._enter, name))
                module.register_forward_hook(partial(self._leave, name), always_call=True)
        for name, tensor in model.named_parameters():
            if tensor.requires_grad:
                tensor.register_post_accumulate_grad_hook(partial(self._gradient, name))

    def note(self, step: Event | tuple[_Allocation, int]) -> None:
        # The last layer's input dies after that layer has returned, and still belongs to it.
        if self._past_layers and (isinstance(step, Event) or step[1] > 0):
            self._past_layers = False
            self.stretches.append(_Stretch(None))
        self.stretches[-1].steps.append(step)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten._local_scalar_dense.default:
            # A test of the data, such as for a dropped layer or a longer rotary table.
            return False if args[0].dtype == torch.bool else 0
        if func is aten.add.Tensor and self._spec.sums_in_place and all(map(self._passing, args)):
            return args[0]
        if func._schema.name == "aten::_grouped_mm":  # Its fake version takes only bfloat16.
            result = _grouped_product(args[0], args[1], args[2] if args[2:] else kwargs.get("offs"))
        else:
            result = func(*args, **(kwargs or {}))
        for tensor in (result,) if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._track(func, tensor)
        if self._spec.device == "gpu" and "attention_for_cpu_backward" in func._schema.name:
            size = substitutes.attention_workspace(args[1], args[2])
            self.note(Event("memory", "activations", size))
            self.note(Event("memory", "activations", -size))
        return result

    def _passing(self, value: Any) -> bool:
        """Whether this is one use's gradient of a tied weight."""
        found = isinstance(value, Tensor) and self._live.get(id(value.untyped_storage()))
        return bool(found and found[0].line == PASSING)

    def _track(self, func: Any, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        key = id(storage)
        if key in self._live or key in self._known:
            return
        line = "activations"
        if self._vocabulary in tensor.shape:
            of_logits = self._at_head and not (self.backward and func is aten.mm.default)
            if of_logits and tensor.shape[-1] == self._vocabulary:
                line = "logits"
            elif self.backward:
                line = PASSING
        layer = None if self._past_layers else self.stretches[-1].layer
        block = _Allocation(storage.nbytes(), line, layer)
        self._live[key] = block, weakref.ref(storage, lambda _: self._free(key))
        self.note((block, 1))

    def _free(self, key: int) -> None:
        block, _ = self._live.pop(key)
        if not block.handed_over:
            self.note((block, -1))

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self._at_head |= module is self._head
        if not self.backward and (layer := self._skeleton.whole_layer(name)) is not None:
            self.stretches.append(_Stretch(layer))
        self.note(Event("enter", name))

    def _leave(self, name: str, module: nn.Module, args: Any, result: Any) -> None:
        self.note(Event("leave", name))
        if self.backward:
            return
        outputs = [t for t in tree_leaves(result) if isinstance(t, Tensor) and t.requires_grad]
        if outputs:
            outputs[0].register_hook(partial(self._return, name))
        self._past_layers = self._skeleton.whole_layer(name) == len(self._skeleton.doubles) - 1

    def _return(self, name: str, gradient: Tensor) -> None:
        if (layer := self._skeleton.whole_layer(name)) is not None:
            self._at_head = False
            self.stretches.append(_Stretch(layer))
        self.note(Event("return", name))

    def _gradient(self, name: str, tensor: Tensor) -> None:
        assert tensor.grad is not None
        size = tensor.numel() * tensor.element_size()
        block, _ = self._live[id(tensor.grad.untyped_storage())]
        if block.size == size and not block.handed_over:
            block.line, block.handed_over = "gradients", True
        else:
            self.note(Event("memory", "gradients", size))
        self.note(Event("gradient", name, size))
        tensor.grad = None


def _grouped_product(left: Tensor, right: Tensor, offsets: Any) -> Tensor:
    """The result of a product with a stack of experts, or of its gradient."""
    if left.dim() == right.dim():
        groups = len(offsets) if left.dim() == 2 else len(left)
        return left.new_empty(groups, left.shape[-2], right.shape[-1])
    return left.new_empty(left.shape[-2], right.shape[-1])


@lru_cache(maxsize=16)
def trace_pass(spec: PassSpec, *, every_layer: bool = False) -> Trace:
    """Trace a few layers and repeat them. Where layers share tensors, all of them are traced."""
    with quiet():
        skeleton = build_skeleton(spec, every_layer=every_layer)
        weights = skeleton.weights()
        owned = _owned(skeleton, weights)
        try:
            stretches = _record(skeleton, spec)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{type(skeleton.model).__name__} could not be traced on {spec.batch_size} x "
                f"{spec.seq_len} tokens without weights: {brief(error)}. Measure a real step "
                "with minimoment.memory_breakdown instead."
            ) from error
    events = tuple(_extend(skeleton, stretches))
    left = sum(e.size if e.kind == "memory" else -e.size for e in events)
    if left and not every_layer:
        return trace_pass(spec, every_layer=True)
    return Trace(
        architecture=type(skeleton.model).__name__,
        weights=tuple(weights),
        owned=owned,
        layers=tuple(f"{skeleton.stack}.{index}" for index in range(len(skeleton.doubles))),
        events=events,
        fused_attention=skeleton.model.config._attn_implementation != "eager",
    )


def _owned(skeleton: Skeleton, weights: list[Weight]) -> dict[str, tuple[Weight, ...]]:
    by_name = {weight.name: weight for weight in weights}
    names = {id(tensor): name for name, tensor in skeleton.model.named_parameters()}
    owned = {}
    for name, module in skeleton.model.named_modules():
        own = [names[id(tensor)] for tensor in module.parameters(recurse=False)]
        traced = skeleton.layer_of(name)
        layers = [at for at, double in enumerate(skeleton.doubles) if double == traced]
        for layer in (layers or [0]) if own else ():
            moved = (skeleton.moved(each, layer) for each in own)
            owned[skeleton.moved(name, layer)] = tuple(by_name[each] for each in moved)
    return owned


def _record(skeleton: Skeleton, spec: PassSpec) -> list[_Stretch]:
    model = skeleton.model
    on_device = substitutes.AsOnGpu if spec.device == "gpu" else nullcontext
    if spec.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise InputError(f"{type(model).__name__} has no gradient checkpointing. Turn it off.")
        options = {"use_reentrant": False, "preserve_rng_state": False}
        model.gradient_checkpointing_enable(
            {**options, "context_fn": lambda: (nullcontext(), on_device())}
        )
    model.config.use_cache = model.config.get_text_config().use_cache = False
    _choose_loss(model, spec)
    dtype = getattr(torch, spec.autocast or "bfloat16")
    with FakeTensorMode(allow_non_fake_inputs=True), _unpacked(), torch.enable_grad():
        _make_fake(model)
        tokens = torch.zeros(spec.batch_size, spec.seq_len, dtype=torch.int64)
        labels = {} if model.get_output_embeddings() is None else {"labels": tokens}
        with _Recorder(skeleton, spec) as recorder:
            with on_device(), torch.autocast("cpu", dtype, enabled=bool(spec.autocast)):
                # As the Trainer does, keep the loss and let the logits go.
                loss = model(input_ids=tokens, **labels)[0].sum()
            recorder.backward = True
            recorder.note(Event("backward"))
            loss.backward()
            recorder.stretches.append(_Stretch(None))
            del loss
    for key in list(recorder._live):  # what the model keeps, such as a table of positions
        recorder._free(key)
    return recorder.stretches


def _choose_loss(model: Any, spec: PassSpec) -> None:
    head, remote = model.get_output_embeddings(), nearest_config(spec.model)[1]
    if spec.chunked_loss and head is not None:
        head.forward = lambda hidden: hidden.view_as(hidden)
        model.loss_function = substitutes.chunked_loss(head)
    elif spec.logits_dtype != "float32" and (spec.logits_dtype or remote == "qwen"):
        model.loss_function = substitutes.narrow_loss


@contextmanager
def _unpacked() -> Iterator[None]:
    """transformers cannot see that fake positions are one sequence, and would build a mask."""
    from transformers import masking_utils

    original = getattr(masking_utils, "find_packed_sequence_indices", None)
    masking_utils.find_packed_sequence_indices = lambda *args, **kwargs: None
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = original


def _make_fake(model: nn.Module) -> None:
    made: dict[Tensor, Any] = {}
    for module in model.modules():
        tables: tuple[Any, ...] = (module._parameters, module._buffers)
        for table in tables:
            for name, tensor in table.items():
                if tensor is not None and tensor not in made:
                    fake = torch.empty(tensor.shape, dtype=tensor.dtype)
                    trains = isinstance(tensor, nn.Parameter)
                    made[tensor] = nn.Parameter(fake, tensor.requires_grad) if trains else fake
                table[name] = made.get(tensor)


def _extend(skeleton: Skeleton, stretches: list[_Stretch]) -> Iterator[Event]:
    """The events of all layers, from those of the traced ones."""
    copies = Counter(skeleton.doubles)
    run: dict[int, _Stretch] = {}
    for stretch in stretches:
        if stretch.layer is not None:
            run[stretch.layer] = stretch
            continue
        layers = [pair for pair in enumerate(skeleton.doubles) if pair[1] in run]
        layers = layers if list(run) == sorted(run) else layers[::-1]
        last = {double: layer for layer, double in layers}
        # What all layers share, such as a mask, is freed only once.
        usual = {double: _events(run[double], lambda b: b.layer is not None) for double in last}
        for layer, double in layers:
            events = _events(run[double], lambda b: 1) if layer == last[double] else usual[double]
            for kind, name, size in events:
                yield Event(kind, name if kind == "memory" else skeleton.moved(name, layer), size)
        run = {}
        # What each layer left behind, such as autocast's weights, is freed for them all.
        yield from _events(stretch, lambda b: 1 if b.layer is None else copies[b.layer])


def _events(stretch: _Stretch, times: Callable[[_Allocation], int]) -> list[Event]:
    """A stretch's events. A row of changes to one line becomes its highest rise and a fall."""

    def change(block: _Allocation, sign: int) -> Event:
        return Event("memory", block.line, block.size * sign * times(block))

    steps = (step if isinstance(step, Event) else change(*step) for step in stretch.steps)
    events: list[Event] = []
    for (kind, name), row in groupby(steps, key=lambda event: (event.kind, event.name)):
        if kind == "memory":
            levels = list(accumulate((event.size for event in row), initial=0))
            sizes = max(levels), levels[-1] - max(levels)
            events += [Event(kind, name, size) for size in sizes if size]
        else:
            events += row
    return events
