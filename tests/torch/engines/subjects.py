"""The models that the ranks train, and the one-process runs that they must match."""

import copy
import functools
import types
import zlib

import torch
from torch import nn

from tests.models import tiny_llama

OPTIONS = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 1e-6, "weight_decay": 0.1}
#: 14 heads of 4 rows straddle the edges of 3, 4 and 8 ranks, and few sizes divide by them.
SIZES = {
    "hidden_size": 56,
    "num_attention_heads": 14,
    "intermediate_size": 38,
    "vocab_size": 61,
    "mlp_bias": True,
    "use_cache": False,
}


@functools.cache
def _llama(tied):
    return tiny_llama(**SIZES, tie_word_embeddings=tied)


def llama(tied=False):
    return copy.deepcopy(_llama(tied))


def llama_loss(model, step, rank, world):
    """Each rank has its own text."""
    tokens = torch.randint(61, (2, 9), generator=torch.Generator().manual_seed(100 * step + rank))
    return model(tokens, labels=tokens).loss


def probe(dtype=torch.float32):
    """A Llama whose gradients are given, so that every engine averages them exactly in any dtype.

    It also has a matrix of two rows, which leaves ranks with empty shards.
    """
    model = llama()
    model.model.layers[0].pair = nn.Linear(5, 2)
    for parameter in model.model.layers[0].pair.parameters():
        nn.init.constant_(parameter, 0.25)
    for name, module in model.named_modules():
        module.shapes = {key: p.shape for key, p in module.named_parameters(recurse=False)}
        module.label = name
        module.forward = types.MethodType(_probe_forward, module)
    return model.to(dtype)


def _probe_forward(self, total, step, rank, world):
    for key, shape in self.shapes.items():
        seed = zlib.crc32(f"{self.label}.{key} {step} {rank}".encode())
        small = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed))
        gradient = small * (1 + torch.arange(shape[-1]) % 3) * world / 256
        total = total + (getattr(self, key).float() * gradient).sum()
    for child in self.children():
        for module in child if isinstance(child, nn.ModuleList) else [child]:
            total = module(total, step, rank, world)
    return total * 1


def probe_loss(model, step, rank, world):
    return model(torch.zeros((), requires_grad=True), step, rank, world)


def mixed_formats(model):
    """Groups in which all three `moments` formats occur."""
    parts = {"self_attn": "fp8", "mlp": "fp32", "": "bf16"}
    groups = {moments: [] for moments in parts.values()}
    for name, parameter in model.named_parameters():
        groups[next(parts[part] for part in parts if part in name)].append(parameter)
    return [{"params": tensors, "moments": moments} for moments, tensors in groups.items()]


def train_alone(model, optimizer, loss, steps, world, accumulation=1, clip=None):
    """One process that sees all ranks' batches. `steps` are their numbers."""
    for step in steps:
        optimizer.zero_grad()
        for part in range(accumulation):
            for rank in range(world):
                value = loss(model, step * accumulation + part, rank, world)
                (value / world / accumulation).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return named_weights(model)


def named_weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def assert_matches(found, expected, start, limit=1e-3):
    """Every tensor is within `limit` of its own update, and a frozen one has not moved."""
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        error = (found[name].double() - value.to(found[name].dtype).double()).norm()
        update = (value.double() - start[name].double()).norm()
        assert error <= limit * update, f"{name} is off by {error / update:.1e} of its update"
