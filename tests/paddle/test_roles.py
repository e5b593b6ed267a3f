"""Roles and axes from Paddle's layers. integration/paddle holds them to PaddleNLP's own models."""

import numpy as np
import pytest

from tests.paddle import kit
from tests.paddle.kit import llama, mp, nn, paddle


def rows(given, **options):
    described = mp.AdamMini(parameters=given, **options).describe()
    return {row.name.removeprefix("layers.0."): (row.role, row.blocks) for row in described}


def test_unfactored_embeddings():
    described = mp.AdamFactored(parameters=llama(), factor_embeddings=False).describe()
    whole = {row.name for row in described if row.rule == "element" and row.role != "bias"}
    assert whole == {"embed_tokens.weight", "lm_head.weight"}


def test_llama():
    found = rows(llama())
    assert {name: row for name, row in found.items() if "bias" not in name} == {
        "embed_tokens.weight": ("embedding", 21),
        "self_attn.q_proj.weight": ("query", 4),
        "self_attn.k_proj.weight": ("key", 2),
        "self_attn.v_proj.weight": ("value", 8),
        "self_attn.o_proj.weight": ("linear", 16),
        "gate_proj.weight": ("linear", 24),
        "up_proj.weight": ("linear", 24),
        "down_proj.weight": ("linear", 16),
        "norm.weight": ("norm", 1),
        "lm_head.weight": ("output head", 21),
    }
    assert found["up_proj.bias"] == ("bias", 24)
    assert rows(llama(fused=True))["self_attn.qkv_proj.weight"] == ("fused QKV", 4 + 2 + 8)
    lora = rows(llama(rank=3))
    assert lora["self_attn.k_proj.lora_A"] == ("LoRA A", 3)
    assert lora["self_attn.k_proj.lora_B"] == ("LoRA B", 8)
    assert rows(llama(), blocks={"*.v_proj.weight": "tensor"})["self_attn.v_proj.weight"][1] == 1


@pytest.mark.parametrize(
    ("build", "shape", "axis"),
    [
        (lambda: nn.Linear(6, 6), [2, 6], 1),
        (lambda: paddle.compat.nn.Linear(6, 6), [2, 6], 1),
        (lambda: nn.Conv1D(4, 4, 3), [2, 4, 5], 1),
        (lambda: nn.Conv2D(4, 6, 2, groups=2), [2, 4, 3, 3], 1),
        (lambda: nn.Conv2DTranspose(4, 6, 2, groups=2), [2, 4, 3, 3], 1),
    ],
)
def test_a_block_is_what_one_output_depends_on(build, shape, axis):
    layer = build()
    optimizer = mp.AdamMini(parameters=layer)
    outputs = layer(paddle.randn(shape))
    outputs.index_select(paddle.to_tensor([3]), axis).sum().backward()
    optimizer.step()
    v = optimizer.state_dict()[f"{layer.weight.name}_moment2_0"].numpy()
    assert (len(v), np.flatnonzero(v).tolist()) == (outputs.shape[axis], [3])


def test_paddles_attention_layers():
    found = rows(nn.TransformerEncoderLayer(16, 4, 32))
    assert found["self_attn.q_proj.weight"] == ("query", 4)
    assert found["self_attn.k_proj.weight"] == ("key", 4)
    assert found["self_attn.v_proj.weight"] == ("value", 16)
    assert found["norm1.weight"] == ("norm", 1)
    assert rows(paddle.compat.nn.MultiheadAttention(16, 4))["in_proj_weight"] == ("fused QKV", 24)
    assert rows(paddle.incubate.nn.FusedMultiHeadAttention(16, 4))["qkv_weight"][1] == 24


def test_a_tied_head_is_the_embedding_and_nothing_is_renamed():
    model = llama()
    model.lm_head.weight = model.embed_tokens.weight
    names = [p.name for p in model.parameters()]
    found = rows(model)
    assert found["embed_tokens.weight"] == ("embedding", 21)
    assert "lm_head.weight" not in found
    assert names == [p.name for p in model.parameters()]


def test_parameters_with_and_without_their_model():
    model = llama()
    assert rows(model.parameters(), model=model) == rows(model)
    with pytest.warns(UserWarning, match="without their model"):
        found = rows(model.parameters())
    assert found[model.embed_tokens.weight.name] == ("embedding", kit.TINY.vocab_size)
    assert found[model.layers[0]["up_proj"].weight.name] == ("matrix", kit.TINY.inner)
