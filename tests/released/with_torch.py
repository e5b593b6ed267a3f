import copy

import torch
from torch import nn

import minimoment as mm
from minimoment.torch.checkpoints import VERSION
from tests.released import FOLDER
from tests.zoo import ADAMS, SOME_FORMATS, set_gradients, train


def build(name, dtype, moments, bits):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 6), nn.MultiheadAttention(6, 2), nn.LayerNorm(6))
    model.to(getattr(torch, dtype))
    return model, getattr(mm, name)(model, moments=moments, master_bits=bits)


def one_run(*key):
    model, optimizer = build(*key)
    for group in optimizer.param_groups:
        group.update(lr=0.02, betas=(0.8, 0.9), seed=7)
    train(model, optimizer, 3)
    run = copy.deepcopy({"weights": model.state_dict(), "state": optimizer.state_dict()})
    set_gradients(model.parameters(), 3)
    optimizer.step()
    return {**run, "gradients": [p.grad for p in model.parameters()], "next": model.state_dict()}


if __name__ == "__main__":
    formats = [(str(dtype).removeprefix("torch."), *rest) for dtype, *rest in SOME_FORMATS]
    keys = [(cls.__name__, *form) for cls in ADAMS for form in formats]
    with (FOLDER / f"torch-{VERSION}.pt").open("xb") as file:
        torch.save({key: one_run(*key) for key in keys}, file)
