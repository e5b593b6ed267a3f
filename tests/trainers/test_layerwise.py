"""`layerwise=true` in the real Trainer. `make test-trainers` runs it on release 4 too."""

import math
import os
from unittest import mock

import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback

import minimoment as mm
from minimoment.core.errors import InputError
from minimoment.trainers import use_optimizer
from tests.logs import said
from tests.models import tiny_qwen2
from tests.tools.plan.measure import no_emulated_bf16
from tests.tools.watch import kit
from tests.trainers.common import (
    arguments,
    bytes_a_parameter,
    grad_norms,
    ragged_dataset,
    train,
    weights,
)

pytestmark = pytest.mark.slow

ORDINARY = "moments=fp32"
LAYERWISE = f"{ORDINARY},layerwise=true"
#: With any optimizer, 4.51 resumes at the wrong batch if an epoch ends in a short window.
EPOCH = 6 if transformers.__version__.startswith("4.51.") else 5


@pytest.fixture(autouse=True)
def registered():
    mm.register()
    with mock.patch.dict(os.environ):  # transformers 4 leaves its mixed precision there.
        yield


def build(folder, optim_args=LAYERWISE, model=None, cls=Trainer, optimizer=None, **settings):
    """Windows of three batches and of two, in turn. No two batches are equally long."""
    settings = {
        "optim": "adamw_factored",
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 3,
        **settings,
    }
    return cls(
        model=model or tiny_qwen2(attention_dropout=0.1),
        args=arguments(folder, optim_args=optim_args, **settings),
        train_dataset=ragged_dataset(EPOCH),
        eval_dataset=ragged_dataset(1),
        optimizers=(optimizer, None),
    )


def trained(*args, **settings):
    trainer = build(*args, **settings)
    trainer.train()
    return trainer


def assert_same_run(ours, theirs):
    torch.testing.assert_close(weights(ours.model), weights(theirs.model), rtol=0, atol=2e-6)
    assert grad_norms(ours) == pytest.approx(grad_norms(theirs), rel=1e-5)


def assert_identical(first, second):
    torch.testing.assert_close(weights(first.model), weights(second.model), rtol=0, atol=0)


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    mm.register()
    trainer = trained(tmp_path_factory.mktemp("ordinary"), ORDINARY, save_strategy="steps")
    assert min(grad_norms(trainer)) > 2 * trainer.args.max_grad_norm
    return trainer


@pytest.mark.parametrize("route", ["flag", "use_optimizer", "checkpointing"])
def test_it_equals_the_ordinary_run(tmp_path, caplog, ordinary, route):
    settings = {
        "flag": {},
        "use_optimizer": {"optim": "adamw_torch"},
        "checkpointing": {
            "gradient_checkpointing": True,
            "gradient_checkpointing_kwargs": {"use_reentrant": True},
        },
    }
    trainer = build(tmp_path, **settings[route])
    if route == "use_optimizer":
        use_optimizer(trainer, "adamw_factored")
    optimizer = train(trainer)
    assert_same_run(trainer, ordinary)
    line, cost = said(caplog)
    assert line == (
        "minimoment steps layerwise, with one block's gradients alive: the clip at 0.25 is exact."
    )
    assert "undoes some of layerwise's saving: the weights are fp32" in cost
    assert (optimizer._layerwise, optimizer.max_grad_norm) == (None, None)
    assert "clip_grad_norm_" not in vars(trainer.accelerator)


@pytest.mark.parametrize(
    ("own", "trainers", "words"),
    [("", 0, "nothing is clipped"), (0.1, 0.25, "at 0.1"), (0.5, 0.25, "at 0.25"), (0.1, 0, "0.1")],
)
def test_the_lower_of_two_limits_clips(tmp_path, caplog, own, trainers, words):
    option = own and f",max_grad_norm={own}"
    ours, theirs = (
        trained(tmp_path, each + option, max_grad_norm=trainers, max_steps=2)
        for each in (LAYERWISE, ORDINARY)
    )
    assert_same_run(ours, theirs)
    assert words in said(caplog)[0]


def test_a_callback_may_change_the_limit(tmp_path):
    class Tighten(TrainerCallback):
        def on_step_end(self, args, *_, **__):
            args.max_grad_norm /= 10

    def tightened(options):
        trainer = build(tmp_path, options, max_steps=2)
        trainer.add_callback(Tighten)
        trainer.train()
        return trainer

    assert_same_run(tightened(LAYERWISE), tightened(ORDINARY))


@pytest.mark.parametrize("clip", ["exact", "predicted"])
def test_resuming_is_exact_with_evaluation_and_autocast(tmp_path, clip):
    def bf16(**settings):
        options = f"layerwise=true,clip={clip},master_bits=20"
        return build(tmp_path, options, tiny_qwen2().bfloat16(), bf16=True, **settings)

    whole, again = bf16(save_strategy="steps", eval_strategy="steps", eval_steps=1), bf16()
    train(whole)
    optimizer = train(again, tmp_path / "checkpoint-2")
    assert_identical(again, whole)
    assert grad_norms(again) == grad_norms(whole)
    assert bool(optimizer._gradient_shares) == (clip == "predicted")
    assert any("eval_loss" in line for line in whole.state.log_history)


def test_a_checkpoint_moves_between_the_modes(tmp_path, ordinary):
    trained(tmp_path, save_strategy="steps")
    for options, folder in [(ORDINARY, tmp_path), (LAYERWISE, ordinary.args.output_dir)]:
        moved = build(tmp_path, options)
        train(moved, f"{folder}/checkpoint-2")
        assert_same_run(moved, ordinary)


def test_an_overflow_skips_the_step_and_the_scheduler(tmp_path):
    def scaled(options, model):
        trainer = build(tmp_path, options, model)
        # What `--fp16` sets up on a GPU.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**10)
        trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = True, "fp16"

        def overflow_in_the_second_window(model, inputs, output):
            if trainer.state.global_step == 1:
                output["loss"].register_hook(lambda gradient: gradient * math.inf)

        model.register_forward_hook(overflow_in_the_second_window)
        try:
            trainer.train()
        finally:
            trainer.accelerator.state._mixed_precision = "no"
        assert trainer.lr_scheduler.last_epoch == 3
        assert trainer.accelerator.scaler.get_scale() == 2**9
        return trainer

    theirs = scaled(ORDINARY, tiny_qwen2())
    ours, half = scaled(LAYERWISE, tiny_qwen2()), scaled(LAYERWISE, tiny_qwen2().half())
    for trainer in ours, half:
        assert not math.isfinite(grad_norms(trainer)[1])
        assert grad_norms(trainer) == pytest.approx(grad_norms(theirs), rel=0.01, nan_ok=True)
    torch.testing.assert_close(weights(ours.model), weights(theirs.model), rtol=0, atol=2e-3)


def test_a_script_may_call_layerwise_itself(tmp_path):
    def by_hand(layerwise):
        model = tiny_qwen2()
        optimizer = mm.AdamFactored(model, lr=3e-3, eps=1e-5, moments="fp32")
        handle = mm.layerwise(model, optimizer) if layerwise else None
        trainer = trained(tmp_path, None, model, optimizer=optimizer, optim="adamw_torch")
        assert optimizer._layerwise is handle
        return trainer

    assert_same_run(by_hand(True), by_hand(False))


def test_watch_records_the_ordinary_run(tmp_path):
    class Watch(TrainerCallback):
        def on_train_begin(self, args, *_, model, optimizer, **__):
            mm.watch(model, optimizer, f"{args.output_dir}/watch", every=2)

    for name, options in [("ours", LAYERWISE), ("theirs", ORDINARY)]:
        trainer = build(tmp_path / name, options)
        trainer.add_callback(Watch)
        trainer.train()
    folders = tmp_path / "ours/watch", tmp_path / "theirs/watch"
    assert kit.findings(*folders, notes=True) == []
    for figure in "loss", "backward_norm", "optimizer_norm":
        ours, theirs = (kit.recorded(folder, figure) for folder in folders)
        assert ours == pytest.approx(theirs, rel=1e-4)
        assert list(ours) == [1, 2, 3, 4]


def test_what_cannot_work_is_refused_before_a_step(tmp_path):
    def refused(words, trainer):
        before = weights(trainer.model)
        with pytest.raises(InputError, match=words):
            trainer.train()
        torch.testing.assert_close(weights(trainer.model), before, rtol=0, atol=0)
        assert "forward" not in vars(trainer.model)

    with pytest.raises(InputError, match="layerwise does not work with auto_find_batch_size"):
        build(tmp_path, auto_find_batch_size=True)
    trainer = build(tmp_path)
    trainer.args._n_gpu = 2
    refused(r"layerwise does not work with nn\.DataParallel.*torchrun", trainer)
    refused("layerwise does not work with optim=adamw_torch", build(tmp_path, optim="adamw_torch"))

    class OwnLoop(Trainer):
        def train(self):
            self.callback_handler.on_train_begin(self.args, self.state, self.control)

    class NoCallbacks(Trainer):
        def train(self):
            self.create_optimizer().step()

    class OwnClip(Trainer):
        def training_step(self, model, *args, **kwargs):
            loss = super().training_step(model, *args, **kwargs)
            self.accelerator.clip_grad_norm_(model.parameters(), self.args.max_grad_norm)
            return loss

    class EarlyNorm(Trainer):
        def training_step(self, model, *args, **kwargs):
            loss = super().training_step(model, *args, **kwargs)
            if self.accelerator.sync_gradients:
                self.accelerator.clip_grad_norm_(model.parameters(), math.inf).isnan()
            return loss

    refused(r"loop of its own.*minimoment\.layerwise", build(tmp_path, cls=OwnLoop))
    refused("loop of its own", build(tmp_path, cls=NoCallbacks))
    refused("besides the Trainer's own", build(tmp_path, cls=OwnClip))
    refused("norm before optimizer.step", build(tmp_path, cls=EarlyNorm))


def test_a_run_holds_little_more_than_its_weights(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8}
    options = "layerwise=true,momentum=false,master_bits=20"
    with no_emulated_bf16():
        assert 2.5 < bytes_a_parameter(tmp_path, options, tokens=4, **sizes) < 3.0
