"""`layerwise` on the simulated GPU: what waits on the host, and what that leaves on the device."""

import gc

import pytest
import torch

import minimoment as mm
from minimoment.torch.layerwise import free_memory
from tests.torch.layerwise import subjects

DEPTH, WIDTH, TOKENS = 8, 32, 64
HIDDEN_BYTES = 4 * TOKENS * WIDTH


class Run:
    def __init__(self, counters, max_grad_norm=None, **options):
        gc.collect()
        self.counters, self.calls = counters, []
        self.model = subjects.Plain(depth=DEPTH, width=WIDTH).to("sim")
        self.model.blocks[0].norm.register_forward_pre_hook(lambda *_: self.calls.append(1))
        self.optimizer = subjects.optimizer_for(self.model, max_grad_norm=max_grad_norm)
        mm.layerwise(self.model, self.optimizer, **options)
        counters.reset()
        self.step(2)
        self.step(2)

    def step(self, passes, tokens=TOKENS):
        """The bytes that a window and its step copy to the host."""
        self.counters.to_host, self.calls[:] = 0, []
        batch = torch.ones(1, tokens, dtype=torch.int64, device="sim")
        for _ in range(passes):
            self.model(batch, batch)["loss"].backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.counters.to_host


def test_the_peak_does_not_grow_with_the_window(second_device):
    run = Run(second_device)
    peak = second_device.peak
    assert run.step(6) == pytest.approx(6 * 2 * DEPTH * HIDDEN_BYTES, rel=0.01)
    assert second_device.peak <= peak + HIDDEN_BYTES  # Three can be on the bus, where two were.


def test_inputs_stay_in_the_room_that_is_left_and_make_way_for_a_longer_batch(second_device):
    assert Run(second_device, gpu_memory=1 << 30).step(4) < HIDDEN_BYTES
    Run(second_device).step(2, tokens=2 * TOKENS)
    limit = second_device.peak + 3 * HIDDEN_BYTES
    run = Run(second_device, gpu_memory=limit)
    second_device.limit = limit
    assert HIDDEN_BYTES < run.step(8) < 8 * 2 * DEPTH * HIDDEN_BYTES
    run.step(8, tokens=2 * TOKENS)


@pytest.mark.parametrize(
    ("clip", "has_room", "passes"),
    [("exact", True, 1), ("exact", False, 2), ("predicted", True, 1)],
)
def test_a_second_pass_is_taken_only_without_room_on_the_host(
    second_device, monkeypatch, clip, has_room, passes
):
    monkeypatch.setattr(free_memory, "host_has_room", lambda size: has_room)
    run = Run(second_device, 1.0, clip=clip, gpu_memory=0)
    copied, gradients = run.step(1, 1), sum(each.nbytes for each in run.model.parameters())
    assert len(run.calls) == 1 + passes
    assert (copied >= gradients) == (clip == "exact" and has_room)


def test_finished_gradients_stay_on_a_gpu_that_has_room(second_device):
    assert Run(second_device, 1.0, gpu_memory=1 << 30).step(2) < HIDDEN_BYTES
