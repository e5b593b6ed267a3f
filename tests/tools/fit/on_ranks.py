"""`--fit` on two CPU ranks whose host is said to be small: `on_ranks.py FOLDER`."""

import sys
from unittest import mock

import pytest
import torch

import minimoment as mm
from minimoment.cli import _planned_run
from minimoment.tools.fit import hardware
from minimoment.tools.fit.choice import Way
from minimoment.tools.plan.overhead import _PROCESS_BYTES
from minimoment.trainers import request
from tests.models import tiny_llama
from tests.tools.plan.measure import forget_accelerate
from tests.trainers.common import arguments, train, trainer_for, weights, zero


def trainer(**more):
    forget_accelerate()
    args = arguments(sys.argv[1], 2, optim="adamw_torch", max_steps=2, **more)
    return trainer_for(args, tiny_llama(num_hidden_layers=8, intermediate_size=512))


def host_for(times_the_model):
    size = sum(weight.nbytes for weight in expected.values())
    memory = {"gpu_memory": None, "host_memory": 2 * int(_PROCESS_BYTES + times_the_model * size)}
    return mock.patch.object(hardware, "measure", return_value=memory)


train(plain := trainer())
expected = weights(plain.model)
request.store(request.Request(words=["train.py"], fit=True))
_planned_run.start_fit()

with host_for(4):
    optimizer = train(fitted := trainer())
assert type(optimizer) is mm.AdamW
torch.testing.assert_close(weights(fitted.model), expected, rtol=0, atol=1e-5)

# A CPU is never offloaded from, so that choice is forced.
way = Way(optim="adamw_16bit_moment", optim_args="moments=fp32,offload=true")
with mock.patch.object(_planned_run, "_choose_and_print", return_value=way):
    train(offloaded := trainer())
whole = {name: each.full_tensor() for name, each in weights(offloaded.model).items()}
torch.testing.assert_close(whole, expected, rtol=0, atol=1e-5)

with host_for(3), pytest.raises(SystemExit, match="2"):
    train(trainer(deepspeed=zero(1)))
