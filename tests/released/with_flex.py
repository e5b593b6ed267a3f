"""Paddle's flex checkpoints. Run it in FOLDER."""

import copy
import os

import minimoment as mm
from tests.paddle.kit import feed, paddle, train
from tests.released.with_paddle import build

RUNS = ["AdamMini bfloat16 bf16 32", "AdamW float16 fp8 24"]

if __name__ == "__main__":
    for key in RUNS:
        (model, optimizer), folder = build(key), f"flex-{mm.__version__}/{key.split()[0]}"
        train(model, optimizer, range(3))
        os.makedirs(folder)
        state = optimizer.sharded_state_dict(model.sharded_state_dict())
        paddle.distributed.save_state_dict(state, folder)
        run = {"weights": copy.deepcopy(model.state_dict())}
        feed(model, 3)
        optimizer.step()
        run |= {"gradients": [p.grad for p in model.parameters()], "next": model.state_dict()}
        paddle.save(run, f"{folder}.pdparams")
