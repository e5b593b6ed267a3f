"""`trace_pass`, which gives `make_plan` the allocations of one forward and backward pass."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, chain
from typing import NamedTuple
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from minimoment.core.errors import InputError
from minimoment.tools.hf.models import nearest_config, quiet, summarize_error
from minimoment.tools.plan.job import DRY_RUN_HINT, PassSpec
from minimoment.tools.plan.tracing.meta_model import (
    MetaModel,
    Weight,
    attention_of,
    build_meta_model,
    output_head,
    replace_tensors,
)
from minimoment.tools.plan.tracing.micro_batch import MicroBatch
from minimoment.tools.plan.tracing.recorder import BlockId, Event, LayerSegment, MemoryChange
from minimoment.torch.layerwise.blocks import find_blocks


class OtherModel(NamedTuple):
    """A model beside the trained one. An engine shards or offloads only a reference model."""

    weights: tuple[Weight, ...]
    is_reference: bool


@dataclass(frozen=True)
class Trace:
    """One forward and backward pass of the full model.

    Attributes:
        module_weights: The weights that each module holds directly, by the module's name. A tied
            weight appears under several modules.
        layers: The names of the modules that are the model's layers.
        blocks: The names of what `layerwise` takes as blocks: those layers, and any tower's.
        head: The weight of the output head, if the model has one.
        fused_attention: Whether the pass used a fused attention. Some models have none.
        other_models: Those that a live script has loaded too, such as a teacher.
        idle: The weights that a live script has not frozen, but gives no gradient.
    """

    architecture: str
    weights: tuple[Weight, ...]
    module_weights: dict[str, tuple[Weight, ...]]
    layers: tuple[str, ...]
    blocks: tuple[str, ...]
    head: Weight | None
    events: tuple[Event, ...]
    fused_attention: bool
    other_models: tuple[OtherModel, ...] = ()
    idle: tuple[str, ...] = ()

    @cached_property
    def block_weights(self) -> dict[str, tuple[Weight, ...]]:
        """The weights of each block, other than those that are tied to one outside the blocks."""
        by_block: dict[str, list[Weight]] = {name: [] for name in self.blocks}
        outside: list[Weight] = []
        for module, weights in self.module_weights.items():
            around = accumulate(module.split("."), "{}.{}".format)
            next((by_block[name] for name in around if name in by_block), outside).extend(weights)
        return {
            name: tuple(weight for weight in dict.fromkeys(weights) if weight not in outside)
            for name, weights in by_block.items()
        }

    @cached_property
    def weights_in_blocks(self) -> frozenset[Weight]:
        return frozenset(chain.from_iterable(self.block_weights.values()))

    @property
    def leaks(self) -> bool:
        """Whether some bytes are neither freed nor handed to the engine as gradients.

        Where layers share tensors, the repeated allocations and releases do not cancel out.
        """
        allocated = sum(event.size for event in self.events if event.kind == "memory")
        return allocated != sum(event.size for event in self.events if event.kind == "gradient")


@lru_cache(maxsize=16)
def trace_pass(spec: PassSpec, *, every_layer: bool = False) -> Trace:
    """Trace a few layers of the model, and repeat their events for the other layers."""
    with quiet():
        meta = build_meta_model(spec, every_layer=every_layer)
        trace = with_events(describe_model(meta), meta, _record(meta, spec))
    return trace_pass(spec, every_layer=True) if trace.leaks and not every_layer else trace


def describe_model(meta: MetaModel) -> Trace:
    """A trace that has no events yet."""
    model, weights = meta.model, meta.weights()
    head = getattr(output_head(model), "weight", None)
    head_names = {name for name, tensor in model.named_parameters() if tensor is head}
    return Trace(
        architecture=type(model).__name__,
        weights=tuple(weights),
        module_weights=_module_weights(meta, weights),
        layers=tuple(f"{meta.layers_name}.{index}" for index in range(len(meta.representatives))),
        blocks=tuple(
            meta.name_in_layer(name, layer)
            for name in find_blocks(model)
            for layer in _layers_represented(meta, name)
        ),
        head=next((weight for weight in weights if weight.name in head_names), None),
        events=(),
        fused_attention=attention_of(model) != "eager",
    )


def with_events(trace: Trace, meta: MetaModel, segments: list[LayerSegment]) -> Trace:
    return replace(trace, events=tuple(_expand_to_all_layers(meta, segments)))


def _layers_represented(meta: MetaModel, module: str) -> list[int]:
    """The layers of the full model that have this module, or just 0 for one outside the layers."""
    traced = meta.layer_containing(module)
    return [0] if traced is None else meta.layers_represented_by()[traced]


def _module_weights(meta: MetaModel, weights: list[Weight]) -> dict[str, tuple[Weight, ...]]:
    weight_by_name = {weight.name: weight for weight in weights}
    name_by_id = {id(tensor): name for name, tensor in meta.model.named_parameters()}
    module_weights = {}
    for module_name, module in meta.model.named_modules():
        names = [name_by_id[id(tensor)] for tensor in module.parameters(recurse=False)]
        if not names:
            continue
        # Outside the layers, `name_in_layer` changes only the name of a weight tied into a layer.
        for layer in _layers_represented(meta, module_name):
            module_weights[meta.name_in_layer(module_name, layer)] = tuple(
                weight_by_name[meta.name_in_layer(name, layer)] for name in names
            )
    return module_weights


def _record(meta: MetaModel, spec: PassSpec) -> list[LayerSegment]:
    """Run one micro-batch of the shortened model on fake tensors."""
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), no_packing(), torch.enable_grad():
            replace_tensors(meta.model, lambda old: torch.empty(old.shape, dtype=old.dtype))
            return MicroBatch(meta, spec, nearest_config(spec.model)[1]).record()
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{type(meta.model).__name__} could not be traced on {spec.batch_size} x "
            f"{spec.seq_len} tokens without weights: {summarize_error(error)}. {DRY_RUN_HINT}"
        ) from error


@contextmanager
def no_packing() -> Iterator[None]:
    """Make transformers treat each row as one sequence, and not as several packed ones.

    `find_packed_sequence_indices` cannot read fake positions. It would assume packing, and the
    model would build a mask that a real run does not have:
    https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/masking_utils.py#L760
    """
    masking_utils = sys.modules.get("transformers.masking_utils", mock.Mock())  # New in 4.52.
    with mock.patch.object(
        masking_utils, "find_packed_sequence_indices", return_value=None, create=True
    ):
        yield


def _expand_to_all_layers(meta: MetaModel, segments: list[LayerSegment]) -> Iterator[Event]:
    """The events of the full model, from the segments of the shortened one."""
    represented = meta.layers_represented_by()
    # The traced layers of one sweep through the model, forward or backward, in the order they ran.
    sweep: dict[int, LayerSegment] = {}
    for segment in segments:
        if segment.layer is None or segment.layer in sweep:
            yield from _expand_sweep(meta, sweep)
            sweep = {}
        if segment.layer is not None:
            sweep[segment.layer] = segment
            continue
        for entry in segment.entries:
            if isinstance(entry, Event):
                yield entry
                continue
            # What a traced layer left allocated, such as autocast's copies of its weights, is
            # freed for every layer that it represents.
            origin = entry.allocation.position
            for position in represented.get(origin, [origin]):
                yield _memory_event(entry, position)


def _expand_sweep(meta: MetaModel, sweep: dict[int, LayerSegment]) -> Iterator[Event]:
    """Repeat each traced layer's segment for the layers that it represents."""
    representatives = meta.representatives
    traced_layers = set(representatives)
    nothing_skipped = len(traced_layers) == len(representatives)
    layers = [layer for layer, traced in enumerate(representatives) if traced in sweep]
    if list(sweep) != sorted(sweep):  # The sweep is a backward pass.
        layers.reverse()
    last_repeat = {representatives[layer]: layer for layer in layers}

    for layer in layers:
        traced = representatives[layer]
        for entry in sweep[traced].entries:
            if isinstance(entry, Event):
                yield entry._replace(name=meta.name_in_layer(entry.name, layer))
                continue
            origin = entry.allocation.position
            if origin not in traced_layers:
                # A tensor that all layers share, such as a mask, is freed only once.
                if layer == last_repeat[traced]:
                    yield _memory_event(entry, origin)
            elif nothing_skipped:
                yield _memory_event(entry, origin)
            elif origin == traced:
                yield _memory_event(entry, layer)
            else:  # The tensor is the output of a neighbouring layer.
                yield _memory_event(entry, layer + 1 if origin > traced else layer - 1)


def _memory_event(change: MemoryChange, position: int) -> Event:
    allocation = change.allocation
    # Neighbours in the full model may have different representatives. So a tensor that passes
    # between layers is identified by its size, which is the same for all of them.
    key = -allocation.size if allocation.freed_by_another_layer else id(allocation)
    size = -allocation.size if change.freed else allocation.size
    return Event("memory", allocation.category, size, BlockId(position, key))
