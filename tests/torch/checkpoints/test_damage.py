"""States that were changed on their way, and what users keep beside ours."""

import copy
import functools
import json

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_map_only

import minimoment as mm
from minimoment.core.errors import InputError
from tests.torch.checkpoints.test_checkpoints import through_a_file
from tests.torch.test_small_steps import windows
from tests.zoo import CLASSES, Zoo, raw, snapshot, train


def trained(cls=mm.AdamMini, dtype=torch.bfloat16, steps=2, passes=0, **options):
    model = Zoo(dtype)
    optimizer = cls(model, **options)
    if passes:
        handle = optimizer.step_in_backward(accumulate=passes)
        windows(model, optimizer, [passes] * steps)
        handle.remove()
    else:
        train(model, optimizer, steps)
    return model, optimizer


@pytest.mark.parametrize(
    ("dtype", "options", "to", "key"),
    [
        (torch.bfloat16, {}, torch.float32, "remainder"),
        (torch.float16, {"master_bits": 24}, torch.float32, "remainder"),
        (torch.bfloat16, {"master_bits": 24}, torch.bfloat16, "remainder"),
        (torch.bfloat16, {"master_bits": 20}, torch.bfloat16, "remainder"),
        (torch.bfloat16, {"master_bits": 20, "momentum": False}, torch.float32, "remainder"),
        (torch.float32, {"moments": "fp8"}, torch.float32, "exp_avg"),
        (torch.float32, {"moments": "fp8"}, torch.bfloat16, "exp_avg"),
    ],
)
def test_a_cast_that_changes_the_meaning_is_named(dtype, options, to, key):
    model, optimizer = trained(dtype=dtype, **options)
    before = snapshot(model, optimizer)
    cast = tree_map_only(torch.Tensor, lambda t: t.to(to), optimizer.state_dict())
    with pytest.raises(InputError, match=f"{key} of .* has been cast to {str(to)[6:]}"):
        optimizer.load_state_dict(cast)
    assert snapshot(model, optimizer) == before


def test_a_lost_momentum_is_not_taken_for_none():
    _, optimizer = trained()
    saved = optimizer.state_dict()
    del saved["state"][1]["exp_avg"]
    with pytest.raises(InputError, match="has lost its exp_avg"):
        optimizer.load_state_dict(saved)


def test_a_cast_that_loses_nothing_loads():
    model, optimizer = trained(dtype=torch.float32)
    before = snapshot(model, optimizer)
    optimizer.load_state_dict(
        tree_map_only(torch.Tensor, torch.Tensor.float, optimizer.state_dict())
    )
    assert snapshot(model, optimizer) == before


@pytest.mark.parametrize(("old", "new"), [("bf16", "fp8"), ("fp8", "bf16")])
def test_a_format_that_was_set_just_before_the_save_is_no_cast(old, new):
    (_, optimizer), (_, fresh) = trained(moments=old), trained(steps=0, moments=old)
    optimizer.param_groups[0].update(moments=new, master_bits=24)
    fresh.load_state_dict(optimizer.state_dict())
    assert raw(fresh.state_dict()["state"]) == raw(optimizer.state_dict()["state"])


@pytest.mark.parametrize("also_in_groups", [False, True])
def test_numbers_that_became_strings_load(also_in_groups):
    (_, optimizer), (_, fresh) = trained(), trained(steps=0)
    saved = optimizer.state_dict()
    groups = json.loads(json.dumps(saved["param_groups"]), parse_float=float)
    for group in groups if also_in_groups else ():
        group["params"] = [*map(str, group["params"])]
    state = {str(key): values for key, values in saved["state"].items()}
    fresh.load_state_dict({"state": state, "param_groups": groups})
    assert raw(fresh.state_dict()["state"]) == raw(saved["state"])
    with pytest.raises(InputError, match="moments for 'p0', which no saved group has"):
        fresh.load_state_dict({"state": {"p0": state["0"]}, "param_groups": groups})


WAYS = {
    "module": lambda model: mm.AdamW(model, moments="fp32"),
    "model=": lambda model: mm.AdamW(model.parameters(), model=model, moments="fp32"),
    "named": lambda model: mm.AdamW(model.named_parameters(), moments="fp32"),
    "wrapped": lambda model: mm.AdamW(model.named_parameters("net.inner"), moments="fp32"),
}


@pytest.mark.parametrize("loader", WAYS)
@pytest.mark.parametrize("saver", [*WAYS, "torch"])
def test_parameters_in_another_order_are_matched_by_name(saver, loader):
    model, other = (
        nn.ModuleDict({name: nn.Linear(3, 3, bias=False) for name in order})
        for order in ("ab", "ba")
    )
    first = WAYS.get(saver, lambda model: torch.optim.AdamW(model.named_parameters()))(model)
    train(model, first, 2)
    second = WAYS[loader](other)
    second.load_state_dict(first.state_dict())
    for name in "ab":
        moments = first.state[model[name].weight], second.state[other[name].weight]
        assert torch.equal(*(state["exp_avg"] for state in moments))


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("steps", [0, 1], ids=["before the first step", "later"])
def test_what_a_user_keeps_in_the_state_is_carried_along(cls, steps):
    model, optimizer = trained(cls, steps=steps)
    plain = trained(cls, steps=steps)
    own = {"norms": [1.5, "x"], "ema": torch.arange(3), "deep": {"a": [torch.ones(2)]}, "no": None}
    optimizer.state[model.conv.weight].update(own)
    optimizer.state["calls"] = [7]
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    for pair in ((model, optimizer), plain):
        train(*pair, 1, steps)
        pair[1].param_groups[0]["moments"] = "fp8"
        train(*pair, 1, steps + 1)
    assert raw(dict(model.state_dict())) == raw(dict(plain[0].state_dict()))
    other, fresh = trained(cls, steps=0)
    fresh.load_state_dict(optimizer.state_dict())
    found = fresh.state[other.conv.weight]
    assert raw({key: found[key] for key in own}) == raw(own)
    assert found["norms"] is not optimizer.state[model.conv.weight]["norms"]
    assert fresh.state["calls"] == [7]


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield (*path, key)
        if isinstance(item, dict | list):
            yield from places(item, (*path, key))


GONE = object()
HARMS = [GONE, None, "text", -1, float("nan"), [1, 2], {}, torch.ones(3), torch.ones(()).long()]
BARE = {"momentum": False, "master_bits": 20}
#: The options of the optimizer that saves, and of the one that loads.
PAIRS = [
    ({"cls": mm.AdamW, "moments": "fp8"}, {}),
    ({"cls": mm.AdamFactored, "passes": 2, **BARE}, {}),
    ({"cls": mm.AdamW, "passes": 2, **BARE}, BARE),
]


@functools.cache
def pair_and_state(index):
    saver, loader = PAIRS[index]
    saved = trained(steps=1, lr=0.5, seed=3, **saver)[1].state_dict()
    return trained(mm.AdamFactored, **loader), saved


@pytest.mark.parametrize("index", range(len(PAIRS)))
@settings(max_examples=70, phases=[Phase.generate])
@given(st.data())
def test_after_any_refusal_the_optimizer_is_what_it_was(index, data):
    (model, optimizer), saved = copy.deepcopy(pair_and_state(index))
    *path, last = data.draw(st.sampled_from(list(places(saved))))
    harm, owner, before = data.draw(st.sampled_from(HARMS)), saved, snapshot(model, optimizer)
    for key in path:
        owner = owner[key]
    if harm is GONE:
        del owner[last]
    else:
        owner[last] = harm
    try:
        optimizer.load_state_dict(saved)
    except InputError:
        assert snapshot(model, optimizer) == before
    else:
        train(model, optimizer, 1)
        assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_failure_halfway_through_a_load_changes_nothing(monkeypatch):
    model, optimizer = trained()
    saved, before, empty = (
        trained(steps=1, lr=0.5)[1].state_dict(),
        snapshot(model, optimizer),
        torch.empty,
    )

    def scarce(shape, **options):
        if shape == model.up.weight.shape:
            raise torch.OutOfMemoryError
        return empty(shape, **options)

    monkeypatch.setattr(torch, "empty", scarce)
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.load_state_dict(saved)
    assert snapshot(model, optimizer) == before
