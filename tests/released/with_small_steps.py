"""Format version 2: no momentum, a 4-bit remainder, and steps that are counted in passes."""

import copy

import torch
from torch import nn

import minimoment as mm
from tests.released import FOLDER
from tests.zoo import set_gradients

#: The class, the weights' dtype, whether there is a momentum, and the passes.
RUNS = [
    ("AdamFactored", "bfloat16", False, 3),
    ("AdamMini", "float32", False, 1),
    ("AdamW", "float16", True, 3),
]


def build(name, dtype, momentum, passes):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2, bias=False)).to(getattr(torch, dtype))
    optimizer = getattr(mm, name)(model, lr=0.02, momentum=momentum, master_bits=20)
    optimizer.step_in_backward(accumulate=passes)
    return model, optimizer


def one_pass(model, gradients):
    torch.autograd.backward([p * 1 for p in model.parameters()], gradients)


def one_run(*key):
    (model, optimizer), twin = build(*key), list(build(*key)[0].parameters())
    for seed in range(5):
        run = copy.deepcopy({"weights": model.state_dict(), "state": optimizer.state_dict()})
        set_gradients(twin, seed)
        one_pass(model, [p.grad for p in twin])
        optimizer.step()
    return {**run, "gradients": [p.grad for p in twin], "next": model.state_dict()}


if __name__ == "__main__":
    with (FOLDER / "torch-2.pt").open("xb") as file:
        torch.save({key: one_run(*key) for key in RUNS}, file)
