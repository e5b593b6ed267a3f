"""The measured memory of a run in progress."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from minimoment.core.errors import InputError
from minimoment.tools.profiling.memory import PeakMeter, Span, tensor_bytes


class Breakdown(dict[str, int]):
    """Bytes by the name of a plan's line. It prints as a table."""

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
        return meter.held()
    with meter:
        step()
    return meter.result()


def _innermost(optimizer: Any) -> Optimizer | None:
    """The optimizer inside Accelerate's and DeepSpeed's wrappers."""
    while (inner := getattr(optimizer, "__dict__", {}).get("optimizer")) not in (None, optimizer):
        optimizer = inner
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise InputError(f"optimizer must be a torch optimizer, not a {type(optimizer).__name__}.")
    return optimizer


class StepMeter:
    """Measures the training step that runs inside a `with` block."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        if not isinstance(model, nn.Module) or not [*model.parameters()]:
            raise InputError("model must be a torch.nn.Module that has parameters.")
        self._model, self._optimizer = model, _innermost(optimizer)
        devices = [tensor.device for tensor in model.parameters()]
        self._device = next((each for each in devices if each.type != "cpu"), devices[0])
        self._gradients = 0

    def _bytes(self, *holders: object) -> int:
        return tensor_bytes(*holders, device=self._device)

    def _weights(self) -> list[Tensor]:
        # ZeRO-3 empties a parameter and keeps its shard beside it.
        return [getattr(tensor, "ds_tensor", tensor) for tensor in self._model.parameters()]

    def _stepped(self) -> list[Tensor]:
        if self._optimizer is None:
            return []
        groups = self._optimizer.param_groups
        return [*self._optimizer.state, *(tensor for g in groups for tensor in g["params"])]

    def _gradients_now(self) -> list[Tensor | None]:
        return [tensor.grad for tensor in (*self._model.parameters(), *self._stepped())]

    def held(self) -> Breakdown:
        states = self._optimizer.state.values() if self._optimizer else ()
        remainders = self._bytes([state.get("remainder") for state in states])
        packing = [getattr(tensor, "quant_state", None) for tensor in self._model.parameters()]
        nested = [getattr(each, "state2", None) for each in packing]
        weights = self._weights()
        copies = self._bytes(weights, self._stepped()) - self._bytes(weights)
        return Breakdown(
            weights=self._bytes(weights, packing, nested),
            gradients=max(self._gradients, self._bytes(self._gradients_now())),
            master_weights=copies + remainders,
            optimizer_state=self._bytes(self._optimizer) - remainders,
        )

    def __enter__(self) -> "StepMeter":
        held = [self._model, self._weights(), self._optimizer, self._stepped()]
        meter = self._meter = PeakMeter(self._device, held=[held, self._gradients_now()])
        with ExitStack() as stack:
            stack.enter_context(meter)
            for handle in self._hooks():
                stack.callback(handle.remove)
            self._close = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._close.close()

    def _hooks(self) -> Iterator[Any]:
        mark, model = self._meter.mark, self._model

        def after_head(module: nn.Module, args: Any, logits: Any) -> None:
            if isinstance(logits, Tensor) and logits.requires_grad:
                logits.register_hook(lambda _: mark("layers"))

        def before_step(*_: Any) -> None:
            self._gradients = max(self._gradients, self._bytes(self._gradients_now()))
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

    def result(self) -> Breakdown:
        spans = self._meter.spans
        pairs = list(zip(spans, [*spans[1:], spans[-1]], strict=True))

        def most(label: str, measure: Callable[[Span, Span], int]) -> int:
            return max([0, *(measure(*pair) for pair in pairs if pair[0].label == label)])

        return Breakdown(
            self.held(),
            optimizer_temporaries=most("step", lambda s, after: s.peak - max(s.start, after.start)),
            activations=most("forward", lambda span, after: after.start - span.start),
            logits=most("logits", lambda span, after: span.peak - span.start),
            peak=self._meter.peak_bytes + self._meter.other_bytes,
        )
