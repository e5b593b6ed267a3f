"""Whole pickled optimizers, and a folder of `torch.distributed.checkpoint`. Run it in FOLDER."""

import copy
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import minimoment as mm
from minimoment.compat import Adam_mini
from tests.released.with_torch import build
from tests.zoo import set_gradients, train

RUNS = [
    ("AdamW", "bfloat16", "fp8", 24),
    ("AdamMini", "bfloat16", "bf16", 32),
    ("AdamFactored", "float32", "fp8", 32),
]


def next_step(model, optimizer):
    set_gradients(model.parameters(), 3)
    optimizer.step()
    return {"gradients": [p.grad for p in model.parameters()], "next": model.state_dict()}


def assert_goes_on(model, optimizer, run):
    for parameter, gradient in zip(model.parameters(), run["gradients"], strict=True):
        parameter.grad = gradient
    optimizer.step()
    torch.testing.assert_close(model.state_dict(), run["next"])


def distributed(pairs):
    both = {name: get_state_dict(*pair) for name, pair in pairs.items()}
    return {name: {"model": model, "optimizer": state} for name, (model, state) in both.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    pairs = {key[0]: build(*key) for key in RUNS}
    model = build("AdamW", "float32", "fp32", 32)[0]
    compat = model, Adam_mini(model.named_parameters(), 0.02, dim=6, n_heads=2, verbose=False)
    everyone = {**pairs, "Adam_mini": compat}
    for model, optimizer in everyone.values():
        optimizer.param_groups[0]["lr"] = 0.02
        train(model, optimizer, 3)
        optimizer.zero_grad()
    dcp.save(distributed(pairs), checkpoint_id=f"dcp-{mm.__version__}")
    runs = {name: {"pair": copy.deepcopy(p), **next_step(*p)} for name, p in everyone.items()}
    with open(f"pickled-{mm.__version__}.pt", "xb") as file:
        torch.save(runs, file)
