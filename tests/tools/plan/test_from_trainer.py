"""Plans of live Trainers in this process: their batches, optimizers and unusual steps."""

import itertools

import pytest
import torch
from transformers import Trainer

from minimoment.core.errors import InputError
from minimoment.tools.plan.from_trainer import batches
from minimoment.tools.plan.from_trainer.hf import subject_of
from minimoment.tools.plan.from_trainer.run import LiveRun
from minimoment.tools.plan.from_trainer.tracer import LiveTracer
from tests.heap import frozen_heap  # noqa: F401
from tests.models import tiny_causal_lm, tiny_llama
from tests.tools.dry_run.script import pad, texts
from tests.trainers.common import arguments

pytestmark = pytest.mark.slow


def live(folder, cls=Trainer, model=None, data=None, gpus=1, optimizer=None, **settings):
    args = arguments(folder, **{"optim": "adamw_torch", "use_cpu": False, **settings})
    model = model or tiny_llama(num_hidden_layers=6)
    optimizers = optimizer and optimizer(model.parameters()), None
    trainer = cls(model, args, pad, data or texts(longest=64), optimizers=optimizers)
    return LiveRun(subject_of(trainer, visible_gpus=gpus), ["--gpu=RTX4090"], isolated=False)


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"input_ids": [5] * (9 if index == 30 else 4)} for index in itertools.count())


def test_a_stream_is_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "MOST_OF_A_STREAM", 100)
    text = live(tmp_path, data=Endless()).batch.description
    assert text.endswith("input_ids of 4 x 9. That is among the first 100 examples of a stream.")


def test_the_other_ranks_examples_are_searched_too():
    data = texts(12)[::-1]
    shard = torch.utils.data.DistributedSampler(data, 4, 0, shuffle=False)
    loader = torch.utils.data.DataLoader(data, 3, sampler=shard, collate_fn=pad)
    longest = batches.find_longest(loader, 1, isolated=False)
    assert (longest.shapes, longest.seen) == ({"input_ids": (3, 192)}, 12)


def test_a_weight_that_gets_no_gradient_is_named_and_gets_no_state(tmp_path):
    model = tiny_llama(num_hidden_layers=6)
    model.tower = torch.nn.Linear(512, 512)
    plan, without = live(tmp_path, model=model).plan(), live(tmp_path).plan()
    assert plan.largest["optimizer_state"] == without.largest["optimizer_state"]
    assert any("no gradient, such as tower.weight" in note for note in plan.notes)


def test_a_slow_data_set_is_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "SECONDS", 0)
    assert "a sample of 4 of the 6 examples" in live(tmp_path).batch.description


def twice(self, model, inputs):
    return model(**inputs).loss + model(**inputs).loss


def penalty(self, model, inputs):
    return model(**inputs).loss + sum((weight - 1).square().sum() for weight in model.parameters())


def router_loss(self, model, inputs):
    return model(**inputs, output_router_logits=True).loss


@pytest.mark.parametrize("loss", [twice, penalty, router_loss])
def test_a_few_layers_stand_for_all_only_where_they_can(tmp_path, monkeypatch, loss):
    cls = type("Own", (Trainer,), {"compute_loss": lambda *args, **_: loss(*args)})
    model = tiny_causal_lm("mixtral", num_hidden_layers=6)
    peak = live(tmp_path, cls, model).plan().peak
    monkeypatch.setattr(LiveTracer, "_shortened_trace", lambda *_: None)
    assert peak == pytest.approx(live(tmp_path, cls, model).plan().peak, rel=0.005)


def test_a_step_may_name_the_gpu_and_read_its_results(tmp_path):
    class OnCuda(Trainer):
        def compute_loss(self, model, inputs, **_):
            with torch.autocast("cuda", torch.bfloat16):
                output = model(**{key: value.cuda() for key, value in inputs.items()})
            self.seen = output.logits.argmax(-1).cpu().numpy(), output.logits[0, 0].tolist()
            confident = output.logits[output.logits > 0]
            return output.loss + confident.mean() * torch.ones((), device="cuda:0")

    plain, own = live(tmp_path).plan(), live(tmp_path, OnCuda).plan()
    assert own.largest["activations"] != plain.largest["activations"]
    assert own.largest["gradients"] == plain.largest["gradients"]


def test_a_step_that_fails_is_named_with_its_line(tmp_path):
    class Broken(Trainer):
        def compute_loss(self, model, inputs, **_):
            return inputs["reward"]

    with pytest.raises(InputError, match=r"test_from_trainer.py:\d+: KeyError: 'reward'"):
        live(tmp_path, Broken).plan()


def test_the_optimizer_is_the_one_that_the_script_builds(tmp_path):
    class WithSgd(Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    assert live(tmp_path, WithSgd).plan().largest["optimizer_state"] == 0
    plan = live(tmp_path, optimizer=torch.optim.Adamax).plan()
    assert plan.fits is None
    assert "Adamax" in str(*plan.not_understood)


def test_data_parallel_gets_no_verdict(tmp_path):
    plan = live(tmp_path, gpus=2).plan()
    assert plan.fits is None
    assert "nn.DataParallel" in str(*plan.not_understood)
