"""What one micro-batch allocates and frees, in order, from the model's own code on fake tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from minimoment.core.errors import InputError
from minimoment.tools.hf.models import brief, quiet
from minimoment.tools.plan.job import PassSpec
from minimoment.tools.plan.objectives import MicroBatch
from minimoment.tools.plan.recorder import Allocation, Event, Stretch
from minimoment.tools.plan.skeleton import Skeleton, Weight, build_skeleton


@dataclass(frozen=True)
class Trace:
    """A pass of the whole model.

    Attributes:
        owned: The weights that each module holds itself. A tied one is held by several.
        layers: The names of the modules in the stack of layers.
        head: The weight of the output head, if the model has one.
        fused_attention: Whether the model took the fused attention, if that was asked for.
    """

    architecture: str
    weights: tuple[Weight, ...]
    owned: dict[str, tuple[Weight, ...]]
    layers: tuple[str, ...]
    head: Weight | None
    events: tuple[Event, ...]
    fused_attention: bool


@lru_cache(maxsize=16)
def trace_pass(spec: PassSpec, *, every_layer: bool = False) -> Trace:
    """Trace a few layers and repeat them. Where layers share tensors, all of them are traced."""
    with quiet():
        skeleton = build_skeleton(spec, every_layer=every_layer)
        model, weights = skeleton.model, skeleton.weights()
        owned = _owned(skeleton, weights)
        try:
            stretches = _record(skeleton, spec)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{type(model).__name__} could not be traced on {spec.batch_size} x "
                f"{spec.seq_len} tokens without weights: {brief(error)}. Measure a real step "
                "with minimoment.memory_breakdown instead."
            ) from error
    events = tuple(_extend(skeleton, stretches))
    left = sum(e.size if e.kind == "memory" else -e.size for e in events)
    if left and not every_layer:
        return trace_pass(spec, every_layer=True)
    head = getattr(model.get_output_embeddings(), "weight", None)
    names = {name for name, tensor in model.named_parameters() if tensor is head}
    return Trace(
        architecture=type(model).__name__,
        weights=tuple(weights),
        owned=owned,
        layers=tuple(f"{skeleton.stack}.{index}" for index in range(len(skeleton.doubles))),
        head=next((weight for weight in weights if weight.name in names), None),
        events=events,
        fused_attention=model.config._attn_implementation != "eager",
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


def _record(skeleton: Skeleton, spec: PassSpec) -> list[Stretch]:
    with FakeTensorMode(allow_non_fake_inputs=True), _unpacked(), torch.enable_grad():
        _make_fake(skeleton.model)
        return MicroBatch(skeleton, spec).record()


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


def _extend(skeleton: Skeleton, stretches: list[Stretch]) -> Iterator[Event]:
    """The events of all layers, from those of the traced ones."""
    copies: dict[int, list[int]] = {}
    for layer, double in enumerate(skeleton.doubles):
        copies.setdefault(double, []).append(layer)
    run: dict[int, Stretch] = {}
    for stretch in stretches:
        if stretch.layer is not None:
            run[stretch.layer] = stretch
            continue
        layers = [pair for pair in enumerate(skeleton.doubles) if pair[1] in run]
        layers = layers if list(run) == sorted(run) else layers[::-1]
        last = {double: layer for layer, double in layers}
        for layer, double in layers:
            for step in run[double].steps:
                if isinstance(step, Event):
                    yield step._replace(name=skeleton.moved(step.name, layer))
                elif (place := step[0].place) not in copies:
                    # What all layers share, such as a mask, is freed only once.
                    yield from [_change(*step, place)] * (layer == last[double])
                elif len(copies) == len(skeleton.doubles):
                    yield _change(*step, place)
                else:  # It is this layer's own, or a neighbour's result.
                    yield _change(*step, layer + (place > double) - (place < double))
        run = {}
        for step in stretch.steps:
            if isinstance(step, Event):
                yield step
            else:  # What each layer left behind, such as autocast's weights, is freed for them all.
                place = step[0].place
                yield from (_change(*step, layer) for layer in copies.get(place, [place]))


def _change(block: Allocation, sign: int, place: int) -> Event:
    # Layers that were traced apart hand each other results of one size.
    which = -block.size if block.passed_on else id(block)
    return Event("memory", block.line, sign * block.size, (place, which))
