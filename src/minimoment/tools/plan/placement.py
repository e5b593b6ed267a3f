"""The part of a pass that falls on each GPU, when a `device_map` deals out the layers."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from minimoment.tools.plan.recorder import BEFORE, Event
from minimoment.tools.plan.skeleton import Weight
from minimoment.tools.plan.trace import Trace

#: transformers lets each GPU go past an equal share by this many of the largest module.
_LEEWAY = 1.25


def balance(trace: Trace, size: Callable[[Weight], int], gpus: int) -> dict[int, int]:
    """The GPU of each layer, and of what is before and after them, as `device_map="auto"` has it.

    It fills one GPU after another, and keeps room on the first for the largest module yet to come.
    """
    sizes: Counter[int] = Counter()
    for weight, place in _places(trace).items():
        sizes[place] += size(weight)
    after = len(trace.layers)
    stack = [sizes[layer] for layer in range(after)]
    largest = max(*stack, *map(size, trace.weights))
    share = sizes.total() // gpus + int(_LEEWAY * largest)
    gpu, used, found = 0, sizes[BEFORE], {BEFORE: 0}
    for place in range(after + 1):
        kept = 0 if gpu else max(sizes[each] for each in range(place, after + 1))
        if used + sizes[place] + kept > share and gpu < gpus - 1:
            gpu, used = gpu + 1, 0
        found[place], used = gpu, used + sizes[place]
    if trace.head and _places(trace)[trace.head] == BEFORE:  # It is tied to the embedding.
        found[after] = 0
    return found


def _places(trace: Trace) -> dict[Weight, int]:
    places, outside = {}, BEFORE
    for weight in trace.weights:
        outside = outside if weight.layer is None else len(trace.layers)
        places[weight] = outside if weight.layer is None else weight.layer
    return places


def traces_by_gpu(trace: Trace, gpu_of: dict[int, int], autocast: bool) -> Iterator[Trace]:
    places = _places(trace)
    # Accelerate moves the model's result to the first GPU, and under autocast casts it up there.
    logits = next((e.size for e in trace.events if e.name == "logits"), 0)
    copies = [logits, 2 * logits * autocast] if gpu_of[len(trace.layers)] else []
    returned = [Event("memory", "logits", sign * size) for sign in (1, -1) for size in copies]
    for gpu in sorted(set(gpu_of.values())):
        weights = tuple(weight for weight in trace.weights if gpu_of[places[weight]] == gpu)
        names = {weight.name for weight in weights}
        events: list[Event] = []
        for event in trace.events:
            events += returned if event.kind == "backward" and not gpu else ()
            if event.kind == "memory":
                events += [event] * (gpu_of[event.block[0]] == gpu)
            elif event.kind != "gradient" or event.name in names:
                events.append(event)
        yield replace(trace, weights=weights, events=tuple(events))
