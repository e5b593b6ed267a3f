"""The tiny model that verify trains, and its data.

The model is one transformer block, with tied embeddings and sizes that do not divide evenly. Each
trained weight starts at zero, and is added to a fixed random base. So the model still works
whatever an optimizer writes into the weights, and that can be read back at their full precision.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from minimoment.tools.verify.job import HIDDEN_SIZE, MICRO_BATCH

_VOCABULARY, _INNER, _HEADS, _LENGTH = 131, 107, 3, 32


def _random_base(random: np.random.Generator, rows: int, columns: int) -> Tensor:
    """Multiples of 1/128, exact in every dtype. NumPy draws them, since zero.Init patches torch."""
    multiples = np.round(random.normal(size=(rows, columns)) * 128 / np.sqrt(columns))
    return torch.from_numpy((multiples / 128).astype(np.float32))


class _Linear(nn.Linear):
    def __init__(self, base: Tensor, bias: bool = False) -> None:
        super().__init__(base.shape[1], base.shape[0], bias=bias)
        self.base = base

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + input @ self.base.to(input).T


class _Embedding(nn.Embedding):
    def __init__(self, base: Tensor) -> None:
        super().__init__(base.shape[0], base.shape[1])
        self.base = base

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        rows = super().forward(input)
        return rows + 8 * self.base.to(rows)[input]


class _RMSNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(HIDDEN_SIZE))

    def forward(self, x: Tensor) -> Tensor:
        x_fp32 = x.float()
        normed = x_fp32 * torch.rsqrt(x_fp32.square().mean(-1, keepdim=True) + 1e-6)
        return torch.addcmul(normed.to(x.dtype), normed.to(x.dtype), self.weight)


class _Attention(nn.Module):
    def __init__(self, random: np.random.Generator) -> None:
        super().__init__()
        self.num_heads, self.head_dim = _HEADS, HIDDEN_SIZE // _HEADS
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            _Linear(_random_base(random, HIDDEN_SIZE, HIDDEN_SIZE)) for _ in range(4)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            layer(x).unflatten(-1, (_HEADS, -1)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = torch.softmax(q @ k.mT / self.head_dim**0.5, -1).to(v.dtype) @ v
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class _DecoderLayer(nn.Module):
    def __init__(self, random: np.random.Generator) -> None:
        super().__init__()
        self.attention_norm = _RMSNorm()
        self.attention = _Attention(random)
        self.mlp_norm = _RMSNorm()
        self.up_proj = _Linear(_random_base(random, _INNER, HIDDEN_SIZE), bias=True)
        self.down_proj = _Linear(_random_base(random, HIDDEN_SIZE, _INNER))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.down_proj(functional.silu(self.up_proj(self.mlp_norm(x))))


class TinyModel(nn.Module):
    """Returns the loss. Unless it is None, `reentrant` is gradient checkpointing's setting."""

    def __init__(self, reentrant: bool | None = None) -> None:
        super().__init__()
        random = np.random.default_rng(0)
        self.reentrant = reentrant
        self.embed_tokens = _Embedding(_random_base(random, _VOCABULARY, HIDDEN_SIZE))
        self.block = _DecoderLayer(random)
        self.norm = _RMSNorm()
        self.lm_head = _Linear(_random_base(random, _VOCABULARY, HIDDEN_SIZE))
        self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.embed_tokens(tokens)
        if self.reentrant is None:
            x = self.block(x)
        else:
            x = checkpoint(self.block, x, use_reentrant=self.reentrant)
        return (self.lm_head(self.norm(x)).float() * targets).sum()


def batch(step: int, rank: int, micro: int) -> tuple[Tensor, Tensor]:
    """Tokens, and a random sign for each logit. No two batches' gradients are correlated."""
    random = np.random.default_rng([step, rank, micro])
    tokens = random.integers(_VOCABULARY, size=(MICRO_BATCH, _LENGTH))
    signs = random.choice(np.array([-1, 1], np.int8), size=(MICRO_BATCH, _LENGTH, _VOCABULARY))
    return torch.from_numpy(tokens), torch.from_numpy(signs)
