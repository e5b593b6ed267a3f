"""The measured breakdown of a live run, against the plan of the same run."""

import pytest
import torch

import minimoment as mm
from minimoment.core.errors import InputError
from minimoment.tools.plan.planner import make_plan
from tests.heap import frozen_heap  # noqa: F401
from tests.tools.plan.cases import Case, job_for
from tests.tools.plan.measure import build_model, build_trainer, tokens


def check(measured, plan):
    for category in ("weights", "gradients", "master_weights", "optimizer_state"):
        assert measured[category] == plan.largest[category], category
    for category in ("activations", "logits"):
        assert measured[category] == pytest.approx(plan.largest[category], rel=0.1), category
    assert measured["peak"] == pytest.approx(plan.peak, rel=0.02)
    assert sum(measured.at_peak.values()) == measured["peak"]
    for category, size in measured.at_peak.items():
        planned = plan.at_peak.get(category, 0)
        assert size == pytest.approx(planned, abs=0.02 * plan.peak), category


@pytest.mark.slow
def test_the_function_measures_a_step(tmp_path):
    job, _ = job_for(Case("llama", "--seq_len 128 --optim adamw_torch"), tmp_path, 1)
    model, batch, plan = build_model(job), tokens(job, 1), make_plan(job)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]
    optimizer = torch.optim.AdamW(groups)  # the Trainer's, which the plan assumes

    def step():
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    measured = mm.memory_breakdown(model, optimizer, step)
    check(measured, plan)
    temporaries = plan.largest["optimizer_temporaries"]
    assert measured["optimizer_temporaries"] == pytest.approx(temporaries, rel=0.01)
    assert not model._forward_pre_hooks
    assert mm.memory_breakdown(model, optimizer)["gradients"] == 0


@pytest.mark.slow
def test_the_callback_measures_a_trainers_step(tmp_path, capsys):
    job, _ = job_for(Case("llama", "--seq_len 128 --optim adamw_mini"), tmp_path, 1)
    callback = mm.MemoryCallback()
    build_trainer(job, tmp_path, callbacks=[callback]).train()
    check(callback.breakdown, make_plan(job))
    assert f"Tensor memory in step 2:\n{callback.breakdown}" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["step_in_backward", "layerwise"])
def test_a_step_that_keeps_no_gradients(tmp_path, mode):
    flags = f"--seq_len 128 --max_grad_norm 0 --optim adamw_factored --optim_args {mode}=true"
    job, _ = job_for(Case("llama", flags), tmp_path, 1)
    callback = mm.MemoryCallback()
    build_trainer(job, tmp_path, callbacks=[callback]).train()
    measured, plan = callback.breakdown, make_plan(job)
    assert sum(measured.at_peak.values()) == measured["peak"]
    for category in ("gradients", "activations", "logits", "optimizer_temporaries"):
        expected = plan.largest[category]
        assert measured[category] == pytest.approx(expected, abs=0.03 * plan.peak), category
    assert "At the peak" in str(measured)


@pytest.mark.parametrize("name", ["llama", "qwen2"], ids=["own head", "tied head"])
def test_a_loss_that_never_calls_the_head_is_counted_as_logits(tmp_path, name):
    """TRL's and Liger's losses take the head's weight."""
    job, _ = job_for(Case(name, "--seq_len 64"), tmp_path, 1)
    model, batch = build_model(job), tokens(job, 1)

    def measure(head):
        def step():
            hidden = model.model(batch).last_hidden_state[0]
            torch.nn.functional.cross_entropy(head(hidden), batch[0]).backward()
            model.zero_grad()

        return mm.memory_breakdown(model, None, step)

    called, fused = measure(model.lm_head), measure(lambda x: x @ model.lm_head.weight.T)
    assert fused["gradients"] == called["gradients"] == 4 * model.num_parameters()
    assert fused["activations"] == pytest.approx(called["activations"], rel=0.05)
    assert fused["logits"] >= 4 * 64 * model.config.vocab_size
    assert sum(fused.at_peak.values()) == fused["peak"]


def test_a_step_that_fails_leaves_nothing_behind():
    model = torch.nn.Linear(4, 2)
    with pytest.raises(ZeroDivisionError):
        mm.memory_breakdown(model, None, lambda: 1 / 0)
    assert not model._forward_pre_hooks
    assert mm.memory_breakdown(model, None, lambda: torch.zeros(100))["peak"] == 440
    with pytest.raises(InputError, match="must be a torch optimizer"):
        mm.memory_breakdown(model, model)
