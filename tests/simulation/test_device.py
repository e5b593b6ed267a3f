"""The second device: its rules, the faults that it shows, and training on it."""

import copy
import threading

import pytest
import torch
from torch import nn

import minimoment as mm
from minimoment.torch.device_ops import TorchOps
from tests.models import tiny_qwen2
from tests.simulation.device import DEVICE
from tests.trainers import common

pytestmark = pytest.mark.usefixtures("second_device")
VALUES = torch.arange(4.0)


def test_it_computes_real_values_and_refuses_mixed_devices():
    there = VALUES.to(DEVICE)
    assert (there @ there + torch.tensor(1.0)).item() == 15
    with pytest.raises(RuntimeError, match="same device"):
        there + VALUES
    assert torch.empty(4, device=DEVICE).isnan().all()


def test_its_norms_round_as_the_cpus():
    norm, values = nn.LayerNorm(64).bfloat16(), torch.linspace(0, 9, 64).bfloat16()
    assert torch.equal(norm(values), norm.to(DEVICE)(values.to(DEVICE)).cpu())


def test_a_model_that_moves_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = tied = model[0].weight
    for device in (DEVICE, "cpu"):
        model.to(device)(VALUES.to(device)).sum().backward()
        assert model[0].weight is model[1].weight is tied
        assert tied.device == tied.grad.device == torch.device(device)


def test_it_counts_its_peak_its_copies_and_the_hosts_waits(second_device):
    before = second_device.allocated
    there = torch.zeros(100).pin_memory().to(DEVICE, non_blocking=True)
    total = (there + 1).sum()
    assert not second_device.waits
    there[:10].cpu(), total.item()
    assert (second_device.to_device, second_device.to_host) == (400, 40)
    assert len(second_device.waits) == 2
    assert (second_device.allocated - before, second_device.peak - before) == (404, 804)


def test_its_limit_holds_in_the_backward_pass_too(second_device):
    weight = torch.ones(100, device=DEVICE, requires_grad=True)
    loss = weight.square().sum()
    second_device.limit = second_device.allocated + 399
    for work in (weight.clone, loss.backward):
        with pytest.raises(torch.OutOfMemoryError):
            work()


def test_its_backward_pass_has_a_thread_whose_errors_reach_the_caller():
    def fail(gradient):
        raise KeyError(threading.get_ident())

    weight = torch.ones(4, device=DEVICE, requires_grad=True)
    weight.register_hook(fail)
    with pytest.raises(KeyError) as caught:
        weight.sum().backward()
    assert caught.value.args != (threading.get_ident(),)


def upload_on_another_stream(careful):
    side, pinned = torch.sim.Stream(), VALUES.pin_memory()
    with torch.sim.stream(side):
        there = pinned.to(DEVICE, non_blocking=True)
    if careful:
        torch.sim.current_stream().wait_stream(side)
    return there.clone().cpu()


def read_a_download(careful):
    here = VALUES.to(DEVICE).to("cpu", non_blocking=True)
    if careful:
        torch.sim.current_stream().record_event().synchronize()
    return here.clone()


def reuse_a_pinned_buffer(careful):
    there = (pinned := VALUES.pin_memory()).to(DEVICE, non_blocking=True)
    if careful:
        torch.sim.synchronize()
    pinned.zero_()
    return there.cpu()


def free_what_another_stream_reads(careful):
    side, there, here = torch.sim.Stream(), VALUES.to(DEVICE), torch.zeros(4).pin_memory()
    with torch.sim.stream(side):
        here.copy_(there, non_blocking=True)
    if careful:
        there.record_stream(side)
    del there
    torch.zeros(4, device=DEVICE)
    side.synchronize()
    return here


def overwrite_what_another_stream_reads(careful):
    side, there, here = torch.sim.Stream(), VALUES.to(DEVICE), torch.zeros(4).pin_memory()
    with torch.sim.stream(side):
        here.copy_(there, non_blocking=True)
    if careful:
        torch.sim.current_stream().wait_event(side.record_event())
    there.zero_()
    side.synchronize()
    return here


def upload_a_temporary(careful):
    return VALUES.clone().to(DEVICE, non_blocking=not careful).cpu()


@pytest.mark.parametrize(
    "program",
    [
        upload_on_another_stream,
        read_a_download,
        reuse_a_pinned_buffer,
        free_what_another_stream_reads,
        overwrite_what_another_stream_reads,
        upload_a_temporary,
    ],
)
def test_a_missing_wait_gives_a_wrong_number(program, second_device):
    assert torch.equal(program(careful=True), VALUES)
    assert not second_device.races
    assert not torch.equal(program(careful=False), VALUES)


def test_our_uploads_outlive_their_temporary_as_mps_needs():
    assert TorchOps(torch.device(DEVICE)).upload(VALUES.numpy()).tolist() == VALUES.tolist()


@pytest.mark.parametrize("cls", [mm.AdamW, mm.AdamFactored])
def test_two_devices_each_step_once_in_every_backward_pass(cls):
    """Each device's hooks run on a thread of their own."""
    torch.manual_seed(0)
    towers = nn.ModuleList(nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))) for _ in range(2))
    alone, batches = copy.deepcopy(towers), torch.randn(5, 4, 8)
    towers[1].to(DEVICE)
    for model, device in ((alone, "cpu"), (towers, DEVICE)):
        optimizer = cls(model, moments="fp32")
        optimizer.step_in_backward()
        for batch in batches:
            far = model[1](batch.to(device))
            (model[0](batch).to(device) * far).square().sum().backward()
            optimizer.step()
        assert {int(state["step"]) for state in optimizer.state.values()} == {5}
    torch.testing.assert_close(towers.cpu().state_dict(), alone.state_dict())


def test_a_weight_without_a_gradient_is_not_written():
    """A graph that has saved it may still run."""
    model = nn.Linear(4, 4, device=DEVICE)
    optimizer = mm.AdamW(model)
    model(VALUES.to(DEVICE)).sum().backward()
    optimizer.step()
    model.weight.grad, loss = None, model.weight.square().sum()
    optimizer.step()
    loss.backward()
    assert torch.equal(model.weight.grad, 2 * model.weight)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_factored"])
def test_a_stock_trainer_trains_and_resumes_as_on_the_cpu(
    optim, tmp_path, monkeypatch, second_device
):
    def trained(folder, resume=None, **settings):
        settings |= {"optim": optim, "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
        model = tiny_qwen2(num_hidden_layers=1)
        trainer = common.trainer_for(common.arguments(tmp_path / folder, **settings), model)
        common.train(trainer, resume)
        return common.weights(model)

    mm.register()
    expected = trained("cpu")
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", DEVICE)
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    found = trained("device", use_cpu=False)
    assert {weight.device for weight in found.values()} == {torch.device(DEVICE)}
    resumed = trained("resumed", tmp_path / "device/checkpoint-1", use_cpu=False)
    torch.testing.assert_close(resumed, found, rtol=0, atol=0)
    torch.testing.assert_close(found, expected, rtol=0, atol=3e-5, check_device=False)
    assert not second_device.races
