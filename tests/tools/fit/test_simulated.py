"""`--fit` in the real Trainer, on the simulated GPU. These run under `--simulate device`."""

import gc
import os
import random
from unittest import mock

import pytest
import torch
import transformers
from transformers import Trainer

import minimoment as mm
from minimoment.cli import _planned_run
from minimoment.tools.fit.hf import patch_trainer
from minimoment.torch.layerwise.offload import offload_of
from minimoment.trainers import first_step, request
from minimoment.trainers.identify import unwrap_optimizer
from minimoment.trainers.offload import early
from tests.heap import frozen_heap  # noqa: F401
from tests.models import seeded, tiny_llama
from tests.trainers.common import arguments, dataset

pytestmark = pytest.mark.slow
SIM = "sim:0"


def model(layers=4):
    return tiny_llama(num_hidden_layers=layers, intermediate_size=512, vocab_size=128)


def size_of(model):
    return sum(weight.nbytes for weight in model.parameters())


def weights(trainer):
    return {name: weight.detach().cpu() for name, weight in trainer.model.named_parameters()}


def build(folder, model, *, length=8, cls=Trainer, data=None, optimizers=(None, None), **more):
    on_cpu = "ACCELERATE_TORCH_DEVICE" not in os.environ
    settings = {"optim": "adamw_torch", "per_device_train_batch_size": 1, "max_steps": 2}
    settings |= {"use_cpu": on_cpu, "dataloader_pin_memory": False, "save_steps": 1}
    data = data or dataset(length, vocabulary=128, size=4)
    return cls(model, arguments(folder, **settings | more), None, data, optimizers=optimizers)


def trained(*args, resume=None, **more):
    trainer = build(*args, **more)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


@pytest.fixture
def fit_on(second_device, monkeypatch):
    """From this call on, the process is under `--fit`, with a GPU of so many bytes."""
    mm.register()
    monkeypatch.setattr(Trainer, "train", Trainer.train)
    patched = []

    def begin(limit):
        gc.collect()
        second_device.reset()
        second_device.limit = int(limit)
        os.environ["ACCELERATE_TORCH_DEVICE"] = SIM
        request.store(request.Request(words=["train.py"], fit=True))
        monkeypatch.setattr(early, "expectation", early.Expectation())
        monkeypatch.setattr(first_step, "progress", first_step.Progress())
        if not patched:
            patched.append(patch_trainer(transformers.trainer, _planned_run._decide))

    with mock.patch.dict(os.environ):
        yield begin
    assert not second_device.races
    second_device.reset()


def said(capsys):
    return " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("layers", "length", "times_the_model", "choice"),
    [
        (4, 128, 12, "leaves this run as it is"),
        (4, 128, 5.5, "turns on activation checkpointing"),
        (8, 8, 3.8, "turns on layerwise"),
        (8, 8, 1, "turns on offload"),
        (56, 2, 0.1, "turns on offload"),
    ],
)
def test_it_trains_within_the_limit_to_the_plain_runs_weights(
    tmp_path, fit_on, second_device, capsys, layers, length, times_the_model, choice
):
    expected = weights(trained(tmp_path, model(layers), length=length))
    fit_on(limit := times_the_model * size_of(model(layers)))
    trainer = trained(tmp_path, model(layers).to(SIM), length=length)
    assert choice in (text := said(capsys)), text
    assert 0 < second_device.peak <= limit
    torch.testing.assert_close(weights(trainer), expected, rtol=0, atol=1e-5)
    is_ours = type(unwrap_optimizer(trainer.optimizer)) is mm.AdamW
    assert is_ours == choice.endswith(("layerwise", "offload")) == ("moments=fp32" in text)


class Counting(Trainer):
    """Its step has effects of its own, and draws random numbers."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.calls, self.scale = torch.zeros(2), torch.full((), 0.5, device=SIM)

    def compute_loss(self, model, inputs, **options):
        vars(self).setdefault("draws", []).append((random.random(), torch.rand(()).item()))
        self.calls[0] += 1
        return super().compute_loss(model, inputs, **options) * self.scale


class OneShot(torch.utils.data.IterableDataset):
    def __init__(self, file):
        self.lines = file.open(buffering=16)

    def __iter__(self):
        for line in self.lines:
            yield dict.fromkeys(("input_ids", "labels"), torch.tensor(list(line.encode())))


def test_a_run_that_fits_is_left_exactly_as_it_is(tmp_path, fit_on, capsys):
    (file := tmp_path / "lines").write_text("".join(f"line {n}\n" * 2000 for n in range(6)))

    def run():
        dropping = tiny_llama(vocab_size=128, attention_dropout=0.1)
        trainer = trained(tmp_path, dropping, cls=Counting, data=(data := OneShot(file)))
        with data.lines:
            assert trainer.model.device.type == "sim"
            assert offload_of(trainer.model) is None
            return weights(trainer), trainer.draws, trainer.calls.tolist(), data.lines.read()

    os.environ["ACCELERATE_TORCH_DEVICE"] = SIM
    expected = run()
    fit_on(2**30)
    result = run()
    torch.testing.assert_close(result[0], expected[0], rtol=0, atol=0)
    assert result[1:] == expected[1:]
    assert "leaves this run as it is. It needs" in said(capsys)


def test_a_scripts_own_adamw_and_scheduler_go_on(tmp_path, fit_on):
    def run(model):
        groups = [{"params": model.lm_head.parameters(), "lr": 1e-2}]
        groups.append({"params": model.model.parameters()})
        optimizer = torch.optim.AdamW(groups, 1e-3, eps=1e-5, weight_decay=0.3)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return trained(tmp_path, model, optimizers=(optimizer, scheduler)), optimizer

    expected, _ = run(model(8))
    fit_on(size_of(model(8)))
    trainer, optimizer = run(model(8))
    assert type(optimizer) is mm.AdamW
    torch.testing.assert_close(weights(trainer), weights(expected), rtol=0, atol=1e-5)


def test_bf16_adapters_after_an_evaluation(tmp_path, fit_on, capsys):
    peft = pytest.importorskip("peft")

    def run():
        base = model(8).to(SIM, torch.bfloat16)
        config = peft.LoraConfig(target_modules=["q_proj", "down_proj"])
        trainer = build(tmp_path, seeded(peft.get_peft_model, base, config))
        trainer.evaluate(trainer.train_dataset[:1])
        trainer.train()
        return weights(trainer)

    os.environ["ACCELERATE_TORCH_DEVICE"] = SIM
    expected = run()
    fit_on(0.3 * size_of(model(8)))
    torch.testing.assert_close(run(), expected, rtol=0, atol=1e-5)
    assert "turns on offload" in said(capsys)


def test_bf16_weights_keep_what_torch_would_round_away(tmp_path, fit_on, capsys):
    fit_on(0.5 * size_of(model(8)))
    optimizer = unwrap_optimizer(trained(tmp_path, model(8).bfloat16()).optimizer)
    assert "turns on offload" in said(capsys)
    assert (optimizer.defaults["moments"], optimizer.defaults["master_bits"]) == ("bf16", 32)


@pytest.mark.parametrize(("first", "second"), [(20, 1), (1, 20)])
def test_a_resumed_run_may_choose_otherwise(tmp_path, fit_on, capsys, first, second):
    expected = weights(trained(tmp_path / "plain", model(8), optim="adamw_torch_fused"))
    fit_on(first * size_of(model(8)))
    trained(tmp_path, model(8), save_strategy="steps")
    assert ("turns on offload" in said(capsys)) == (first == 1)
    fit_on(second * size_of(model(8)))
    trainer = trained(tmp_path, model(8), resume=tmp_path / "checkpoint-1")
    assert ("turns on offload" in said(capsys)) == (second == 1)
    torch.testing.assert_close(weights(trainer), expected, rtol=0, atol=1e-5)


def test_it_stops_with_a_command_where_only_another_algorithm_fits(tmp_path, fit_on, capsys):
    fit_on(2 * size_of(model(8)))
    with pytest.raises(SystemExit, match="2"):
        trained(tmp_path, model(8), optim="adafactor")
    text = said(capsys)
    assert "since adafactor is not torch's AdamW" in text
    assert "minimoment run --optim adamw_factored" in text
    assert "train.py" in text
