"""Out to `torch.optim.AdamW`, and in from bitsandbytes."""

import copy
import inspect

import pytest
import torch
from torch import nn

import minimoment as mm
from minimoment.core.errors import InputError
from tests.torch.checkpoints.test_checkpoints import through_a_file
from tests.torch.checkpoints.test_damage import trained
from tests.zoo import CLASSES, as_matrix, distance, master, snapshot, train, weights, with_beta1


def stock_for(optimizer):
    return torch.optim.AdamW([{"params": group["params"]} for group in optimizer.param_groups])


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize(("moments", "limit"), [("fp32", 1e-5), ("bf16", 0.01), ("fp8", 0.1)])
def test_the_export_is_adamws_momentum_and_a_spread_v(cls, moments, limit):
    model, optimizer = trained(cls, torch.float32, 3, moments=moments, **with_beta1(cls, 0.9))
    other, _ = trained(cls, torch.float32, 0)
    theirs = torch.optim.AdamW(other.parameters())
    train(other, theirs, 3)
    before, stock = snapshot(model, optimizer), stock_for(optimizer)
    stock.load_state_dict(through_a_file(optimizer.export_state_dict()))
    assert snapshot(model, optimizer) == before
    assert [group["weight_decay"] for group in stock.param_groups] == [0.01, 0]
    for (name, ours), parameter in zip(model.named_parameters(), other.parameters(), strict=True):
        found, (step, m, v) = stock.state[ours], theirs.state[parameter].values()
        if name == "embed.weight" and cls is not mm.AdamW:
            columns = v.mean(0) / v.mean() if cls is not mm.AdamMini else torch.ones(21)
            v = v.mean(1, keepdim=True) * columns
        if name == "embed.weight" or cls is mm.AdamW:
            assert (found["exp_avg_sq"] - v).norm() <= limit * v.norm()
        assert float(found["exp_avg_sq"].sum()) == pytest.approx(float(v.sum()), rel=limit)
        assert (found["exp_avg"] - m).norm() <= limit * m.norm()
        assert found["step"] == step


def test_torchs_adamw_goes_on_exactly_from_ours():
    model, optimizer = trained(mm.AdamW, torch.float32, moments="fp32", lr=0.02, betas=(0.8, 0.9))
    (other, copied), start = copy.deepcopy((model, optimizer)), weights(model)
    stock = stock_for(copied)
    stock.load_state_dict(optimizer.export_state_dict())
    train(model, optimizer, 2, 2)
    train(other, stock, 2, 2)
    assert distance(weights(other), weights(model), start) < 1e-5


@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, 32), (torch.float16, 24)])
def test_the_master_weights_are_exact(dtype, bits):
    model, optimizer = trained(dtype=dtype, master_bits=bits)
    found = optimizer.export_state_dict(master_weights=True)["master_weights"]
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    assert len(found) == len(list(model.parameters()))
    for number, p in enumerate(parameters):
        assert (as_matrix(found[number]) == master(p, optimizer.state[p])).all()
    assert "master_weights" not in optimizer.export_state_dict()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("moments", ["fp32", "bf16", "fp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchs_adamw_never_trains_on_garbage(cls, moments, dtype, fused):
    model, optimizer = trained(cls, dtype, moments=moments)
    saved, start, stock = (
        through_a_file(optimizer.state_dict()),
        weights(model),
        stock_for(optimizer),
    )
    for group in saved["param_groups"]:
        group["fused"] = fused
    inspect.unwrap(torch.optim.AdamW.load_state_dict)(stock, saved)  # as without register()
    if cls is mm.AdamW and moments != "fp8":
        train(model, stock, 1, 2)
        assert 0 < (weights(model) - start).abs().max() < 3e-3
    else:
        with pytest.raises((KeyError, ValueError)):
            train(model, stock, 1, 2)
        assert torch.equal(weights(model), start)


@pytest.mark.parametrize("options", [{"momentum": False}, {"passes": 3}])
def test_torchs_adamw_takes_neither_passes_nor_a_missing_momentum(options):
    model, optimizer = trained(mm.AdamW, torch.float32, **options)
    stock, start = stock_for(optimizer), weights(model)
    load = inspect.unwrap(torch.optim.AdamW.load_state_dict)  # as without register()
    load(stock, through_a_file(optimizer.state_dict()))
    with pytest.raises(ValueError, match="too many values"):
        train(model, stock, 1, 2)
    assert torch.equal(weights(model), start)


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("momentum", [True, False])
def test_the_export_of_small_steps_is_what_the_ordinary_step_would_go_on_from(cls, momentum):
    model, optimizer = trained(cls, torch.float32, passes=3, moments="fp32", momentum=momentum)
    found = optimizer.export_state_dict()
    train(model, optimizer, 1)
    stock = stock_for(optimizer)
    stock.load_state_dict(found)
    assert all(s["step"] == 2 and s["exp_avg"].any() == momentum for s in stock.state.values())
    train(model, stock, 1)
    ours, theirs = optimizer.export_state_dict()["state"][0], stock.state_dict()["state"][0]
    assert ours["step"] == theirs["step"] == 3
    torch.testing.assert_close(ours["exp_avg_sq"].sum(), theirs["exp_avg_sq"].sum())


def test_under_register_the_refusal_names_the_way_out():
    mm.register()
    for cls, moments in ((mm.AdamFactored, "bf16"), (mm.AdamMini, "fp32"), (mm.AdamW, "fp8")):
        optimizer = trained(cls, moments=moments)[1]
        stock = stock_for(optimizer)
        with pytest.raises(InputError, match="minimoment convert"):
            stock.load_state_dict(optimizer.state_dict())
        assert not stock.state
        stock.load_state_dict(optimizer.export_state_dict())
    optimizer = trained(mm.AdamW)[1]
    stock_for(optimizer).load_state_dict(optimizer.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW8bit", "PagedAdamW8bit", "AdamW32bit"])
def test_the_state_of_bitsandbytes_loads(name):
    bnb = pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    model = nn.Linear(67, 71)
    theirs = getattr(bnb.optim, name)(model.parameters(), lr=0.02, betas=(0.8, 0.9))
    train(model, theirs, 3)
    saved, state, start = (
        through_a_file(theirs.state_dict()),
        theirs.state[model.weight],
        weights(model),
    )
    assert state["state1"].dtype == (torch.uint8 if "8" in name else torch.float32)
    other = copy.deepcopy(model)
    ours = mm.AdamW(other.parameters(), moments="fp32")
    ours.load_state_dict(saved)
    for n, key in enumerate(("exp_avg", "exp_avg_sq"), 1):
        expected = state[f"state{n}"].clone()
        if "8" in name:
            tables = {"absmax": state[f"absmax{n}"], "code": state[f"qmap{n}"]}
            expected = bnb.functional.dequantize_blockwise(expected, blocksize=256, **tables)
        torch.testing.assert_close(ours.state[other.weight][key], expected)
    train(model, theirs, 1, 3)
    train(other, ours, 1, 3)
    assert distance(weights(other), weights(model), start) < 1e-4
    for cls in (mm.AdamMini, mm.AdamFactored):
        shared = cls(other, moments="fp8")
        shared.load_state_dict(saved)
        found = shared.export_state_dict()["state"][0]
        assert found["step"] == 3
        assert float(found["exp_avg_sq"].sum()) == pytest.approx(float(expected.sum()), rel=1e-4)
