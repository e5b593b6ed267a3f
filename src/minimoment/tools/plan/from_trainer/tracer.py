"""`LiveTracer`: records what a script's own training step allocates, with fake weights."""

import copy
import io
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.tools.hf.models import quiet, summarize_error
from minimoment.tools.plan.from_trainer import kernels, sandbox
from minimoment.tools.plan.from_trainer.batches import LongestBatch
from minimoment.tools.plan.from_trainer.marks import SENT_TO_DEVICE
from minimoment.tools.plan.from_trainer.operators import OnCpu, RealWherePossible, run_backward
from minimoment.tools.plan.from_trainer.shortening import (
    watch_for_use_of_each_layer,
    without_weights,
)
from minimoment.tools.plan.from_trainer.subject import Subject
from minimoment.tools.plan.job import PassSpec
from minimoment.tools.plan.tracing import meta_model
from minimoment.tools.plan.tracing.gpu_ops import CudaOperatorMode, QuantizedLinear
from minimoment.tools.plan.tracing.layerwise import LayerwisePass
from minimoment.tools.plan.tracing.meta_model import MetaModel
from minimoment.tools.plan.tracing.micro_batch import MicroBatch
from minimoment.tools.plan.tracing.recorder import LayerSegment, Recorder
from minimoment.tools.plan.tracing.trace import (
    OtherModel,
    Trace,
    describe_model,
    no_packing,
    with_events,
)
from minimoment.tools.plan.tracing.trainable import linear_layers, set_trainable
from minimoment.torch.dispatch import map_tensors
from minimoment.torch.layerwise.offload import offload_of


class LiveTracer:
    """Traces one subject under its own settings, or under others that `plan` may advise.

    GRPO's step needs generated text and its rewards. So there, the planner's own step is traced on
    the subject's model.

    Attributes:
        config: The model's config, or None.
        hidden_size: The width from which DeepSpeed's "auto" sizes follow.
        is_on_another_device: Whether the run is on an accelerator that is not CUDA's.
        others: The other models that take memory on the GPU. It is known after the first trace.
    """

    def __init__(self, subject: Subject, batch: LongestBatch, settings: dict[str, Any]) -> None:
        self._subject, self._batch, self._settings = subject, batch, settings
        self._candidates = sandbox.models_besides(subject.model, subject.helpers)
        helpers = {id(weight) for each in subject.helpers for weight in each.parameters()}
        self.others = [each for each in self._candidates if _is_placed(each, helpers)]
        self.config = meta_model.config_of(subject.model)
        text_config = self.config and self.config.get_text_config()
        self.hidden_size: int = getattr(text_config, "hidden_size", 1024)
        self.is_on_another_device = subject.device.type not in ("cuda", "cpu")
        self._every_layer = False
        self._traces: dict[PassSpec, Trace] = {}

    def trace(self, spec: PassSpec) -> Trace:
        if spec not in self._traces:
            self._check(spec)
            try:
                self._traces[spec] = self._shortened_trace(spec) or self._trace(spec, True)
            except InputError:
                raise
            except Exception as error:
                raise _trace_error(error) from error
        return self._traces[spec]

    def _check(self, spec: PassSpec) -> None:
        own = self._settings
        if spec.gradient_checkpointing and not (
            own["gradient_checkpointing"] or self._subject.can_checkpoint
        ):
            raise InputError("The model has no activation checkpointing.")
        has_batch = spec.batch_size == own["batch_size"] or spec.batch_size in self._batch.by_size
        if not (has_batch and spec.seq_len == own["seq_len"]) and spec.objective != "grpo":
            raise InputError("The script makes no batch of that size.")
        if own["lora_rank"] and not spec.lora_rank:
            raise InputError("The script's adapters cannot be taken off its model.")

    def _shortened_trace(self, spec: PassSpec) -> Trace | None:
        """None if the step cannot do with a few of the layers."""
        if self._every_layer:
            return None
        try:
            trace = self._trace(spec, every_layer=False)
        except InputError:
            raise
        except Exception:
            if self._traces:  # It could before, so the cause is in these settings.
                raise
            self._every_layer = True
            return None
        return None if trace.leaks else trace

    def _trace(self, spec: PassSpec, every_layer: bool) -> Trace:
        subject, mode = self._subject, RealWherePossible()
        models = [subject.model, *self._candidates]
        with (
            sandbox.restored([*subject.state, *sandbox.parts_of(models)]),
            kernels.stand_ins(spec, subject.model),
            quiet(),
            redirect_stdout(io.StringIO()),
        ):
            if spec.gradient_checkpointing and not spec.layerwise:
                subject.enable_checkpointing()
            meta, *other_metas = [without_weights(each, every_layer) for each in models]
            self._apply(spec, meta.model)
            trace, other_weights = describe_model(meta), [each.weights() for each in other_metas]
            for model in models:
                meta_model.replace_tensors(model, partial(_fake_if_meta, mode))
            if spec.objective == "grpo":
                if spec.generation_batch_size:
                    spec = replace(spec, generation_batch_size=subject.generated_at_once)
                with mode.fake_mode, no_packing(), torch.enable_grad():
                    segments = MicroBatch(meta, spec).record()
            else:
                segments = self._record(
                    meta, spec, mode, [] if every_layer else [meta, *other_metas]
                )
            trace = with_events(trace, meta, segments)
        if not any(event.kind == "gradient" for event in trace.events):
            raise InputError(
                "No weight gets a gradient in the training step. Check what is frozen."
            )
        others = tuple(
            OtherModel(tuple(its_weights), is_reference=self._is_reference(model))
            for model, its_weights in zip(self._candidates, other_weights, strict=True)
            if model in self.others
        )
        name = type(next(iter(meta_model.pretrained_parts(subject.model)), subject.model)).__name__
        trace = replace(trace, architecture=name, other_models=others)
        # DeepSpeed keeps state for a weight that gets no gradient, and so may another batch need.
        is_exact = self._batch.is_typical and "deepspeed" not in self._settings
        return _without_idle_weights(trace) if is_exact else trace

    def _is_reference(self, model: nn.Module) -> bool:
        return any(each is self._subject.reference for each in model.modules())

    def _apply(self, spec: PassSpec, model: nn.Module) -> None:
        """Change the model as the engine will, or as the settings under trial would."""
        own = self._settings
        adds_lora = spec.lora_rank and not own["lora_rank"]
        if spec.quantization_bit and not own["quantization_bit"]:
            for layer in linear_layers(meta_model.pretrained_parts(model)[0]).values():
                if type(layer) is nn.Linear and (adds_lora or not layer.weight.requires_grad):
                    layer.__class__ = QuantizedLinear
        if adds_lora:
            set_trainable(meta_model.pretrained_parts(model)[0], spec, lambda _: True)
        dtypes = spec.frozen_dtype, spec.trained_dtype
        if adds_lora or "deepspeed" in own or dtypes != (own["dtype"], own["trainable_dtype"]):
            meta_model.set_dtypes(model, replace(spec, fp32_embeddings=False))
        if spec.attn_implementation != own["attn_implementation"]:
            meta_model.set_attention(model, spec.attn_implementation)

    def _record(
        self, meta: MetaModel, spec: PassSpec, mode: RealWherePossible, shortened: list[MetaModel]
    ) -> list[LayerSegment]:
        subject, model = self._subject, meta.model.train()
        is_own_size = spec.batch_size == self._settings["batch_size"]
        batch = self._batch.by_size[self._batch.size if is_own_size else spec.batch_size]
        models = (model, *self._candidates)
        resident = [t for each in models for t in (*each.parameters(), *each.buffers())]
        recorder = Recorder(meta, spec, resident)
        for other in self._candidates:
            self._follow(other, recorder, spec)
        if spec.logits.startswith("chunked"):
            kernels.liger_loss(model, spec)
        if spec.autocast:
            subject.autocast(model, spec.autocast)
        device_mode = partial(_device_mode, spec)
        layerwise = LayerwisePass(model, spec, recorder, device_mode) if spec.layerwise else None
        watch_for_use_of_each_layer(shortened)

        def backward(*args: Any, **kwargs: Any) -> None:
            with recorder.backward_pass():
                run_backward(*args, **kwargs)

        with mock.patch.object(Tensor, "backward", backward), torch.enable_grad(), mode, recorder:
            with device_mode():
                subject.step(model, _on_device(batch))
            if layerwise:
                layerwise.backward_through_blocks()
        recorder.free_remaining()
        return recorder.segments

    def _follow(self, other: nn.Module, recorder: Recorder, spec: PassSpec) -> None:
        """Count another model if the step runs it, and mark the passes of a reference model."""

        def note_use(*_: Any) -> None:
            if other not in self.others:
                self.others.append(other)

        for module in other.modules():
            module.register_forward_pre_hook(note_use)
        if spec.autocast and "_original_forward" in vars(other):  # Accelerate has prepared it.
            self._subject.autocast(other, spec.autocast)
        if self._is_reference(other):
            passes = ExitStack()
            begin = partial(recorder.auxiliary_forward, "reference")
            other.register_forward_pre_hook(lambda *_: passes.enter_context(begin()))
            other.register_forward_hook(lambda *_: passes.close())


@contextmanager
def _device_mode(spec: PassSpec) -> Iterator[None]:
    with OnCpu(), CudaOperatorMode() if spec.device == "gpu" else nullcontext():
        yield


def _is_placed(model: nn.Module, helpers: set[int]) -> bool:
    """Whether a model is on the GPU, or would be if this run had not kept it off."""
    return offload_of(model) is not None or any(
        id(each) in helpers or SENT_TO_DEVICE in vars(each) or not (each.is_cpu or each.is_meta)
        for each in model.parameters()
    )


def _fake_if_meta(mode: RealWherePossible, tensor: Tensor) -> Tensor:
    return mode.fake_like(tensor) if tensor.is_meta else tensor


def _on_device(batch: Any) -> Any:
    """A copy of the batch, which is counted as the one on the GPU."""
    if hasattr(batch, "data") and isinstance(batch.data, dict):  # a tokenizer's `BatchEncoding`
        batch = copy.copy(batch)
        batch.data = _on_device(batch.data)
        return batch
    return map_tensors(Tensor, Tensor.clone, batch)


def _without_idle_weights(trace: Trace) -> Trace:
    """A weight that gets no gradient, as in the tower of a text-only run, gets no state either."""
    used = {event.name for event in trace.events if event.kind == "gradient"}
    new = {w: w if w.name in used else replace(w, trainable=False) for w in trace.weights}
    return replace(
        trace,
        weights=tuple(new.values()),
        module_weights={k: tuple(new[w] for w in v) for k, v in trace.module_weights.items()},
        head=trace.head and new[trace.head],
        idle=tuple(w.name for w in trace.weights if w.trainable and w.name not in used),
    )


def _trace_error(error: Exception) -> InputError:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [x for x in frames if not any(f"/{y}/" in x.filename for y in ("torch", "minimoment"))]
    frame = (theirs or frames)[-1]
    return InputError(
        f"The training step failed without weights, at {frame.filename}:{frame.lineno}: "
        f"{type(error).__name__}: {summarize_error(error)}. If it passes in a real run, measure "
        "that with minimoment.MemoryCallback."
    )
