"""The steps themselves: against the oracle, PyTorch, Paddle's AdamW and each other."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.paddle import kit
from tests.paddle.kit import CLASSES, assert_same, llama, mp, nn, paddle, train, values


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize(
    ("backend", "fused"), [("auto", False), ("auto", True), ("portable", True)]
)
def test_follows_the_oracle(cls, backend, fused):
    model = llama(fused=fused)
    oracles = {n: kit.oracle(cls, n, w, lr=0.01) for n, w in kit.weights(model).items()}
    optimizer = cls(0.01, parameters=model, moments="fp32", backend=backend)
    addresses = [p.data_ptr() for p in model.parameters()]
    for step in range(8):
        for name, gradient in kit.gradients(model, step).items():
            oracles[name].step(gradient)
    assert_same(train(model, optimizer, range(8)), {n: o.w for n, o in oracles.items()}, 1e-6)
    assert optimizer.backends == ("numba" if backend == "auto" else backend,)
    assert addresses == [p.data_ptr() for p in model.parameters()]


@pytest.mark.parametrize("cls", CLASSES)
def test_takes_the_steps_of_pytorch(cls):
    """A real forward pass in each framework, over weights that lie the other way round."""
    torch = pytest.importorskip("torch")
    import minimoment as mm

    def build(layers, convolution, **named):
        class Attention(layers.Layer if layers is nn else layers.Module):
            def __init__(self):
                super().__init__()
                self.num_heads, self.embed, self.norm = (
                    2,
                    layers.Embedding(11, 8),
                    layers.LayerNorm(8),
                )
                self.q_proj, self.k_proj = layers.Linear(8, 8), layers.Linear(8, 8)
                self.v_proj, self.conv = layers.Linear(8, 6), convolution(5, 3, 2)

            def forward(self, tokens):
                x = self.norm(self.embed(tokens))
                mixed = (self.q_proj(x) * self.k_proj(x)).sum(-1, keepdim=True) * self.v_proj(x)
                return (self.conv(mixed) ** 2).mean()

        return Attention()

    ours, theirs = build(nn, nn.Conv1D), build(torch.nn, torch.nn.Conv1d)

    def turned(name, tensor):
        return torch.tensor(values(tensor).T if name.endswith("proj.weight") else values(tensor))

    theirs.load_state_dict({name: turned(name, p) for name, p in ours.named_parameters()})
    clip = nn.ClipGradByGlobalNorm(0.5)
    first = cls(0.01, parameters=ours, moments="fp32", grad_clip=clip)
    second = getattr(mm, cls.__name__)(theirs, 0.01, moments="fp32", max_grad_norm=0.5)
    for step in range(10):
        ours(paddle.to_tensor(np.random.default_rng(step).integers(0, 11, (3, 5)))).backward()
        for name, parameter in ours.named_parameters():
            theirs.get_parameter(name).grad = turned(name, parameter.grad)
        first.step()
        second.step()
        first.clear_grad()
    for name, parameter in ours.named_parameters():
        torch.testing.assert_close(
            turned(name, parameter), theirs.get_parameter(name), rtol=0, atol=1e-6
        )


def scaled_run(cls, **options):
    """LoRA in fp16 with B at zero, with a loss scale that overflows at first."""
    model = llama("float16", rank=2)
    trained = {n: p for n, p in model.named_parameters() if not p.stop_gradient}
    oracles = {n: kit.oracle(cls, n, values(p), lr=1e-3) for n, p in trained.items()}
    optimizer = cls(1e-3, parameters=model, multi_precision=True, **options)
    layer, skipped, scale = model.layers[0], 0, 2.0**24
    x = paddle.to_tensor(np.random.default_rng(0).standard_normal((4, 16), np.float32))
    for _ in range(24):
        attention = layer["self_attn"]
        mixed = (attention.k_proj(x) * attention.v_proj(x)).sum(-1, keepdim=True)
        y = attention.o_proj(attention.q_proj(x) * mixed)
        y = layer["down_proj"](layer["gate_proj"](y).tanh() * layer["up_proj"](y))
        ((y**2).mean() * scale).backward()
        # What GradScaler does, which turns itself off on a CPU.
        found = {n: values(p.grad) / np.float32(scale) for n, p in trained.items()}
        overflow = not all(np.isfinite(g).all() for g in found.values())
        for name, parameter in trained.items():
            parameter.main_grad = paddle.to_tensor(found[name])
            parameter.clear_gradient(False)
        optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([overflow]))
        optimizer.step()
        assert optimizer._get_auxiliary_var("found_inf") is overflow
        if overflow:
            skipped, scale = skipped + 1, scale / 2
        else:
            for name, each in oracles.items():
                each.step(found[name])
    assert 3 <= skipped <= 14
    steps = {int(v[1]) for k, v in optimizer.state_dict().items() if "beta1" in k}
    assert steps == {24 - skipped}
    actual = {name: kit.precise(optimizer, p) for name, p in trained.items()}
    return actual, {name: each.w for name, each in oracles.items()}


@pytest.mark.parametrize("cls", CLASSES)
def test_lora_in_fp16_after_skipped_steps_follows_the_oracle(cls):
    assert_same(*scaled_run(cls, moments="fp32"), 5e-7)
    # The weights move by about 1e-2, and bf16 moments are good to a few parts in a thousand.
    assert_same(*scaled_run(cls), 2e-4)


@pytest.mark.parametrize(("moments", "saving"), [({"moments": "fp32"}, 0.46), ({}, 0.70)])
def test_saving_on_the_lora_of_llama_3_8b(moments, saving):
    config = SimpleNamespace(
        hidden_size=4096, heads=32, kv_heads=8, inner=14336, vocab_size=128256, layers=32
    )
    with paddle.LazyGuard():  # the frozen weights are never given memory
        model = kit.Llama(config, rank=8)
    trained = [p for p in model.parameters() if not p.stop_gradient]
    for parameter in trained:
        paddle.zeros(parameter.shape)._share_buffer_to(parameter)
        parameter.grad = paddle.zeros(parameter.shape)
    assert sum(p.size for p in trained) == 20_971_520
    optimizer = mp.AdamMini(parameters=model, **moments)
    optimizer.step()
    held = sum(t.size * t.element_size() for t in optimizer.state_dict().values())
    assert 1 - held / (8 * 20_971_520) >= saving
    assert held == pytest.approx(optimizer.describe().state_bytes, rel=1e-3)


def need(backend):
    if backend == "triton":
        pytest.importorskip("triton")
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("Paddle's buffers are on the CPU, which only Triton's interpreter reaches")


FORMATS = [
    (mp.AdamMini, "bfloat16", "bf16", 32),
    (mp.AdamW, "float16", "fp8", 24),
    (mp.AdamFactored, "bfloat16", "fp8", 16),
]


@pytest.mark.parametrize(("cls", "dtype", "moments", "bits"), FORMATS)
@pytest.mark.parametrize("backend", ["portable", "triton"])
def test_back_ends_agree_in_narrow_formats(cls, dtype, moments, bits, backend):
    """They draw the same random bits, so all but a rare element are the same."""
    need(backend)
    results = []
    for name in ("numba", backend):
        paddle.seed(0)
        model = nn.Linear(20, 24).to(dtype=dtype)
        clip = nn.ClipGradByGlobalNorm(1.0) if cls is mp.AdamMini else None
        options = {"moments": moments, "master_bits": bits, "backend": name, "grad_clip": clip}
        optimizer = cls(0.01, parameters=model, **options)
        results.append(train(model, optimizer, range(3)))
        assert optimizer.backends == (name,)
    assert_same(*results, 4e-3)
    assert np.mean(results[0]["weight"] != results[1]["weight"]) < 0.01


@pytest.mark.parametrize("backend", ["numba", "portable", "triton"])
def test_strided_gradients(backend):
    need(backend)
    results = []
    for strided in (False, True):
        paddle.seed(0)
        layer = nn.Linear(5, 7, bias_attr=False)
        gradient = paddle.randn([9, 6])[2:, 1:].T
        assert not gradient.is_contiguous()
        optimizer = mp.AdamMini(parameters=layer, epsilon=1.0, moments="fp32", backend=backend)
        optimizer.apply_gradients([(layer.weight, gradient if strided else gradient.contiguous())])
        results.append(kit.weights(layer))
    assert_same(*results, 1e-7)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_weights_with_main_grad_follow_fp32(dtype):
    from paddle.distributed.fleet.utils import mix_precision_utils as mixed

    paddle.seed(0)
    layer = kit.LoRALinear(6, 5, 2).to(dtype=dtype)
    oracles = {p: kit.oracle(mp.AdamMini, "lora", values(p)) for p in (layer.lora_A, layer.lora_B)}
    inner = mp.AdamMini(parameters=layer, moments="fp32")
    assert not inner._multi_precision
    sys.modules["paddle.amp.auto_cast"]._set_multi_precision(inner, True)  # as decorate does
    model, optimizer = mixed.MixPrecisionLayer(layer, dtype), mixed.MixPrecisionOptimizer(inner)
    for _ in range(5):
        model(paddle.randn([3, 6])).sin().sum().backward()
        for parameter, each in oracles.items():
            each.step(parameter.main_grad.numpy())
        optimizer.step()
        optimizer.clear_grad()
    for parameter, each in oracles.items():
        np.testing.assert_allclose(kit.precise(inner, parameter), each.w, 0, 3e-7)


def test_paddles_grad_scaler(monkeypatch):
    """It turns itself off unless it believes that there is a GPU."""
    gpu = SimpleNamespace(_expected_place=SimpleNamespace(is_gpu_place=lambda: True))
    monkeypatch.setattr(paddle.amp.grad_scaler, "_dygraph_tracer", lambda: gpu)
    monkeypatch.setattr(paddle.amp.grad_scaler.amp_global_state(), "amp_dtype", "float16")
    # Under NumPy 2.4, Paddle fails to print the scale that it lowers.
    monkeypatch.setattr(paddle.Tensor, "__float__", lambda tensor: float(tensor.item()))
    scaler = paddle.amp.GradScaler(init_loss_scaling=2.0**127, decr_every_n_nan_or_inf=1)
    layer = nn.Linear(3, 2, bias_attr=False)
    optimizer = mp.AdamMini(parameters=layer, moments="fp32")
    oracle, skipped = kit.oracle(mp.AdamMini, "weight", values(layer.weight)), []
    for _ in range(5):
        scaler.scale(layer(paddle.to_tensor([1.0, -2.0, 5.0])).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        skipped.append(scaler._cache_found_inf)
    assert skipped == [True, True, False, False, False]
    for _ in range(3):
        oracle.step([[1, 1], [-2, -2], [5, 5]])
    np.testing.assert_allclose(values(layer.weight), oracle.w, 0, 3e-7)


def test_other_devices_get_portable_operations(monkeypatch):
    """Off the CPU nothing is read back, so a step that changes nothing stores the old values."""
    results = []
    for kind in ("cpu", "xpu"):
        monkeypatch.setattr(mp.device_ops.PaddleOps, "kind", kind)
        paddle.seed(0)
        model = nn.Linear(6, 5).to(dtype="float16")
        model.scalar = model.create_parameter([], dtype="float32", is_bias=True)
        model.empty = model.create_parameter([0, 3], dtype="float32", is_bias=True)
        clip = nn.ClipGradByGlobalNorm(1.0)
        optimizer = mp.AdamMini(0.01, parameters=model, master_bits=32, grad_clip=clip)
        for step, size in enumerate([1.0, float("inf"), 2.0, 3.0]):
            for parameter in model.parameters():
                parameter.grad = paddle.full(parameter.shape, size, parameter.dtype)
            if step == 2:
                model.bias.clear_gradient(False)
            optimizer.step()
            optimizer.set_state_dict(optimizer.state_dict())
        results.append({n: kit.precise(optimizer, p) for n, p in model.named_parameters()})
    assert optimizer.backends == ("portable",)
    assert results[0]["scalar"] < -0.02
    assert_same(*results, 1e-6)


@pytest.mark.slow
def test_needs_no_torch():
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "import paddle, minimoment, minimoment.paddle as mp\n"
        "minimoment.register()\n"
        "layer = paddle.nn.Linear(3, 2); optimizer = mp.AdamMini(parameters=layer)\n"
        "layer(paddle.ones([3])).sum().backward(); optimizer.step(); print(optimizer.backends)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "('numba',)", done.stderr
