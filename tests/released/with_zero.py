"""ZeRO's own checkpoints. Run it on two ranks."""

import torch
import torch.distributed as dist
from torch import nn

import minimoment as mm
from tests.released import FOLDER

RUNS = {2: (mm.AdamMini, {"blocks": {"1.weight": "element"}}), 3: (mm.AdamFactored, {})}


def build(stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for minutes
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 6), nn.Linear(6, 7), nn.LayerNorm(7), nn.Linear(7, 3))
    cls, options = RUNS[stage]
    optimizer = cls(model, lr=0.02, moments="fp8", **options)
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 500, "sub_group_size": 50},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, steps):
    import deepspeed

    for step in steps:
        engine.backward(engine((torch.arange(3) + step + dist.get_rank()) % 5).square().mean())
        engine.step()
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return {name: p.detach().clone() for name, p in engine.module.named_parameters()}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for stage in RUNS:
        engine, folder = build(stage), FOLDER / f"zero{stage}-{mm.__version__}"
        train(engine, range(3))
        engine.save_checkpoint(folder)
        weights = train(engine, [3])
        if dist.get_rank() == 0:
            for script in folder.glob("*.py"):
                script.unlink()
            torch.save(weights, folder / "next.pt")
