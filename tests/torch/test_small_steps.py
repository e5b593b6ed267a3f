"""`momentum=False`, `master_bits=20` and `step_in_backward(accumulate=, scaler=)`."""

import copy
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

import minimoment as mm
from minimoment.tools.profiling.memory import PeakMeter, tensor_bytes
from tests.zoo import (
    ADAMS,
    CLASSES,
    Zoo,
    as_matrix,
    distance,
    oracles,
    raw,
    set_gradients,
    snapshot,
    train,
    weights,
    with_beta1,
)

OPTIONS = {"lr": 3e-3, "betas": (0.85, 0.98), "eps": 1e-3, "weight_decay": 0.3}


def backward(model, seed, scale=1.0, spoil=None):
    """A pass whose gradients are those of `set_gradients`, which are returned."""
    twin = [nn.Parameter(p.detach()) for p in model.parameters()]
    set_gradients(twin, seed)
    gradients = dict(zip(dict(model.named_parameters()), (p.grad for p in twin), strict=True))
    fed = [g * (float("inf") if name == spoil else scale) for name, g in gradients.items()]
    torch.autograd.backward([p * 1 for p in model.parameters()], fed)
    return gradients


def windows(model, optimizer, lengths, first=0):
    for window, length in enumerate(lengths, first):
        for each in range(length):
            backward(model, 10 * window + each)
        optimizer.step()
        optimizer.zero_grad()


def layers(dtype=torch.bfloat16):
    """Packed rows of every width of vector, rows that cannot be packed, and vectors."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, 6) for width in (2, 8, 16, 46, 136, 7))).to(dtype)


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("moments", ["fp32", "fp8"])
def test_no_momentum_is_a_beta1_of_zero_and_stores_nothing(cls, moments, backend):
    bare, zero = Zoo(), Zoo()
    optimizer = cls(bare, momentum=False, moments=moments, backend=backend)
    train(bare, optimizer, 3)
    options = {"moments": moments, "backend": backend, **with_beta1(cls, 0.0)}
    train(zero, cls(zero, betas=(0.0, 0.999), **options), 3)
    # Beside fp8 momentum, an element's own v has its root from a series: see kernels/momentum.py.
    limit = 3e-5 if (cls, moments) == (mm.AdamW, "fp8") else 1e-6
    assert distance(weights(bare), weights(zero), weights(Zoo())) < limit
    assert not any("exp_avg" in state for state in optimizer.state.values())
    assert tensor_bytes(optimizer) == optimizer.describe().state_bytes


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_twenty_bits_keep_a_sixteenth_of_the_last_place(cls, dtype, backend):
    found = {}
    for bits in (32, 20, 16):
        model = layers(dtype)
        optimizer = cls(model, moments="fp32", master_bits=bits, backend=backend)
        train(model, optimizer, 3)
        assert tensor_bytes(optimizer) == optimizer.describe().state_bytes
        masters = optimizer.export_state_dict(master_weights=True)["master_weights"]
        each = masters.values() or optimizer.param_groups[0]["params"]
        found[bits] = torch.cat([w.detach().float().flatten() for w in list(each)[:6]])
        if bits == 20:
            kept = [optimizer.state[layer.weight]["remainder"].nbytes for layer in model]
            assert kept == [6, 24, 48, 138, 408, 42]
    errors = {bits: float((found[bits] - found[32]).norm()) for bits in (20, 16)}
    assert 8 < errors[16] / errors[20] < 24


@pytest.mark.parametrize("cls", CLASSES)
def test_packing_changes_no_bit(cls, backend, monkeypatch):
    found = []
    for packs in (True, False):
        if not packs:
            monkeypatch.setattr("minimoment.kernels.formats.Format.for_shape", lambda form, _: form)
        model = layers()
        optimizer = cls(model, momentum=False, master_bits=20, backend=backend)
        train(model, optimizer, 3)
        found.append(raw(optimizer.export_state_dict(master_weights=True)))
    assert found[0] == found[1]


def test_steps_far_below_the_last_place_add_up_without_bias():
    weight = nn.Parameter(torch.ones(64, 64, dtype=torch.bfloat16))
    optimizer = mm.AdamFactored([weight], 1e-5, weight_decay=0, momentum=False, master_bits=20)
    weight.grad = torch.ones_like(weight)
    for _ in range(2000):
        optimizer.step()
    assert float(weight.detach().float().mean()) == pytest.approx(0.98, abs=3e-4)


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("momentum", [True, False])
@pytest.mark.usefixtures("exact_muon")
def test_each_pass_is_a_small_step_and_a_window_may_be_short(cls, momentum, backend):
    model, options = Zoo(), {**OPTIONS, **with_beta1(cls, 0.85)}
    optimizer = cls(model, momentum=momentum, moments="fp32", backend=backend, **options)
    optimizer.step_in_backward(accumulate=3)
    betas = (0.85 ** (1 / 3) * momentum, 0.98 ** (1 / 3))
    rate = 3e-3 / 3**0.5
    small = {"lr": rate, "betas": betas, "eps": 1e-3, "weight_decay": 3e-3 * 0.3 / 3 / rate}
    expected = oracles(model, cls, muon_beta=betas[0], **small)
    for seed in range(5):
        gradients = backward(model, seed)
        assert all(p.grad is None for p in model.parameters())
        for name, gradient in gradients.items():
            expected[name].step(as_matrix(gradient))
        if seed in (1, 4):
            optimizer.step()
    norm = np.sqrt(sum((as_matrix(g) ** 2).sum() for g in gradients.values()))
    assert float(optimizer.grad_norm) == pytest.approx(norm, rel=1e-6)
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(as_matrix(parameter), expected[name].w, rtol=0, atol=3e-7)


def test_more_passes_than_were_named_are_refused():
    model = Zoo()
    optimizer = mm.AdamFactored(model)
    with pytest.raises(ValueError, match="accumulate must be"):
        optimizer.step_in_backward(accumulate=0)
    optimizer.step_in_backward(accumulate=2)
    windows(model, optimizer, [2])
    with pytest.raises(ValueError, match="more than accumulate=2"):
        windows(model, optimizer, [3])


@pytest.mark.parametrize("cls", CLASSES)
def test_a_tensor_that_overflows_is_left_alone_and_the_scaler_is_told(cls, backend):
    plain, scaled = Zoo(torch.float16), Zoo(torch.float16)
    reference, optimizer = (cls(m, momentum=False, backend=backend) for m in (plain, scaled))
    scaler = torch.amp.GradScaler(plain.gain.device.type, init_scale=64.0, growth_interval=1)
    reference.step_in_backward(accumulate=2)
    optimizer.step_in_backward(accumulate=2, scaler=scaler)
    scaler.scale(torch.ones(()))
    scales = []
    for window, spoilt in enumerate([None, "conv.weight", None]):
        for each, spoil in enumerate([spoilt, None]):
            backward(scaled, 2 * window + each, scaler.get_scale(), spoil)
            twin = [nn.Parameter(p.detach()) for p in plain.parameters()]
            set_gradients(twin, 2 * window + each)
            pairs = zip(plain.named_parameters(), twin, strict=True)
            fed = [(p * 1, t.grad) for (name, p), t in pairs if name != spoil]
            torch.autograd.backward(*zip(*fed, strict=True))
        reference.step()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [128, 64, 128]
    assert snapshot(scaled, optimizer) == snapshot(plain, reference)


def start(accumulate, cls=mm.AdamFactored, dtype=torch.bfloat16, **options):
    model = layers(dtype)
    optimizer = cls(model, **{"momentum": False, "master_bits": 20, **options})
    if accumulate:
        optimizer.step_in_backward(accumulate=accumulate)
    return model, optimizer


def load(target, source):
    target[0].load_state_dict(source[0].state_dict())
    target[1].load_state_dict(copy.deepcopy(source[1].state_dict()))


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("switched_on", ["before the load", "after it"])
def test_a_resumed_run_is_the_unbroken_one(cls, switched_on):
    first, second = start(3, cls), start(3 * (switched_on == "before the load"), cls)
    windows(*first, [3, 2])
    load(second, first)
    second[1].step_in_backward(accumulate=3)
    for pair in (first, second):
        windows(*pair, [3], 2)
    assert snapshot(*first) == snapshot(*second)


@pytest.mark.parametrize(
    ("cls", "into_the_mode"), [*product(ADAMS, [True, False]), (mm.Muon, False)]
)
def test_a_checkpoint_moves_between_the_modes_with_steps_of_the_usual_size(cls, into_the_mode):
    """The passes' gradients are noise, as most of a fine-tuning gradient is."""
    generator = torch.Generator().manual_seed(0)

    def run(pair, steps):
        before, parameters = weights(pair[0]), list(pair[0].parameters())
        for _ in range(steps):
            for _ in range(8):
                noise = [torch.randn(p.shape, generator=generator) for p in parameters]
                torch.autograd.backward([p * 1 for p in parameters], noise)
            pair[1].step()
            pair[1].zero_grad()
        return float((weights(pair[0]) - before).norm())

    def build(in_mode):
        return start(8 * in_mode, cls, torch.float32, momentum=not in_mode, weight_decay=0)

    source, switched, native = build(not into_the_mode), build(into_the_mode), build(into_the_mode)
    run(source, 20), run(native, 20)
    load(switched, source)
    run(switched, 10), run(native, 10)
    assert run(switched, 10) == pytest.approx(run(native, 10), rel=0.15)
    steps = [int(pair[1].state[pair[0][0].weight]["step"]) for pair in (switched, native)]
    assert steps[0] == steps[1]


@pytest.mark.parametrize(("saved", "loaded"), [(20, 32), (32, 20), (20, 24), (24, 20)])
def test_a_remainder_converts_to_and_from_twenty_bits(saved, loaded):
    source, target = start(0, master_bits=saved), start(0, master_bits=loaded)
    train(*source, 3)
    load(target, source)
    masters = [
        p[1].export_state_dict(master_weights=True)["master_weights"] for p in (source, target)
    ]
    for key, master in masters[0].items():
        limit = 0 if saved == 20 else 2**-11
        torch.testing.assert_close(masters[1][key], master, rtol=limit, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "limit"), [(20, 2.6), (16, 2.1)])
def test_training_holds_little_more_than_the_weights(bits, limit):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(96))).bfloat16()
    optimizer = mm.AdamFactored(model, momentum=False, master_bits=bits)
    optimizer.step_in_backward(accumulate=2)
    for _ in range(2):
        with PeakMeter("cpu", held=[model, optimizer, optimizer.grad_norm]) as meter:
            for _ in range(2):
                model(torch.ones(1, 256).bfloat16()).sum().backward()
            optimizer.step()
    assert meter.peak_bytes / (96 * 256 * 256) == pytest.approx(limit, abs=0.07)
