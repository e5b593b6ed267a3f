"""Heads, proved against the forward pass of the real model classes.

The last token's attention probabilities in one head depend on that head's query neurons at the
last position alone, on its key neurons at every position, and on no other neuron. Gradients thus
show which neurons form a head, with no table of layouts.
"""

from collections import defaultdict

import pytest
import torch
import transformers
from torch import nn

from minimoment.core.blocks import blocks_for
from minimoment.torch.roles.preview import named_roles
from tests.models import TINY, seeded

LLAMA = {**TINY, "num_hidden_layers": 1}
PLAIN = {key: value for key, value in LLAMA.items() if key != "num_key_value_heads"}
GPT = {"n_embd": 64, "n_head": 4, "n_layer": 1, "vocab_size": 257}
FALCON = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 257}
LATENT = {
    **LLAMA,
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
}
QWEN3_NEXT = {**LLAMA, "head_dim": 16, "num_experts": 2, "num_experts_per_tok": 1}
FAMILIES = {
    "llama": ("llama", LLAMA),
    "qwen2": ("qwen2", LLAMA),
    "qwen3 with wide heads": ("qwen3", {**LLAMA, "num_attention_heads": 8, "head_dim": 24}),
    "gated queries": ("qwen3_next", {**QWEN3_NEXT, "layer_types": ["full_attention"]}),
    "mixtral": ("mixtral", LLAMA),
    "gpt2": ("gpt2", GPT),
    "phi3": ("phi3", LLAMA),
    "gpt-neox": ("gpt_neox", PLAIN),
    "persimmon": ("persimmon", PLAIN),
    "bloom": ("bloom", {"hidden_size": 64, "n_head": 4, "n_layer": 1, "vocab_size": 257}),
    "falcon, multi-query": ("falcon", FALCON),
    "falcon, multi-head": ("falcon", {**FALCON, "multi_query": False}),
    "falcon, grouped": ("falcon", {**FALCON, "new_decoder_architecture": True, "num_kv_heads": 2}),
    "bigcode, multi-query": ("gpt_bigcode", GPT),
    "bigcode, multi-head": ("gpt_bigcode", {**GPT, "multi_query": False}),
    "codegen": ("codegen", {**GPT, "n_head": 8, "rotary_dim": 4}),
    "mpt": ("mpt", {"d_model": 64, "n_heads": 4, "n_layers": 1, "vocab_size": 257}),
    "bert": ("bert", PLAIN),
    "deberta": ("deberta", PLAIN),
    "vit": ("vit", {**PLAIN, "image_size": 8, "patch_size": 4}),
    "t5": ("t5", {"d_model": 64, "d_kv": 24, "num_heads": 4, "num_layers": 1, "vocab_size": 257}),
    "latent": ("deepseek_v3", {**LATENT, "q_lora_rank": None}),
    "latent, low-rank queries": ("deepseek_v3", {**LATENT, "q_lora_rank": 40}),
}


def build(model_type, options):
    config = transformers.AutoConfig.for_model(model_type, **options)
    return seeded(transformers.AutoModel.from_config, config, attn_implementation="eager").eval()


def run(model, **extra):
    if model.main_input_name == "pixel_values":
        return model(seeded(torch.randn, 1, 3, 8, 8), output_attentions=True)
    return model(torch.tensor([[5, 9, 33, 7, 101]]), output_attentions=True, **extra)


def claimed_heads(role):
    """The neurons of each block that is wider than one."""
    heads, start = set(), 0
    for run in blocks_for("mini", role).runs:
        for _ in range(run.number):
            if run.width > 1:
                heads.add(tuple(range(start, start + run.width)))
            start += run.width
    return heads


def true_heads(model, names, probabilities):
    """For each named weight, the groups of neurons that play one part in the same heads."""
    outputs = {}
    for name in names:
        layer = model.get_submodule(name.removesuffix(".weight"))
        layer.register_forward_hook(lambda _, __, out, name=name: outputs.update({name: out}))
    scores = probabilities()[0, :, -1]
    weights = seeded(torch.randn, scores.shape[-1])
    uses = {name: defaultdict(list) for name in outputs}
    for head, row in enumerate(scores):
        found = torch.autograd.grad(
            row @ weights, list(outputs.values()), retain_graph=True, allow_unused=True
        )
        for name, gradient in zip(outputs, found, strict=True):
            if gradient is not None:
                used = gradient.reshape(-1, gradient.shape[-1]) != 0
                for neuron in used.any(0).nonzero().flatten().tolist():
                    uses[name][neuron].append((head, bool(used[:-1, neuron].any())))
    heads = {}
    for name, neurons in uses.items():
        groups = defaultdict(list)
        for neuron in sorted(neurons):
            groups[tuple(neurons[neuron])].append(neuron)
        heads[name] = {tuple(group) for group in groups.values()}
    return heads


def check(model, probabilities, within=""):
    roles = named_roles(model)
    assert not [name for name, role in roles.items() if role.headless]
    parts = ("query", "key", "value", "fused")
    names = [n for n, role in roles.items() if role.kind.startswith(parts) and within in n]
    truth = true_heads(model, names, probabilities)
    assert sum(map(len, truth.values())) > 4
    assert {name: claimed_heads(roles[name]) for name in names} == truth


@pytest.mark.parametrize("family", FAMILIES)
def test_blocks_are_the_heads_of_the_forward_pass(family):
    model = build(*FAMILIES[family])
    model = model.encoder if family == "t5" else model
    check(model, lambda: run(model).attentions[0])


def test_gpt2_cross_attention_fuses_only_keys_and_values():
    model = build("gpt2", {**GPT, "add_cross_attention": True})
    memory = seeded(torch.randn, 1, 3, 64)
    check(model, lambda: run(model, encoder_hidden_states=memory).cross_attentions[0], "cross")


@pytest.mark.parametrize("widths", [{}, {"kdim": 20, "vdim": 12}])
def test_multihead_attention(widths):
    layer = seeded(nn.MultiheadAttention, 32, 4, **widths)
    inputs = [seeded(torch.randn, 3, n, seed=n) for n in (32, layer.kdim, layer.vdim)]
    scores = layer(*inputs, average_attn_weights=False)[1]
    roles = named_roles(layer)
    for name, weight in layer.named_parameters():
        if not name.endswith("proj_weight"):
            continue
        truth = set()
        for head in scores:
            (gradient,) = torch.autograd.grad(
                head[0, 0], weight, retain_graph=True, allow_unused=True
            )
            rows = [] if gradient is None else gradient.any(1).nonzero().flatten().tolist()
            truth |= {tuple(part) for part in (rows[:8], rows[8:]) if part}
        assert claimed_heads(roles[name]) == truth
    counts = [blocks_for("mini", role).count for n, role in roles.items() if "proj_weight" in n]
    assert counts == ([4, 4, 32] if widths else [4 + 4 + 32])


def test_latent_keys_share_one_rotary_head():
    roles = named_roles(build(*FAMILIES["latent, low-rank queries"]))
    assert claimed_heads(roles["layers.0.self_attn.kv_a_proj_with_mqa.weight"]) == {
        tuple(range(24, 32))
    }
    assert blocks_for("mini", roles["layers.0.self_attn.q_a_proj.weight"]).count == 40


def test_gated_deltanet_splits_as_the_model_does():
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 12, "linear_num_key_heads": 2}
    options = {**QWEN3_NEXT, **sizes, "linear_num_value_heads": 4}
    model = build("qwen3_next", {**options, "layer_types": ["linear_attention"]})
    layer = model.layers[0].linear_attn
    neurons = [
        torch.arange(p.out_features)[None, None] for p in (layer.in_proj_qkvz, layer.in_proj_ba)
    ]
    queries, keys, *_ = layer.fix_query_key_value_ordering(*neurons)
    truth = {tuple(head.tolist()) for part in (queries, keys) for head in part[0, 0]}
    assert claimed_heads(named_roles(layer)["in_proj_qkvz.weight"]) == truth


def test_xlnet_keeps_its_projections_in_three_dimensions():
    model = build("xlnet", {"d_model": 64, "n_head": 4, "n_layer": 1, "vocab_size": 257})
    roles = named_roles(model)
    scores = run(model).attentions[0][0]
    for letter in "qk":
        weight = getattr(model.layer[0].rel_attn, letter)
        gradients = (torch.autograd.grad(h[-1, 0], weight, retain_graph=True)[0] for h in scores)
        truth = {tuple(g.flatten(1).any(0).nonzero().flatten().tolist()) for g in gradients}
        role = roles[f"layer.0.rel_attn.{letter}"]
        assert (role.axis, claimed_heads(role)) == ("columns", truth)
    assert roles["layer.0.rel_attn.o"].view.lines(roles["layer.0.rel_attn.o"].axis) == 64
