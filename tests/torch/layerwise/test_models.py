"""`layerwise` against ordinary accumulation and clipping."""

import weakref

import pytest
import torch

import minimoment as mm
from minimoment.torch.layerwise import chunks, loss
from minimoment.torch.layerwise.blocks import find_blocks
from tests.torch.layerwise import subjects
from tests.torch.layerwise.subjects import MODELS, trained


@pytest.mark.parametrize(("max_grad_norm", "chunk"), [(0.05, 8), (None, 512)])
@pytest.mark.parametrize("name", MODELS)
def test_the_weights_are_those_of_the_ordinary_step(monkeypatch, name, max_grad_norm, chunk):
    monkeypatch.setattr(loss, "CHUNK_TOKENS", chunk)
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 2 * chunk)
    expected, expected_norms = trained(name, max_grad_norm=max_grad_norm)
    found, norms = trained(name, {}, max_grad_norm=max_grad_norm)
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-6)
    if max_grad_norm:
        assert min(norms) > max_grad_norm
        assert norms == pytest.approx(expected_norms, rel=1e-5)


FORMATS = {
    "fp32": (torch.float32, {"moments": "fp32"}),
    "bf16": (torch.bfloat16, {"moments": "bf16"}),
    "fp8-24": (torch.bfloat16, {"moments": "fp8", "master_bits": 24}),
    "no-momentum-20": (torch.bfloat16, {"momentum": False, "master_bits": 20}),
    "fp16-16": (torch.float16, {"master_bits": 16}),
}


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("cls", [mm.AdamW, mm.AdamMini, mm.AdamFactored, mm.Muon])
def test_every_optimizer_and_format_has_the_same_bits(cls, form):
    """Gradients are summed in the ordinary order, and this clip's factor is exactly 1."""
    dtype, options = FORMATS[form]
    if cls is mm.Muon:
        options = {**options, "momentum": True}
    runs = []
    for is_on in (False, True):
        model = subjects.build("plain").to(dtype)
        optimizer = subjects.optimizer_for(model, cls, max_grad_norm=1e4, **options)
        if is_on:
            mm.layerwise(model, optimizer)
        subjects.train(model, optimizer)
        runs.append([*model.parameters(), *(optimizer.state[p] for p in model.parameters())])
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_autocast_is_as_it_was_in_the_forward_pass():
    def run(is_on):
        model = subjects.build("llama")
        optimizer = subjects.optimizer_for(model)
        if is_on:
            mm.layerwise(model, optimizer)
        subjects.train(model, optimizer, steps=[0], around=lambda: torch.autocast("cpu"))
        return model.state_dict()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_whose_own_checkpointing_is_on_runs_each_block_twice(reentrant):
    model, calls = subjects.build("llama"), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    optimizer = subjects.optimizer_for(model, max_grad_norm=None)
    mm.layerwise(model, optimizer)
    norms = subjects.train(model, optimizer)
    assert len(calls) == 2 * 3 * len(subjects.LENGTHS)
    expected, expected_norms = trained("llama", max_grad_norm=1e9)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=2e-6)
    assert norms == pytest.approx(expected_norms, rel=1e-5)


@pytest.mark.parametrize("clip", ["exact", "predicted"])
@pytest.mark.parametrize("name", ["llama-tied", "mixtral-router-loss", "bart", "llava", "plain"])
def test_one_blocks_gradients_are_alive_at_a_time(name, clip):
    model, most = subjects.build(name), []
    optimizer = subjects.optimizer_for(model)
    mm.layerwise(model, optimizer, clip=clip)
    block_of = {p: name for name, block in find_blocks(model).items() for p in block.parameters()}
    alive = weakref.WeakValueDictionary()

    def note(parameter):
        alive[block_of[parameter], id(parameter)] = parameter.grad
        most.append(len({block for block, _ in alive}))

    for parameter in block_of:
        parameter.register_post_accumulate_grad_hook(note)
    subjects.train(model, optimizer, name)
    assert max(most) == 1
    assert not alive
