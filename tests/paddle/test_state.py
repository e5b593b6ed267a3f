"""Saving and resuming."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimoment.core.errors import InputError
from tests.paddle import kit
from tests.paddle.kit import assert_same, llama, mp, nn, paddle, train
from tests.released import FOLDER, with_a_rise, with_beta, with_flex, with_paddle


def numbers(state):
    tensors = {**state, **state.get("master_weights", {})}
    return {key: t.numpy() for key, t in tensors.items() if isinstance(t, paddle.Tensor)}


@pytest.mark.parametrize(
    ("cls", "dtype", "moments", "bits", "as_numpy"),
    [
        (mp.AdamMini, "float32", "bf16", 32, False),
        (mp.AdamMini, "bfloat16", "bf16", 32, True),
        (mp.AdamMini, "float16", "bf16", 32, False),
        (mp.AdamW, "float16", "fp8", 24, False),
        (mp.AdamFactored, "bfloat16", "fp8", 16, True),
    ],
)
def test_resumes_bit_for_bit(cls, dtype, moments, bits, as_numpy, tmp_path):
    def build(seed):
        model, schedule = llama(dtype), paddle.optimizer.lr.StepDecay(0.01, 1, 0.5)
        options = {"moments": moments, "master_bits": bits, "seed": seed}
        return model, schedule, cls(schedule, parameters=model, **options)

    model, schedule, optimizer = build(seed=1)
    train(model, optimizer, range(3))
    schedule.step()
    paddle.save(model.state_dict(), str(tmp_path / "model"))
    paddle.save(optimizer.state_dict(), str(tmp_path / "optimizer"))
    saved = numbers(optimizer.state_dict())

    other, _, resumed = build(seed=2)
    resumed.set_state_dict(paddle.load(str(tmp_path / "optimizer"), return_numpy=as_numpy))
    other.set_state_dict(paddle.load(str(tmp_path / "model")))
    assert_same(numbers(resumed.state_dict()), saved)
    assert_same(train(other, resumed, range(3, 6)), train(model, optimizer, range(3, 6)))
    assert_same(numbers(resumed.state_dict()), numbers(optimizer.state_dict()))


def test_the_format_is_frozen():
    layer = nn.Linear(3, 2, bias_attr=False).to(dtype="bfloat16")
    optimizer = mp.AdamMini(parameters=layer, multi_precision=True)
    train(layer, optimizer, range(2))
    state = optimizer.state_dict()
    master = state.pop("master_weights")["linear_0.w_0"]
    assert (master.shape, master.dtype) == ([3, 2], paddle.float32)
    assert {key: (t.shape, t.dtype) for key, t in state.items()} == {
        "linear_0.w_0_moment1_0": ([3, 2], paddle.bfloat16),
        "linear_0.w_0_moment2_0": ([2], paddle.float32),
        "linear_0.w_0_beta1_pow_acc_0": ([6], paddle.int64),
        "linear_0.w_0_beta2_pow_acc_0": ([1], paddle.float32),
    }
    checksums = 65448608 << 32 | 1365264689
    assert state["linear_0.w_0_beta1_pow_acc_0"].tolist() == [2, 2, 1752639628, checksums, 0, 6]


def test_a_loaded_state_is_a_copy():
    model, other = llama(), llama()
    optimizer, resumed = mp.AdamMini(parameters=model), mp.AdamMini(parameters=other)
    train(model, optimizer, [0])
    other.set_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(train(model, optimizer, [1, 2]), train(other, resumed, [1, 2]))


@pytest.mark.parametrize(
    ("cls", "moments", "tolerance"),
    [(mp.AdamW, "fp32", 1e-6), (mp.AdamMini, "fp32", 1e-6), (mp.AdamFactored, "bf16", 1e-3)],
)
def test_carries_on_from_paddles_adamw(cls, moments, tolerance):
    """The mean of a block's v is the v that the block would have had."""
    model = llama()
    oracles = {n: kit.oracle(cls, n, w, lr=0.01) for n, w in kit.weights(model).items()}
    theirs = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
    middle = train(model, theirs, range(4))
    ours = cls(0.01, parameters=model, moments=moments)
    ours.set_state_dict(theirs.state_dict())
    for step in range(6):
        for name, gradient in kit.gradients(model, step).items():
            if step == 4:
                oracles[name].w = middle[name].astype(np.float64)
            oracles[name].step(gradient)
    assert_same(train(model, ours, [4, 5]), {n: o.w for n, o in oracles.items()}, tolerance)


KEY = "linear_0.w_0_"


def as_another_parameter(state):
    state[KEY + "beta1_pow_acc_0"][3] += 1 << 32
    state.update({f"x{key}": state.pop(key) for key in list(state) if KEY in key})


DAMAGE = {
    "version 1": lambda s: s.update({KEY + "beta1_pow_acc_0": paddle.to_tensor([2, 0])}),
    "lacks moment2_0": lambda s: s.pop(KEY + "moment2_0"),
    r"should be \[4\] in float32": lambda s: s.update({KEY + "moment2_0": paddle.zeros([1])}),
    r"should be \[16, 16\]": lambda s: s.update({KEY + "moment1_0": paddle.zeros([16])}),
    "cast to float16": lambda s: s.update({KEY + "moment1_0": paddle.zeros([16, 16], "float16")}),
    "not a tensor": lambda s: s.update({KEY + "moment1_0": None}),
    "has the key": lambda s: s.update({KEY + "velocity_0": paddle.zeros([1])}),
    "other parameters": as_another_parameter,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_refused_state_changes_nothing(message):
    model = llama()
    optimizer = mp.AdamMini(parameters=model)
    train(model, optimizer, [0])
    state = {key: tensor.clone() for key, tensor in optimizer.state_dict().items()}
    train(model, optimizer, [1])
    before = numbers(optimizer.state_dict())
    DAMAGE[message](state)
    with pytest.raises(InputError, match=message):
        optimizer.set_state_dict(state)
    assert_same(numbers(optimizer.state_dict()), before)


def test_other_blocks_are_refused_and_a_missing_parameter_is_named():
    model = llama()
    optimizer = mp.AdamMini(parameters=model)
    train(model, optimizer, [0])
    with pytest.raises(InputError, match="other blocks"):
        mp.AdamFactored(parameters=model).set_state_dict(optimizer.state_dict())
    part = {key: tensor for key, tensor in optimizer.state_dict().items() if KEY not in key}
    optimizer.set_state_dict(part)
    with pytest.warns(UserWarning, match="nothing for layers.0.self_attn.q_proj.weight:"):
        train(model, optimizer, [1])


@pytest.mark.parametrize("key", with_paddle.RUNS)
def test_what_a_release_saved_resumes(key):
    run = paddle.load(str(FOLDER / "paddle-1.pdopt"))[key]
    model, optimizer = with_paddle.build(key)
    model.set_state_dict(run["weights"])
    optimizer.set_state_dict(run["state"])
    assert_goes_on(model, optimizer, run)


def test_a_file_of_version_3_resumes_in_the_middle_of_a_rise():
    run, (model, optimizer) = (
        paddle.load(str(FOLDER / "paddle-3.pdopt")),
        with_a_rise.build_paddle(),
    )
    model.set_state_dict(run["weights"])
    optimizer.set_state_dict(run["state"])
    assert optimizer.skipped_steps == 1
    assert_goes_on(model, optimizer, run)


@pytest.mark.parametrize("key", with_flex.RUNS)
def test_a_flex_checkpoint_of_a_release_resumes(key):
    folder = FOLDER / "flex-0.1.0" / key.split()[0]
    run, (model, optimizer) = paddle.load(f"{folder}.pdparams"), with_paddle.build(key)
    model.set_state_dict(run["weights"])
    optimizer._create_accumulators(None, model.parameters())
    blank = optimizer.sharded_state_dict(model.sharded_state_dict())
    paddle.distributed.load_state_dict(blank, str(folder))
    assert_goes_on(model, optimizer, run)


def assert_goes_on(model, optimizer, run):
    for parameter, gradient in zip(model.parameters(), run["gradients"], strict=True):
        parameter.grad = gradient
    optimizer.step()
    assert_same(kit.weights(model), {name: kit.values(w) for name, w in run["next"].items()}, 1e-6)


def through_a_flex_checkpoint(folder, saving, loading):
    """Save one (model, optimizer) and load another, as the Trainer of paddleformers does."""
    dist, (model, optimizer), (other, resumed) = paddle.distributed, saving, loading
    dist.save_state_dict(optimizer.sharded_state_dict(model.sharded_state_dict()), str(folder))
    resumed._create_accumulators(None, other.parameters())
    dist.load_state_dict(resumed.sharded_state_dict(other.sharded_state_dict()), str(folder))
    other.set_state_dict(model.state_dict())


@pytest.mark.parametrize(
    ("cls", "dtype", "moments", "bits"),
    [(mp.AdamMini, "bfloat16", "bf16", 32), (mp.AdamFactored, "float16", "fp8", 24)],
)
def test_a_flex_checkpoint_resumes_bit_for_bit(cls, dtype, moments, bits, tmp_path):
    pairs = [
        (model, cls(0.01, parameters=model, moments=moments, master_bits=bits, seed=seed))
        for seed, model in enumerate((llama(dtype), llama(dtype)))
    ]
    train(*pairs[0], range(3))
    through_a_flex_checkpoint(tmp_path, *pairs)
    assert_same(train(*pairs[1], range(3, 6)), train(*pairs[0], range(3, 6)))
    assert_same(*(numbers(optimizer.state_dict()) for _, optimizer in pairs))


def test_a_flex_checkpoint_that_is_not_read_or_has_other_moments(tmp_path):
    def build(moments, bits):
        model = llama("bfloat16")
        return model, mp.AdamMini(0.0, parameters=model, moments=moments, master_bits=bits)

    saving, unread, other = build("bf16", 16), build("bf16", 32), build("fp32", 16)
    before = train(*saving, [0])
    unread[1]._create_accumulators(None, unread[0].parameters())
    assert_same(train(*unread, [1]), before)
    through_a_flex_checkpoint(tmp_path, saving, other)
    with pytest.raises(InputError, match="Resume with the moments that saved it"):
        train(*other, [1])


@pytest.mark.parametrize("cls", kit.CLASSES)
@pytest.mark.parametrize("moments", ["fp32", "bf16", "fp8"])
def test_paddles_adamw_does_not_train_on_our_state(cls, moments):
    model, other = llama(), llama()
    ours = cls(parameters=model, moments=moments)
    train(model, ours, [0])
    before = kit.weights(other)
    with paddle.utils.unique_name.guard():
        theirs = paddle.optimizer.AdamW(parameters=other.parameters())
        theirs.set_state_dict(ours.state_dict())
        with pytest.raises(AssertionError, match=r"(?i)shape|dtype"):
            train(other, theirs, [1])
    assert_same(kit.weights(other), before)


def test_a_state_that_was_cast_is_refused_for_that():
    model = llama()
    optimizer = mp.AdamW(parameters=model, moments="fp8")
    train(model, optimizer, [0])
    with pytest.raises(InputError, match="has been cast to float32"):
        optimizer.set_state_dict(
            {k: t.astype("float32") for k, t in optimizer.state_dict().items()}
        )


def test_layers_that_are_made_in_another_order_keep_their_moments():
    def build(order):
        with paddle.utils.unique_name.guard():
            made = {name: nn.Linear(4, 4) for name in order}
        model = nn.LayerDict({name: made[name] for name in "ab"}).to(dtype="bfloat16")
        return model, mp.AdamMini(parameters=model, master_bits=32)

    (model, optimizer), (other, resumed) = build("ab"), build("ba")
    train(model, optimizer, range(2))
    state = optimizer.state_dict()
    other.set_state_dict(model.state_dict())
    resumed.set_state_dict(state)
    assert_same(train(other, resumed, [2]), train(model, optimizer, [2]))


HARMS = [
    lambda t: None,
    lambda t: "text",
    lambda t: t.astype("float16"),
    lambda t: t.reshape([-1])[:-1],
    lambda t: -t.astype("int64") - 1,
]


@settings(max_examples=40)
@given(st.integers(0, 999), st.sampled_from(HARMS), st.sampled_from(["fp8", "fp32"]))
def test_after_any_refusal_the_optimizer_is_what_it_was(place, harm, moments):
    def build(moments, steps):
        with paddle.utils.unique_name.guard():
            model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).to(dtype="bfloat16")
        schedule = paddle.optimizer.lr.StepDecay(0.01, 1, 0.5)
        optimizer = mp.AdamFactored(schedule, parameters=model, moments=moments, master_bits=24)
        train(model, optimizer, range(steps))
        schedule.step(steps)
        return optimizer

    optimizer, state = build("fp8", 1), build(moments, 2).state_dict()
    before = optimizer.state_dict()
    tensors, key = numbers(before), sorted(state)[place % len(state)]
    state[key] = harm(state[key]) if isinstance(state[key], paddle.Tensor) else "text"
    try:
        optimizer.set_state_dict(state)
    except InputError:
        assert_same(numbers(optimizer.state_dict()), tensors)
        assert optimizer.state_dict()["LR_Scheduler"] == before["LR_Scheduler"]
    else:
        assert optimizer.state_dict()["LR_Scheduler"] != before["LR_Scheduler"]


def test_a_norms_beta_is_a_bias_and_the_one_v_that_a_release_saved_is_spread(tmp_path):
    saved = paddle.load(str(FOLDER / "flex-0.1.0/beta.pdopt"))
    (model, direct), (other, flexed), last = (with_beta.build() for _ in range(3))
    assert [(row.role, row.blocks) for row in direct.describe()] == [("norm", 1), ("bias", 5)]
    direct.set_state_dict(saved)
    flexed._create_accumulators(None, other.parameters())
    lent = flexed.sharded_state_dict(other.sharded_state_dict())
    paddle.distributed.load_state_dict(lent, str(FOLDER / "flex-0.1.0/beta"))
    key = f"{model[0].beta.name}_moment2_0"
    for optimizer in (direct, flexed):
        assert optimizer.state_dict()[key].tolist() == saved[key].tolist() * 5
    train(model, direct, [3])
    through_a_flex_checkpoint(tmp_path, (model, direct), last)
    assert last[1].state_dict()[key].tolist() == direct.state_dict()[key].tolist()
