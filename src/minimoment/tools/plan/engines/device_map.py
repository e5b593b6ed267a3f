"""Divides a trace among GPUs, for one process that spreads its layers with a `device_map`."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from minimoment.tools.plan.tracing.meta_model import Weight
from minimoment.tools.plan.tracing.recorder import BEFORE_LAYERS, Event
from minimoment.tools.plan.tracing.trace import Trace

#: transformers' `get_balanced_memory` lets each GPU exceed an equal share by this many times the
#: largest module:
#: https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/integrations/accelerate.py#L322
_LEEWAY = 1.25


def auto_device_map(
    trace: Trace, weight_bytes: Callable[[Weight], int], gpus: int
) -> dict[int, int]:
    """The GPU of each position in the model (see `BEFORE_LAYERS`), as `device_map="auto"` picks it.

    The GPUs are filled one after another. The first keeps space for the largest module yet to come.
    """
    positions = _positions(trace)
    sizes: Counter[int] = Counter()
    for weight, position in positions.items():
        sizes[position] += weight_bytes(weight)
    after_layers = len(trace.layers)
    layer_sizes = [sizes[layer] for layer in range(after_layers)]
    largest_module = max(layer_sizes + [weight_bytes(weight) for weight in trace.weights])
    budget = sizes.total() // gpus + int(_LEEWAY * largest_module)

    gpu_of = {BEFORE_LAYERS: 0}
    gpu = 0
    used = sizes[BEFORE_LAYERS]
    for position in range(after_layers + 1):
        reserved = 0
        if gpu == 0:
            reserved = max(sizes[later] for later in range(position, after_layers + 1))
        if used + sizes[position] + reserved > budget and gpu < gpus - 1:
            gpu += 1
            used = 0
        gpu_of[position] = gpu
        used += sizes[position]
    if trace.head and positions[trace.head] == BEFORE_LAYERS:  # The head is tied to the embedding.
        gpu_of[after_layers] = 0
    return gpu_of


def _positions(trace: Trace) -> dict[Weight, int]:
    positions = {}
    outside_layers = BEFORE_LAYERS
    for weight in trace.weights:
        if weight.layer is None:
            positions[weight] = outside_layers
        else:
            positions[weight] = weight.layer
            outside_layers = len(trace.layers)
    return positions


def traces_by_gpu(trace: Trace, gpu_of: dict[int, int], *, autocast: bool) -> Iterator[Trace]:
    """A trace for each GPU, with only its own weights, allocations and gradients."""
    positions = _positions(trace)
    head_gpu = gpu_of[len(trace.layers)]
    for gpu in sorted(set(gpu_of.values())):
        weights = tuple(weight for weight in trace.weights if gpu_of[positions[weight]] == gpu)
        names = {weight.name for weight in weights}
        events: list[Event] = []
        for event in trace.events:
            if event.kind == "backward" and gpu == 0 and head_gpu != 0:
                events += _logits_sent_to_first_gpu(trace, autocast=autocast)
            if event.kind == "memory" and gpu_of[event.block_id.position] != gpu:
                continue
            if event.kind == "gradient" and event.name not in names:
                continue
            events.append(event)
        yield replace(trace, weights=weights, events=tuple(events))


def _logits_sent_to_first_gpu(trace: Trace, *, autocast: bool) -> list[Event]:
    """Accelerate moves the model's output to the first GPU, and casts it up under autocast."""
    logits = next((event.size for event in trace.events if event.name == "logits"), 0)
    sizes = [logits, 2 * logits] if autocast else [logits]
    allocations = [Event("memory", "logits", size) for size in sizes]
    releases = [Event("memory", "logits", -size) for size in sizes]
    return allocations + releases
