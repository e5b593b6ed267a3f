"""`step_in_backward=true` in the real Trainer. `make test-trainers` runs it on release 4 too."""

import copy
import math

import pytest
import torch
from transformers import Trainer, TrainerCallback

import minimoment as mm
from minimoment.core.errors import InputError
from minimoment.trainers import use_optimizer
from tests.logs import said
from tests.models import tiny_qwen2
from tests.trainers.common import (
    IN_BACKWARD,
    arguments,
    bytes_a_parameter,
    dataset,
    grad_norms,
    train,
    trainer_for,
    weights,
)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def registered():
    mm.register()


def build(folder, model=None, **settings):
    args = arguments(folder, **{**IN_BACKWARD, **settings})
    return trainer_for(args, model or tiny_qwen2().bfloat16(), eval_dataset=dataset(size=2))


def assert_identical(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def assert_unhooked(model):
    before, tokens = weights(model), dataset()[0]["input_ids"][None]
    model(tokens, labels=tokens).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)
    model.zero_grad()


@pytest.mark.parametrize("route", ["flag", "use_optimizer", "both"])
def test_it_equals_a_plain_loop_with_a_short_last_window(tmp_path, caplog, route):
    settings = {"gradient_accumulation_steps": 3, "max_steps": 2, "per_device_train_batch_size": 1}
    other = {"optim": "adamw_torch"} if route == "use_optimizer" else {}
    trainer, batches = build(tmp_path, **settings, **other), []
    trainer.train_dataset = dataset(size=5)
    model = copy.deepcopy(trainer.model)
    trainer.model.register_forward_pre_hook(lambda _, __, kw: batches.append(kw), with_kwargs=True)
    if route != "flag":
        use_optimizer(trainer, "adamw_factored")
    trainer.train()
    assert said(caplog) == [
        "minimoment steps in the backward pass: the 3 accumulated batches are not summed, each is "
        "a small step at lr/sqrt(3); max_grad_norm=0.25 became max_grad_ratio=2, for each tensor; "
        "grad_norm is the last batch's."
    ]

    options = {"momentum": False, "master_bits": 20, "max_grad_ratio": 2, "model": model}
    named = dict(model.named_parameters())
    groups = [
        {"params": [named[name] for name in g["param_names"]], "weight_decay": g["weight_decay"]}
        for g in trainer.optimizer.param_groups
    ]
    optimizer, norms = mm.AdamFactored(groups, 3e-3, (0.8, 0.95), 1e-5, **options), []
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 2)
    optimizer.step_in_backward(accumulate=3)
    assert len(batches) == 5
    for window in batches[:3], batches[3:]:
        for batch in window:
            model(**batch).loss.backward()
        norms.append(optimizer.grad_norm.item())
        optimizer.step()
        schedule.step()
    assert_identical(trainer.model, model)
    assert grad_norms(trainer) == norms
    assert min(norms) > 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_resuming_is_exact_with_evaluation_and_checkpointing(tmp_path, reentrant):
    settings = {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": reentrant},
    }
    saving = {"save_strategy": "steps", "eval_strategy": "steps", "eval_steps": 4}
    whole, again = build(tmp_path, **settings, **saving), build(tmp_path, **settings)
    train(whole)
    train(again, tmp_path / "checkpoint-2")
    assert_identical(again.model, whole.model)
    assert any("eval_loss" in line for line in whole.state.log_history)


@pytest.mark.parametrize(("first", "steps"), [("ordinary", 8), ("in backward", 4)])
def test_a_checkpoint_moves_between_the_modes(tmp_path, first, steps):
    modes = [{"optim_args": None}, {}]
    before, after = modes if first == "ordinary" else modes[::-1]
    whole = build(tmp_path, save_strategy="steps", **before)
    train(whole)
    moved = build(tmp_path, **after)
    optimizer = train(moved, tmp_path / "checkpoint-2")
    assert {int(state["step"]) for state in optimizer.state.values()} == {steps}
    losses = [trainer.evaluate()["eval_loss"] for trainer in (whole, moved)]
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


@pytest.mark.parametrize("route", ["flag", "use_optimizer"])
def test_the_hooks_go_however_training_ends(tmp_path, route):
    class Interrupt(TrainerCallback):
        def on_substep_end(self, *_, **__):
            raise KeyboardInterrupt

    other = {"optim": "adamw_torch"} if route == "use_optimizer" else {}
    trainer = build(tmp_path, max_steps=1, **other)
    if other:
        use_optimizer(trainer, "adamw_factored")
    trainer.add_callback(Interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert_unhooked(trainer.model)
    trainer.remove_callback(Interrupt)
    for steps in (3, 5):
        assert {int(state["step"]) for state in train(trainer).state.values()} == {steps}
        assert_unhooked(trainer.model)
    assert "clip_grad_norm_" not in vars(trainer.accelerator)
    assert type(train(build(tmp_path, trainer.model, optim="adamw_mini"))) is mm.AdamMini


def test_fp16_weights_train_and_resume_under_the_loss_scaler(tmp_path):
    def scaled(**settings):
        trainer = build(tmp_path, tiny_qwen2().half(), **settings)
        # What `--fp16` sets up on a GPU. The first window overflows.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**24, backoff_factor=2.0**-12)
        return trainer

    whole, again = scaled(save_strategy="steps"), scaled()
    whole.train()
    again.train(str(tmp_path / "checkpoint-2"))
    assert_identical(again.model, whole.model)
    assert whole.accelerator.scaler.get_scale() == 2**12
    assert all(weight.isfinite().all() for weight in whole.model.parameters())
    overflowed, *norms = grad_norms(whole)

    # The reference has fp32 weights. It must skip the first window too, or its weights differ.
    plain = build(tmp_path, tiny_qwen2())
    plain.accelerator.scaler = torch.amp.GradScaler("cpu", 1.0)

    def overflow_in_the_first_window(model, inputs, output):
        if plain.state.global_step == 0:
            output.loss.register_hook(lambda gradient: gradient * math.inf)

    plain.model.register_forward_hook(overflow_in_the_first_window)
    plain.train()
    assert not math.isfinite(overflowed)
    assert norms == pytest.approx(grad_norms(plain)[1:], rel=torch.finfo(torch.float16).eps)
    assert not torch.equal(whole.model.lm_head.weight, tiny_qwen2().half().lm_head.weight)


@pytest.mark.parametrize(
    ("settings", "ratio", "words"),
    [
        ({"optim_args": "step_in_backward=true,max_grad_ratio=3"}, 3, "became max_grad_ratio=3"),
        ({"max_grad_norm": 0}, 10, "clipping is max_grad_ratio=10"),
        ({"optim": "adamw_16bit_moment"}, None, "=0.25 is not used, and nothing is clipped"),
        ({"gradient_accumulation_steps": 1}, 2, "each batch is one step"),
    ],
)
def test_the_line_tells_what_really_happens(tmp_path, caplog, settings, ratio, words):
    assert train(build(tmp_path, max_steps=1, **settings)).max_grad_ratio == ratio
    (line,) = said(caplog)
    assert words in line


def test_switched_off_it_is_the_ordinary_step(tmp_path, caplog):
    optimizer = train(build(tmp_path, max_steps=1, optim_args="step_in_backward=false"))
    assert {int(state["step"]) for state in optimizer.state.values()} == {1}
    assert said(caplog) == []


def test_fp32_weights_get_a_warning(tmp_path, caplog):
    build(tmp_path, tiny_qwen2(), max_steps=1).train()
    assert "dtype=torch.bfloat16" in said(caplog)[1]


def test_what_cannot_work_is_refused_before_a_step(tmp_path):
    with pytest.raises(InputError, match="use max_grad_ratio=2"):
        arguments(tmp_path, optim_args="step_in_backward=true,max_grad_norm=1")
    with pytest.raises(InputError, match="auto_find_batch_size, whose failed tries"):
        build(tmp_path, auto_find_batch_size=True)
    trainer = build(tmp_path)
    trainer.args.auto_find_batch_size = True
    with pytest.raises(InputError, match="auto_find_batch_size"):
        trainer.train()
    trainer = build(tmp_path)
    trainer.args._n_gpu = 2
    with pytest.raises(InputError, match=r"nn\.DataParallel.*CUDA_VISIBLE_DEVICES=0"):
        trainer.train()

    class OwnLoop(Trainer):
        def train(self):
            self.callback_handler.on_train_begin(self.args, self.state, self.control)

    with pytest.raises(InputError, match="loop of its own"):
        trainer_for(arguments(tmp_path, **IN_BACKWARD), cls=OwnLoop).train()


def test_a_run_holds_little_more_than_its_weights(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8}
    ours, ordinary = (
        bytes_a_parameter(tmp_path, f"{mode}momentum=false,master_bits=20", tokens=4, **sizes)
        for mode in ("step_in_backward=true,", "")
    )
    print(f"bytes a parameter: {ours:.2f}, and {ordinary:.2f} with the ordinary step")
    assert 2.5 < ours < 2.9
    assert ordinary - ours > 1.7
