"""The forward passes that each objective makes for one micro-batch, as its trainers make them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.tools.plan import losses, substitutes
from minimoment.tools.plan.job import PassSpec
from minimoment.tools.plan.recorder import Recorder, Stretch
from minimoment.tools.plan.skeleton import Skeleton
from minimoment.tools.runconfig.settings import ON_PAIRS


class MicroBatch:
    """Runs a model whose tensors are fake."""

    def __init__(self, skeleton: Skeleton, spec: PassSpec) -> None:
        self._spec, self._doubles = spec, skeleton.doubles
        model = self._model = skeleton.model
        self._on_device = substitutes.AsOnGpu if spec.device == "gpu" else nullcontext
        if spec.gradient_checkpointing:
            self._checkpoint()
        model.config.use_cache = model.config.get_text_config().use_cache = False
        losses.install(model, spec)
        weights = dict(model.named_parameters())
        self._frozen_copy = {
            name: nn.Parameter(torch.empty(tensor.shape, dtype=getattr(torch, spec.frozen_dtype)))
            for name, tensor in (weights.items() if spec.reference_model else ())
        }
        rows = spec.batch_size * (2 if spec.objective in ON_PAIRS else 1)
        self._tokens = torch.zeros(rows, spec.seq_len + spec.completion_len, dtype=torch.int64)
        resident = [*weights.values(), *model.buffers(), *self._frozen_copy.values(), self._tokens]
        self._recorder = Recorder(skeleton, spec, resident)

    def _checkpoint(self) -> None:
        model = self._model
        if not model.supports_gradient_checkpointing:
            raise InputError(f"{type(model).__name__} has no gradient checkpointing. Turn it off.")
        options = {"use_reentrant": False, "preserve_rng_state": False}
        model.gradient_checkpointing_enable(
            {**options, "context_fn": lambda: (nullcontext(), self._on_device())}
        )

    def record(self) -> list[Stretch]:
        with self._recorder as recorder:
            # As the Trainer does, keep the loss and let the logits go.
            recorder.backward(getattr(self, f"_{self._spec.objective}")())
        recorder.free_the_rest()
        return recorder.stretches

    def _sft(self) -> Tensor:
        labels = {} if self._model.get_output_embeddings() is None else {"labels": self._tokens}
        result = self._forward(self._tokens, **labels)
        if self._spec.autocast and labels and self._spec.logits == "whole":
            result.logits.float()  # Accelerate casts up all that a model returns.
        return result[0].sum()

    def _dpo(self) -> Tensor:
        _logits, scores = self._score()
        if self._spec.reference_model or self._spec.lora_rank:  # Else they were made beforehand.
            with torch.no_grad():
                # KTO also scores mismatched completions, to estimate its divergence.
                passes = 2 if self._spec.objective == "kto" else 1
                _held = [self._score(reference=True) for _ in range(passes)]
        return scores

    _kto = _dpo

    def _orpo(self) -> Tensor:
        logits, half = self._logits(), self._spec.batch_size
        if self._spec.logits == "whole":  # LLaMA-Factory has its likelihood term from the scores.
            return self._scores(logits)
        return losses.narrow_loss(logits[:half], self._tokens[:half]) + self._scores(logits)

    def _reward(self) -> Tensor:
        if self._spec.logits != "whole":  # The skeleton's head gives one number.
            return self._forward(self._tokens).logits.sum()
        # LLaMA-Factory's value head reads the hidden states of a model that still makes logits.
        hidden: list[Tensor] = []
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, args: hidden.append(args[0])):
            self._forward(self._tokens).logits.float()
        return hidden.pop().float().square().sum()

    def _grpo(self) -> Tensor:
        spec = self._spec
        if spec.generated_at_once:
            with torch.no_grad(), self._recorder.aside("generate"):
                self._generate()
        # Only completions are scored, but TRL's tiles cover the prompts too on a CPU.
        everywhere = spec.logits == "tiled" and spec.device == "cpu"
        kept: dict[str, Any] = {} if everywhere else {"logits_to_keep": spec.completion_len + 1}
        if spec.reference_model:
            with torch.no_grad():
                self._score(reference=True, **kept)
        return self._score(**kept)[1]

    def _generate(self) -> None:
        """The prompts' pass, and then the last token's, beside the keys and values of all."""
        spec, model = self._spec, self._model.eval()
        prompts = self._tokens.new_zeros(spec.generated_at_once, spec.seq_len)
        cache = self._forward(prompts, use_cache=True, logits_to_keep=1).past_key_values
        length = spec.seq_len + spec.completion_len
        shapes = [
            (tensor.dtype, (*tensor.shape[:2], length, tensor.shape[3]))
            for double in self._doubles
            for layer in cache.layers[double : double + 1]
            for tensor in (getattr(layer, "keys", None), getattr(layer, "values", None))
            if tensor is not None
        ]
        del cache
        _full = [torch.empty(shape, dtype=dtype) for dtype, shape in shapes]
        # A masked attention takes one layer's keys and values again for every query head.
        heads = model.config.get_text_config().num_attention_heads
        _wide = [torch.empty(s[0], heads, *s[2:], dtype=dtype) for dtype, s in shapes[:2]]
        self._forward(prompts[:, :1]).logits.float()
        model.train()

    def _score(self, reference: bool = False, **options: Any) -> tuple[Tensor, Tensor]:
        """The logits, for as long as the caller keeps them, and the sum of log-probabilities."""
        frozen = self._frozen_copy if reference else {}
        with self._recorder.aside("reference") if frozen else nullcontext():
            with _without_adapters(self._model) if reference else nullcontext():
                logits = self._logits(frozen, **options)
            return logits, self._scores(logits)

    def _logits(self, weights: Any = None, **options: Any) -> Tensor:
        spec = self._spec
        logits: Tensor = self._forward(self._tokens, weights, **options).logits
        # Accelerate returns float32 from a forward pass under autocast.
        wide = spec.autocast or spec.logits == "whole" or spec.logits_dtype == "float32"
        return logits.float() if wide else logits

    def _scores(self, logits: Tensor) -> Tensor:
        if self._spec.logits == "tiled":
            return logits.sum()
        score = losses.whole_scores if self._spec.logits == "whole" else losses.selective_scores
        return score(logits[:, :-1], self._tokens[:, 1 : logits.shape[1], None])

    def _forward(self, tokens: Tensor, weights: Any = None, **options: Any) -> Any:
        spec = self._spec
        if spec.objective != "sft" and len(tokens) > 1 and spec.context_parallel == 1:
            options["attention_mask"] = torch.ones_like(tokens)  # Their lengths differ.
        dtype = getattr(torch, spec.autocast or "bfloat16")
        with self._on_device(), torch.autocast("cpu", dtype, enabled=bool(spec.autocast)):
            options["input_ids"] = tokens
            return torch.func.functional_call(self._model, weights or {}, kwargs=options)


@contextmanager
def _without_adapters(model: nn.Module) -> Iterator[None]:
    """PEFT's own switch would also change what needs a gradient."""
    layers: list[Any] = [each for each in model.modules() if hasattr(each, "_disable_adapters")]
    for layer in layers:
        layer._disable_adapters = True
    yield
    for layer in layers:
        layer._disable_adapters = False
