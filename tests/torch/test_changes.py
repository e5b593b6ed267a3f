"""A step keeps its kernels while nothing moves, and notices whatever does."""

import copy
import weakref

import pytest
import torch
from torch import nn

import minimoment as mm
from minimoment.step.state import TENSOR_KEYS
from tests.zoo import Zoo, raw, set_gradients, train


def new_data(x, how=torch.clone):
    """Returns the old memory, which is kept: a stale address must show, and not crash."""
    old, x.data = x.data, how(x.data)
    return old


def transposed(x):
    return x.mT.contiguous().mT


def move_storage(x):
    """As FSDP and offloading do. The tensor and its storage stay the same objects."""
    values, size = x.detach().clone(), x.untyped_storage().nbytes()
    x.untyped_storage().resize_(2 * size)
    x.detach().copy_(values)


def move_to_the_other_group(optimizer, weight):
    first, second = optimizer.param_groups
    second["params"].append(first["params"].pop(0))


def put_back_in_another_order(optimizer, weight):
    optimizer.state[weight] = {k: copy.deepcopy(v) for k, v in optimizer.state.pop(weight).items()}


def load_doubled(optimizer, weight):
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["exp_avg"] *= 2
    optimizer.load_state_dict(saved)


def swap_states(optimizer, weight):
    own, other = optimizer.state[weight], [*optimizer.state.values()][1]
    own["step"], other["step"] = other["step"].add_(5), own["step"]


#: Each gets the optimizer and its first weight, a square one whose next gradient is in place.
CHANGES = {
    "weight.data": lambda _, w: new_data(w),
    "weight.data, of other strides at the same address": lambda _, w: new_data(w, torch.t),
    "weight.data, of another dtype at the same address": lambda _, w: (
        new_data(w, lambda x: x.view(torch.float16)),
        new_data(w.grad, torch.Tensor.half),
    ),
    "weight's storage": lambda _, w: move_storage(w),
    "no gradient": lambda _, w: setattr(w, "grad", None),
    "gradient.data, of another dtype": lambda _, w: new_data(w.grad, torch.Tensor.float),
    "gradient.data, strided": lambda _, w: new_data(w.grad, transposed),
    "gradient, negated": lambda _, w: setattr(w, "grad", torch._neg_view(w.grad)),
    "state, loaded": load_doubled,
    "state, cleared": lambda o, _: o.state.clear(),
    "state, another dict": lambda o, _: (
        setattr(o, "state", copy.copy(o.state)) or o.state.popitem()
    ),
    "one state, emptied": lambda o, w: o.state[w].clear(),
    "one state, put back": put_back_in_another_order,
    "step counts, swapped": swap_states,
    "group's rate": lambda o, _: o.param_groups[0].update(lr=0.5),
    "group's format": lambda o, _: o.param_groups[0].update(moments="fp32"),
    "group's seed": lambda o, _: o.param_groups[0].update(seed=7),
    "group, shortened in place": lambda o, _: o.param_groups[0]["params"].pop(),
    "group, reversed in place": lambda o, _: o.param_groups[0]["params"].reverse(),
    "groups, reversed": lambda o, _: o.param_groups.reverse(),
    "group, dropped": lambda o, _: o.param_groups.pop(),
    "another group": move_to_the_other_group,
}
for key in TENSOR_KEYS:
    CHANGES[f"{key}.data"] = lambda o, w, key=key: new_data(o.state[w][key])
    CHANGES[f"{key}'s storage"] = lambda o, w, key=key: move_storage(o.state[w][key])
    CHANGES[key] = lambda o, w, key=key: o.state[w].update({key: o.state[w][key].clone()})


def build(cls):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3)).bfloat16()
    return model, cls(model, lr=0.1)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_is_noticed(name):
    """The second optimizer remembers nothing from one step to the next."""
    found = []
    for forgets in (False, True):
        model, optimizer = build(mm.AdamW if "exp_avg_sq" in name else mm.AdamFactored)
        train(model, optimizer, 2)
        set_gradients(model.parameters(), 2)
        _kept = (
            [dict(x) for x in optimizer.state.values()],
            CHANGES[name](optimizer, model[0].weight),
        )
        if forgets:
            optimizer._init_unsaved_parts()
        optimizer.step()
        found.append(raw([[p, optimizer.state.get(p)] for p in model.parameters()]))
    assert found[0] == found[1]


def test_new_gradients_rates_and_keys_of_the_users_build_nothing(monkeypatch):
    model = Zoo()
    train(model, optimizer := mm.AdamMini(model), 1)
    monkeypatch.setattr(optimizer._kernels, "build", None)
    for step, missing in enumerate(model.parameters()):
        set_gradients(model.parameters(), step)
        missing.grad, optimizer.state[missing]["average"] = None, missing.detach().clone()
        optimizer.param_groups[0]["lr"] /= 2
        optimizer.step()
    assert {int(state["step"]) for state in optimizer.state.values()} == {step + 1}


def test_state_and_gradients_that_are_let_go_are_freed():
    model, optimizer = build(mm.AdamW)
    train(model, optimizer, 2)
    weight = model[0].weight
    references = [*map(weakref.ref, (weight.grad, optimizer.state[weight]["exp_avg"]))]
    optimizer.zero_grad(), optimizer.state.clear()
    assert [each() for each in references] == [None, None]
