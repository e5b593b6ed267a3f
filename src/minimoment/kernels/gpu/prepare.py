"""The `prepare` kernel, which computes each tensor's scalars. Both halves of a step launch it.

It copies all that the other kernels need into the tensor's record. So they never read a step count
or a history, which this kernel changes.
"""

import triton
import triton.language as tl

from minimoment.kernels import noise, second_moment
from minimoment.kernels.gpu import records
from minimoment.kernels.gpu.common import VECTORS, float32s, int64s, report_nonfinite
from minimoment.kernels.gpu.tracing import traced, traced_coefficients

_store_coefficients = traced_coefficients()
_step_key = traced(noise.step_key)
_gradient_rms = traced(second_moment.gradient_rms)
_reference_rms = traced(second_moment.reference_rms)
_tensor_clip = traced(second_moment.tensor_clip)


@triton.jit
def _load_scalar(address: tl.tensor, default: tl.constexpr) -> tl.tensor:
    """The float32 at an address, or `default` if the address is 0."""
    return tl.load(float32s(address), address != 0, default)


@triton.jit
def _load_option(group: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(group + field).to(tl.float64, bitcast=True)


@triton.jit
def prepare(
    tensors: tl.tensor,
    count: tl.tensor,
    sums: tl.tensor,
    gradients: tl.tensor,
    options: tl.tensor,
    loss_scale: tl.tensor,
    skip: tl.tensor,
    clip: tl.tensor,
    nonfinite: tl.tensor,
    skip_nonfinite: tl.tensor,
    is_apply: tl.tensor,
) -> None:
    """Fill the fields of `records.TENSOR` that change at each step, for `count` tensors.

    The arguments from `loss_scale` to `skip_nonfinite` are those of `KernelArgs`. `is_apply` is 1
    in `Kernel.apply`, when `sums` has been added up over the ranks. The kernel then also applies
    `max_grad_ratio`, and stores the new step count and history.
    """
    index = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    in_bounds = index < count
    index = tl.minimum(index, count - 1)
    tensor = int64s(tensors) + index.to(tl.int64) * records.TENSOR.words

    # Decide which tensors step, and note their gradients.
    gradient_words = int64s(gradients) + 2 * tl.load(tensor + records.TENSOR.gradient_index)
    gradient, strides = tl.load(gradient_words), tl.load(gradient_words + 1)
    if is_apply != 0:
        # The mask loads the totals only if `skip_nonfinite` is 1.
        checked_total = tl.load(float32s(sums) + count + index, index < count * skip_nonfinite, 0.0)
        active = (tl.load(float32s(sums) + index) > 0) & (checked_total < second_moment.OVERFLOW)
    else:
        active = gradient != records.MISSING
        tl.store(float32s(sums) + index, active.to(tl.float32), in_bounds)
        tl.store(float32s(sums) + count + index, 0.0, in_bounds)
    active = active & (tl.full(index.shape, _load_scalar(skip, 0.0), tl.float32) == 0)
    tl.store(tensor + records.TENSOR.active, active.to(tl.int64), in_bounds)
    tl.store(tensor + records.TENSOR.gradient, gradient, in_bounds)
    tl.store(tensor + records.TENSOR.nonfinite, nonfinite, in_bounds)
    # The host gives the strides as an offset from `gradients`, whose address it did not yet know.
    strides = tl.where(strides == 0, 0, gradients.to(tl.int64) + strides)
    tl.store(tensor + records.TENSOR.gradient_strides, strides, in_bounds)

    # Read the state's scalars, and derive the key of the random bits.
    step_pointer = int64s(tl.load(tensor + records.TENSOR.step))
    history = float32s(tl.load(tensor + records.TENSOR.history))
    step, prev_bias_correction = tl.load(step_pointer) + 1, tl.load(history)
    prev_rms, earlier_rms = tl.load(history + 1), tl.load(history + 2)
    stream = tl.load(tensor + records.TENSOR.stream).to(tl.int32)
    tl.store(tensor + records.TENSOR.key, _step_key(stream, step.to(tl.int32)), in_bounds)

    # Compute the coefficients, with the tensor's own clip factor if it has one.
    group = int64s(options) + tl.load(tensor + records.TENSOR.group) * records.OPTIONS.words
    lr = _load_option(group, records.OPTIONS.lr)
    lr += _load_scalar(tl.load(group + records.OPTIONS.lr_address), 0.0).to(tl.float64)
    has_weight_decay = tl.load(tensor + records.TENSOR.has_weight_decay).to(tl.float64)
    clip_factor = tl.full(index.shape, _load_scalar(clip, 1.0), tl.float32)
    total, rms = tl.full(index.shape, 0, tl.float32), tl.full(index.shape, 0, tl.float32)
    if is_apply != 0:
        max_grad_ratio = _load_option(group, records.OPTIONS.max_grad_ratio).to(tl.float32)
        mean_v_address = tl.load(tensor + records.TENSOR.mean_v)
        has_ratio = max_grad_ratio < float("inf")
        is_factored = tl.load(tensor + records.TENSOR.is_factored) != 0
        clips_tensor = (has_ratio | is_factored) & (mean_v_address != 0)
        total = tl.load(float32s(sums) + count + index)
        numel = tl.load(tensor + records.TENSOR.numel).to(tl.float32)
        mean_v = tl.load(float32s(mean_v_address), clips_tensor, 0.0)
        rms = tl.where(clips_tensor, _gradient_rms(total, numel, clip_factor), 0.0)
        reference = _reference_rms(mean_v, prev_bias_correction, prev_rms, earlier_rms)
        tensor_clip = _tensor_clip(total, rms, reference, clip_factor, max_grad_ratio)
        clip_factor = tl.where(clips_tensor, tensor_clip, clip_factor)
    bias_correction = _store_coefficients(
        tensor.to(tl.pointer_type(tl.float32)),
        in_bounds,
        lr,
        _load_option(group, records.OPTIONS.beta1),
        _load_option(group, records.OPTIONS.beta2),
        _load_option(group, records.OPTIONS.eps),
        _load_option(group, records.OPTIONS.weight_decay) * has_weight_decay,
        step.to(tl.float64),
        prev_bias_correction,
        tl.div_rn(1.0, _load_scalar(loss_scale, 1.0)),
        clip_factor,
    )

    # Count the step. Other threads of this program must have read the old values first.
    tl.debug_barrier()
    if is_apply != 0:
        tl.store(step_pointer, step, in_bounds & active)
        tl.store(history, bias_correction, in_bounds & active)
        tl.store(history + 1, rms, in_bounds & active & (rms > 0))
        tl.store(history + 2, prev_rms, in_bounds & active & (rms > 0))
        report_nonfinite(tensor, total)
