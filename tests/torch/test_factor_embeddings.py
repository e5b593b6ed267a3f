"""`factor_embeddings=False`."""

import copy

import pytest
import torch

import minimoment as mm
from minimoment.step.recipes import parse_recipe
from tests.models import tiny_causal_lm
from tests.zoo import Zoo, snapshot, train


def unfactored(model, cls=mm.AdamFactored, **options):
    return cls(model, factor_embeddings=False, **options)


@pytest.mark.parametrize("cls", [mm.AdamFactored, mm.Muon])
@pytest.mark.parametrize("tied", [False, True])
def test_only_the_embeddings_and_the_head_get_a_v_for_each_element(cls, tied):
    model = tiny_causal_lm("llama", tie_word_embeddings=tied)
    pairs = zip(unfactored(model, cls).describe(), cls(model).describe(), strict=True)
    changed = {ours.name: ours.rule for ours, usual in pairs if ours != usual}
    names = ["model.embed_tokens.weight", "lm_head.weight"][: 2 - tied]
    assert changed == dict.fromkeys(names, "element")


@pytest.mark.parametrize("cls", [mm.AdamFactored, mm.Muon])
def test_an_embedding_steps_as_in_adamw_and_the_rest_as_before(cls):
    ours, adamw, usual = Zoo(), Zoo(), Zoo()
    train(ours, unfactored(ours, cls, moments="fp32"), 4)
    train(adamw, torch.optim.AdamW(adamw.parameters()), 4)
    train(usual, cls(usual, moments="fp32"), 4)
    torch.testing.assert_close(ours.embed.weight, adamw.embed.weight, rtol=0, atol=1e-7)
    assert torch.equal(ours.conv.weight, usual.conv.weight)


def test_its_state_resumes_and_loads_into_the_default_but_not_back():
    first, second = Zoo(torch.bfloat16), Zoo(torch.bfloat16)
    saving, loading = (unfactored(model, moments="fp8") for model in (first, second))
    train(first, saving, 2)
    second.load_state_dict(first.state_dict())
    loading.load_state_dict(saved := copy.deepcopy(saving.state_dict()))
    train(first, saving, 2)
    train(second, loading, 2)
    assert snapshot(first, saving) == snapshot(second, loading)

    (usual := mm.AdamFactored(first)).load_state_dict(saved)
    assert usual.state[first.embed.weight]["shared_sq"].numel() == 19 + 21
    with pytest.raises(ValueError, match="factor_embeddings= that saved it"):
        loading.load_state_dict(usual.state_dict())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: unfactored(Zoo().parameters()), "needs the model"),
        (lambda: unfactored(Zoo(), mm.AdamMini), "not for AdamMini"),
        (lambda: unfactored(Zoo(), mm.Muon, blocks={"embed*": "muon"}), "Leave one of them out"),
        (lambda: mm.AdamFactored(Zoo(), factor_embeddings="false"), "True or False"),
        (lambda: parse_recipe("adamw_16bit_moment", "factor_embeddings=false"), "not for AdamW"),
    ],
)
def test_it_is_refused_where_it_cannot_act(build, message):
    with pytest.raises(ValueError, match=message):
        build()
