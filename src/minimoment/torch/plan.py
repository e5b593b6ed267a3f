"""The kernels for one set of tensors, kept for as long as nothing about the tensors changes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.kernels.backends import build_kernel
from minimoment.kernels.coefficients import Hyperparameters
from minimoment.kernels.stepping import Job, take_step
from minimoment.kernels.table import Entry, Kernel, Step
from minimoment.step.running import hyperparameters
from minimoment.step.signals import deferred_signals
from minimoment.step.skips import SkipCounter
from minimoment.torch import state as states
from minimoment.torch.arrays import TorchArrays, dtype_name
from minimoment.torch.collective import add_over_peers
from minimoment.torch.engines import dtensor
from minimoment.torch.engines.holding import Holding
from minimoment.torch.layout import resized
from minimoment.torch.registry import Group, check_dtype


class Item(NamedTuple):
    """A tensor that takes part in a step, with its group's index and its local gradient."""

    tensor: Tensor
    holding: Holding
    group: int
    gradient: Tensor | None


class _Part(NamedTuple):
    kernel: Kernel
    arrays: TorchArrays
    size: int
    peers: tuple[Any, ...]


def check_item(item: Item) -> None:
    """Refuse what the kernels, which work on raw memory, cannot step."""
    name, stored = item.holding.name, dtensor.local(item.tensor)
    check_dtype(name, stored)
    piece = item.holding.pieces[0]
    if not item.holding.flat and item.tensor.shape != piece.tracked.role.shape:
        raise resized(item.tensor, piece.tracked)
    needed = max(piece.offset + piece.shard.numel for piece in item.holding.pieces)
    if stored.layout != torch.strided or stored.numel() < needed or _lacks_memory(stored):
        raise InputError(
            f"{name} is a {type(stored).__name__} on {stored.device} without plain memory of its "
            "own. minimoment steps dense tensors and DTensors: materialise it, or freeze it."
        )
    sizes = zip(stored.shape, stored.stride(), strict=True)
    if stored.numel() and any(size > 1 and stride == 0 for size, stride in sizes):
        raise InputError(f"The elements of {name} overlap in memory. Clone it first.")
    if stored.is_neg():
        raise InputError(f"{name} is a negated view of its memory. Clone it first.")
    gradient = item.gradient
    if gradient is None:
        return
    if gradient.layout != torch.strided:
        raise InputError(f"{name} has a sparse gradient. Build its layer with sparse=False.")
    check_dtype(f"The gradient of {name}", gradient)
    same = (gradient.numel(), gradient.device) == (stored.numel(), stored.device)
    if not same or _lacks_memory(gradient):
        raise InputError(
            f"{name} is {tuple(stored.shape)} on {stored.device}, but its gradient is a "
            f"{type(gradient).__name__} of {tuple(gradient.shape)} on {gradient.device}."
        )


def _lacks_memory(tensor: Tensor) -> bool:
    if tensor.is_meta or hasattr(type(tensor), "__tensor_flatten__"):
        return True
    return tensor.device.type in ("cpu", "cuda") and tensor.numel() > 0 and not tensor.data_ptr()


def gradient_dtype(item: Item) -> torch.dtype:
    return (item.tensor if item.gradient is None else item.gradient).dtype


class Plan:
    """One kernel for each device and set of peers."""

    def __init__(
        self,
        items: Sequence[Item],
        state: Sequence[states.State],
        groups: Sequence[Group],
        backend: str,
    ) -> None:
        tables: dict[tuple[torch.device, tuple[Any, ...], int], list[Entry]] = {}
        uses: Counter[int] = Counter()
        for source, (item, own) in enumerate(zip(items, state, strict=True)):
            stored, group = dtensor.local(item.tensor), groups[item.group]
            # Distinct parameters over the same memory step one after the other, as in torch.optim.
            turn = 0
            if not item.holding.peers and stored.numel() and stored.device.type in ("cpu", "cuda"):
                turn = uses[stored.data_ptr()]
                uses[stored.data_ptr()] += 1
            form, dtype = states.format_of(stored, group), dtype_name(gradient_dtype(item))
            tables.setdefault((stored.device, item.holding.peers, turn), []).extend(
                replace(entry, gradient_dtype=dtype, group=item.group, source=source)
                for entry in states.entries(own, item.tensor, item.holding, form, group["seed"])
            )
        self._parts = []
        for (device, peers, _), table in tables.items():
            arrays = TorchArrays(device)
            self._parts.append(
                _Part(build_kernel(backend, table, arrays), arrays, len(table), peers)
            )
        self.backends = tuple(dict.fromkeys(part.kernel.name for part in self._parts))

    def run(
        self,
        items: Sequence[Item],
        groups: Sequence[Group],
        max_grad_norm: float | None,
        max_grad_ratio: float | None,
        loss_scale: Tensor | None,
        skip: Tensor | None,
        skips: SkipCounter,
    ) -> Tensor | None:
        """Take the step, and return the gradient norm if it is clipped."""
        gradients, jobs = [item.gradient for item in items], []
        for kernel, arrays, size, _ in self._parts:
            options = [_options(group, arrays.device, max_grad_ratio) for group in groups]
            scalars = (_scalar(value, arrays.device) for value in (loss_scale, skip))
            jobs.append(Job(kernel, arrays, size, Step(options, gradients, False, *scalars)))
        sums = [(part.kernel.sums, part.peers) for part in self._parts]
        with deferred_signals():
            outcome = take_step(jobs, lambda: add_over_peers(sums), max_grad_norm)
            # Autograd must learn of writes through raw addresses, to refuse a stale backward pass.
            torch.autograd.graph.increment_version(
                [item.tensor for item in items if item.gradient is not None]
            )
        if outcome.skip is not None:
            skips.record(jobs[0].arrays, outcome.skip, expected=skip is not None)
        return outcome.norm


def _scalar(value: Any, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    return torch.as_tensor(dtensor.local(value)).to(device, torch.float32).reshape(())


def _options(group: Group, device: torch.device, max_grad_ratio: float | None) -> Hyperparameters:
    lr, rest = group["lr"], (group["betas"], group["eps"], group["weight_decay"], max_grad_ratio)
    # Reading a rate that lives on an accelerator would make the host wait for it.
    if isinstance(lr, Tensor) and "cpu" not in (lr.device.type, device.type):
        return hyperparameters(0.0, *rest)._replace(lr=_scalar(lr, device))
    return hyperparameters(lr, *rest)
