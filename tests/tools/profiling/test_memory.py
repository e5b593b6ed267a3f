from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from minimoment.core.errors import InputError
from minimoment.tools.profiling.memory import LiveBytes, PeakMeter, tensor_bytes
from tests.heap import frozen_heap  # noqa: F401

MIB = 2**20
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def mebibytes(count, device="cpu"):
    return torch.zeros(count * MIB, dtype=torch.uint8, device=device)


def test_live_bytes_count_a_storage_until_its_last_view_is_freed():
    live, flat = LiveBytes(torch.device("cpu")), torch.zeros(100)
    view = flat[:10]
    live.add(flat, [view, None])
    del flat
    assert live.total == 400
    del view
    assert live.total == 0


def test_a_storage_counts_once_and_whole():
    flat = torch.zeros(100)
    assert tensor_bytes(flat[:3]) == 400
    assert tensor_bytes({"a": [flat[:3], flat[50:]], "b": (flat, torch.zeros(2), "text", 5)}) == 408


def test_modules_and_optimizers():
    model = torch.nn.BatchNorm1d(10)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 10)).sum().backward()
    optimizer.step()
    assert tensor_bytes(model) == 4 * 40 + 8
    assert tensor_bytes(optimizer) == 2 * (40 + 40 + 4)
    assert tensor_bytes(p.grad for p in model.parameters()) == 80


def test_other_devices_and_meta_tensors_take_nothing():
    assert tensor_bytes(torch.zeros(4), device="cuda") == 0
    assert tensor_bytes(torch.zeros(4, device="meta")) == 0


def test_wrappers_count_as_what_they_hold():
    from torch.testing._internal.two_tensor import TwoTensor

    assert tensor_bytes(TwoTensor(torch.zeros(4), torch.zeros(4))) == 32


@pytest.mark.parametrize("device", DEVICES)
def test_peak_is_the_most_alive_at_once(device):
    held = mebibytes(1, device)
    with PeakMeter(device, held=held) as meter:
        first, second = mebibytes(2, device), mebibytes(4, device)
        del first, second
        kept = mebibytes(4, device)
    assert (meter.held_bytes, meter.added_bytes, meter.peak_bytes) == (MIB, 6 * MIB, 7 * MIB)
    assert meter.left_bytes == kept.nbytes


@pytest.mark.parametrize("device", DEVICES)
def test_one_measurement_leaves_no_mark_on_the_next(device):
    with PeakMeter(device):
        large = mebibytes(16, device)
    del large
    with PeakMeter(device) as meter:
        mebibytes(1, device)
    assert (meter.peak_bytes, meter.left_bytes) == (MIB, 0)


def test_temporaries_inside_an_operator_and_the_backward_pass_count():
    matrix = torch.zeros(512, 512, requires_grad=True)
    with PeakMeter() as meter, torch.no_grad():
        torch.logsumexp(matrix, dim=1)
    assert meter.added_bytes >= MIB
    loss = (matrix * 2).sum()
    with PeakMeter() as meter:
        loss.backward()
    assert MIB <= meter.left_bytes < MIB + 64


def test_a_tensor_that_another_thread_frees_stops_counting():
    with ThreadPoolExecutor(1) as other, PeakMeter() as meter:
        box = [mebibytes(4)]
        other.submit(box.clear).result()
        box += [mebibytes(2), mebibytes(3)]
    assert (meter.peak_bytes, meter.left_bytes) == (5 * MIB, 5 * MIB)


def test_a_tensor_from_another_thread_counts_until_it_is_freed():
    box = []
    with ThreadPoolExecutor(1) as other, PeakMeter() as meter:
        kept = mebibytes(1)
        for _ in range(3):
            other.submit(lambda: box.append(mebibytes(4))).result()
            box.clear()
    assert (meter.peak_bytes, meter.left_bytes) == (5 * MIB, kept.nbytes)


def test_freeing_a_tensor_from_an_earlier_measurement_lowers_nothing():
    with PeakMeter():
        older = mebibytes(4)
    with PeakMeter() as meter:
        del older
        kept = mebibytes(1)
    assert (meter.peak_bytes, meter.left_bytes) == (MIB, kept.nbytes)


def test_the_meter_prints_nothing(capfd):
    with PeakMeter() as meter:
        mebibytes(1)
    assert meter.peak_bytes == MIB
    assert capfd.readouterr() == ("", "")


def test_what_cannot_be_measured_is_refused():
    with PeakMeter(), pytest.raises(RuntimeError, match="inside another"):
        PeakMeter().__enter__()
    with pytest.raises(InputError, match="meta"):
        PeakMeter("meta")
