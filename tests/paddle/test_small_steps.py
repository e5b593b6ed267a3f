"""`momentum=False`, `master_bits=20` and `step_in_backward()`."""

import gc
import weakref

import numpy as np
import pytest

from tests.paddle import kit
from tests.paddle.kit import CLASSES, assert_same, llama, mp, nn, paddle, values


def backward(model, seed, scale=1.0, spoil=None):
    gradients = kit.gradients(model, seed)
    terms = (
        (
            p.astype("float32")
            * paddle.to_tensor(gradients[name])
            * (np.inf if name == spoil else scale)
        ).sum()
        for name, p in model.named_parameters()
    )
    sum(terms).backward()
    return gradients


def windows(model, optimizer, lengths, first=0):
    for window, length in enumerate(lengths, first):
        for each in range(length):
            backward(model, 10 * window + each)
        optimizer.step()
        optimizer.clear_grad()
    return kit.weights(model)


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("momentum", [True, False])
def test_each_pass_is_a_small_step(cls, momentum):
    model, rate = llama(), 3e-3 / 3**0.5
    optimizer = cls(
        3e-3,
        parameters=model,
        weight_decay=0.0,
        momentum=momentum,
        moments="fp32",
        max_grad_ratio=None,
    )
    optimizer.step_in_backward(accumulate=3)
    options = {
        "lr": rate,
        "betas": (0.9 ** (1 / 3) * momentum, 0.999 ** (1 / 3)),
        "weight_decay": 0,
    }
    oracles = {name: kit.oracle(cls, name, w, **options) for name, w in kit.weights(model).items()}
    for seed in range(5):
        gradients = backward(model, seed)
        assert not any(p.grad is not None and p.grad._is_initialized() for p in model.parameters())
        for name, gradient in gradients.items():
            oracles[name].step(gradient)
        if seed in (1, 4):
            optimizer.step()
    assert_same(kit.weights(model), {name: oracle.w for name, oracle in oracles.items()}, 2e-6)
    norm = np.sqrt(sum((g.astype(np.float64) ** 2).sum() for g in gradients.values()))
    assert optimizer.grad_norm.item() == pytest.approx(norm, rel=1e-5)
    with pytest.raises(ValueError, match="more than accumulate=3"), pytest.warns(match="Nothing"):
        windows(model, optimizer, [4])


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("backend", ["numba", "portable"])
def test_twenty_bits_without_momentum_resume_bit_for_bit(cls, backend):
    def start():
        model = llama("bfloat16")
        optimizer = cls(parameters=model, momentum=False, master_bits=20, backend=backend)
        optimizer.step_in_backward(accumulate=2)
        return model, optimizer

    first, second = start(), start()
    windows(*first, [2, 1])
    second[0].set_state_dict(first[0].state_dict())
    second[1].set_state_dict(first[1].state_dict())
    assert_same(windows(*first, [2], 2), windows(*second, [2], 2))
    if cls is mp.AdamFactored:
        embedding = first[1].describe()[0]
        assert embedding.state_bytes == np.prod(embedding.shape) // 2 + 4 * embedding.blocks + 20


def test_a_checkpoint_of_the_mode_goes_on_as_an_ordinary_one():
    model, other = llama(), llama()
    small = mp.AdamFactored(parameters=model, momentum=False)
    small.step_in_backward(accumulate=4)
    windows(model, small, [4, 4])
    ordinary = mp.AdamFactored(parameters=other)
    ordinary.set_state_dict(small.state_dict())
    windows(other, ordinary, [4])
    first, step = ordinary.state_dict()["linear_0.w_0_beta1_pow_acc_0"].tolist()[:2]
    assert (first & 0xFFFFFFFF, step) == (3, 3)  # version 3, and steps of one pass


def test_a_tensor_that_overflows_is_left_alone_and_the_scaler_is_told():
    model, scaler = llama(), paddle.amp.GradScaler()
    # Paddle switches a scaler off on a CPU.
    scaler._enable, scaler._scale = True, paddle.to_tensor([64.0])
    optimizer, spoilt = mp.AdamFactored(parameters=model), next(iter(kit.weights(model)))
    optimizer.step_in_backward(scaler=scaler)
    before, verdicts = kit.weights(model), []
    for spoil in (spoilt, None):
        gradients = backward(model, 0, 64.0, spoil)
        optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([False]))
        optimizer.step()
        verdicts.append(optimizer._get_auxiliary_var("found_inf"))
        if spoil:
            assert [n for n, w in kit.weights(model).items() if (w == before[n]).all()] == [spoilt]
    assert verdicts == [True, False]
    norm = np.sqrt(sum((g.astype(np.float64) ** 2).sum() for g in gradients.values()))
    assert optimizer.grad_norm.item() == pytest.approx(norm, rel=1e-5)


def test_recompute_gives_the_weights_of_the_ordinary_step():
    from paddle.distributed.fleet.utils import recompute

    found = []
    for early in (False, True):
        paddle.seed(0)
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        optimizer = mp.AdamFactored(parameters=model)
        if early:
            optimizer.step_in_backward()
        for _ in range(2):
            x = model[0](paddle.ones([2, 4]))
            for layer in model[1:]:
                x = recompute(layer, x, preserve_rng_state=False)
            x.square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        found.append(kit.weights(model))
    assert_same(*found)


def test_unfreezing_a_second_optimizer_remove_and_freeing():
    layer = nn.Linear(3, 3)
    layer.bias.stop_gradient = True
    first, second = (mp.AdamW(parameters=layer.parameters()) for _ in range(2))
    first.step_in_backward()
    layer.bias.stop_gradient = False
    layer(paddle.ones([3])).sum().backward()
    assert (values(layer.bias) < 0).all()
    with pytest.raises(ValueError, match="Another optimizer steps"):
        second.step()
    second.step_in_backward().remove()
    before = kit.weights(layer)
    layer(paddle.ones([3])).sum().backward()
    assert_same(kit.weights(layer), before)
    second.clear_grad()
    second.step_in_backward()
    alive = weakref.ref(second)
    del layer, first, second
    gc.collect()
    assert alive() is None


def test_clipping_is_refused():
    optimizer = mp.AdamW(parameters=nn.Linear(3, 3), grad_clip=nn.ClipGradByGlobalNorm(1.0))
    with pytest.raises(ValueError, match="grad_clip"):
        optimizer.step_in_backward()


def test_a_gradient_that_was_set_by_hand_is_refused():
    layer = nn.Linear(4, 3, bias_attr=False)
    (optimizer := mp.AdamFactored(parameters=layer)).step_in_backward()
    with pytest.raises(ValueError, match="weight, which no backward pass has made"):
        optimizer.apply_gradients([(layer.weight, paddle.ones([4, 3]))])
    layer.weight.grad = paddle.ones([4, 3])
    with pytest.raises(ValueError, match="weight, which no backward pass has made"):
        optimizer.step()
