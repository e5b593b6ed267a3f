"""Preference, reward and GRPO runs, against the saved peaks of TRL's real trainers."""

import json

import pytest

from minimoment.tools.plan import job as jobs
from minimoment.tools.plan.planner import make_plan
from tests.tools.plan.cases import (
    TRL_ONE_PROCESS,
    TRL_PEAKS,
    TRL_RANKS,
    job_for,
    plan_of,
    write_model,
)
from tests.tools.plan.measure import on_cpu

GIB = 2**30
PEAKS = json.loads(TRL_PEAKS.read_text())
#: DPO and GRPO under ZeRO-3, and ORPO, whose logits are whole in every release.
CASES = [TRL_RANKS[2], TRL_RANKS[4], TRL_ONE_PROCESS[4]]


@pytest.mark.slow
@pytest.mark.parametrize("release", PEAKS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_plan_is_within_5_percent_of_trl(tmp_path, monkeypatch, case, release):
    old = jobs.Version(release) < jobs.Version(jobs.TILING_TRL)
    monkeypatch.setattr(jobs, "installed_before", lambda *_: old)
    job, _ = job_for(case, tmp_path, ranks=1 + (case in TRL_RANKS))
    assert on_cpu(make_plan(job))["peak"] == pytest.approx(PEAKS[release][str(case)], rel=0.05)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp("models"), "llama", num_hidden_layers=2)
    return f"--model {path} --seq_len 64 --batch_size 2 --dtype bfloat16"


def test_dpo_holds_a_reference_unless_it_trains_adapters(model):
    full, lora = (plan_of(model, "--objective dpo", more) for more in ("", "--lora_rank 4"))
    assert full.largest["reference_model"] == full.largest["weights"]
    assert "reference_model" not in lora.largest


def test_a_colocated_vllm_takes_its_share_in_the_place_of_generation(model):
    grpo = f"{model} --objective grpo --num_generations 2 --completion_len 64 --gpu_memory 10"
    awake, asleep = (plan_of(grpo, "--vllm_share 0.3 --vllm_sleeps", on) for on in (False, True))
    assert "generation" in plan_of(grpo).largest.keys() - awake.largest.keys()
    assert awake.overhead["vllm"].size == 3 * GIB
    assert asleep.needed == 3 * GIB + asleep.overhead["cuda_context"].size + asleep.between_steps
    assert awake.fits is asleep.fits is True


def test_a_vllm_that_cannot_load_the_model_gets_no_verdict(model):
    grpo = f"{model} --objective grpo --num_generations 2 --completion_len 64 --gpu_memory 10"
    share = 0.7 * plan_of(grpo).largest["weights"] / (10 * GIB)
    flags = f"{grpo} --gpus 2 --framework trl --vllm_share {share}"
    whole, split = plan_of(flags), plan_of(flags, "--vllm_tensor_parallel_size 2")
    assert (whole.fits, split.fits) == (None, True)
    assert [each.origin.key for each in whole.not_understood] == ["vllm_share"]
