"""Plans under `layerwise`. `test_measured.py` has real runs on the CPU."""

import pytest
import torch

import minimoment as mm
from minimoment.core.errors import InputError
from minimoment.tools.plan.changes import ChangeSearch
from minimoment.tools.plan.planner import make_plan
from tests.tools.plan.cases import (
    LAYERWISE,
    SIMULATED,
    SIMULATED_OFFLOAD,
    Case,
    job_for,
    plan_of,
    setup_of,
)
from tests.tools.plan.host import large_host  # noqa: F401
from tests.tools.plan.known import known_model
from tests.tools.plan.measure import build_trainer, chunks_of

pytestmark = pytest.mark.slow
GIB = 2**30
ONE_CARD = f"{LAYERWISE},momentum=false,master_bits=20"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = known_model(tmp_path_factory.mktemp("models"), "Llama-3-8B")
    return f"--model {model} --batch_size 1 --gradient_accumulation_steps 8"


@pytest.mark.parametrize("flags", [ONE_CARD, f"--bf16 {ONE_CARD},clip=predicted"])
def test_llama_3_8b_fits_one_card_at_4096_tokens(llama, flags):
    plan = plan_of(llama, "--seq_len 4096", flags)
    assert 2.5 * plan.parameters < plan.peak < plan.needed <= 23.5 * GIB
    inputs = 8 * 4096 * 256 * 2**10
    gradients = 0 if "predicted" in flags else 2 * plan.parameters
    assert max(inputs, gradients) <= plan.host_peak <= inputs + gradients + 3 * GIB


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--gpu_memory 52 --optim adamw_factored", LAYERWISE),
        ("--gpu_memory 24 --gradient_checkpointing --bf16 --zero_stage 2", ONE_CARD),
    ],
)
def test_it_is_offered_before_another_algorithm(llama, flags, expected):
    words = llama, "--seq_len 4096", flags
    search = ChangeSearch(setup_of(*words), plan_of(*words))
    offer = search.layerwise_change or search.mildest
    assert offer.flags.startswith(expected)
    assert not search.mildest.plan.job.step_in_backward
    assert plan_of(*words, offer.flags).fits


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--zero_stage 2", "DeepSpeed"),
        ("--gpus 2 --fsdp_version 1", "FSDP1"),
        ("--optim adamw_torch", "the optimizer adamw_torch"),
    ],
)
def test_refusals(llama, flags, name):
    with pytest.raises(InputError, match=f"layerwise cannot honour {name}"):
        plan_of(llama, LAYERWISE, flags)


def test_the_memory_callback_measures_the_run_as_it_is(tmp_path):
    flags = f"--seq_len 128 --max_grad_norm 0 --gradient_accumulation_steps 2 {LAYERWISE}"
    job, _ = job_for(Case("large-head", flags), tmp_path, 1)
    callback = mm.MemoryCallback()
    with chunks_of(16):
        build_trainer(job, tmp_path, callbacks=[callback]).train()
        plan = make_plan(job)
    assert callback.breakdown["peak"] == pytest.approx(plan.peak, rel=0.02)
    assert 0 < callback.breakdown["gradients"] <= plan.largest["gradients"]


@pytest.mark.parametrize("case", [SIMULATED[2], *SIMULATED_OFFLOAD[:3]], ids=str)
def test_the_figures_of_a_run_on_the_simulated_gpu(simulated_gpu, case):
    """`make planning-simulated` runs every case."""
    from tests.tools.plan.simulated import measure_simulated

    with torch.device("cpu"):
        result = measure_simulated(case)
    assert result["planned"] == pytest.approx(result["measured"], rel=0.05)
