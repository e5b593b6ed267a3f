"""A tiny Llama laid out as PaddleNLP's is, and ways to feed it chosen gradients."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.oracle import Oracle, by_rows, each_element

paddle = pytest.importorskip("paddle", reason="PaddlePaddle is not installed")
nn = paddle.nn

import minimoment.paddle as mp  # noqa: E402

CLASSES = [mp.AdamW, mp.AdamMini, mp.AdamFactored]
TINY = SimpleNamespace(hidden_size=16, heads=4, kv_heads=2, inner=24, vocab_size=21, layers=1)


class LoRALinear(nn.Linear):
    def __init__(self, inputs, outputs, rank):
        super().__init__(inputs, outputs, bias_attr=False)
        self.weight.stop_gradient = True
        self.lora_A = self.create_parameter([inputs, rank])
        zero = nn.initializer.Constant(0.0)
        self.lora_B = self.create_parameter([rank, outputs], default_initializer=zero)

    def forward(self, x):
        """In float32, since a CPU has no autocast."""
        weight, a, b = (p.astype("float32") for p in (self.weight, self.lora_A, self.lora_B))
        return x @ weight + x @ a @ b


class LlamaAttention(nn.Layer):
    def __init__(self, config, linear, fused):
        super().__init__()
        width, self.num_heads = config.hidden_size, config.heads
        self.head_dim, self.fuse_attention_qkv = width // config.heads, fused
        keys = config.kv_heads * self.head_dim
        if fused:
            self.qkv_proj = linear(width, width + 2 * keys)
        else:
            self.q_proj, self.k_proj = linear(width, width), linear(width, keys)
            self.v_proj = linear(width, keys)
        self.o_proj = linear(width, width)


class LlamaRMSNorm(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.weight = self.create_parameter([width])


class LlamaLMHead(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.weight = self.create_parameter([config.hidden_size, config.vocab_size])


class Llama(nn.Layer):
    def __init__(self, config=TINY, *, fused=False, rank=None):
        super().__init__()
        self.config, width = config, config.hidden_size

        def linear(inputs, outputs):
            return LoRALinear(inputs, outputs, rank) if rank else nn.Linear(inputs, outputs)

        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.layers = nn.LayerList(
            nn.LayerDict(
                {
                    "self_attn": LlamaAttention(config, linear, fused),
                    "gate_proj": linear(width, config.inner),
                    "up_proj": linear(width, config.inner),
                    "down_proj": linear(config.inner, width),
                }
            )
            for _ in range(config.layers)
        )
        self.norm, self.lm_head = LlamaRMSNorm(width), LlamaLMHead(config)
        for name, parameter in self.named_parameters():
            parameter.stop_gradient = bool(rank) and "lora" not in name


def llama(dtype="float32", **options):
    """The same weights and names every time, as in a new process."""
    with paddle.utils.unique_name.guard():
        paddle.seed(0)
        return Llama(**options).to(dtype=dtype)


def values(tensor):
    return tensor.astype("float32").numpy()


def weights(model):
    return {name: values(p) for name, p in model.named_parameters()}


def gradients(model, step):
    """Seeded values whose size differs by row and by column, so that wrong blocks show."""
    random, found = np.random.default_rng(step), {}
    for name, p in model.named_parameters():
        sizes = np.exp(random.standard_normal(p.shape[-1]))
        if p.ndim == 2:
            sizes = sizes * np.exp(random.standard_normal((p.shape[0], 1)))
        found[name] = (random.standard_normal(p.shape) * sizes).astype(np.float32)
    return found


def feed(model, step):
    for name, gradient in gradients(model, step).items():
        parameter = dict(model.named_parameters())[name]
        if not parameter.stop_gradient:
            parameter.grad = paddle.to_tensor(gradient).astype(parameter.dtype)


def train(model, optimizer, steps):
    for step in steps:
        feed(model, step)
        optimizer.step()
    return weights(model)


def precise(optimizer, parameter):
    """A weight with its remainder."""
    return values(optimizer.state_dict().get("master_weights", {}).get(parameter.name, parameter))


def oracle(cls, name, weight, **options):
    """The oracle for one of the tiny Llama's tensors, with blocks that are written out by hand."""
    shape, is_vector = weight.shape, weight.ndim == 1
    if cls is mp.AdamW or name.endswith("bias"):
        rule = each_element(shape)
    elif is_vector:
        rule = np.zeros(shape, int)
    elif cls is mp.AdamFactored:
        rule = "factored"
    elif "embed" in name:
        rule = by_rows(shape[0])
    elif name.endswith("qkv_proj.weight"):  # twice: two query heads, a key head, four values
        group = np.array([0] * 4 + [1] * 4 + [2] * 4 + [3, 4, 5, 6])
        rule = np.concatenate([group, group + 7])
    else:
        rule = by_rows(shape[1], 4 if name.endswith(("q_proj.weight", "k_proj.weight")) else 1).T
    return Oracle(weight, rule, **{"weight_decay": 0.0 if is_vector else 0.01, **options})


def assert_same(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 0, tolerance, err_msg=name)
