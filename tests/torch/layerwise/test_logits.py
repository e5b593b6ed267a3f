"""Lazy logits and the chunked loss give the untouched model's loss and gradients."""

import copy
import io
import pickle
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from minimoment.core.errors import InputError
from minimoment.tools.profiling.memory import PeakMeter
from minimoment.torch.layerwise import loss
from minimoment.torch.layerwise.lazy_tensor import HeadCall, LazyLogits
from minimoment.torch.layerwise.logits import LazyHead, find_heads
from tests.models import TINY, seeded, tiny_causal_lm, tiny_llama

V = TINY["vocab_size"]
TOKENS = seeded(torch.randint, 3, V, (2, 13))
LABELS = TOKENS.masked_fill(TOKENS % 5 == 0, -100)
PER_CLASS = seeded(torch.rand, V)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_TOKENS", 7)
    monkeypatch.setattr(loss, "SOFTMAX_ELEMENTS", 4 * V)


@pytest.fixture
def stays_lazy(monkeypatch):
    """The test must take a loss in chunks, and must not compute whole logits."""
    calls, real = [], loss.chunked_loss
    monkeypatch.setattr(loss, "chunked_loss", lambda *args: calls.append(1) or real(*args))
    monkeypatch.setattr(HeadCall, "materialize", lambda _: pytest.fail("materialised"))
    yield
    assert calls


class Nano(nn.Module):
    """A model in nanoGPT's style."""

    def __init__(self, vocabulary=V):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, 16)
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(16, 16), nn.Tanh())])
        self.head = nn.Linear(16, vocabulary)

    def forward(self, tokens=TOKENS):
        return self.head(self.blocks[0](self.embed(tokens)))


def flat_loss(logits, labels=LABELS, **options):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1), **options)


def outcome(model, compute, context):
    model.zero_grad()
    with context:
        result = seeded(compute, model)
        result.backward(torch.linspace(0.3, 1, result.numel()).view(result.shape).to(result))
    return result, {name: weight.grad for name, weight in model.named_parameters()}


def assert_same(model, compute, **tolerance):
    expected = outcome(model, compute, nullcontext())
    actual = outcome(model, compute, LazyHead(model))
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)


def build(auto, model_type, **options):
    config = transformers.AutoConfig.for_model(model_type, **options)
    return seeded(getattr(transformers, auto).from_config, config)


SEQ2SEQ = {
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 16 for side in ("encoder", "decoder")},
    **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
    "d_model": 16,
    "vocab_size": V,
}


def bart():
    model = build("AutoModelForSeq2SeqLM", "bart", **SEQ2SEQ)
    model.final_logits_bias += PER_CLASS
    return model


def lora(**options):
    config = peft.LoraConfig(**{"target_modules": ["q_proj"], **options}, init_lora_weights=False)
    return peft.get_peft_model(tiny_llama(), config)


MODELS = {
    "llama": tiny_llama,
    "tied": lambda: tiny_llama(tie_word_embeddings=True),
    "gemma2": lambda: tiny_causal_lm("gemma2", head_dim=16, final_logit_softcapping=0.5),
    "cohere": lambda: tiny_causal_lm("cohere"),
    "granite": lambda: tiny_causal_lm("granite", logits_scaling=3.0),
    "gpt2": lambda: tiny_causal_lm("gpt2"),
    "mixtral": lambda: tiny_causal_lm("mixtral", output_router_logits=True),
    "bart": bart,
    "t5": lambda: build("AutoModelForSeq2SeqLM", "t5", num_layers=1, d_ff=16, d_kv=4, **SEQ2SEQ),
    "lora": lora,
    "lora with a trained head": lambda: lora(modules_to_save=["lm_head"]),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_models_own_loss(name, stays_lazy):
    assert_same(MODELS[name](), lambda model: model(input_ids=TOKENS, labels=LABELS).loss)


def test_whisper(stays_lazy):
    options = {**SEQ2SEQ, "num_mel_bins": 4, "max_source_positions": 5}
    model = build("AutoModelForSpeechSeq2Seq", "whisper", **options)
    assert_same(model, lambda model: model(torch.randn(2, 4, 10), labels=LABELS).loss)


def test_llava(stays_lazy):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 4, "patch_size": 2}
    configs = {"text_config": dict(TINY), "vision_config": vision, "image_token_index": 0}
    model = build("AutoModelForImageTextToText", "llava", **configs)
    tokens = TOKENS.masked_fill(torch.arange(13) < 4, 0)
    assert_same(model, lambda model: model(tokens, torch.randn(2, 3, 4, 4), labels=LABELS).loss)


def test_a_users_loss_on_the_outputs_of_a_wrapped_model(stays_lazy):
    def compute(wrapper):
        logits = wrapper["model"](TOKENS).logits.float()
        return flat_loss(logits[..., :-1, :].contiguous(), LABELS[:, 1:].contiguous())

    assert_same(nn.ModuleDict({"model": tiny_llama()}), compute)


CHUNKED = {
    "transposed": lambda x: nn.CrossEntropyLoss()(x.transpose(1, 2), LABELS),
    "permuted": lambda x: F.cross_entropy(x.permute(1, 2, 0), LABELS.T, reduction="none"),
    "reshaped": lambda x: F.cross_entropy(x[:, 1:].reshape(24, -1), LABELS[:, 1:].flatten()),
    "one row": lambda x: F.cross_entropy(x[1], LABELS[1]),
    "padded vocabulary": lambda x: flat_loss(x[..., :200].contiguous(), TOKENS % 200),
    "sum": lambda x: flat_loss(x, reduction="sum") / 7,
    "smoothed": lambda x: flat_loss(x, label_smoothing=0.1, weight=PER_CLASS),
    "other ignore_index": lambda x: flat_loss(x, TOKENS, ignore_index=int(TOKENS[0, 0])),
    "all ignored": lambda x: flat_loss(x, torch.full_like(LABELS, -100)),
    "elementwise": lambda x: flat_loss((3 * x.sigmoid() - 1).double() / torch.tensor(0.5)),
    "masked": lambda x: flat_loss(x.masked_fill(PER_CLASS > 0.9, -3.0)),
    "nll_loss": lambda x: F.nll_loss(x.log_softmax(-1).flatten(0, 1), LABELS.flatten()),
    "two losses": lambda x: flat_loss(x) + flat_loss(x * 2, TOKENS),
    "detached": lambda x: flat_loss(x) * flat_loss(x.detach()),
}


@pytest.mark.parametrize("name", CHUNKED)
def test_spellings_of_the_loss(name, stays_lazy):
    assert_same(seeded(Nano), lambda model: CHUNKED[name](model()))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


def write_through_a_view(x):
    before, view = x * 2, x.view(-1, V)
    x[:, :, :5] = -1.0
    return flat_loss(view) + flat_loss(before)


def with_hook(x):
    x.register_hook(lambda grad: grad * 3)
    return flat_loss(x * 2)


def with_retained_gradient(x):
    x.retain_grad()
    result = flat_loss(x)
    result.backward(retain_graph=True)
    return result * x.grad.norm()


def change_an_operand(x):
    bias = PER_CLASS.clone()
    x = x + bias
    bias.zero_()
    return flat_loss(x) + x.square().mean()


def under_no_grad(x):
    with torch.no_grad():
        other = x * 2
    return flat_loss(x) + flat_loss(other.requires_grad_())


FALLING_BACK = {
    "another loss": lambda x: x.tanh().logsumexp(-1).mean(),
    "chunked and whole": lambda x: flat_loss(x) + x.square().mean(),
    "soft labels": lambda x: F.cross_entropy(x[0], torch.rand(13, V)),
    "bias for each token": lambda x: flat_loss(x + torch.rand(13, V)),
    "product of logits": lambda x: flat_loss(x * x),
    "classes cut up": lambda x: F.cross_entropy(x.view(-1, 13), torch.arange(2 * V) % 13),
    "custom function": lambda x: flat_loss(Reversed.apply(x)),
    "in place": lambda x: flat_loss(x.mul_(2)),
    "shape in place": lambda x: flat_loss(x.unsqueeze_(0)[0]),
    **{
        each.__name__: each
        for each in (
            *(write_through_a_view, with_hook, with_retained_gradient),
            *(change_an_operand, under_no_grad),
        )
    },
}


@pytest.mark.parametrize("name", FALLING_BACK)
def test_any_other_use_is_correct(name):
    assert_same(seeded(Nano), lambda model: FALLING_BACK[name](model()))


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.tolist(),
        lambda x: x.detach().numpy().tolist(),
        lambda x: repr(x.detach()),
        lambda x: f"{x[0, 0, 0]:.3f}",
        lambda x: x.data_ptr() > 0,
        lambda x: x.argmax(-1).tolist(),
        lambda x: pickle.loads(pickle.dumps(x)).tolist(),
        lambda x: saved_and_loaded(x).tolist(),
        lambda x: copy.deepcopy(x.detach()).tolist(),
    ],
)
def test_reading(read):
    model = seeded(Nano)
    expected = read(model())
    with LazyHead(model):
        assert isinstance(logits := model(), LazyLogits)
        assert read(logits) == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("how", ["weights", "autocast", "autocast of the model"])
def test_16_bits(dtype, how, stays_lazy):
    def compute(model):
        with torch.autocast("cpu", dtype, enabled=how != "weights"):
            logits = model()
            assert logits.dtype == dtype
            if how != "autocast of the model":
                return flat_loss(logits)
        return flat_loss(logits.float())

    model = seeded(Nano).to(dtype if how == "weights" else torch.float32)
    assert_same(model, compute, rtol=0.02, atol=3e-4)


def test_fp16_does_not_overflow_where_the_mean_would_not(stays_lazy):
    model = Nano().half()
    nn.init.zeros_(model.head.weight)
    with LazyHead(model):
        logits = model.head(torch.full((100, 16), 1000.0).half())
        flat_loss(logits.float(), torch.zeros(100).long()).backward()
    assert model.head.weight.grad.isfinite().all()


def test_a_bf16_gradient_does_not_stall_over_many_tokens():
    model, tokens = seeded(Nano).bfloat16(), TOKENS.repeat(1, 200)
    grads = [
        outcome(model, lambda model: flat_loss(model(tokens).float(), tokens), context)[1]
        for context in (nullcontext(), LazyHead(model))
    ]
    expected, actual = (each["head.weight"].float() for each in grads)
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_a_retained_graph_runs_again(stays_lazy):
    def compute(model):
        result = flat_loss(model())
        result.backward(retain_graph=True)
        return result

    assert_same(seeded(Nano), compute)


def test_a_loss_inside_a_checkpoint(stays_lazy):
    def compute(model):
        return checkpoint(lambda: flat_loss(model().tanh()).square(), use_reentrant=False)

    assert_same(seeded(Nano), compute)


def test_a_second_derivative_is_refused():
    with LazyHead(model := Nano()), pytest.raises(InputError, match="create_graph"):
        torch.autograd.grad(flat_loss(model()), model.head.weight, create_graph=True)


@pytest.mark.parametrize("told_by", ["before_update", "exit"])
def test_logits_are_those_of_the_old_weights(told_by):
    model = seeded(Nano)
    expected = model() * 2
    with LazyHead(model) as head:
        logits = model() * 2
        if told_by == "before_update":
            head.before_update()
            model.head.weight.data.zero_()
    model.head.bias.data.zero_()
    assert torch.equal(logits, expected)


def test_an_unannounced_change_is_reported():
    with LazyHead(model := Nano()):
        logits = model()
        nn.init.zeros_(model.head.weight)
        with pytest.raises(InputError, match="changed in place"):
            logits.sum()


def test_a_weight_that_is_freed_after_its_forward_pass(stays_lazy):
    model = seeded(Nano)
    expected = outcome(model, lambda model: flat_loss(model()), nullcontext())

    def compute(model):
        logits = model()
        model.head.weight.data.fill_(torch.nan)
        return flat_loss(logits)

    head = LazyHead(model)
    head.weight_may_be_freed = True
    torch.testing.assert_close(outcome(model, compute, head), expected)


def test_what_is_left_alone():
    model = Nano()
    with LazyHead(model):
        assert type(model(TOKENS[:1, :7])) is torch.Tensor
        assert type(copy.deepcopy(model)()) is torch.Tensor
        assert type(pickle.loads(pickle.dumps(model))()) is torch.Tensor
        with torch.no_grad():
            assert type(model()) is torch.Tensor
    assert "forward" not in vars(model.head)
    model.head.forward = model.head.forward
    assert not find_heads(model)
    assert not find_heads(lora(target_modules=["lm_head"]))


@pytest.mark.parametrize("frozen", [False, True])
def test_memory_is_one_gradient_and_one_chunk(monkeypatch, frozen):
    monkeypatch.setattr(loss, "CHUNK_TOKENS", 16)
    monkeypatch.setattr(loss, "SOFTMAX_ELEMENTS", 2 * 20000)
    model, tokens = Nano(20000), TOKENS.repeat(1, 8)
    model.embed.requires_grad_(False)
    model.head.requires_grad_(not frozen)
    with LazyHead(model), PeakMeter() as meter:
        flat_loss(model(tokens), tokens).backward()
    chunk = gradient = 16 * 20000 * 4
    assert meter.added_bytes < 1.7 * chunk + (0 if frozen else gradient)


class LargestStorage(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


def test_fake_tensors(stays_lazy):
    with FakeTensorMode():
        model, tokens = Nano(), torch.zeros(2, 13).long()
        with LazyHead(model), LargestStorage() as mode:
            flat_loss((model(tokens) + torch.zeros(1, V)).tanh(), tokens).backward()
    assert mode.largest == model.head.weight.grad.nbytes


def test_fake_tensors_materialize():
    with FakeTensorMode(), LazyHead(model := Nano()), LargestStorage():
        model(torch.zeros(2, 13).long()).tanh().sum().backward()
    assert model.head.weight.grad is not None


def test_on_a_device(second_device):
    model = seeded(Nano)
    logits = model().tanh()
    expected = outcome(model, lambda model: flat_loss(model().tanh()), nullcontext())
    model = seeded(Nano).to("sim")
    with LazyHead(model) as head:
        lazy = model(TOKENS.to("sim")).tanh()
        result = flat_loss(lazy, LABELS.to("sim"))
        (0.3 * result).backward()
        head.before_update()
        model.head.weight.data.zero_()
    actual = result, {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close((actual, lazy.cpu()), (expected, logits), check_device=False)
