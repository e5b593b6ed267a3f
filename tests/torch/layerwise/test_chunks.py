"""A block's MLP and norms in chunks give the untouched model's loss and gradients."""

import copy
import weakref
from collections import Counter
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from minimoment.tools.profiling.memory import PeakMeter
from minimoment.torch.layerwise import chunks
from minimoment.torch.layerwise.blocks import find_blocks
from minimoment.torch.layerwise.chunks import in_chunks
from tests.models import seeded, tiny_causal_lm, tiny_llama

TOKENS = seeded(torch.randint, 3, 257, (2, 13))


@pytest.fixture(autouse=True)
def chunked(monkeypatch):
    """Makes chunks small, and collects the modules that have run in them."""
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 10)
    modules, real = set(), chunks._checkpoint_each

    def spy(call, parts):
        modules.add(call._forward.args[0])
        return real(call, parts)

    monkeypatch.setattr(chunks, "_checkpoint_each", spy)
    return modules


def outcome(model, compute, in_parts):
    """Two backward passes through one graph, and the generator's next number."""

    def run():
        with in_chunks(find_blocks(model).values()) if in_parts else nullcontext():
            result = compute(model)
            result.backward(retain_graph=True)
            result.backward()
        return result, torch.rand(())

    model = model if in_parts else copy.deepcopy(model)
    results = seeded(run)
    grads = {name: weight.grad for name, weight in model.named_parameters()}
    return results, grads, dict(model.named_buffers())


def assert_same(model, compute, **tolerance):
    expected = outcome(model, compute, in_parts=False)
    torch.testing.assert_close(outcome(model, compute, in_parts=True), expected, **tolerance)


def lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(**options, init_lora_weights=False))


def t5():
    sizes = {"d_model": 16, "d_ff": 24, "d_kv": 4, "num_layers": 1, "vocab_size": 257}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


NORMS = {"input_layernorm", "post_attention_layernorm"}
QK = {"self_attn.q_norm", "self_attn.k_norm"}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "llama": (tiny_llama, {"mlp", *NORMS}),
    "gemma3": (
        lambda: tiny_causal_lm("gemma3_text", head_dim=16),
        {"mlp", "pre_feedforward_layernorm", "post_feedforward_layernorm", *NORMS, *QK},
    ),
    "gpt2 with dropout": (lambda: tiny_causal_lm("gpt2"), {"ln_1", "ln_2"}),
    "gpt2": (lambda: tiny_causal_lm("gpt2", resid_pdrop=0.0), {"mlp", "ln_1", "ln_2"}),
    "qwen3_moe": (
        lambda: tiny_causal_lm("qwen3_moe", output_router_logits=True, **MOE),
        {"mlp.experts", *NORMS, *QK},
    ),
    "qwen2_moe": (
        lambda: tiny_causal_lm("qwen2_moe", shared_expert_intermediate_size=16, **MOE),
        {"mlp.experts", "mlp.shared_expert", *NORMS},
    ),
    "t5": (t5, {"layer.0.layer_norm", "layer.1.layer_norm", "layer.2"}),
    "lora": (lambda: lora(tiny_llama(), target_modules="all-linear"), {"mlp", *NORMS}),
    "lora with dropout": (
        lambda: lora(tiny_llama(), target_modules="all-linear", lora_dropout=0.1),
        NORMS,
    ),
    "lora on experts": (
        lambda: lora(
            tiny_causal_lm("mixtral"), target_modules=[], target_parameters=["experts.down_proj"]
        ),
        {"mlp.experts", *NORMS},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_real_models(name, chunked):
    build, expected = MODELS[name]
    model = seeded(build).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(model, lambda model: model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss)
    *_, block = find_blocks(model).values()
    assert {name for name, module in block.named_modules() if module in chunked} == expected


class Part(nn.Module):
    def __init__(self, function, width=8):
        super().__init__()
        self.up, self.down = nn.Linear(8, width), nn.Linear(width, 8)
        self.register_buffer("count", torch.zeros(()))
        self.function = function

    def forward(self, x, **options):
        return self.function(self, x, **options)


def mlp(self, x):
    return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.first, self.mlp = nn.Linear(8, 8), part

    def forward(self, x, **options):
        result = self.mlp(self.first(x), **options)
        return x + (result[0] if isinstance(result, tuple) else result)


def stack(function=mlp, width=8):
    return seeded(lambda: nn.ModuleList([Block(Part(function, width))]))


def block_loss(model, tokens=13, **options):
    x = torch.randn(2, tokens, 8).to(model[0].first.weight.device)
    return checkpoint(model[0], x, use_reentrant=False, **options).square().mean()


NOT_TOKENWISE = {
    "dropout": lambda self, x: F.dropout(mlp(self, x)),
    "mean over time": lambda self, x: mlp(self, x - x.mean(1, keepdim=True)),
    "mean over the batch": lambda self, x: mlp(self, x - x.mean(0, keepdim=True)),
    "mixing that starts at zero": lambda self, x: mlp(self, x) + self.count * x.cumsum(1),
    "convolution": lambda self, x: F.conv1d(x.mT, self.up.weight[..., None]).mT,
    "positions": lambda self, x: mlp(self, x) + torch.arange(x.shape[1])[:, None],
    "changes a buffer": lambda self, x: mlp(self, x) + 0 * self.count.add_(1),
    "changes its input": lambda self, x: mlp(self, x.relu_()),
    "returns more": lambda self, x: (mlp(self, x), x.sum()),
    "fixed length": lambda self, x: mlp(self, x.view(2, 13, 8)),
}


@pytest.mark.parametrize("name", NOT_TOKENWISE)
def test_what_must_run_whole(name, chunked):
    assert_same(stack(NOT_TOKENWISE[name]), block_loss, rtol=0, atol=0)
    assert not chunked


def test_a_layer_that_someone_watches_runs_whole(chunked):
    model = stack()
    model[0].mlp.up.register_forward_hook(lambda *_: None)
    assert_same(model, block_loss)
    assert not chunked


def test_keyword_arguments(chunked):
    model = stack(lambda self, x, gate, scale: mlp(self, x) * gate * scale)
    assert_same(model, lambda model: block_loss(model, scale=2, gate=torch.rand(2, 13, 1)))
    assert chunked


def test_autocast(chunked):
    assert_same(stack(), torch.autocast("cpu")(block_loss), rtol=0.02, atol=3e-3)
    assert chunked


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(mode):
    lengths = []
    model = stack(lambda self, x: lengths.append(x.shape[1]) or mlp(self, x))
    x = torch.randn(1, 26, 8)
    expected = model[0](x)
    with in_chunks(model), mode():
        torch.testing.assert_close(model[0](x), expected)
    assert lengths[-3:] == [9, 9, 8]


def test_a_final_mlp_is_recomputed_only_once():
    calls = Counter()
    model = stack(lambda self, x: calls.update([torch.is_grad_enabled()]) or mlp(self, x))
    with in_chunks(model):
        block_loss(model).backward()
    assert calls[True] == 2 * 3


def test_inner_activations_never_exist_whole(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 64)
    model = stack(width=1024)
    with in_chunks(model), PeakMeter() as meter:
        block_loss(model, tokens=512).backward()
    assert meter.added_bytes < 0.4 * (1024 * 1024 * 4)


def test_the_forward_pass_keeps_no_input_of_a_chunk():
    model, inputs = stack(), []
    model[0].mlp.register_forward_pre_hook(
        lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
    )
    with in_chunks(model):
        result = block_loss(model)
        assert inputs[0]() is None
        result.backward()
        assert inputs[1]() is None


def test_copies_are_ordinary_and_undo_restores(chunked):
    model = stack()
    with in_chunks(model):
        block_loss(copy.deepcopy(model)).backward()
    block_loss(model).backward()
    assert not chunked
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("function", [mlp, NOT_TOKENWISE["dropout"]])
def test_fake_tensors(function, chunked):
    with FakeTensorMode():
        model = nn.ModuleList([Block(Part(function))])
        with in_chunks(model):
            block_loss(model, preserve_rng_state=False).backward()
    assert bool(chunked) == (function is mlp)


def test_on_a_device(second_device, chunked):
    expected = outcome(stack(), block_loss, in_parts=False)
    actual = outcome(stack().to("sim"), block_loss, in_parts=True)
    torch.testing.assert_close(actual, expected, check_device=False)
    assert chunked
