"""Format version 4: three steps under `layerwise` with a predicted clip that binds."""

import copy

import torch

import minimoment as mm
from tests.released import FOLDER


def build():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    optimizer = mm.AdamFactored(model, lr=0.02, moments="fp32", max_grad_norm=0.01)
    mm.layerwise(model, optimizer, clip="predicted")
    return model, optimizer


def one_step(model, optimizer, batch):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


if __name__ == "__main__":
    torch.manual_seed(0)
    model, optimizer = build()
    for batch in torch.randn(4, 2, 4):
        run = copy.deepcopy({"weights": model.state_dict(), "state": optimizer.state_dict()})
        one_step(model, optimizer, batch)
    with (FOLDER / "torch-4.pt").open("xb") as file:
        torch.save({**run, "batch": batch, "next": model.state_dict()}, file)
