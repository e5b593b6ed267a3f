"""Format version 3: one step was skipped, and the gradients have just risen a thousandfold."""

import copy
import math

import numpy as np

from tests.released import FOLDER

SIZES = [1e-3, math.nan, 1.0, 1.0, 1.0]


def build_torch():
    import torch

    import minimoment as mm

    model = torch.nn.Linear(4, 3)
    return model, mm.AdamFactored(model, lr=0.02)


def build_paddle():
    from tests.paddle.kit import mp, nn, paddle

    with paddle.utils.unique_name.guard():
        model = nn.Linear(4, 3)
    return model, mp.AdamFactored(0.02, parameters=model)


def one_run(model, optimizer, as_tensor):
    generator = np.random.default_rng(0)
    for size in SIZES:
        run = copy.deepcopy({"weights": model.state_dict(), "state": optimizer.state_dict()})
        for parameter in model.parameters():
            parameter.grad = as_tensor(generator.standard_normal(parameter.shape, "f4") * size)
        optimizer.step()
    return {**run, "gradients": [p.grad for p in model.parameters()], "next": model.state_dict()}


if __name__ == "__main__":
    import paddle
    import torch

    with (FOLDER / "torch-3.pt").open("xb") as file:
        torch.save(one_run(*build_torch(), torch.tensor), file)
    paddle.save(one_run(*build_paddle(), paddle.to_tensor), str(FOLDER / "paddle-3.pdopt"))
