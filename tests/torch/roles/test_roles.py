"""Roles other than heads, layers of the user's own, and models inside wrappers."""

import subprocess
import sys
import warnings
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.utils import parametrizations

from minimoment.core.blocks import blocks_for, choose_blocks
from minimoment.core.roles import Run, View
from minimoment.torch.roles import Slot, clean_name, read_roles, role_by_name
from minimoment.torch.roles.preview import named_roles
from tests.models import seeded, tiny_causal_lm, tiny_llama, tiny_qwen2


def counts(model):
    return {name: blocks_for("mini", role).count for name, role in named_roles(model).items()}


def layer(class_name, linears, **attributes):
    """A module of the user's own, with linear layers from 32 inputs to the given widths."""
    module = type(class_name, (nn.Module,), {})()
    for name, width in linears.items():
        setattr(module, name, nn.Linear(32, width, bias=False))
    vars(module).update(attributes)
    return module


def slots_of(model):
    return [
        Slot(module, name, tuple(tensor.shape))
        for module in model.modules()
        for name, tensor in module.named_parameters(recurse=False)
    ]


def block_of_each_element(role):
    blocks = blocks_for("mini", role)
    widths = torch.tensor([run.width for run in blocks.runs for _ in range(run.number)])
    lines = torch.arange(len(widths)).repeat_interleave(widths)
    lines = lines[:, None] if blocks.rule == "rows" else lines[None, :]
    stacks = torch.arange(blocks.view.stacks)[:, None, None] * len(widths)
    return (stacks + lines).expand(*blocks.view).reshape(role.shape)


def test_qwen2_has_the_documented_partition():
    found = counts(tiny_qwen2(num_hidden_layers=1))
    assert {name.removeprefix("model.layers.0."): n for name, n in found.items()} == {
        "model.embed_tokens.weight": 257,
        "self_attn.q_proj.weight": 4,
        "self_attn.q_proj.bias": 64,
        "self_attn.k_proj.weight": 2,
        "self_attn.k_proj.bias": 32,
        "self_attn.v_proj.weight": 32,
        "self_attn.v_proj.bias": 32,
        "self_attn.o_proj.weight": 64,
        "mlp.gate_proj.weight": 96,
        "mlp.up_proj.weight": 96,
        "mlp.down_proj.weight": 64,
        "input_layernorm.weight": 1,
        "post_attention_layernorm.weight": 1,
        "model.norm.weight": 1,
        "lm_head.weight": 257,
    }


def test_a_tied_weight_has_one_role_and_no_warning():
    roles = named_roles(tiny_llama(tie_word_embeddings=True))
    assert "lm_head.weight" not in roles
    assert roles["model.embed_tokens.weight"].kind == "embedding"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        choose_blocks("mini", [([name], role) for name, role in roles.items()])


@pytest.mark.parametrize(
    "model_type", ["llama", "gpt2", "bert", "t5", "vit", "swin", "gpt_oss", "gemma3"]
)
def test_decay_is_that_of_the_trainer(model_type):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type))
    decayed = set(transformers.Trainer.get_decay_parameter_names(None, model))
    roles = named_roles(model)
    assert {name for name, role in roles.items() if role.decays} == decayed & set(roles)
    assert not any(role.headless for role in roles.values())


@pytest.mark.parametrize("intermediate", [32, 64, 96])
@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss", "llama4_text"])
def test_a_block_of_stacked_experts_is_one_neuron_of_one_expert(model_type, intermediate):
    """With 32 or 64 hidden neurons one of the two stacks is square, and its shape says nothing."""
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 1, "intermediate_size": intermediate}
    model = tiny_causal_lm(model_type, num_hidden_layers=1, head_dim=16, **sizes)
    roles = named_roles(model)
    (name,) = [name for name in roles if name.endswith("experts.down_proj")]
    experts, token = model.get_submodule(name.rpartition(".")[0]), seeded(torch.randn, 1, 64)
    if model_type == "llama4_text":
        output = experts(token.expand(3, 64).contiguous())[1]
    else:
        output = experts(token, torch.tensor([[1]]), torch.ones(1, 1))[0]
    (gradient,) = torch.autograd.grad(output[5], experts.down_proj)
    assert torch.equal(gradient != 0, block_of_each_element(roles[name]) == 64 + 5)
    up = roles[name.replace("down_proj", "gate_up_proj")]
    assert (up.axis, blocks_for("mini", up).count) == (roles[name].axis, 3 * 2 * intermediate)


def test_dbrx_folds_its_experts_into_the_rows():
    config = SimpleNamespace(hidden_size=8, ffn_hidden_size=12, moe_num_experts=3, ffn_act_fn={})
    roles = named_roles(transformers.models.dbrx.modeling_dbrx.DbrxExpertGLU(config))
    assert {name: (role.view, role.axis) for name, role in roles.items()} == {
        "w1": (View(3, 12, 8), "rows"),
        "v1": (View(3, 12, 8), "rows"),
        "w2": (View(3, 12, 8), "columns"),
    }


@pytest.mark.parametrize(
    ("make", "input_shape"),
    [
        (lambda: nn.Conv1d(4, 6, 3), (4, 5)),
        (lambda: nn.Conv2d(4, 6, 3, groups=2), (4, 5, 5)),
        (lambda: nn.Conv3d(3, 16, (1, 4, 4)), (3, 2, 5, 5)),
        (lambda: nn.ConvTranspose1d(4, 6, 3), (4, 5)),
        (lambda: nn.ConvTranspose2d(4, 6, (2, 3), groups=2), (4, 5, 5)),
        (lambda: transformers.Conv1D(6, 4), (4,)),
        (lambda: nn.Linear(1, 6), (1,)),
    ],
)
def test_a_block_is_what_one_output_channel_depends_on(make, input_shape):
    module = seeded(make)
    blocks = block_of_each_element(named_roles(module)["weight"])
    for channel, output in enumerate(module(seeded(torch.randn, input_shape))):
        (gradient,) = torch.autograd.grad(output.sum(), module.weight, retain_graph=True)
        assert torch.equal(gradient != 0, blocks == channel)


def test_a_convolutional_net():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config)
    for name, role in named_roles(model).items():
        module = model.get_submodule(name.rpartition(".")[0])
        kind = {nn.Conv2d: "convolution", nn.BatchNorm2d: "norm", nn.Linear: "linear"}[type(module)]
        assert role.kind == ("bias" if name.endswith("bias") else kind)
        assert blocks_for("mini", role).count == (1 if role.kind == "norm" else role.shape[0])


@pytest.mark.parametrize(
    ("name", "shape", "kind", "count"),
    [
        ("cls_token", (1, 1, 32), "vector", 1),
        ("position_embeddings", (1, 17, 32), "embedding", 17),
        ("pos_embed", (1, 4, 4, 32), "embedding", 16),
        ("logit_scale", (), "vector", 1),
        ("down_proj_bias", (3, 32), "bias", 96),
        ("q_norm", (4, 8), "norm", 1),
        ("filters", (16, 3, 1, 4, 4), "matrix", 16),
        ("codebooks", (3, 5, 64), "matrix", 15),
        ("query", (6, 32), "matrix", 6),
        ("nothing", (0, 8), "matrix", 0),
    ],
)
def test_bare_parameters(name, shape, kind, count):
    module = nn.Module()
    module.register_parameter(name, nn.Parameter(torch.empty(shape)))
    assert (named_roles(module)[name].kind, counts(module)[name]) == (kind, count)


def test_a_norm_is_known_by_its_class_where_the_trainer_misses_its_name():
    roles = named_roles(tiny_causal_lm("mamba"))
    assert not roles["backbone.norm_f.weight"].decays


def test_a_norm_over_several_dimensions_is_one_block():
    assert counts(nn.LayerNorm((4, 8))) == {"weight": 1, "bias": 32}


@pytest.mark.parametrize(
    ("module", "runs"),
    [
        (layer("Attention", {"qkv": 96}, num_heads=4), [(8, 8), (32, 1)]),
        (layer("Mixer", {"qkv": 64}, n_head=4, head_dim=8), [(6, 8), (16, 1)]),
        (layer("Mixer", {"to_q": 48, "to_k": 48}, heads=2), [(2, 24)]),
        (layer("Attention", {"wk": 16, "wq": 32}, n_heads=4, n_kv_heads=2), [(2, 8)]),
        (layer("Attn", {"q": 32}, config=SimpleNamespace(n_head=4, n_embd=32)), [(4, 8)]),
        (
            layer("InternLM2Attention", {"wqkv": 64}, num_heads=4, head_dim=8),
            [(3, 8), (8, 1), (3, 8), (8, 1)],
        ),
    ],
)
def test_heads_of_a_layer_of_your_own(module, runs):
    assert next(iter(named_roles(module).values())).runs == tuple(Run(*run) for run in runs)


@pytest.mark.parametrize(
    "module",
    [
        layer("Attention", {"q_proj": 32, "k_proj": 32}),
        layer("Attention", {"q_proj": 32, "k_proj": 32}, num_heads=5),
        layer("Attention", {"q_proj": 16, "k_proj": 16}, num_heads=4, head_dim=8),
        layer("Attention", {"qkv": 100}, num_heads=4, head_dim=8),
        layer("Attention", {"wqkv": 96}, num_heads=4),
        layer("Attention", {"everything": 96}, num_heads=4),
        layer("Attention", {"q": 32}, config=SimpleNamespace(n_head=4, n_embd=64)),
    ],
)
def test_heads_that_are_not_certain_get_rows_and_one_warning(module):
    roles = named_roles(module)
    with pytest.warns(UserWarning, match="No attention heads") as caught:
        blocks = choose_blocks("mini", [([name], role) for name, role in roles.items()])
    assert len(caught) == 1
    assert all(name in str(caught[0].message) for name in roles)
    assert [each.count for each in blocks] == [role.shape[0] for role in roles.values()]


def test_a_linear_layer_of_an_unknown_class():
    module = layer("Attention", {}, num_heads=4, head_dim=4)
    for name, stated in {"q_proj": {"out_features": 16}, "k_proj": {}}.items():
        setattr(module, name, layer("Dense", {}, **stated))
        getattr(module, name).weight = nn.Parameter(torch.empty(32, 16))
    query, key = named_roles(module).values()
    assert (query.axis, query.runs, key.headless) == ("columns", (Run(4, 4),), True)


def test_a_key_outside_attention_is_a_plain_layer():
    roles = named_roles(layer("FeedForward", {"key": 64, "value": 32}))
    assert [(role.kind, role.headless) for role in roles.values()] == [("linear", False)] * 2


def test_torchtitan_names_give_the_partition_of_hugging_face_names():
    titan, block = nn.Module(), nn.Module()
    block.attention = nn.Module()
    block.attention.n_heads = 4
    for name, width in {"wq": 64, "wk": 32, "wv": 32, "wo": 64}.items():
        setattr(block.attention, name, nn.Linear(64, width, bias=False))
    titan.tok_embeddings = nn.Embedding(257, 64)
    titan.layers = nn.ModuleDict({"0": block})
    titan.norm, titan.output = nn.RMSNorm(64), nn.Linear(64, 257, bias=False)
    llama = named_roles(tiny_llama(num_hidden_layers=1))
    same = [role for name, role in llama.items() if "mlp" not in name and "layernorm" not in name]
    assert list(named_roles(titan).values()) == same


@pytest.mark.parametrize(
    ("name", "shape", "kind", "headless"),
    [
        ("layers.0.attention.wq.weight", (64, 64), "query", True),
        ("_orig_mod.h.0.self_attn.k_proj.base_layer.weight", (32, 64), "key", True),
        ("self_attn.in_proj_weight", (96, 32), "fused QKV", True),
        ("self_attn.v_proj.weight", (32, 64), "value", False),
        ("self_attn.q_proj.bias", (64,), "bias", False),
        ("self_attn.q_proj.lora_B.default.weight", (64, 4), "LoRA B", False),
        ("self_attn.q_norm.weight", (4, 16), "norm", False),
        ("mlp.norm.weight", (64,), "norm", False),
        ("h.0.ln_1.weight", (64,), "norm", False),
        ("tok_embeddings.weight", (257, 64), "embedding", False),
        ("output.weight", (257, 64), "output head", False),
        ("lm_head.modules_to_save.default.weight", (257, 64), "output head", False),
        ("patch_embed.proj.weight", (16, 3, 1, 4, 4), "matrix", False),
        ("", (3,), "vector", False),
    ],
)
def test_roles_by_name(name, shape, kind, headless):
    role = role_by_name(name, shape)
    assert (role.kind, role.headless, role.shape) == (kind, headless, shape)


def test_lora():
    plain = named_roles(tiny_llama())
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj", "k_proj"], modules_to_save=["lm_head"], use_dora=True
    )
    model = peft.get_peft_model(tiny_llama(), config)
    roles, found = named_roles(model), counts(model)
    own, key = "base_model.model.", "model.layers.0.self_attn.k_proj."
    assert roles[f"{own}{key}base_layer.weight"] == plain[f"{key}weight"]
    assert roles[f"{own}lm_head.modules_to_save.default.weight"] == plain["lm_head.weight"]
    factors = [f"{own}{key}lora_{part}.default.weight" for part in ("A", "B", "magnitude_vector")]
    assert [(roles[name].kind, found[name]) for name in factors] == [
        ("LoRA A", 4),
        ("LoRA B", 32),
        ("vector", 1),
    ]


def test_parametrizations_keep_the_role():
    model = tiny_llama()
    plain, attention = named_roles(model), model.model.layers[0].self_attn
    parametrizations.weight_norm(attention.q_proj)
    parametrizations.spectral_norm(attention.k_proj)
    roles, own = named_roles(model), "model.layers.0.self_attn."
    assert roles[f"{own}q_proj.parametrizations.weight.original1"] == plain[f"{own}q_proj.weight"]
    assert roles[f"{own}q_proj.parametrizations.weight.original0"].kind == "vector"
    assert roles[f"{own}k_proj.parametrizations.weight.original"] == plain[f"{own}k_proj.weight"]


def test_no_tensor_is_read():
    model = tiny_causal_lm("mixtral")
    slots = slots_of(model)
    expected = read_roles(model, slots)
    for module, attribute, _ in slots:
        delattr(module, attribute)
    assert read_roles(model, slots) == expected


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


WRAPPERS = {
    "compile": torch.compile,
    "checkpoint": checkpoint_wrapper,
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp1": lambda module: FullyShardedDataParallel(module, device_id=torch.device("cpu")),
    "fsdp2": fully_shard,
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.usefixtures("one_rank")
def test_wrappers_at_any_depth_change_nothing(wrapper):
    model, wrap = tiny_llama(), WRAPPERS[wrapper]
    slots, names = slots_of(model), [name for name, _ in model.named_parameters()]
    expected = read_roles(model, slots)
    block = model.model.layers[0]
    block.self_attn.q_proj = wrap(block.self_attn.q_proj)
    block.self_attn = wrap(block.self_attn)
    model.model.layers[0] = wrap(block)
    wrapped = wrap(model)
    assert read_roles(wrapped, slots) == expected
    if wrapper in ("compile", "checkpoint"):
        assert [clean_name(name) for name, _ in nn.Module.named_parameters(wrapped)] == names


@pytest.mark.slow
def test_roles_need_neither_transformers_nor_peft():
    code = "import sys, minimoment.torch.roles; print({'transformers', 'peft'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
