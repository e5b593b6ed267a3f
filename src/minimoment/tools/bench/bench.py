"""Timing the optimizer step, ours and others', interleaved in one run."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

import torch

from minimoment.core.errors import InputError, check_choice
from minimoment.step.recipes import Recipe
from minimoment.tools.bench import devices
from minimoment.tools.bench.contenders import (
    OptimizerChoice,
    Report,
    check_ranges,
    choose_optimizers,
    clip_then_step,
    split_names,
)
from minimoment.tools.bench.shapes import Conv1D, fill, outline, parse_size
from minimoment.tools.bench.third_party import THIRD_PARTY
from minimoment.tools.profiling.memory import tensor_bytes

_ADAM: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
_WARM_UP = 2
#: The most fp32 elements in each array of the bandwidth probe. No cache is near this size.
_PROBE_LIMIT = 2**27
#: A GPU's free bytes for each parameter by default. All optimizers need about half of this.
_GPU_BYTES = 96
#: `clip_grad_norm_` reads the gradients for their norm, then reads and writes them to scale them.
_CLIP_PASSES = 3


@dataclass
class _Workload:
    """Something to time, and the bytes that one call of it has to move."""

    work: Callable[[], object]
    moved: int
    facts: dict[str, Any] = field(default_factory=dict)
    times: list[float] = field(default_factory=list)


def bench(
    *,
    optim: Iterable[str] = (),
    optim_args: str | None = None,
    peers: Iterable[str] = (),
    shapes: str = "llama",
    size: str | None = None,
    dtype: str = "fp32",
    max_grad_norm: float | None = None,
    rounds: int = 15,
    device: str = "cpu",
    report: Report = lambda *_: None,
) -> dict[str, Any]:
    """Run `minimoment bench` with its flags, and return what `--json` prints.

    All optimizers step the same weights with the same gradients, so only their states add up.
    """
    check_ranges(max_grad_norm=max_grad_norm, rounds=rounds)
    specs, also_given = choose_optimizers(optim, optim_args)
    if any(spec.in_backward for spec in specs):
        raise InputError("bench runs no backward pass. Leave step_in_backward out, or use compare.")
    if len({max_grad_norm, also_given} - {None}) > 1:
        raise InputError("--max_grad_norm and --optim_args give different norms. Keep one.")
    max_grad_norm = max_grad_norm or also_given
    others = _choose_third_party(peers)
    weights, where = devices.parse_dtype(dtype), devices.parse_device(device)
    for spec in specs:
        spec.check(weights, where)
    wanted = _default_size(shapes, where) if size is None else parse_size(size)

    def check_room(count: int) -> None:
        # Weights, gradients and torch's two moments, and at least a byte for each of ours.
        needed = count * (4 * weights.itemsize + len(specs) - 1)
        devices.check_room(where, needed, f"Timing {count:,} parameters", "Lower --size.")

    check_room(wanted or 0)  # The outline of very many small tensors takes long itself.
    model = outline(shapes, wanted)
    check_room(count := sum(p.numel() for p in model.parameters()))
    total = len(specs) + len(others) + rounds
    fill(model, weights, where)

    entries: dict[str, _Workload] = {}
    skipped: dict[str, str] = {}
    for done, spec in enumerate(specs):
        report(f"warming up {spec.name}", done, total)
        entries[spec.name] = _warm_up(spec, model, max_grad_norm)
    for done, name in enumerate(others, len(specs)):
        if reason := THIRD_PARTY[name].obstacle(where):
            skipped[name] = reason
            continue
        report(f"warming up {name}", done, total)
        try:
            entries[name] = _warm_up(name, model, max_grad_norm)
        except Exception as error:  # Another project's code, which may fail in any way.
            skipped[name] = _reason(error)

    probe = _probe(_PROBE_LIMIT if where.type == "cuda" else min(count, _PROBE_LIMIT), where)
    for turn in range(rounds):
        report("timing", total - rounds + turn, total)
        # Nobody always inherits the caches and the spinning threads of the same neighbour.
        order = [(None, probe), *entries.items()]
        random.Random(turn).shuffle(order)
        for label, entry in order:
            try:
                entry.times.append(devices.seconds(entry.work, where))
            except Exception as error:
                if label is None or label not in THIRD_PARTY:
                    raise
                skipped[label] = _reason(error)
                del entries[label]

    bandwidth = probe.moved / median(probe.times)
    baseline = median(entries[specs[0].name].times)
    return {
        "settings": {
            "shapes": shapes,
            "parameters": count,
            "tensors": len(list(model.parameters())),
            "dtype": devices.dtype_name(weights),
            "max_grad_norm": max_grad_norm,
            "rounds": rounds,
        },
        "machine": devices.describe_machine(where),
        "bandwidth": {**probe.facts, "bytes_per_second": bandwidth},
        "results": [
            {
                "optimizer": name,
                **entry.facts,
                "step_seconds": median(entry.times),
                "speedup": baseline / median(entry.times),
                "moved_bytes": entry.moved,
                "bandwidth_share": entry.moved / median(entry.times) / bandwidth,
                "samples": entry.times,
            }
            for name, entry in entries.items()
        ],
        "skipped": [{"optimizer": name, "reason": reason} for name, reason in skipped.items()],
    }


def _default_size(shapes: str, device: torch.device) -> int | None:
    """On a GPU, enough that the step is bound by memory and not by its launches."""
    if device.type != "cuda" or shapes == "lora":
        return None
    return min(10**9, torch.cuda.mem_get_info(device)[0] // _GPU_BYTES)


def _choose_third_party(peers: Iterable[str]) -> list[str]:
    names = split_names(peers) or ["all"]
    for name in names:
        check_choice("peers", name, [*THIRD_PARTY, "all", "none"])
    return [name for name in THIRD_PARTY if name in names or "all" in names]


def _warm_up(spec: OptimizerChoice | str, model: torch.nn.Module, clip: float | None) -> _Workload:
    """One of ours, torch's AdamW, or a third party's optimizer by name, ready to be timed."""
    if isinstance(spec, str):
        other = THIRD_PARTY[spec]
        optimizer = other.build(model, **_ADAM)
        step: Callable[[], object] = clip_then_step(optimizer, list(model.parameters()), clip)
    else:
        optimizer, step = spec.build(model, max_grad_norm=clip, **_ADAM)
    for _ in range(_WARM_UP):
        step()
    weights, state = tensor_bytes(model), tensor_bytes(optimizer)
    again = _CLIP_PASSES * weights if clip else 0
    facts: dict[str, Any]
    if isinstance(spec, str):
        facts = {"options": {}, "backend": other.class_name, "version": other.version()}
    else:
        facts = {"options": spec.options, "backend": spec.backend(optimizer), "version": None}
        if spec.recipe:
            again = weights if clip else _read_twice(spec.recipe, model, facts["backend"])
    # Weights and state are read and written once, and gradients read once and `again` bytes.
    return _Workload(step, 3 * weights + 2 * state + again, {**facts, "state_bytes": state})


def _read_twice(recipe: Recipe, model: torch.nn.Module, backend: str) -> int:
    """The bytes of the gradients that our unclipped step sums in a pass of their own.

    A block of rows is summed and updated while it is in the cache. A column's sum cannot be,
    and an attention head is too much for one program of a GPU.
    """
    if recipe.algorithm in ("factored", "muon"):
        return sum(p.nbytes for p in model.parameters() if p.ndim == 2)
    if recipe.algorithm == "mini":
        heads = ("q_proj", "k_proj") if backend == "triton" else ()
        return sum(
            layer.weight.nbytes
            for name, layer in model.named_modules()
            if isinstance(layer, Conv1D) or name.endswith(heads)
        )
    return 0


def _probe(elements: int, device: torch.device) -> _Workload:
    """The plainest pass over memory: as many bytes a second as a step could hope to move."""
    target, source = (torch.ones(elements, device=device) for _ in range(2))
    if device.type == "cuda":
        probe = _Workload(partial(target.copy_, source), 2 * source.nbytes, {"operation": "copy"})
    else:
        facts = {"operation": "in-place add"}
        probe = _Workload(partial(target.add_, source), 3 * source.nbytes, facts)
    probe.work()
    return probe


def _reason(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"failed with {type(error).__name__}: {first_line[:200]}"
