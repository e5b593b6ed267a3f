"""Bad input gets an error that names it, before anything has changed."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import minimoment as mm
from minimoment.step.recipes import parse_recipe
from tests.zoo import Zoo, set_gradients, weights


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must be"),
        ({"lr": "1e-3"}, "lr must be one number"),
        ({"lr": torch.ones(2)}, "lr must be one number"),
        ({"eps": float("nan")}, "eps must be"),
        ({"betas": (0.9, 1.0)}, "below 1"),
        ({"betas": 0.9}, "pair"),
        ({"moments": "fp16"}, "fp32, bf16, fp8"),
        ({"master_bits": 8}, "32, 24, 20, 16"),
        ({"momentum": 0.9}, "True or False"),
        ({"max_grad_norm": 0}, "None turns clipping off"),
        ({"backend": "numb"}, "Did you mean numba"),
        ({"seed": 0.5}, "whole number"),
        ({"blocks": {"*.weight": "row"}}, "neuron"),
        ({"blocks": {"*.v_proj": "tensor"}}, "matches no parameter"),
        ({"blocks": {"conv.*": "head"}}, "conv.weight"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        mm.AdamMini(Zoo(), **options)


@pytest.mark.parametrize("extra", [{"amsgrad": True}, {"max_grad_norm": 1}, {"moments": "int8"}])
def test_a_bad_group_is_not_added(extra):
    optimizer = mm.AdamW(Zoo())
    with pytest.raises(ValueError, match=next(iter(extra))):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))], **extra})
    assert len(optimizer.param_groups) == 2


def test_float64_is_refused_by_name_unless_frozen():
    model = Zoo()
    model.conv.double()
    with pytest.raises(ValueError, match=r"conv\.weight is float64"):
        mm.AdamW(model)
    model.conv.requires_grad_(False)
    assert len(mm.AdamW(model.parameters()).describe()) == 8


def flatten(model, optimizer):
    flat = nn.Parameter(torch.zeros(10))
    flat.grad = torch.zeros(10)
    optimizer.param_groups[1]["params"] = [flat]


def resize(model, optimizer):
    model.up.weight.data = torch.zeros(120)
    model.up.weight.grad = torch.zeros(120)


def sparsify(model, optimizer):
    model.up.weight.grad = model.up.weight.grad.to_sparse()


def overlap(model, optimizer):
    model.up.weight.data = torch.zeros(5).expand(6, 4, 5)


@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (flatten, "replaced the parameters norm.weight"),
        (resize, r"up.weight had the shape \(6, 4, 5\)"),
        (sparsify, "up.weight has a sparse gradient"),
        (overlap, "up.weight overlap"),
        (lambda model, _: model.up.double(), "up.weight is float64"),
    ],
)
def test_a_step_that_cannot_be_taken_changes_nothing(spoil, message, stepped):
    model = Zoo()
    optimizer = mm.AdamMini(model)
    set_gradients(model.parameters(), 0)
    if stepped:
        optimizer.step()
    spoil(model, optimizer)
    before = weights(model)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert torch.equal(weights(model), before)


def test_a_model_on_the_meta_device_is_described_but_not_stepped():
    model = nn.Linear(3, 2, device="meta")
    optimizer = mm.AdamMini(model)
    assert optimizer.describe().state_bytes == (6 * 2 + 2 * 4 + 20) + (2 * 2 + 2 * 4 + 20)
    model(torch.ones(3, device="meta")).sum().backward()
    with pytest.raises(ValueError, match="weight is a Parameter on meta"):
        optimizer.step()


def test_adam_mini_says_when_it_cannot_see_the_model():
    with pytest.warns(UserWarning, match="without their model") as caught:
        mm.AdamMini(Zoo().parameters())
    assert len(caught) == 1


def test_recipes():
    recipe = parse_recipe("adam_mini", " moments=fp8, master_bits=24,")
    assert (recipe.class_name, recipe.options) == (
        "AdamMini",
        {"moments": "fp8", "master_bits": 24},
    )
    for text, message in [
        ("moment=fp8", "mean moments"),
        ("seed=x", "whole"),
        ("seed", "one value"),
    ]:
        with pytest.raises(ValueError, match=message):
            parse_recipe("adamw_mini", text)


def test_the_package_imports_no_framework_and_names_a_missing_one():
    program = """
import sys, minimoment, minimoment.cli
assert not {"torch", "paddle", "numba", "transformers"} & set(sys.modules)
sys.modules["torch"] = None
minimoment.AdamMini
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install ".[torch]"' in result.stderr
