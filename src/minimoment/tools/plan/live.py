"""`minimoment.memory_breakdown`, which measures a real training step in a plan's categories."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from minimoment.core.errors import InputError
from minimoment.tools.profiling.memory import LiveBytes, PeakMeter, tensor_bytes
from minimoment.torch.base import Optimizer as OurOptimizer
from minimoment.torch.layerwise.lazy_tensor import LazyLogits
from minimoment.torch.layerwise.placeholders import Placeholder

_CATEGORIES = (
    *("weights", "gradients", "master_weights", "optimizer_state", "optimizer_temporaries"),
    *("activations", "logits", "other"),
)


class Breakdown(dict[str, int]):
    """Bytes by the name of a plan's category. It prints as a table.

    Attributes:
        at_peak: For a step, each category at the moment of the peak. These add up to `peak`. The
            dict itself has each one's largest size, and those are reached at different times.
    """

    at_peak: dict[str, int] | None = None

    def __str__(self) -> str:
        columns, lines = [dict(self)], []
        if self.at_peak:
            columns.append(self.at_peak | {"peak": columns[0].pop("peak")})
            lines.append(f"{'Largest':>38}{'At the peak':>16}")
        for name in self:
            sizes = (f"{each[name] / 2**20:,.1f} MiB" if name in each else "" for each in columns)
            lines.append(f"{name.replace('_', ' '):<22}" + "".join(f"{x:>16}" for x in sizes))
        return "\n".join(lines)


def memory_breakdown(
    model: nn.Module, optimizer: Any = None, step: Callable[[], Any] | None = None
) -> Breakdown:
    """Measure the tensor memory of this rank's device, under the names that a plan uses.

    Without `step`, it reports the `weights`, `gradients`, `master_weights` and `optimizer_state`
    that exist now. `step` is a function that trains for one step. It is called once, and adds
    `optimizer_temporaries`, `activations`, `logits`, `other` and `peak`. Each size is then the
    largest in that step, and the result's `at_peak` has those that add up to the peak. Measure a
    step after the first, which creates the state.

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
        self._gradients = LiveBytes(self._device)
        self._unfinished_head_bytes = 0
        #: For each of the meter's spans, the gradients' bytes at its start and at later moments.
        self._span_gradients: list[list[int]] = [[]]
        self._category = "activations"
        #: The index of the span in which the optimizer's step began, or 0 before that.
        self._first_step_span = 0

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
        return list(map(_real_gradient, (*self._model.parameters(), *self._optimizer_tensors())))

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
            gradients=self._bytes(self._current_gradients()),
            master_weights=copies + remainders,
            optimizer_state=self._bytes(self._optimizer) - remainders,
        )

    def __enter__(self) -> "StepMeter":
        self._before = self.resident()
        holders = [self._model, self._weights(), self._optimizer, self._optimizer_tensors()]
        meter = self._meter = PeakMeter(self._device, held=[holders, self._current_gradients()])
        self._count_gradients(self._current_gradients())
        with ExitStack() as stack:
            stack.enter_context(meter)
            for handle in self._register_hooks():
                stack.callback(handle.remove)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._cleanup.close()

    def _count_gradients(self, *gradients: object) -> None:
        self._gradients.add(gradients)
        self._span_gradients[-1].append(self._gradients.total + self._unfinished_head_bytes)

    def _begin(self, category: str) -> None:
        """Begin a span, in which whatever is allocated besides gradients is of this category."""
        self._category = category
        self._meter.mark(category)
        self._span_gradients.append([])
        self._count_gradients()

    def _register_hooks(self) -> Iterator[Any]:
        """Cut the step into spans for the meter, and yield the hooks' handles."""
        model = self._model
        head = getattr(model, "get_output_embeddings", lambda: None)()
        head_weight = getattr(head, "weight", None)
        head_is_due = False

        def before_forward(*_: Any) -> None:
            self._count_gradients(self._current_gradients())
            self._begin("activations")

        def before_loss(hidden: Any) -> None:
            nonlocal head_is_due
            if self._category == "logits":
                return
            self._begin("logits")
            head_is_due = head_weight is not None and head_weight.requires_grad
            if isinstance(hidden, Tensor) and hidden.requires_grad:
                hidden.register_hook(after_loss)

        def after_head(module: nn.Module, args: Any, logits: Any) -> None:
            is_lazy = isinstance(logits, LazyLogits)  # A hook would make them real.
            if isinstance(logits, Tensor) and not is_lazy and logits.requires_grad:
                # The head's own gradient comes after this, and so is not part of the loss's peak.
                logits.register_hook(lambda _: self._begin("logits"))

        def after_loss(_: Tensor) -> None:
            # Autograd holds a tied head's gradient until the embedding has added its own.
            self._unfinished_head_bytes = self._bytes(head_weight) if head_is_due else 0
            self._count_gradients()
            self._begin("activations")

        def after_gradient(tensor: Tensor) -> None:
            nonlocal head_is_due
            if tensor is head_weight:
                head_is_due, self._unfinished_head_bytes = False, 0
            self._count_gradients(_real_gradient(tensor))
            self._begin(self._category)

        def before_step(*_: Any) -> None:
            self._unfinished_head_bytes = 0
            self._count_gradients(self._current_gradients())
            self._first_step_span = self._first_step_span or len(self._span_gradients)
            # Under layerwise, the step runs most of the backward pass.
            runs_passes = any(isinstance(each.grad, Placeholder) for each in model.parameters())
            self._begin("activations" if runs_passes else "optimizer_temporaries")

        def after_update(inputs: Any, _: Any) -> None:
            if any(tensor is head_weight for tensor in inputs.tensors):
                self._unfinished_head_bytes = 0
            self._count_gradients(inputs.gradients)

        yield model.register_forward_pre_hook(before_forward)
        if head is not None:
            yield head.register_forward_pre_hook(lambda _, args: before_loss(_first(args)))
            yield head.register_forward_hook(after_head)
            # A fused loss, such as TRL's or Liger's, takes the head's weight and never calls it.
            if (backbone := _backbone(model)) is not None:
                yield backbone.register_forward_pre_hook(before_forward)
                yield backbone.register_forward_hook(lambda _, args, out: before_loss(_first(out)))
        for tensor in model.parameters():
            if tensor.requires_grad:
                yield tensor.register_post_accumulate_grad_hook(after_gradient)
        if self._optimizer is not None:
            yield self._optimizer.register_step_pre_hook(before_step)
            yield self._optimizer.register_step_post_hook(lambda *_: self._begin("activations"))
        if isinstance(self._optimizer, OurOptimizer):  # It may step a few gradients at a time.
            yield self._optimizer.register_update_hook(after_update)

    def result(self) -> Breakdown:
        """The breakdown, once the `with` block has ended."""
        at_peaks = list(self._at_each_spans_peak())
        largest = {name: max(each[name] for each in at_peaks) for name in at_peaks[0]}
        breakdown = Breakdown(largest, peak=self._meter.peak_bytes + self._meter.other_bytes)
        breakdown.at_peak = max(at_peaks, key=lambda each: sum(each.values()))
        return breakdown

    def _at_each_spans_peak(self) -> Iterator[dict[str, int]]:
        meter, after = self._meter, self.resident()
        at_start = meter.held_bytes + meter.other_bytes
        other = max(at_start - sum(self._before.values()), 0)
        activations = 0
        for index, span in enumerate(meter.spans):
            gradients = self._span_gradients[index]
            # The first step creates the state.
            lasting = after if 0 < self._first_step_span <= index else self._before
            known = dict(lasting, gradients=gradients[0], other=other)
            category = span.label or "activations"
            if category != "activations":
                if meter.spans[index - 1].label != category:
                    activations = max(at_start + span.start - sum(known.values()), 0)
                known["activations"] = activations
            known["gradients"] = max(gradients)
            yield _shared_out(at_start + span.peak, known, rest=category)


def _shared_out(total: int, known: dict[str, int], rest: str) -> dict[str, int]:
    """Sizes that add up to `total`: the known ones as far as it goes, and then the rest."""
    sizes = dict.fromkeys(_CATEGORIES, 0)
    # The gradients come last, since the span's last one may be younger than its peak.
    for name in sorted(known, key=lambda name: name == "gradients"):
        sizes[name] = min(known[name], total)
        total -= sizes[name]
    sizes[rest] += total
    return sizes


def _real_gradient(tensor: Tensor) -> Tensor | None:
    return tensor.grad.summed if isinstance(tensor.grad, Placeholder) else tensor.grad


def _backbone(model: Any) -> nn.Module | None:
    """The part of a model of transformers that gives the output head its input."""
    model = getattr(model, "get_base_model", lambda: model)()  # PEFT's wrapper
    backbone = getattr(model, "base_model", model)
    return None if backbone is model else backbone


def _first(values: Any) -> Any:
    """The first of a module's arguments or outputs."""
    if isinstance(values, Mapping):
        values = tuple(values.values())
    return values[0] if isinstance(values, tuple) and values else values
