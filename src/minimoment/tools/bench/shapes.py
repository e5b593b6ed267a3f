"""The models of `minimoment bench`. They have real models' shapes and roles, but no `forward`."""

import math
import re
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import nn

from minimoment.core.errors import InputError, check_choice

SHAPES = ("llama", "in_out", "lora")
_HEAD_DIM = 64
_LORA_RANK, _LORA_WIDTH, _LORA_PAIRS = 8, 4096, 224
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}

#: Makes a linear layer from its numbers of inputs and outputs.
_LinearFactory = Callable[[int, int], nn.Module]


class Conv1D(nn.Module):
    """A linear layer whose weight is `[in, out]`, under the name that GPT-2 gives it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.nx, self.nf = inputs, outputs
        self.weight = nn.Parameter(torch.empty(inputs, outputs))


class Attention(nn.Module):
    def __init__(self, width: int, linear: _LinearFactory) -> None:
        super().__init__()
        self.num_heads, self.head_dim = width // _HEAD_DIM, _HEAD_DIM
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            self.add_module(name, linear(width, width))


class Llama(nn.Module):
    """A Llama of at least `size` parameters.

    It has about eight layers, until its width reaches 4096. A larger one gets more layers.
    """

    def __init__(self, size: int, linear: _LinearFactory) -> None:
        super().__init__()
        # Eight layers of 12 width² and two embeddings of 8 width² make 112 width² parameters.
        width = min(4096, max(_HEAD_DIM, 128 * int(math.sqrt(size / 112) / 128)))
        inner = _HEAD_DIM * math.ceil(8 * width / 3 / _HEAD_DIM)
        vocabulary = 8 * width
        layer_size = 4 * width * width + 3 * width * inner
        layer_count = max(1, math.ceil((size - 2 * vocabulary * width) / layer_size))
        self.config = SimpleNamespace(hidden_size=width, num_attention_heads=width // _HEAD_DIM)
        self.embed_tokens = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList()
        for _ in range(layer_count):
            mlp = {
                "gate_proj": linear(width, inner),
                "up_proj": linear(width, inner),
                "down_proj": linear(inner, width),
            }
            layer = {
                "input_layernorm": nn.RMSNorm(width),
                "self_attn": Attention(width, linear),
                "post_attention_layernorm": nn.RMSNorm(width),
                "mlp": nn.ModuleDict(mlp),
            }
            self.layers.append(nn.ModuleDict(layer))
        self.norm = nn.RMSNorm(width)
        self.lm_head = _linear(width, vocabulary)


class Lora(nn.Module):
    """The adapters of a 7B model: pairs of 8 x 4096 and 4096 x 8."""

    def __init__(self, pairs: int) -> None:
        super().__init__()
        self.config = SimpleNamespace(hidden_size=_LORA_WIDTH, num_attention_heads=32)
        self.linear = nn.ModuleList()
        for _ in range(pairs):
            adapter = {
                "lora_A": _linear(_LORA_WIDTH, _LORA_RANK),
                "lora_B": _linear(_LORA_RANK, _LORA_WIDTH),
            }
            self.linear.append(nn.ModuleDict(adapter))


def _linear(inputs: int, outputs: int) -> nn.Module:
    return nn.Linear(inputs, outputs, bias=False)


def parse_size(text: str) -> int:
    """Read a number of parameters, such as 50M or 1.5B."""
    match = re.fullmatch(r"(?P<number>\d+\.?\d*(?:e\d)?)\s*(?P<unit>[kmb]?)", text.strip().lower())
    size = float(match["number"]) * _UNITS[match["unit"]] if match else 0
    if not 10**5 <= size <= 10**11:
        raise InputError(f"--size is a number of parameters from 100K to 100B, not {text!r}.")
    return int(size)


def build_meta_model(shapes: str, size: int | None = None) -> nn.Module:
    """Build the model on the meta device, where it takes no memory."""
    check_choice("shapes", shapes, SHAPES)
    with torch.device("meta"):
        if shapes == "lora":
            return Lora(math.ceil(size / (2 * _LORA_RANK * _LORA_WIDTH)) if size else _LORA_PAIRS)
        return Llama(size or 50_000_000, Conv1D if shapes == "in_out" else _linear)


@torch.no_grad()
def materialize(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Move a meta model to the device, with random weights and gradients of realistic magnitude."""
    model.to(dtype).to_empty(device=device)
    generator = torch.Generator(device).manual_seed(0)
    for weight in model.parameters():
        weight.normal_(0, 0.02, generator=generator)
        weight.grad = torch.empty_like(weight).normal_(0, 1e-3, generator=generator)
