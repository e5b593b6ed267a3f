"""Every engine on real gloo ranks. The cases are in tests/torch/engines, and share a few launches.

`MINIMOMENT_RANKS=2,3,4,8` chooses the launches; later ones resume what two ranks have saved.
"""

import functools
import json
import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from torch.utils._python_dispatch import TorchDispatchMode

import minimoment as mm
from minimoment.torch.adapter import accepted_device
from minimoment.torch.muon import exchange
from tests.ranks import launch
from tests.torch.engines import (  # noqa: F401  (all cases)
    harness,
    layerwise_cases,
    muon_cases,
    small_step_cases,
)
from tests.zoo import Zoo, train, weights

WORLDS = [int(world) for world in os.environ.get("MINIMOMENT_RANKS", "2,3,4").split(",")]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")

    @functools.cache
    def run(world):
        if world in (3, 4):
            run(2)
        try:
            launch(world, "-m", "tests.torch.engines", folder, timeout=1500)
        except AssertionError as error:
            return dict.fromkeys(harness.CASES, str(error))
        return json.loads((folder / f"{world}.json").read_text())

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "name"),
    [(w, name) for w in WORLDS for name, (worlds, _) in harness.CASES.items() if w in worlds],
)
def test_on_ranks(outcomes, world, name):
    failure = outcomes(world)[name]
    if failure and failure.startswith(harness.SKIPPED):
        pytest.skip(failure.removeprefix(harness.SKIPPED))
    assert failure is None, failure


def test_sums_go_to_a_device_that_the_backend_accepts():
    cpu, gpu = torch.device("cpu"), torch.device("cuda", 1)
    assert accepted_device(cpu, "cuda:nccl").type == "cuda"
    assert accepted_device(cpu, "cpu:gloo,cuda:nccl") == cpu
    assert accepted_device(gpu, "cpu:gloo,cuda:nccl") == gpu


def test_muon_gathers_objects_on_its_own_gpu(monkeypatch, exact_muon):
    """NCCL takes the current device, which is GPU 0 on every rank unless the script sets it."""
    current, seen = [torch.device("cuda", 0)], []

    @contextmanager
    def device(chosen):
        current.append(chosen)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(exchange.dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(exchange.dist, "all_gather_object", lambda *_: seen.append(current[-1]))
    exchange.RankGroups(None, "replicas", own := torch.device("cuda", 1)).working_dtype()
    assert seen == [own]


class Operations(TorchDispatchMode):
    """Notes every operation that reaches the dispatcher, as each kind of collective does."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("ranks", [0, 8])
def test_a_whole_model_makes_no_collective_however_many_devices_there_are(ranks):
    """Neither visible GPUs nor a process group, as under DDP, mean that a tensor is sharded."""
    model, alone = Zoo(), Zoo()
    train(alone, mm.AdamMini(alone, max_grad_norm=1.0), 1)
    with ExitStack() as stack:
        if ranks:
            dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
            stack.callback(dist.destroy_process_group)
        stack.enter_context(mock.patch("torch.cuda.device_count", return_value=8))
        seen = stack.enter_context(Operations())
        train(model, mm.AdamMini(model, max_grad_norm=1.0), 1)
        assert not [name for name in seen.names if "c10d" in name]
        if ranks:  # one would have been seen
            dist.all_reduce(torch.ones(1))
            assert "c10d" in seen.names[-1]
    assert torch.equal(weights(model), weights(alone))
