"""No option of a group is ignored in silence, and adding a group does not read the model again."""

import pytest
import torch
from torch import nn

import minimoment as mm
from minimoment.torch import registry
from tests.zoo import ADAMS, Zoo, train, weights


def trained(betas, key):
    model = Zoo()
    optimizer = mm.Muon([{"params": model.parameters(), key: betas[0]}], model=model)
    for step, beta in enumerate(betas):
        optimizer.param_groups[0][key] = beta
        train(model, optimizer, 1, step)
    return weights(model)


def test_muon_takes_a_groups_momentum_and_its_warm_up():
    rising = trained([0.5, 0.6, 0.7], "momentum")
    assert torch.equal(rising, trained([0.5, 0.6, 0.7], "muon_beta"))
    assert not torch.equal(rising, trained([0.5] * 3, "momentum"))


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (mm.Muon, {"nesterov": False}, "only nesterov=True"),
        (mm.Muon, {"ns_steps": 3}, "only ns_steps=5"),
        (mm.Muon, {"adjust_lr_fn": None}, "only adjust_lr_fn"),
        (mm.Muon, {"momentum": 1.5}, "below 1"),
        (mm.Muon, {"momentum": 0.5, "muon_beta": 0.6}, "two names"),
        (mm.AdamW, {"momentum": False}, "argument of the optimizer"),
    ],
)
def test_an_option_that_asks_for_another_algorithm_is_refused(cls, options, message, late):
    model = Zoo()
    before = weights(model)

    def step():
        optimizer = cls([{"params": model.parameters(), **({} if late else options)}], model=model)
        optimizer.param_groups[0].update(options)
        train(model, optimizer, 1)

    with pytest.raises(ValueError, match=message):
        step()
    assert torch.equal(weights(model), before)


@pytest.mark.parametrize("cls", ADAMS)
@pytest.mark.parametrize("key", ["momentum", "beta1", "muon_beta", "learning_rate", "nesterov"])
def test_an_option_that_is_not_read_gets_a_warning(cls, key):
    with pytest.warns(UserWarning, match=f"does not read a group's '{key}'"):
        cls([{"params": nn.Linear(2, 2).parameters(), key: 0.5}])


@pytest.mark.filterwarnings("error::UserWarning")
def test_torchs_own_values_and_a_users_notes_pass():
    model = Zoo()
    given = {"nesterov": True, "ns_coefficients": [3.4445, -4.775, 2.0315], "name": "all"}
    optimizer = mm.Muon([{"params": model.parameters(), **given}], model=model)
    train(model, optimizer, 1)
    assert optimizer.param_groups[0]["name"] == "all"


def test_added_groups_read_the_model_only_when_it_has_changed(monkeypatch):
    model, reads, read = (
        nn.Sequential(*(nn.Linear(4, 4) for _ in range(30))),
        [],
        registry.read_catalog,
    )
    monkeypatch.setattr(registry, "read_catalog", lambda x: reads.append(x) or read(x))
    optimizer = mm.AdamFactored(model[0].parameters(), model=model)
    for layer in model[1:29]:
        optimizer.add_param_group({"params": layer.parameters()})
    assert len(reads) == 1
    model[29] = nn.Embedding(4, 4)
    optimizer.add_param_group({"params": model[29].parameters()})
    assert optimizer.describe() == mm.AdamFactored(model.parameters(), model=model).describe()
    assert optimizer._registry.model_order == [*range(59)]
