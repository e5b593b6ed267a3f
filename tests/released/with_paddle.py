import copy

from minimoment.paddle.checkpoints import VERSION
from tests.paddle.kit import feed, mp, nn, paddle, train
from tests.released import FOLDER

RUNS = [
    "AdamMini float32 fp32 32",
    "AdamMini bfloat16 bf16 32",
    "AdamW float16 fp8 24",
    "AdamFactored bfloat16 fp8 16",
]


def build(key):
    name, dtype, moments, bits = key.split()
    with paddle.utils.unique_name.guard():
        model = nn.Sequential(nn.Embedding(5, 6), nn.MultiHeadAttention(6, 2)).to(dtype=dtype)
    options = {"moments": moments, "master_bits": int(bits), "max_grad_ratio": None}
    return model, getattr(mp, name)(0.02, parameters=model, **options)


def one_run(key):
    model, optimizer = build(key)
    train(model, optimizer, range(3))
    run = copy.deepcopy({"weights": model.state_dict(), "state": optimizer.state_dict()})
    feed(model, 3)
    optimizer.step()
    return {**run, "gradients": [p.grad for p in model.parameters()], "next": model.state_dict()}


if __name__ == "__main__":
    path = FOLDER / f"paddle-{VERSION}.pdopt"
    path.touch(exist_ok=False)
    paddle.save({key: one_run(key) for key in RUNS}, str(path))
