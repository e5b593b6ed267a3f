"""A small model with one tensor of every geometry, and what the optimizer tests share."""

import copy

import numpy as np
import torch
from torch import nn

import minimoment as mm
from tests.oracle import MuonOracle, Oracle, by_rows, each_element

ADAMS = [mm.AdamW, mm.AdamMini, mm.AdamFactored]
CLASSES = [*ADAMS, mm.Muon]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
#: Each `moments`, and each `master_bits` of both 16-bit types, at least once.
SOME_FORMATS = [
    (torch.float32, "fp32", 32),
    (torch.float32, "fp8", 32),
    (torch.bfloat16, "bf16", 32),
    (torch.bfloat16, "fp8", 24),
    (torch.float16, "bf16", 16),
]


class Zoo(nn.Module):
    """Odd sizes on purpose: no row is a whole number of vectors."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.embed = nn.Embedding(19, 21)
        self.attention = nn.MultiheadAttention(21, 3, bias=False)
        self.norm = nn.LayerNorm(21)
        self.conv = nn.Conv2d(3, 5, 3, bias=False)
        self.up = nn.ConvTranspose1d(6, 4, 5, bias=False)
        self.gain = nn.Parameter(torch.ones(()))
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            values = torch.randn(parameter.shape, generator=generator, device="cpu") * 0.05
            parameter.data.copy_(values)
        self.to(dtype)


_MINI = {
    "gain": np.array(0),
    "embed.weight": by_rows(19),
    "attention.in_proj_weight": np.concatenate([by_rows(42, 7), 6 + by_rows(21)]),
    "attention.out_proj.weight": by_rows(21),
    "norm.weight": np.array(0),
    "norm.bias": np.arange(21),
    "conv.weight": by_rows(5),
    "up.weight": by_rows(20, 5).T,
}
_MUON_PARTS = {
    "attention.in_proj_weight": 3,
    "attention.out_proj.weight": 1,
    "conv.weight": 1,
    "up.weight": 1,
}


def as_matrix(tensor):
    values = tensor.detach().cpu().double().numpy()
    return values.reshape(len(values), -1) if values.ndim > 2 else values


def master(parameter, state):
    """The weight plus its remainder, which counts fractions of the last place of its magnitude."""
    weight = parameter.detach().cpu()
    if "remainder" not in state:
        return as_matrix(weight)
    fraction = state["remainder"].cpu().double() / 256 ** state["remainder"].element_size()
    code = weight.abs().view(torch.int16)
    neighbour = (code + torch.where(fraction < 0, -1, 1).short()).view(weight.dtype).double()
    magnitude = weight.abs().double() + fraction.abs() * (neighbour - weight.abs().double())
    return as_matrix(magnitude.copysign(weight.double()))


def oracles(model, cls, muon_beta=0.95, **options):
    """An oracle for each parameter of a `Zoo`, as an optimizer given the module treats it."""
    factored = cls in (mm.AdamFactored, mm.Muon)
    found, options = {}, {"ratio": 10 if factored else None, **options}
    for name, parameter in model.named_parameters():
        weight, rule = as_matrix(parameter), _MINI[name]
        if cls is mm.AdamW:
            rule = each_element(weight.shape)
        elif factored and weight.ndim == 2:
            rule = "factored"
        own = {**options, "weight_decay": 0} if name.startswith("norm") else options
        if cls is mm.Muon and name in _MUON_PARTS:
            found[name] = MuonOracle(weight, _MUON_PARTS[name], muon_beta=muon_beta, **own)
        else:
            found[name] = Oracle(weight, rule, **own)
    return found


def set_gradients(parameters, seed, scale=1.0):
    """Seeded gradients with a drift, and with rows and columns of unequal size."""
    noise, fixed = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(-1)
    for parameter in parameters:
        shape = parameter.shape
        size, drift = (torch.randn(shape, generator=fixed, device="cpu") for _ in range(2))
        gradient = (torch.randn(shape, generator=noise, device="cpu") + drift) * (size / 2).exp()
        parameter.grad = (gradient * scale).to(parameter.device, parameter.dtype)


def train(model, optimizer, steps, start=0):
    for step in range(start, start + steps):
        set_gradients(model.parameters(), step)
        optimizer.step()


def weights(model):
    return torch.cat([p.detach().cpu().double().flatten() for p in model.parameters()])


def distance(found, expected, start):
    """The error, as a share of the update."""
    return float((found - expected).norm() / (expected - start).norm())


def raw(value):
    """Nested state with each tensor as its dtype, shape and bytes, which compare exactly."""
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        return value.dtype, tuple(value.shape), bytes(flat.view(torch.uint8).numpy())
    if isinstance(value, dict):
        return {key: raw(item) for key, item in value.items()}
    return [raw(item) for item in value] if isinstance(value, list) else copy.copy(value)


def snapshot(model, optimizer):
    """The weights and the saved state, but for its version, which also counts the skipped steps."""
    saved = optimizer.state_dict()
    for group in saved["param_groups"]:
        group.pop("minimoment_version", None)
    return raw(dict(model.state_dict())), raw(saved)


def with_beta1(cls, beta1):
    """The options that give Muon's hidden matrices the same momentum as the other tensors."""
    return {"muon_beta": beta1} if cls is mm.Muon else {}
