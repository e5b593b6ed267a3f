"""The update of the parameters. Every optimizer's `step()` ends here, in both frameworks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from minimoment.kernels.coefficients import Hyperparameters
from minimoment.kernels.device_ops import Array, DeviceOps
from minimoment.kernels.table import KernelArgs
from minimoment.step.kernel_cache import CachedKernel
from minimoment.step.signals import deferred_signals
from minimoment.step.skips import SkipCounter

AllReduce = Callable[[list[tuple[Array, Sequence[Any]]]], None]
NormOf = Callable[[Sequence[CachedKernel]], Array]


def total_squared_norm(kernels: Sequence[CachedKernel]) -> Array:
    """The sum of g² over all the kernels' tensors, on the first kernel's device.

    It is known after phase 2 of an update that clips or has `need_norm`.
    """
    ops = kernels[0].ops
    return ops.concat([ops.fetch(each.squared_norms) for each in kernels]).sum(0)


def own_norm(kernels: Sequence[CachedKernel]) -> Array:
    return kernels[0].ops.sqrt(total_squared_norm(kernels))


def update_parameters(
    kernels: Sequence[CachedKernel],
    *,
    gradients: Sequence[Array | None],
    hyperparameters: Sequence[Hyperparameters],
    all_reduce: AllReduce,
    skips: SkipCounter,
    max_grad_norm: float | None = None,
    norm_of: NormOf = own_norm,
    loss_scale: Array | None = None,
    found_inf: Array | None = None,
    need_norm: bool = False,
    skip_nonfinite: bool = False,
    ends_step: bool = True,
) -> Array | None:
    """Update the weights and the state in place.

    Returns the gradients' norm before clipping, or None without `max_grad_norm`.
    The norm, the clip factor and the decision to skip stay on the device: the host never waits.

    Args:
        kernels: One or more. Each covers the tensors of one device and one set of process groups.
        gradients: One for each tensor, in the order in which the kernels were given the tensors.
        hyperparameters: One for each parameter group.
        all_reduce: Sums each buffer in place over the process groups that are paired with it.
        norm_of: Gives the norm to clip by, after phase 2. An update of only some of the tensors
            needs another than their own.
        loss_scale, found_inf: From a loss scaler, as float32 scalars. The gradients are divided by
            the first. If the second is not zero, nothing changes.
        need_norm: Fill each kernel's `squared_norms` even if nothing is clipped.
        skip_nonfinite: Leave a whole tensor alone if its gradient's norm is not finite. It needs
            `need_norm`.
        ends_step: False if more tensors follow in the same step. The caller then calls
            `skips.end_step()` after the last.
    """
    args = [
        KernelArgs(
            groups=[_lr_on_device(group, each.ops) for group in hyperparameters],
            gradients=gradients,
            clipping=max_grad_norm is not None,
            loss_scale=_on_device(loss_scale, each.ops),
            skip=_on_device(found_inf, each.ops),
            need_norm=need_norm,
            skip_nonfinite=skip_nonfinite,
            nonfinite=skips.nonfinite_flag(each.ops),
        )
        for each in kernels
    ]
    norm = None
    with deferred_signals():  # Ctrl-C must not leave half a step in a checkpoint.
        # 1. Reduce: sum g² over this rank's part of each tensor and of each block that shares a v.
        #    Elements whose update needs nothing from phases 2 and 3 may be updated here already,
        #    so that their gradient is read only once.
        for each, own_args in zip(kernels, args, strict=True):
            each.kernel.reduce(own_args)

        # 2. All-reduce: add the sums of the ranks that hold the other shards.
        all_reduce([(each.kernel.sums, each.process_groups) for each in kernels])

        # 3. Clip: work out the global norm's factor. A norm that is not finite skips the step.
        if max_grad_norm is not None:
            ops = kernels[0].ops
            norm = ops.fetch(norm_of(kernels))
            # `torch.nn.utils.clip_grad_norm_` adds the same 1e-6.
            clip = ops.minimum(max_grad_norm / (norm + 1e-6), 1.0)
            skip = 1.0 - ops.cast(norm < math.inf, "float32")
            if found_inf is not None:
                skip = skip + args[0].skip
            args = [
                own_args._replace(clip=each.ops.fetch(clip), skip=each.ops.fetch(skip))
                for each, own_args in zip(kernels, args, strict=True)
            ]

        # 4. Apply: limit each tensor's gradient by `max_grad_ratio`, advance each shared v from its
        #    sum, then update every remaining element with the formula in `kernels/formula.py`.
        for each, own_args in zip(kernels, args, strict=True):
            each.kernel.apply(own_args)

        # 5. Count the step in `optimizer.skipped_steps` if a gradient was not finite.
        skips.record(args[0].skip, has_scaler=found_inf is not None or loss_scale is not None)
        if ends_step:
            skips.end_step()
    return norm


def measure_gradients(
    kernels: Sequence[CachedKernel],
    *,
    gradients: Sequence[Array | None],
    hyperparameters: Sequence[Hyperparameters],
    all_reduce: AllReduce,
    loss_scale: Array | None,
) -> None:
    """Phases 1 and 2 alone: fill each kernel's `squared_norms`, and change nothing else."""
    for each in kernels:
        groups = [_lr_on_device(group, each.ops) for group in hyperparameters]
        scale = _on_device(loss_scale, each.ops)
        each.kernel.reduce(KernelArgs(groups, gradients, clipping=True, loss_scale=scale))
    all_reduce([(each.kernel.sums, each.process_groups) for each in kernels])


def _on_device(scalar: Array | None, ops: DeviceOps) -> Array | None:
    return None if scalar is None else ops.fetch(scalar)


def _lr_on_device(group: Hyperparameters, ops: DeviceOps) -> Hyperparameters:
    """The learning rate is a number, or a tensor on an accelerator that the host has not read."""
    return group if isinstance(group.lr, float) else group._replace(lr=ops.fetch(group.lr))
