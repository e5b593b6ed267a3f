"""`compat.Adam_mini` against the adam-mini package itself."""

import copy
import inspect
import io

import adam_mini
import pytest
import torch
from peft import LoraConfig, get_peft_model

import minimoment as mm
from minimoment.compat import Adam_mini
from minimoment.core.errors import InputError
from minimoment.tools.profiling.memory import tensor_bytes
from tests.models import seeded, tiny_causal_lm, tiny_qwen2

NAME_SETS = [
    f"{word}_names" for word in ("embd", "output", "wqk", "wv", "attn_proj", "mlp", "adam_block")
]


def build(cls, model=None, sets=None, **options):
    model = model or tiny_qwen2()
    settings = {"lr": 1e-2, "betas": (0.8, 0.95), "weight_decay": 0.1, "dim": 64, "n_heads": 4}
    optimizer = cls(model.named_parameters(), **{**settings, "verbose": False, **options})
    for attribute, words in (sets or {}).items():
        setattr(optimizer, attribute, words)
    return model, optimizer


def advance(model, optimizer, steps):
    """Gradients whose scale differs by row and by element, so that other blocks would show."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in (p for p in model.parameters() if p.requires_grad):
            rows = torch.randn(len(p), *[1] * (p.dim() - 1), generator=generator).exp()
            p.grad = (torch.randn(p.shape, generator=generator) * rows).to(p.dtype)
        optimizer.step()


def assert_close(model, other, atol=1e-6):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=atol)


def saved(optimizer):
    buffer = io.BytesIO()
    torch.save(optimizer.state_dict(), buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def test_the_arguments_defaults_groups_and_name_sets_are_the_packages():
    ours, theirs = (inspect.signature(cls).parameters for cls in (Adam_mini, adam_mini.Adam_mini))
    assert list(ours)[: len(theirs)] == list(theirs)
    assert all((ours[k].default, ours[k].kind) == (p.default, p.kind) for k, p in theirs.items())
    model = tiny_qwen2()
    model.lm_head.requires_grad_(False)
    ours, theirs = (build(cls, model)[1] for cls in (Adam_mini, adam_mini.Adam_mini))
    assert all(getattr(ours, name) == getattr(theirs, name) for name in NAME_SETS)
    for own, group in zip(ours.param_groups, theirs.param_groups, strict=True):
        assert {key: own[key] for key in group} == group


def gpt2():
    return tiny_causal_lm("gpt2")


CASES = {
    "defaults": (tiny_qwen2, {}),
    "values whole": (tiny_qwen2, {"wv_names": {}}),
    "no heads": (tiny_qwen2, {"wqk_names": set(), "embd_names": ["k_proj"]}),
    "Adam on the head": (tiny_qwen2, {"adam_block_names": {"lm_head", "norm", "bias"}}),
    "gpt2": (gpt2, {}),
    "heads of another width": (
        lambda: tiny_causal_lm("qwen3", head_dim=32),
        {"wqk_names": {"q_proj"}},
    ),
}


@pytest.mark.parametrize(("model", "sets"), CASES.values(), ids=CASES)
def test_it_steps_as_the_package_and_continues_its_checkpoint(model, sets):
    theirs, ours = (build(cls, model(), sets) for cls in (adam_mini.Adam_mini, Adam_mini))
    advance(*theirs, range(3))
    heir = build(Adam_mini, copy.deepcopy(theirs[0]), sets, lr=5.0, betas=(0.1, 0.1))
    heir[1].load_state_dict(saved(theirs[1]))
    advance(*ours, range(6))
    for pair in theirs, heir:
        advance(*pair, range(3, 6))
    assert_close(ours[0], theirs[0])
    assert_close(heir[0], theirs[0])


def test_sets_betas_and_groups_change_as_they_do_there():
    runs = []
    for cls in adam_mini.Adam_mini, Adam_mini:
        model = tiny_qwen2()
        model.lm_head.requires_grad_(False)
        _, optimizer = build(cls, model)
        optimizer.mlp_names.clear()
        advance(model, optimizer, range(2))
        head = model.lm_head.weight.requires_grad_()
        optimizer.add_param_group({"name": "lm_head.weight", "params": head, "weight_decay": 0.2})
        for group in optimizer.param_groups:
            group.update(beta1=0.5, lr=3e-3)
        advance(model, optimizer, range(2, 4))
        runs.append(model)
    assert_close(*runs)


def test_a_scheduler_may_cycle_the_momentum():
    model, optimizer = build(Adam_mini)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=10, max_momentum=0.6)
    advance(model, optimizer, [0])
    assert {(group["beta1"], group["betas"][0]) for group in optimizer.param_groups} == {(0.6, 0.6)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_state_is_no_larger_and_resumes_exactly(dtype):
    theirs, ours, again = (
        build(cls, tiny_qwen2().to(dtype), {"wv_names": {}})
        for cls in (adam_mini.Adam_mini, Adam_mini, Adam_mini)
    )
    for pair in theirs, ours:
        advance(*pair, range(2))
    # Our shared v is fp32 whatever the weights are.
    assert tensor_bytes(ours[1]) < 1.02 * tensor_bytes(theirs[1])
    again[1].load_state_dict(saved(theirs[1]))
    again[0].load_state_dict(ours[0].state_dict())
    again[1].load_state_dict(saved(ours[1]))
    copied = copy.deepcopy(ours)
    for pair in ours, again, copied:
        advance(*pair, range(2, 4))
    assert_close(again[0], ours[0], atol=0)
    assert_close(copied[0], ours[0], atol=0)


def test_lora_and_norms_in_an_mlp_train_where_the_package_fails():
    model = seeded(get_peft_model, tiny_qwen2(), LoraConfig(r=3, target_modules=["q_proj"]))
    model.mlp_norm = torch.nn.RMSNorm(5)
    _, optimizer = build(Adam_mini, model)
    advance(model, optimizer, [0])
    assert [row.blocks for row in optimizer.describe()] == [3, 64, 3, 64, 1]
    with pytest.raises(RuntimeError, match="invalid for input"):
        advance(*build(adam_mini.Adam_mini, model), [0])


def test_hooks_run_once_and_verbose_prints_once(capsys):
    mm.AdamMini(torch.nn.Linear(2, 2))
    model, optimizer = build(Adam_mini, verbose=True)
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    advance(model, optimizer, range(2))
    assert len(calls) == 2
    assert capsys.readouterr().out.count("lm_head.weight") == 1


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(InputError, match="named_parameters"):
        Adam_mini(tiny_qwen2().parameters())
    with pytest.raises(InputError, match="must divide"):
        build(Adam_mini, n_kv_heads=3)
    with pytest.raises(InputError, match=r"q_proj.*dim=2048"):
        advance(*build(Adam_mini, dim=2048), [0])
    with pytest.raises(InputError, match="set of words"):
        advance(*build(Adam_mini, sets={"wv_names": "v_proj"}), [0])
    model, optimizer = build(Adam_mini)
    advance(model, optimizer, [0])
    optimizer.wv_names = {}
    with pytest.raises(InputError, match=r"v_proj.*before the first step"):
        advance(model, optimizer, [1])


def test_a_checkpoint_of_another_model_or_of_a_shard_is_refused():
    theirs = build(adam_mini.Adam_mini)
    advance(*theirs, [0])
    with pytest.raises(InputError, match=r"layers\.1.*does not train"):
        build(Adam_mini, tiny_qwen2(num_hidden_layers=1))[1].load_state_dict(saved(theirs[1]))
    shard = saved(theirs[1])
    shard["state"][0]["m"] = shard["state"][0]["m"][:100]
    _, optimizer = build(Adam_mini)
    with pytest.raises(InputError, match=r"embed_tokens.*one rank's part"):
        optimizer.load_state_dict(shard)
    assert not optimizer.state
