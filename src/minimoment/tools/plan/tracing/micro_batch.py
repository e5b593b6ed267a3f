"""Runs one micro-batch for `trace_pass`, with the forward passes that the objective's trainer has.

Only the sizes and the lifetimes of the tensors matter. A variable with a leading underscore keeps a
tensor alive for as long as the real trainer does, and an unused result is a real temporary.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.tools.plan.job import PassSpec
from minimoment.tools.plan.tracing import gpu_ops, losses
from minimoment.tools.plan.tracing.layerwise import LayerwisePass
from minimoment.tools.plan.tracing.meta_model import MetaModel
from minimoment.tools.plan.tracing.recorder import LayerSegment, Recorder
from minimoment.tools.runconfig.settings import PAIRED_OBJECTIVES


class MicroBatch:
    """Prepares a model whose tensors are fake. `record` runs it and returns the log."""

    def __init__(self, meta: MetaModel, spec: PassSpec, remote_type: str | None = None) -> None:
        self._spec = spec
        self._representatives = meta.representatives
        model = self._model = meta.model
        self._device_mode = gpu_ops.CudaOperatorMode if spec.device == "gpu" else nullcontext
        if spec.gradient_checkpointing:
            self._enable_checkpointing()
        model.config.use_cache = model.config.get_text_config().use_cache = False
        losses.install_loss(model, spec, remote_type)
        weights = dict(model.named_parameters())
        self._reference_weights: dict[str, nn.Parameter] = {}
        if spec.reference_model:
            dtype = getattr(torch, spec.frozen_dtype)
            for name, tensor in weights.items():
                self._reference_weights[name] = nn.Parameter(torch.empty(tensor.shape, dtype=dtype))
        rows = spec.batch_size * (2 if spec.objective in PAIRED_OBJECTIVES else 1)
        self._tokens = torch.zeros(rows, spec.seq_len + spec.completion_len, dtype=torch.int64)
        resident = [*weights.values(), *model.buffers(), *self._reference_weights.values()]
        self._recorder = Recorder(meta, spec, resident=[*resident, self._tokens])

    def _enable_checkpointing(self) -> None:
        model = self._model
        if not model.supports_gradient_checkpointing:
            raise InputError(f"{type(model).__name__} has no gradient checkpointing. Turn it off.")
        options = {"use_reentrant": False, "preserve_rng_state": False}
        # The second context is for the recomputation, which must allocate as the forward pass did.
        model.gradient_checkpointing_enable(
            {**options, "context_fn": lambda: (nullcontext(), self._device_mode())}
        )

    def record(self) -> list[LayerSegment]:
        compute_loss = {
            "sft": self._sft_loss,
            "dpo": self._preference_loss,
            "kto": self._preference_loss,
            "orpo": self._orpo_loss,
            "reward": self._reward_loss,
            "grpo": self._grpo_loss,
        }[self._spec.objective]
        layerwise = None
        if self._spec.layerwise:
            layerwise = LayerwisePass(self._model, self._spec, self._recorder, self._device_mode)
        with self._recorder as recorder:
            # As in the Trainer, the model's output is dropped before the backward pass.
            loss = compute_loss()
            with recorder.backward_pass():
                loss.backward()
            del loss
            if layerwise:
                layerwise.backward_through_blocks()
        recorder.free_remaining()
        return recorder.segments

    def _sft_loss(self) -> Tensor:
        labels = {} if self._model.get_output_embeddings() is None else {"labels": self._tokens}
        result = self._forward(self._tokens, **labels)
        if self._spec.autocast and labels and self._spec.logits == "whole":
            result.logits.float()  # Accelerate casts every output of the model to float32.
        return result[0].sum()

    def _preference_loss(self) -> Tensor:
        """DPO and KTO, which compare the model's log-probabilities with a reference's."""
        _logits, log_probs = self._forward_and_score()
        # With no reference model and no adapters to switch off, the reference's were precomputed.
        if self._spec.reference_model or self._spec.lora_rank:
            with torch.no_grad():
                # KTO also scores mismatched completions, to estimate its divergence.
                passes = 2 if self._spec.objective == "kto" else 1
                _reference = [self._forward_and_score(reference=True) for _ in range(passes)]
        return log_probs

    def _orpo_loss(self) -> Tensor:
        logits = self._logits()
        if self._spec.logits == "whole":  # LLaMA-Factory reuses them for the likelihood term.
            return self._sum_log_probs(logits)
        half = self._spec.batch_size  # The likelihood term is of the chosen answers alone.
        nll_loss = losses.cross_entropy_without_upcast
        return nll_loss(logits[:half], self._tokens[:half]) + self._sum_log_probs(logits)

    def _reward_loss(self) -> Tensor:
        if self._spec.logits != "whole":  # `build_meta_model` gave the head one output.
            return self._forward(self._tokens).logits.sum()
        # LLaMA-Factory's value head reads the hidden states of a model that still makes logits.
        hidden: list[Tensor] = []
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, args: hidden.append(args[0])):
            self._forward(self._tokens).logits.float()
        return hidden.pop().float().square().sum()

    def _grpo_loss(self) -> Tensor:
        spec = self._spec
        if spec.generation_batch_size:
            with torch.no_grad(), self._recorder.auxiliary_forward("generate"):
                self._generate()
        # Only completions are scored, but TRL's tiles cover the prompts too on a CPU.
        scores_prompts = spec.logits == "tiled" and spec.device == "cpu"
        options: dict[str, Any] = {}
        if not scores_prompts:
            options["logits_to_keep"] = spec.completion_len + 1
        if spec.reference_model:
            with torch.no_grad():
                self._forward_and_score(reference=True, **options)
        _, log_probs = self._forward_and_score(**options)
        return log_probs

    def _generate(self) -> None:
        """Run the two fullest moments of generation: the prefill, and the last decoding step."""
        spec, model = self._spec, self._model.eval()
        prompts = self._tokens.new_zeros(spec.generation_batch_size, spec.seq_len)
        cache = self._forward(prompts, use_cache=True, logits_to_keep=1).past_key_values
        length = spec.seq_len + spec.completion_len
        # The keys and values of every layer at the full length: (batch, heads, length, head size).
        final_cache = [
            (tensor.dtype, (*tensor.shape[:2], length, tensor.shape[3]))
            for traced in self._representatives
            for layer in cache.layers[traced : traced + 1]
            for tensor in (getattr(layer, "keys", None), getattr(layer, "values", None))
            if tensor is not None
        ]
        del cache
        _cache = [torch.empty(shape, dtype=dtype) for dtype, shape in final_cache]
        # A masked attention repeats one layer's keys and values for every query head.
        query_heads = model.config.get_text_config().num_attention_heads
        _repeated = [
            torch.empty(batch, query_heads, *rest, dtype=dtype)
            for dtype, (batch, _, *rest) in final_cache[:2]
        ]
        self._forward(prompts[:, :1]).logits.float()
        model.train()

    def _forward_and_score(
        self, *, reference: bool = False, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """The logits, which the caller may keep alive, and the sum of the log-probabilities."""
        weights = self._reference_weights if reference else {}
        with self._recorder.auxiliary_forward("reference") if weights else nullcontext():
            with _without_adapters(self._model) if reference else nullcontext():
                logits = self._logits(weights, **options)
            return logits, self._sum_log_probs(logits)

    def _logits(self, weights: Any = None, **options: Any) -> Tensor:
        spec = self._spec
        logits: Tensor = self._forward(self._tokens, weights, **options).logits
        # Accelerate returns float32 from a forward pass under autocast.
        upcast = spec.autocast or spec.logits == "whole" or spec.logits_dtype == "float32"
        return logits.float() if upcast else logits

    def _sum_log_probs(self, logits: Tensor) -> Tensor:
        if self._spec.logits == "tiled":
            return logits.sum()
        whole = self._spec.logits == "whole"
        log_probs = losses.whole_log_probs if whole else losses.selective_log_probs
        labels = self._tokens[:, 1 : logits.shape[1], None]
        return log_probs(logits[:, :-1], labels)

    def _forward(self, tokens: Tensor, weights: Any = None, **options: Any) -> Any:
        spec = self._spec
        if spec.objective != "sft" and len(tokens) > 1 and spec.context_parallel == 1:
            options["attention_mask"] = torch.ones_like(tokens)  # Real rows are padded.
        dtype = getattr(torch, spec.autocast or "bfloat16")
        with self._device_mode(), torch.autocast("cpu", dtype, enabled=bool(spec.autocast)):
            options["input_ids"] = tokens
            return torch.func.functional_call(self._model, weights or {}, kwargs=options)


@contextmanager
def _without_adapters(model: nn.Module) -> Iterator[None]:
    """Switch the LoRA adapters off, so that the base model serves as the reference.

    PEFT's `BaseTunerLayer.enable_adapters` would also change which weights require a gradient:
    https://github.com/huggingface/peft/blob/v0.22.0/src/peft/tuners/tuners_utils.py#L2109
    """
    layers: list[Any] = [m for m in model.modules() if hasattr(m, "_disable_adapters")]
    for layer in layers:
        layer._disable_adapters = True
    yield
    for layer in layers:
        layer._disable_adapters = False
