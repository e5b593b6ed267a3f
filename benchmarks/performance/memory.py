"""The peak of a real Llama's training step, in bytes for each parameter."""

import gc
from collections.abc import Callable
from functools import partial

import torch
import transformers

import minimoment as mm
from benchmarks.markdown import table
from minimoment.tools.profiling.memory import PeakMeter

_SIZES = {
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 1376,
    "num_hidden_layers": 32,
    "num_attention_heads": 8,
    "use_cache": False,
}
_TOKENS = 32
_Build = Callable[[torch.nn.Module], torch.optim.Optimizer]


def _torchs(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


_smallest = partial(mm.AdamFactored, moments="fp8", master_bits=16)


def _in_backward(model: torch.nn.Module) -> torch.optim.Optimizer:
    optimizer = _smallest(model)
    optimizer.step_in_backward()
    return optimizer


def _peak(dtype: torch.dtype, build: _Build) -> float:
    gc.collect()
    config = transformers.LlamaConfig(**_SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    model.gradient_checkpointing_enable()
    optimizer, tokens = build(model), torch.arange(_TOKENS)[None]
    for _ in range(2):  # The first step creates the state.
        with PeakMeter("cpu", held=[model, optimizer]) as meter:
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return meter.peak_bytes / model.num_parameters()


def measure() -> dict[str, float]:
    return {
        "fp32, torch's fused AdamW": _peak(torch.float32, _torchs),
        "bf16, `AdamW`": _peak(torch.bfloat16, mm.AdamW),
        "bf16, `AdamFactored`": _peak(torch.bfloat16, mm.AdamFactored),
        "the same with `fp8` and `master_bits=16`": _peak(torch.bfloat16, _smallest),
        "and with `step_in_backward()`": _peak(torch.bfloat16, _in_backward),
    }


def as_table(figures: dict[str, float]) -> str:
    rows = ([label, f"{size:.2f}"] for label, size in figures.items())
    return table(["Weights and optimizer", "Peak, bytes a parameter"], rows)
