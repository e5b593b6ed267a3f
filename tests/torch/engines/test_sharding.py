"""Every engine on real gloo ranks. The cases are in tests/torch/engines, and share a few launches.

`MINIMOMENT_RANKS=2,3,4,8` chooses the launches; later ones resume what two ranks have saved.
"""

import functools
import json
import os
from unittest import mock

import pytest
import torch

import minimoment as mm
from minimoment.torch.collective import accepted_device
from tests.ranks import launch
from tests.torch.engines import harness, torch_cases, zero_cases  # noqa: F401  (they register cases)
from tests.zoo import Zoo, train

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


def test_many_devices_without_a_process_group_make_no_collective():
    model = Zoo()
    optimizer = mm.AdamMini(model, max_grad_norm=1.0)
    with (
        mock.patch("torch.cuda.device_count", return_value=8),
        mock.patch("torch.distributed.all_reduce") as all_reduce,
    ):
        train(model, optimizer, 1)
    assert not all_reduce.called
    assert {state["exp_avg"].device.type for state in optimizer.state.values()} == {"cpu"}
