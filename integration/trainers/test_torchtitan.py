"""torchtitan's code that builds, schedules and saves optimizers. Its trainer needs a GPU."""

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torchtitan.components.optim.lr_scheduler import LRSchedulersContainer
from torchtitan.components.optim.optimizer import OptimizersContainer

from examples.torchtitan_optimizer import AdamFactored


def build():
    model = nn.Sequential(nn.Embedding(32, 64), nn.RMSNorm(64), nn.Linear(64, 32))
    ours = AdamFactored.Config(pattern=".*", lr=5e-3, moments="fp8")
    optimizers = OptimizersContainer.Config(optimizers=[ours]).build(model_parts=[model])
    rates = LRSchedulersContainer.Config(warmup_steps=2)
    schedule = rates.build(optimizers=optimizers, training_steps=6)
    return {"model": model, "optimizers": optimizers, "schedule": schedule}


def train(model, optimizers, schedule):
    tokens = torch.arange(32)
    for _ in range(3):
        loss = nn.functional.cross_entropy(model(tokens), tokens)
        loss.backward()
        optimizers.step()
        schedule.step()
        optimizers.zero_grad()
        yield loss.item()


def test_the_example_trains_and_resumes(tmp_path):
    run, resumed = build(), build()
    first = list(train(**run))
    dcp.save(run, checkpoint_id=tmp_path)
    second = list(train(**run))
    assert second[-1] < first[0] - 0.5
    dcp.load(resumed, checkpoint_id=tmp_path)
    assert list(train(**resumed)) == second
