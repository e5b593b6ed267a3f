"""The `torch.optim` contract, on every optimizer and back end."""

import copy
import pickle

import pytest
import torch
from torch import nn

import minimoment as mm
from tests.logs import said
from tests.zoo import CLASSES, DTYPES, Zoo, distance, raw, set_gradients, snapshot, train, weights


@pytest.fixture(params=CLASSES)
def build(request, backend):
    return lambda *args, **options: request.param(*args, backend=backend, **options)


def test_groups_and_one_cycle_match_torch(backend):
    found = []
    for cls, options in (
        (torch.optim.AdamW, {}),
        (mm.AdamW, {"moments": "fp32", "backend": backend}),
    ):
        model = Zoo()
        first, *rest = model.parameters()
        groups = [{"params": rest[:3], "eps": 0.1}, {"params": rest[3:], "weight_decay": 0.5}]
        optimizer = cls(groups, **options)
        optimizer.add_param_group({"params": first, "betas": (0.0, 0.0)})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-2, 2e-2, 3e-2], 8)
        for step in range(7):
            train(model, optimizer, 1, step)
            schedule.step()
        found.append(weights(model))
    assert distance(*found, weights(Zoo())) < 1e-5


def test_a_tensor_rate_is_read_at_every_step(build):
    found = []
    for lr in (2**-7, torch.tensor(2**-7)):
        model = Zoo()
        optimizer = build(model, lr=lr, weight_decay=0.25)
        for step in range(3):
            train(model, optimizer, 1, step)
            lr *= 0.5
            for group in optimizer.param_groups if isinstance(lr, float) else ():
                group["lr"] = lr
        found.append(weights(model))
    assert distance(*found, weights(Zoo())) < 1e-5


def test_a_closure_and_hooks_run_once(build):
    model, calls = nn.Linear(3, 2), []
    optimizer = build(model)
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append(torch.is_grad_enabled())
        model(torch.ones(3)).sum().backward()
        return 7

    before = weights(model)
    with torch.no_grad():
        assert optimizer.step(closure) == 7
    assert calls == ["before", True, "after"]
    assert (weights(model) < before).all()


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_grad_scaler_unscales_and_a_skipped_step_changes_nothing(build, dtype, max_grad_norm):
    plain, scaled = Zoo(dtype), Zoo(dtype)
    reference, optimizer = (build(m, max_grad_norm=max_grad_norm) for m in (plain, scaled))
    scaler = torch.amp.GradScaler(plain.gain.device.type, init_scale=64.0)
    scaler.scale(torch.ones(()))
    for step, overflows in enumerate([True, False, True, False]):
        set_gradients(plain.parameters(), step)
        for source, target in zip(plain.parameters(), scaled.parameters(), strict=True):
            target.grad = source.grad * scaler.get_scale()
        if overflows:
            scaled.conv.weight.grad[0] = float("inf")
        else:
            reference.step()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(weights(plain), weights(scaled))
    assert snapshot(plain, reference) == snapshot(scaled, optimizer)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 1e30])
def test_a_norm_that_is_not_finite_skips_the_step(build, bad):
    model = Zoo()
    optimizer = build(model, max_grad_norm=1.0, moments="fp8")
    train(model, optimizer, 1)
    before = snapshot(model, optimizer)
    model.norm.bias.grad[3] = bad
    optimizer.step()
    assert not optimizer.grad_norm.isfinite()
    assert snapshot(model, optimizer) == before


@pytest.mark.parametrize("momentum", [True, False])
def test_a_gradient_that_is_not_finite_steps_as_zero_and_is_counted(momentum, build, caplog):
    found = []
    for bad in (0.0, float("nan")):
        model = Zoo(torch.bfloat16)
        optimizer = build(model, moments="fp8", master_bits=16, momentum=momentum)
        train(model, optimizer, 1)
        model.embed.weight.grad.fill_(bad)
        optimizer.step()
        found.append(snapshot(model, optimizer))
    assert found[0] == found[1]
    assert optimizer.skipped_steps == 1
    assert ["'embed.weight' was not finite" in line for line in said(caplog)] == [True]


def test_missing_gradients_frozen_and_empty_tensors(build):
    model, steady = Zoo(), Zoo()
    model.empty, model.hollow = nn.Parameter(torch.ones(0, 8)), nn.Parameter(torch.ones(8, 0))
    model.up.requires_grad_(False)
    optimizer, reference = build(model.parameters(), model=model), build(steady, moments="fp32")
    optimizer.param_groups[0]["moments"] = "fp32"
    optimizer.step()
    assert not optimizer.state
    for step in range(4):
        set_gradients([model.embed.weight, model.empty, model.hollow], step)
        model.conv.weight.grad = None
        if step % 2:
            for each in (model, steady):
                set_gradients([each.conv.weight], step)
            reference.step()
        optimizer.step()
    assert torch.equal(model.conv.weight, steady.conv.weight)
    assert torch.equal(model.up.weight, steady.up.weight)
    assert [int(state["step"]) for state in optimizer.state.values()] == [4, 4, 4, 2]


def strided(tensor):
    """The same values with reversed dimensions and gaps in memory."""
    order = list(range(tensor.dim()))[::-1]
    wide = tensor.new_zeros([*tensor.shape[::-1], 2])[..., 1].permute(order)
    return wide.copy_(tensor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("which", ["weights", "gradients", "both"])
def test_memory_layout_changes_no_bit(build, dtype, which):
    plain, odd = Zoo(dtype), Zoo(dtype)
    for parameter in odd.parameters() if which != "gradients" else ():
        parameter.data = strided(parameter.data)
    reference, optimizer = (build(m, moments="fp8", master_bits=24) for m in (plain, odd))
    for step in range(3):
        set_gradients(plain.parameters(), step)
        plain.embed.weight.grad = plain.embed.weight.grad[:1].repeat(19, 1)
        for source, target in zip(plain.parameters(), odd.parameters(), strict=True):
            target.grad = source.grad if which == "weights" or step == 1 else strided(source.grad)
        odd.embed.weight.grad = plain.embed.weight.grad[:1].expand(19, 21)
        reference.step()
        optimizer.step()
    assert snapshot(plain, reference) == snapshot(odd, optimizer)


def test_dtypes_and_formats_mix_in_one_optimizer(build):
    def run(dtypes, formats):
        parameters = list(Zoo().parameters())[1:4]
        for parameter, dtype in zip(parameters, dtypes, strict=True):
            parameter.data = parameter.data.to(dtype)
        pairs = enumerate(zip(parameters, formats, strict=True))
        optimizer = build([{"params": [(f"w{i}", p)], "moments": m} for i, (p, m) in pairs])
        for step in range(3):
            set_gradients(parameters, step)
            optimizer.step()
        return parameters

    formats = ["fp8", "fp32", "bf16"]
    for index, parameter in enumerate(run(DTYPES, formats)):
        assert torch.equal(parameter, run([DTYPES[index]] * 3, [formats[index]] * 3)[index])


@pytest.mark.filterwarnings("error")
def test_a_tied_weight_has_one_state_and_one_update(build):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
    model[1].weight = model[0].weight
    optimizer, before = build(model, weight_decay=0), weights(model)
    model[0].weight.grad = torch.ones(5, 4)
    optimizer.step()
    assert len(optimizer.state) == 1
    assert weights(model) == pytest.approx(before - 1e-3, abs=1e-6)


def test_two_parameters_over_one_memory_both_step(build):
    memory = torch.zeros(8, 8)
    pair = [nn.Parameter(memory) for _ in range(2)]
    for parameter in pair:
        parameter.grad = torch.ones(8, 8)
    alone = nn.Parameter(torch.zeros(8, 8))
    alone.grad = torch.ones(8, 8)
    build([("a", alone)]).step()
    build(zip("ab", pair, strict=True)).step()
    assert alone.lt(0).all()
    assert memory.cpu() == pytest.approx(2 * alone.detach().cpu(), rel=1e-4)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_goes_on_as_the_original_does(build, clone, steps):
    model = Zoo(torch.bfloat16)
    optimizer = build(model, moments="fp8", max_grad_norm=1.0, seed=3)
    train(model, optimizer, steps)
    twin = clone((model, optimizer))
    for pair in (twin, (model, optimizer)):
        train(*pair, 2, steps)
    assert snapshot(*twin) == snapshot(model, optimizer)


def test_moved_storage_and_state_are_followed(build):
    model, steady = Zoo(), Zoo()
    optimizer, reference = build(model), build(steady)
    for step in range(3):
        train(model, optimizer, 1, step)
        train(steady, reference, 1, step)
        for parameter, state in optimizer.state.items():
            if step:
                parameter.data = parameter.data.clone()
            else:
                state["exp_avg"].data = state["exp_avg"].clone()
                state["step"] = state["step"].clone()
    assert snapshot(model, optimizer) == snapshot(steady, reference)


def test_a_new_dtype_or_format_converts_the_state(build):
    model, steady = Zoo(torch.bfloat16).float(), Zoo(torch.bfloat16).float()
    optimizer, reference = build(model, lr=1e-2), build(steady, lr=1e-2)
    train(steady, reference, 6)
    train(model, optimizer, 3)
    model.bfloat16()
    optimizer.param_groups[0]["moments"] = "fp8"
    train(model, optimizer, 3, 3)
    state = optimizer.state[model.embed.weight]
    assert (state["exp_avg"].dtype, state["remainder"].dtype) == (torch.uint8, torch.int16)
    assert distance(weights(model), weights(steady), weights(Zoo())) < 0.03


def test_autograd_learns_of_the_update(build):
    model = nn.Linear(3, 3)
    loss = model(torch.ones(1, 3, requires_grad=True)).sum()
    train(model, build(model), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_module_leaves_biases_and_norms_undecayed_and_parameters_do_not(build):
    for given_module in (True, False):
        model = Zoo()
        before = raw(dict(model.named_parameters()))
        optimizer = build(model) if given_module else build(model.parameters(), model=model)
        set_gradients(model.parameters(), 0, scale=0)
        optimizer.step()
        same = [name for name, p in model.named_parameters() if raw(p) == before[name]]
        assert same == (["norm.weight", "norm.bias"] if given_module else [])


def test_a_compiled_model_and_step_train_as_eager_ones():
    found = []
    for wrap in (lambda x: x, lambda x: torch.compile(x, backend="aot_eager")):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2)))
        optimizer = mm.AdamMini(model)
        step = wrap(lambda optimizer=optimizer: optimizer.step())
        for _ in range(3):
            model(torch.randn(5, 4)).square().sum().backward()
            step()
            optimizer.zero_grad()
        found.append((weights(model), optimizer.describe()))
    torch.testing.assert_close(found[0][0], found[1][0], rtol=0, atol=1e-6)
    assert found[0][1] == found[1][1]


def test_a_later_group_gets_its_roles_from_the_model():
    model = Zoo()
    model.attention.requires_grad_(False)
    optimizer = mm.AdamMini(model)
    optimizer.add_param_group({"params": model.attention.requires_grad_().parameters()})
    assert optimizer.param_groups[2]["param_names"][0] == "attention.in_proj_weight"
    assert optimizer.describe()[-2].blocks == 3 + 3 + 21
