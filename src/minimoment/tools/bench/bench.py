"""`minimoment bench`: time the step of our optimizers and of others, interleaved in one run."""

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
from minimoment.tools.bench.flags import Report, check_ranges, split_names
from minimoment.tools.bench.optimizer_choice import (
    BASELINE,
    OptimizerChoice,
    choose_optimizers,
    clip_then_step,
)
from minimoment.tools.bench.shapes import Conv1D, build_meta_model, materialize, parse_size
from minimoment.tools.bench.third_party import THIRD_PARTY, ThirdPartyOptimizer
from minimoment.tools.profiling.memory import tensor_bytes

_ADAM_OPTIONS: dict[str, Any] = {
    "lr": 1e-4,
    "betas": (0.9, 0.999),
    "eps": 1e-8,
    "weight_decay": 0.01,
}
_WARM_UP_STEPS = 2
#: The most fp32 elements in each array of the bandwidth probe. That is far larger than any cache.
_MAX_PROBE_ELEMENTS = 2**27
#: The default size on a GPU leaves this many free bytes for each parameter. All the optimizers
#: together need about half of that.
_GPU_BYTES_PER_PARAMETER = 96
#: `clip_grad_norm_` reads the gradients for their norm, then reads and writes them to scale them.
_CLIP_PASSES = 3


@dataclass
class _Workload:
    """An optimizer's step, or the bandwidth probe, with its timings.

    Attributes:
        moved_bytes: What one call of `run` has to read from memory and write to it.
        details: Its other fields in the JSON output.
    """

    run: Callable[[], object]
    moved_bytes: int
    details: dict[str, Any]
    seconds: list[float] = field(default_factory=list)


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

    All optimizers step the same weights with the same gradients, so each adds only its own state to
    the memory in use.
    """
    check_ranges(max_grad_norm=max_grad_norm, rounds=rounds)
    choices, norm_in_optim_args = choose_optimizers(optim, optim_args)
    if any(choice.steps_during_backward for choice in choices):
        raise InputError(
            "bench runs no backward pass. Leave step_in_backward and layerwise out, or use compare."
        )
    if max_grad_norm and norm_in_optim_args and max_grad_norm != norm_in_optim_args:
        raise InputError("--max_grad_norm and --optim_args give different norms. Keep one.")
    max_grad_norm = max_grad_norm or norm_in_optim_args
    peer_names = _choose_peers(peers)
    weight_dtype, torch_device = devices.parse_dtype(dtype), devices.parse_device(device)
    for choice in choices:
        choice.check(weight_dtype, torch_device)

    model = _build_model(shapes, size, weight_dtype, torch_device, our_count=len(choices) - 1)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())

    warm_up_count = len(choices) + len(peer_names)
    total = warm_up_count + rounds
    workloads: dict[str, _Workload] = {}
    skip_reasons: dict[str, str] = {}
    for done, choice in enumerate(choices):
        report(f"warming up {choice.name}", done, total)
        workloads[choice.name] = _warm_up_choice(choice, model, max_grad_norm)
    for done, name in enumerate(peer_names, start=len(choices)):
        reason = THIRD_PARTY[name].why_unavailable(torch_device)
        if reason:
            skip_reasons[name] = reason
            continue
        report(f"warming up {name}", done, total)
        try:
            workloads[name] = _warm_up_peer(THIRD_PARTY[name], model, max_grad_norm)
        except Exception as error:  # This is another project's code, which may fail in any way.
            skip_reasons[name] = _failure_reason(error)

    probe = _bandwidth_probe(parameter_count, torch_device)
    for round_index in range(rounds):
        report("timing", warm_up_count + round_index, total)
        failures = _time_one_round(workloads, probe, torch_device, seed=round_index)
        for name, reason in failures.items():
            skip_reasons[name] = reason
            del workloads[name]

    bandwidth = probe.moved_bytes / median(probe.seconds)
    baseline_seconds = median(workloads[BASELINE.name].seconds)
    return {
        "settings": {
            "shapes": shapes,
            "parameters": parameter_count,
            "tensors": len(list(model.parameters())),
            "dtype": devices.dtype_name(weight_dtype),
            "max_grad_norm": max_grad_norm,
            "rounds": rounds,
        },
        "machine": devices.describe_machine(torch_device),
        "bandwidth": {**probe.details, "bytes_per_second": bandwidth},
        "results": [
            {
                "optimizer": name,
                **workload.details,
                "step_seconds": median(workload.seconds),
                "speedup": baseline_seconds / median(workload.seconds),
                "moved_bytes": workload.moved_bytes,
                "bandwidth_share": workload.moved_bytes / median(workload.seconds) / bandwidth,
                "samples": workload.seconds,
            }
            for name, workload in workloads.items()
        ],
        "skipped": [{"optimizer": name, "reason": reason} for name, reason in skip_reasons.items()],
    }


def _choose_peers(peers: Iterable[str]) -> list[str]:
    names = split_names(peers) or ["all"]
    for name in names:
        check_choice("peers", name, [*THIRD_PARTY, "all", "none"])
    return [name for name in THIRD_PARTY if name in names or "all" in names]


def _build_model(
    shapes: str, size: str | None, dtype: torch.dtype, device: torch.device, *, our_count: int
) -> torch.nn.Module:
    """Allocate the weights and gradients, if they can fit beside the optimizers' states."""

    def check_memory(count: int) -> None:
        # Weights, gradients and torch's two moments, and at least a byte for each of ours.
        needed = count * (4 * dtype.itemsize + our_count)
        devices.check_memory(
            device, needed, task=f"Timing {count:,} parameters", fix="Lower --size."
        )

    requested = _default_size(shapes, device) if size is None else parse_size(size)
    # Check before building too: very many small tensors take long even on the meta device.
    check_memory(requested or 0)
    model = build_meta_model(shapes, requested)
    check_memory(sum(parameter.numel() for parameter in model.parameters()))
    materialize(model, dtype, device)
    return model


def _default_size(shapes: str, device: torch.device) -> int | None:
    """On a GPU, enough parameters that memory bandwidth limits the step, and launches do not."""
    if device.type != "cuda" or shapes == "lora":
        return None
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return min(10**9, free_bytes // _GPU_BYTES_PER_PARAMETER)


def _warm_up_choice(
    choice: OptimizerChoice, model: torch.nn.Module, max_grad_norm: float | None
) -> _Workload:
    optimizer, step = choice.build(model, max_grad_norm=max_grad_norm, **_ADAM_OPTIONS)
    for _ in range(_WARM_UP_STEPS):
        step()
    backend = choice.backend(optimizer)
    if choice.recipe is None:
        extra_bytes = _torch_clipping_bytes(model, max_grad_norm)
    elif max_grad_norm:
        extra_bytes = tensor_bytes(model)  # We read the gradients once more, for their norm.
    else:
        extra_bytes = _reread_gradient_bytes(choice.recipe, model, backend)
    details = {"options": choice.options, "backend": backend, "version": None}
    return _step_workload(step, model, optimizer, extra_bytes=extra_bytes, details=details)


def _warm_up_peer(
    peer: ThirdPartyOptimizer, model: torch.nn.Module, max_grad_norm: float | None
) -> _Workload:
    optimizer = peer.build(model, **_ADAM_OPTIONS)
    step = clip_then_step(optimizer, list(model.parameters()), max_grad_norm)
    for _ in range(_WARM_UP_STEPS):
        step()
    extra_bytes = _torch_clipping_bytes(model, max_grad_norm)
    details: dict[str, Any] = {"options": {}, "backend": peer.class_name, "version": peer.version()}
    return _step_workload(step, model, optimizer, extra_bytes=extra_bytes, details=details)


def _step_workload(
    step: Callable[[], object],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    extra_bytes: int,
    details: dict[str, Any],
) -> _Workload:
    """A step reads and writes the weights and the state, and reads the gradients at least once."""
    weight_bytes, state_bytes = tensor_bytes(model), tensor_bytes(optimizer)
    moved_bytes = 3 * weight_bytes + 2 * state_bytes + extra_bytes
    return _Workload(step, moved_bytes, {**details, "state_bytes": state_bytes})


def _torch_clipping_bytes(model: torch.nn.Module, max_grad_norm: float | None) -> int:
    return _CLIP_PASSES * tensor_bytes(model) if max_grad_norm else 0


def _reread_gradient_bytes(recipe: Recipe, model: torch.nn.Module, backend: str) -> int:
    """The bytes of the gradients that our step reads twice when it does not clip.

    A block of rows is summed and then updated while it is still in the cache. A sum over columns
    needs a separate pass. On a GPU so does an attention head, which is too large for one program.
    """
    if recipe.algorithm in ("factored", "muon"):
        return sum(parameter.nbytes for parameter in model.parameters() if parameter.ndim == 2)
    if recipe.algorithm == "mini":
        layers_with_heads = ("q_proj", "k_proj") if backend == "triton" else ()
        return sum(
            layer.weight.nbytes
            for name, layer in model.named_modules()
            if isinstance(layer, Conv1D) or name.endswith(layers_with_heads)
        )
    return 0


def _bandwidth_probe(parameter_count: int, device: torch.device) -> _Workload:
    """The simplest pass over memory. Its bytes per second are the most that a step could reach."""
    on_gpu = device.type == "cuda"
    elements = _MAX_PROBE_ELEMENTS if on_gpu else min(parameter_count, _MAX_PROBE_ELEMENTS)
    target = torch.ones(elements, device=device)
    source = torch.ones(elements, device=device)
    if on_gpu:
        probe = _Workload(partial(target.copy_, source), 2 * source.nbytes, {"operation": "copy"})
    else:
        details = {"operation": "in-place add"}
        probe = _Workload(partial(target.add_, source), 3 * source.nbytes, details)
    probe.run()
    return probe


def _time_one_round(
    workloads: dict[str, _Workload], probe: _Workload, device: torch.device, *, seed: int
) -> dict[str, str]:
    """Time each workload once. Returns the reason for each third-party optimizer that failed."""
    # The order is shuffled, because each workload inherits the caches and the still spinning
    # threads of the one before it.
    order = [("probe", probe), *workloads.items()]
    random.Random(seed).shuffle(order)
    failures = {}
    for name, workload in order:
        try:
            workload.seconds.append(devices.time_call(workload.run, device))
        except Exception as error:
            if name not in THIRD_PARTY:
                raise
            failures[name] = _failure_reason(error)
    return failures


def _failure_reason(error: Exception) -> str:
    first_line, _, _ = str(error).strip().partition("\n")
    return f"failed with {type(error).__name__}: {first_line[:200]}"
