"""`minimoment.memory_breakdown`, which measures a real training step in a plan's categories."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from minimoment.core.errors import InputError
from minimoment.tools.profiling.memory import PeakMeter, tensor_bytes
from minimoment.torch.base import Optimizer as OurOptimizer
from minimoment.torch.layerwise.lazy_tensor import LazyLogits
from minimoment.torch.layerwise.placeholders import Placeholder


class Breakdown(dict[str, int]):
    """Bytes by the name of a plan's category. It prints as a table."""

    def __str__(self) -> str:
        return "\n".join(
            f"{name.replace('_', ' '):<22}{size / 2**20:>12,.1f} MiB" for name, size in self.items()
        )


def memory_breakdown(
    model: nn.Module, optimizer: Any = None, step: Callable[[], Any] | None = None
) -> Breakdown:
    """Measure the tensor memory of this rank's device, under the names that a plan uses.

    Without `step`, it reports the `weights`, `gradients`, `master_weights` and `optimizer_state`
    that exist now. `step` is a function that trains for one step. It is called once, and adds
    `optimizer_temporaries`, `activations`, `logits` and `peak`; the gradients are then those that
    the optimizer saw. Measure a step after the first, which creates the state.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(4, 2)
        >>> memory_breakdown(model, torch.optim.AdamW(model.parameters()))["weights"]
        40
    """
    meter = StepMeter(model, optimizer)
    if step is None:
        return meter.resident()
    with meter:
        step()
    return meter.result()


def _unwrap_optimizer(optimizer: Any) -> Optimizer | None:
    """The optimizer inside Accelerate's and DeepSpeed's wrappers."""
    while True:
        inner = getattr(optimizer, "__dict__", {}).get("optimizer")
        if inner is None or inner is optimizer:
            break
        optimizer = inner
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise InputError(f"optimizer must be a torch optimizer, not a {type(optimizer).__name__}.")
    return optimizer


class StepMeter:
    """Measures the training step that runs inside a `with` block."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        if not isinstance(model, nn.Module) or not list(model.parameters()):
            raise InputError("model must be a torch.nn.Module that has parameters.")
        self._model = model
        self._optimizer = _unwrap_optimizer(optimizer)
        devices = [tensor.device for tensor in model.parameters()]
        self._device = next((device for device in devices if device.type != "cpu"), devices[0])
        self._gradient_bytes_at_step = 0

    def _bytes(self, *holders: object) -> int:
        return tensor_bytes(*holders, device=self._device)

    def _weights(self) -> list[Tensor]:
        # ZeRO-3 empties a parameter, and keeps its shard in `ds_tensor`:
        # https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/partition_parameters.py#L1861
        return [getattr(tensor, "ds_tensor", tensor) for tensor in self._model.parameters()]

    def _optimizer_tensors(self) -> list[Tensor]:
        """The tensors that the optimizer steps: the weights, or an engine's master weights."""
        if self._optimizer is None:
            return []
        groups = self._optimizer.param_groups
        return [*self._optimizer.state, *(tensor for g in groups for tensor in g["params"])]

    def _current_gradients(self) -> list[Tensor | None]:
        grads = [tensor.grad for tensor in (*self._model.parameters(), *self._optimizer_tensors())]
        return [grad.summed if isinstance(grad, Placeholder) else grad for grad in grads]

    def resident(self) -> Breakdown:
        """The categories that can be measured without running a step."""
        states = self._optimizer.state.values() if self._optimizer else ()
        remainders = self._bytes([state.get("remainder") for state in states])
        # bitsandbytes keeps a weight's scales in `quant_state`, and their own scales in `state2`.
        scales = [getattr(tensor, "quant_state", None) for tensor in self._model.parameters()]
        nested_scales = [getattr(quant_state, "state2", None) for quant_state in scales]
        weights = self._weights()
        copies = self._bytes(weights, self._optimizer_tensors()) - self._bytes(weights)
        return Breakdown(
            weights=self._bytes(weights, scales, nested_scales),
            gradients=max(self._gradient_bytes_at_step, self._bytes(self._current_gradients())),
            master_weights=copies + remainders,
            optimizer_state=self._bytes(self._optimizer) - remainders,
        )

    def __enter__(self) -> "StepMeter":
        holders = [self._model, self._weights(), self._optimizer, self._optimizer_tensors()]
        meter = self._meter = PeakMeter(self._device, held=[holders, self._current_gradients()])
        with ExitStack() as stack:
            stack.enter_context(meter)
            for handle in self._register_hooks():
                stack.callback(handle.remove)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._cleanup.close()

    def _register_hooks(self) -> Iterator[Any]:
        """Cut the step into labelled spans for the meter, and yield the hooks' handles."""
        mark, model = self._meter.mark, self._model

        def after_head(module: nn.Module, args: Any, logits: Any) -> None:
            is_lazy = isinstance(logits, LazyLogits)  # A hook would make them real.
            if isinstance(logits, Tensor) and not is_lazy and logits.requires_grad:
                logits.register_hook(lambda _: mark("layers"))

        def count_gradients(*taken: object) -> None:
            size = self._bytes(self._current_gradients(), taken)
            self._gradient_bytes_at_step = max(self._gradient_bytes_at_step, size)

        def before_step(*_: Any) -> None:
            count_gradients()
            mark("step")

        yield model.register_forward_pre_hook(lambda *_: mark("forward"))
        head = getattr(model, "get_output_embeddings", lambda: None)()
        if head is None:
            yield model.register_forward_hook(lambda *_: mark("loss"))
        else:
            yield head.register_forward_pre_hook(lambda *_: mark("logits"))
            yield head.register_forward_hook(after_head)
        if self._optimizer is not None:
            yield self._optimizer.register_step_pre_hook(before_step)
            yield self._optimizer.register_step_post_hook(lambda *_: mark("after"))
        if isinstance(self._optimizer, OurOptimizer):  # It may step a few gradients at a time.
            yield self._optimizer.register_update_hook(
                lambda inputs, _: count_gradients(inputs.gradients)
            )

    def result(self) -> Breakdown:
        """The breakdown, once the `with` block has ended."""
        spans = self._meter.spans
        temporaries = activations = logits = 0
        for span, following in zip(spans, [*spans[1:], spans[-1]], strict=True):
            if span.label == "step":  # What is still allocated after the step is not temporary.
                temporaries = max(temporaries, span.peak - max(span.start, following.start))
            elif span.label == "forward":
                activations = max(activations, following.start - span.start)
            elif span.label == "logits":
                logits = max(logits, span.peak - span.start)
        return Breakdown(
            self.resident(),
            optimizer_temporaries=temporaries,
            activations=activations,
            logits=logits,
            peak=self._meter.peak_bytes + self._meter.other_bytes,
        )
