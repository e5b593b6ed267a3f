import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import set_state_dict

import minimoment as mm
from minimoment.torch.checkpoints import LATEST_VERSION
from tests.released import (
    FOLDER,
    with_a_predicted_clip,
    with_a_rise,
    with_objects,
    with_small_steps,
    with_torch,
)
from tests.zoo import (
    CLASSES,
    SOME_FORMATS,
    Zoo,
    distance,
    raw,
    set_gradients,
    snapshot,
    train,
    weights,
    with_beta1,
)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize(("dtype", "moments", "bits"), SOME_FORMATS)
def test_a_resumed_run_is_bit_identical(cls, dtype, moments, bits, backend):
    options = {"moments": moments, "master_bits": bits, "backend": backend}
    model = Zoo(dtype)
    optimizer = cls(model, lr=1e-2, seed=5, **options)
    train(model, optimizer, 2)
    optimizer.param_groups[0]["betas"] = (0.9, 0.5)
    resumed = copy.deepcopy(model)
    fresh, saved = cls(resumed, **options), through_a_file(optimizer.state_dict())
    before = raw(saved)
    fresh.load_state_dict(saved)
    assert snapshot(resumed, fresh) == snapshot(model, optimizer)
    train(model, optimizer, 2, 2)
    train(resumed, fresh, 2, 2)
    assert snapshot(resumed, fresh) == snapshot(model, optimizer)
    assert raw(saved) == before
    version = {mm.AdamW: 1 + (moments == "fp8"), mm.AdamMini: 1}.get(cls, 3)
    assert saved["param_groups"][0]["minimoment_version"] == version


@pytest.mark.parametrize("cls", [mm.AdamFactored, mm.Muon])
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_keeps_a_rise_and_the_skipped_steps(cls, flatten, tmp_path):
    """It is read by the keys and shapes of an optimizer that has seen neither."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict

    def steps(model, optimizer, scales):
        for scale in scales:
            set_gradients(model.parameters(), 0, scale)
            optimizer.step()

    options = {"options": state_dict.StateDictOptions(flatten_optimizer_state_dict=flatten)}
    optimizer = cls(model := Zoo())
    steps(model, optimizer, [1e-6, torch.nan, 1, 1])
    saved = state_dict.get_optimizer_state_dict(model, optimizer, **options)
    checkpoint.save(saved, checkpoint_id=tmp_path)
    fresh = cls(resumed := copy.deepcopy(model))
    resumed.zero_grad()
    loaded = state_dict.get_optimizer_state_dict(resumed, fresh, **options)
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    state_dict.set_optimizer_state_dict(resumed, fresh, loaded, **options)
    for pair in ((model, optimizer), (resumed, fresh)):
        steps(*pair, [1, torch.nan])
    assert snapshot(resumed, fresh) == snapshot(model, optimizer)
    assert fresh.skipped_steps == 2


def test_fp8_momentum_survives_a_change_of_beta2():
    found = []
    for moments in ("fp32", "fp8"):
        model = Zoo()
        optimizer = mm.AdamMini(model, moments=moments)
        train(model, optimizer, 5)
        optimizer.param_groups[0]["betas"] = (0.9, 0.5)
        train(model, optimizer, 5, 5)
        found.append(weights(model))
    assert distance(*found, weights(Zoo())) < 0.05


def reversed_names(model):
    return list(model.named_parameters())[::-1]


def two_groups(model):
    decayed = [p for name, p in model.named_parameters() if "norm" not in name and p.requires_grad]
    return [{"params": decayed}, {"params": model.norm.parameters(), "weight_decay": 0}]


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("given", [reversed_names, two_groups, nn.Module.parameters])
def test_torchs_state_becomes_what_ours_would_have_been(cls, given):
    model, steady = Zoo(), Zoo()
    for each in (model, steady):
        each.embed.requires_grad_(False)
    options = {"lr": 3e-3, "betas": (0.8, 0.9), "weight_decay": 0}
    theirs, reference = (
        torch.optim.AdamW(given(model), **options),
        cls(steady, moments="fp32", **options, **with_beta1(cls, 0.8)),
    )
    for pair in ((model, theirs), (steady, reference)):
        pair[0].parameters = lambda own=pair[0]: [
            p for p in nn.Module.parameters(own) if p.requires_grad
        ]
        train(*pair, 4)
    del model.parameters
    ours = cls(model, moments="fp32")
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    expected = reference.state_dict()["state"]
    for state in expected.values():
        state["blocks"] &= 0xFFFFFFFF  # torch does not keep the last gradients' sizes
    torch.testing.assert_close(ours.state_dict()["state"], expected)
    assert [(g["lr"], g["betas"]) for g in ours.param_groups] == [(3e-3, (0.8, 0.9))] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_torchs_16_bit_state_loads_and_our_norms_stay_undecayed(dtype):
    model = Zoo(dtype)
    theirs = torch.optim.AdamW(model.parameters(), weight_decay=0.3)
    train(model, theirs, 2)
    ours = mm.AdamW(model, moments="fp32")
    ours.load_state_dict(theirs.state_dict())
    for key in ("exp_avg", "exp_avg_sq"):
        parameter = model.conv.weight
        assert torch.equal(ours.state[parameter][key], theirs.state[parameter][key].float())
    assert [group["weight_decay"] for group in ours.param_groups] == [0.3, 0]


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize(
    ("old", "new"),
    [(("fp32", 32), ("fp8", 24)), (("fp8", 24), ("fp32", 32)), (("fp8", 32), ("bf16", 24))],
)
def test_a_run_goes_on_in_another_format(cls, old, new):
    model = Zoo(torch.bfloat16)
    optimizer = cls(model, lr=1e-2, moments=old[0], master_bits=old[1])
    train(model, optimizer, 4)
    switched, start = copy.deepcopy(model), weights(model)
    fresh = cls(switched, moments=new[0], master_bits=new[1])
    fresh.load_state_dict(optimizer.state_dict())
    fractions = [
        each.state[m.embed.weight]["remainder"] / 2 ** (bits - 16)
        for each, m, bits in ((optimizer, model, old[1]), (fresh, switched, new[1]))
    ]
    assert (fractions[0] - fractions[1]).abs().max() <= 1 / 256
    train(model, optimizer, 4, 4)
    train(switched, fresh, 4, 4)
    assert fresh.param_groups[0]["moments"] == new[0]
    assert distance(weights(switched), weights(model), start) < 0.06


def saved_by(build, change=None):
    model = Zoo()
    if change:
        change(model)
    optimizer = build(model)
    train(model, optimizer, 1)
    return optimizer.state_dict()


def widen(model):
    model.up = nn.ConvTranspose1d(6, 5, 5, bias=False)


def newer():
    saved = saved_by(mm.AdamMini)
    saved["param_groups"][1]["minimoment_version"] = LATEST_VERSION + 1
    return saved


def in_halves(model):
    parameters = list(model.parameters())
    return torch.optim.AdamW([{"params": parameters[:4]}, {"params": parameters[4:]}])


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda: saved_by(mm.AdamMini, widen), r"exp_avg of up.weight has the shape \(6, 5, 5\)"),
        (lambda: saved_by(mm.AdamMini, lambda m: delattr(m, "up")), "nothing of up.weight"),
        (lambda: saved_by(mm.AdamMini, lambda m: m.add_module("x", nn.Linear(1, 1))), "x.weight"),
        (lambda: saved_by(mm.AdamFactored), "v of embed.weight is shared over other blocks"),
        (lambda: saved_by(lambda m: mm.AdamMini(m, blocks={"up*": "tensor"})), "up.weight"),
        (lambda: saved_by(in_halves), r"saved groups have \[4, 4\]"),
        (lambda: saved_by(lambda m: torch.optim.AdamW(m.parameters(), amsgrad=True)), "amsgrad"),
        pytest.param(
            lambda: saved_by(lambda m: torch.optim.Adam(m.parameters(), weight_decay=1)),
            "L2",
            marks=pytest.mark.skipif(torch.__version__ < "2.7", reason="its state does not say"),
        ),
        (lambda: saved_by(lambda m: torch.optim.SGD(m.parameters(), momentum=0.9)), "no betas"),
        (lambda: saved_by(lambda m: torch.optim.Adamax(m.parameters())), "state of gain has"),
        (newer, "Upgrade minimoment"),
        (lambda: Zoo().state_dict(), "'state' and 'param_groups'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_by_name(saved, message):
    model = Zoo()
    optimizer = mm.AdamMini(model, lr=0.5)
    train(model, optimizer, 2)
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved())
    assert snapshot(model, optimizer) == before


def test_an_empty_state_resets_and_hooks_see_the_saved_form():
    model, seen = Zoo(torch.bfloat16), []
    optimizer = mm.AdamMini(model)
    empty = optimizer.state_dict()
    train(model, optimizer, 1)
    optimizer.register_state_dict_post_hook(
        lambda _, s: seen.append(s["state"][0]["remainder"].dtype)
    )
    optimizer.register_load_state_dict_pre_hook(lambda *_: empty)
    optimizer.register_load_state_dict_post_hook(lambda own: seen.append(len(own.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [torch.bfloat16, 0]


def test_a_loaded_scheduler_goes_on():
    model = Zoo()
    theirs = torch.optim.AdamW(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(theirs, 0.5)
    train(model, theirs, 1)
    schedule.step()
    ours = mm.AdamMini(model)
    ours.load_state_dict(theirs.state_dict())
    torch.optim.lr_scheduler.ExponentialLR(ours, 0.5, last_epoch=1)
    assert ours.param_groups[1]["initial_lr"] == 0.1
    assert ours.param_groups[1]["lr"] in (0.05, 0.025)


def test_what_a_release_saved_resumes():
    runs = torch.load(FOLDER / "torch-1.pt", weights_only=True)
    assert len(runs) == 15
    for key, run in runs.items():
        model, optimizer = with_torch.build(*key)
        model.load_state_dict(run["weights"])
        optimizer.load_state_dict(run["state"])
        saved = optimizer.state_dict()
        for group in saved["param_groups"] if key[::2] == ("AdamW", "fp8") else ():
            assert (group["minimoment_version"], len(group["betas"])) == (2, 3)
            group.update(minimoment_version=1, betas=group["betas"][:2])
        assert raw(saved) == raw(run["state"])
        with_objects.assert_goes_on(model, optimizer, run)


@pytest.mark.parametrize("key", with_small_steps.RUNS)
def test_a_file_of_version_2_resumes(key):
    run = torch.load(FOLDER / "torch-2.pt", weights_only=True)[key]
    model, optimizer = with_small_steps.build(*key)
    model.load_state_dict(run["weights"])
    optimizer.load_state_dict(run["state"])
    assert raw(optimizer.state_dict()) == raw(run["state"])
    assert {group["minimoment_version"] for group in run["state"]["param_groups"]} == {2}
    with_small_steps.one_pass(model, run["gradients"])
    torch.testing.assert_close(model.state_dict(), run["next"])


def test_a_file_of_version_3_resumes_in_the_middle_of_a_rise():
    run, (model, optimizer) = torch.load(FOLDER / "torch-3.pt"), with_a_rise.build_torch()
    model.load_state_dict(run["weights"])
    optimizer.load_state_dict(run["state"])
    assert raw(optimizer.state_dict()) == raw(run["state"])
    assert optimizer.skipped_steps == 1
    with_objects.assert_goes_on(model, optimizer, run)


def test_a_file_of_version_4_resumes_with_its_predicted_clip():
    run, (model, optimizer) = torch.load(FOLDER / "torch-4.pt"), with_a_predicted_clip.build()
    model.load_state_dict(run["weights"])
    optimizer.load_state_dict(run["state"])
    assert raw(optimizer.state_dict()) == raw(run["state"])
    assert run["state"]["param_groups"][0]["minimoment_version"][0] == 4
    with_a_predicted_clip.one_step(model, optimizer, run["batch"])
    torch.testing.assert_close(model.state_dict(), run["next"])


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("moments", ["fp32", "fp8"])
def test_a_load_drops_a_momentum_or_starts_one_at_zero_and_keeps_the_rest(cls, moments):
    model = Zoo(torch.bfloat16)
    first, second, third = (cls(model, moments=moments, momentum=m) for m in (True, False, True))
    train(model, first, 2)
    second.load_state_dict(first.state_dict())
    third.load_state_dict(second.state_dict())
    before, dropped, started = (o.state_dict()["state"] for o in (first, second, third))
    for key in before:
        assert before[key].pop("exp_avg").any()
        assert not started[key].pop("exp_avg").any()
    assert raw(before) == raw(dropped) == raw(started)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_start_up_step_of_a_distributed_checkpoint_ends_no_window():
    model, optimizer = with_small_steps.build("AdamMini", "float32", False, 1)
    with_objects.distributed({"": (model, optimizer)})
    for _ in range(2):
        model(torch.ones(4)).sum().backward()
    assert [int(state["step"]) for state in optimizer.state.values()] == [2, 2, 2]


def test_small_steps_refuse_parameters_that_were_swapped_in():
    model, optimizer = with_small_steps.build("AdamMini", "float32", False, 3)
    swapped = optimizer.param_groups[0]["params"][0] = nn.Parameter(
        model[0].weight.detach().clone()
    )
    swapped.sum().backward()
    with pytest.raises(ValueError, match="after whatever wraps, moves or shards"):
        optimizer.step()


def pickled_by_the_release():
    return torch.load(FOLDER / "pickled-0.1.0.pt", weights_only=False)


@pytest.mark.parametrize("name", ["AdamW", "AdamMini", "AdamFactored", "Adam_mini"])
def test_an_optimizer_that_a_release_pickled_goes_on(name):
    run = pickled_by_the_release()[name]
    model, optimizer = run["pair"]
    assert type(optimizer).__name__ == name
    optimizer.load_state_dict(optimizer.state_dict())
    assert len(optimizer.describe()) == len(list(model.parameters()))
    with_objects.assert_goes_on(model, optimizer, run)
    with_objects.assert_goes_on(*pickled_by_the_release()[name]["pair"], run)


def load_distributed(pairs, folder):
    states = with_objects.distributed(pairs)
    dcp.load(states, checkpoint_id=folder)
    for name, state in states.items():
        both = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(*pairs[name], **both)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("steps", [0, 1], ids=["fresh", "rolled back"])
def test_a_distributed_checkpoint_of_a_release_resumes_and_is_saved_again(steps, tmp_path):
    folder = FOLDER / "dcp-0.1.0"
    for _ in range(2):
        pairs = {key[0]: with_torch.build(*key) for key in with_objects.RUNS}
        for pair in pairs.values():
            train(*pair, steps)
        load_distributed(pairs, folder)
        folder = tmp_path / folder.name / "again"
        dcp.save(with_objects.distributed(pairs), checkpoint_id=folder)
        for name, pair in pairs.items():
            with_objects.assert_goes_on(*pair, pickled_by_the_release()[name])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "key", [("AdamW", "bfloat16", "bf16", 24), ("AdamMini", "bfloat16", "fp8", 32)]
)
def test_a_distributed_checkpoint_is_not_cast_into_another_format(key):
    with pytest.raises(ValueError, match=r"exp_avg of 0\.weight has been cast"):
        load_distributed({key[0]: with_torch.build(*key)}, FOLDER / "dcp-0.1.0")
