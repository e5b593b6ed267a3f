"""`layerwise` and offload against the ordinary step, on a real GPU or on the simulated one."""

import mmap
import os
import sys
from pathlib import Path

import pytest
import torch

import minimoment as mm
from minimoment.torch.layerwise import bus, free_memory, pinned
from tests.torch.layerwise.subjects import build, optimizer_for, train


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """A tiny tensor then goes in several pieces, as a real one does."""
    monkeypatch.setattr(bus, "BUFFER_BYTES", 8192)
    monkeypatch.setattr(pinned, "SLAB_BYTES", 20_000)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def trained_on(gpu, name, **options):
    model = build(name) if options.get("offload") else build(name).to(gpu)
    optimizer = optimizer_for(model)
    if options:
        mm.layerwise(model, optimizer, **options, device=gpu if options.get("offload") else None)
    norms = train(model, optimizer, name)
    return {key: value.cpu() for key, value in model.state_dict().items()}, norms


def assert_alike(found, expected):
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=1e-5)
    assert found[1] == pytest.approx(expected[1], rel=1e-4)


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("name", ["llama-tied", "bart", "plain-skip"])
def test_layerwise_has_the_weights_of_the_ordinary_step(any_gpu, monkeypatch, name, has_room):
    monkeypatch.setattr(free_memory, "host_has_room", lambda size: has_room)
    assert_alike(trained_on(any_gpu, name, clip="exact"), trained_on(any_gpu, name))


@pytest.mark.parametrize(
    ("name", "clip", "has_room"),
    [
        ("llama-tied", "exact", True),
        ("gpt2-dropout", "predicted", True),
        ("mixtral-router-loss", "exact", False),
        ("lora", "predicted", True),
        ("lora", "exact", False),
        ("whisper", "exact", True),
        ("plain-shared-blocks", "predicted", True),
        ("plain-own-checkpoints", "exact", False),
        ("plain-loss-on-attribute", "exact", True),
        ("plain-batch-norm", "exact", True),
    ],
)
def test_offload_has_the_weights_of_a_model_on_the_gpu(any_gpu, monkeypatch, name, clip, has_room):
    monkeypatch.setattr(free_memory, "host_has_room", lambda size: has_room)
    expected = trained_on(any_gpu, name, **{"clip": clip} if clip == "predicted" else {})
    assert_alike(trained_on(any_gpu, name, clip=clip, offload=True), expected)


def test_a_host_that_cannot_pin_trains_alike(any_gpu, monkeypatch):
    monkeypatch.setattr(pinned, "_pin", lambda memory, device: None)
    assert_alike(trained_on(any_gpu, "llama", offload=True), trained_on(any_gpu, "llama"))


def test_a_refusal_to_pin_is_a_warning_and_spoils_no_kernel(any_gpu):
    if any_gpu == "cuda":  # CUDA refuses to pin the same memory twice.
        device = torch.device(any_gpu, 0)
        with pytest.warns(UserWarning, match="could not pin host memory"):
            assert pinned._pin(pinned.empty(mmap.PAGESIZE, device), device) is None
    assert torch.ones(3, device=any_gpu).sum().item() == 3


def is_left_out_of_a_fork(tensor):
    """Linux marks such a mapping with "dc"."""
    inside = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            start, stop = (int(each, 16) for each in first.split("-"))
            inside = start <= tensor.data_ptr() < stop
        elif inside and first == "VmFlags:":
            return "dc" in rest


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can leave memory out of a fork")
def test_the_weights_are_pinned_and_not_inherited_only_while_they_train(any_gpu):
    model = build("plain")
    weight = model.blocks[0].mlp[0].weight
    values = weight.detach().clone()
    handle = mm.layerwise(model, optimizer_for(model), offload=True, device=any_gpu)
    assert (weight.is_pinned(), is_left_out_of_a_fork(weight)) == (True, True)
    handle.remove()
    assert (weight.is_pinned(), is_left_out_of_a_fork(weight)) == (False, False)
    if not (child := os.fork()):
        os._exit(int(weight.tolist() != values.tolist()))
    assert os.waitpid(child, 0)[1] == 0
