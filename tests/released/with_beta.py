"""A Paddle norm whose `beta` the release took for a norm's weight. Run it in FOLDER."""

import os

import minimoment as mm
from tests.paddle.kit import mp, nn, paddle, train


class OldNorm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.gamma, self.beta = self.create_parameter([5]), self.create_parameter([5])


def build():
    with paddle.utils.unique_name.guard():
        model = nn.Sequential(OldNorm())
    return model, mp.AdamMini(parameters=model)


if __name__ == "__main__":
    (model, optimizer), folder = build(), f"flex-{mm.__version__}/beta"
    train(model, optimizer, range(3))
    os.makedirs(folder)
    state = optimizer.sharded_state_dict(model.sharded_state_dict())
    paddle.distributed.save_state_dict(state, folder)
    paddle.save(optimizer.state_dict(), f"{folder}.pdopt")
