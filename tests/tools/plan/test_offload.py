"""Plans with our own offload. `test_layerwise.py` has its runs on the simulated GPU."""

import re
from functools import cache

import pytest

from minimoment.core.errors import InputError
from minimoment.tools.plan.changes import ChangeSearch
from tests.tools.plan import offload_table
from tests.tools.plan.cases import OFFLOAD, plan_of, setup_of
from tests.tools.plan.known import known_model

pytestmark = pytest.mark.slow
GIB = 2**30
LEAST = f"{OFFLOAD},momentum=false,master_bits=20"
PREDICTED = f"{LEAST},clip=predicted"
WINDOW = "--seq_len 2048 --gradient_accumulation_steps 8"
#: Llama-3-8B's parameters in one block, and in all of them.
BLOCK = 218_112_000
BLOCKS = 32 * BLOCK
#: The bytes of its checkpointed inputs in that window.
INPUTS = 8 * 2048 * 256 * 2**10


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return lambda name: f"--model {known_model(folder, name)} --batch_size 1 --bf16"


@pytest.fixture(scope="module")
def llama(model):
    return f"{model('Llama-3-8B')} {WINDOW}"


@pytest.fixture(scope="module")
def plan_for(model):
    """The plan of a model with the least state, and with the flags of the guide's table."""
    return cache(lambda name, *more: plan_of(model(name), offload_table.FLAGS, *more))


@pytest.mark.parametrize(
    ("name", "tokens", "gpu", "host"),
    [
        ("Llama-3-8B", (), 7.5, 26),
        ("Qwen2.5-32B", (), 15.5, 92),
        ("Qwen3-30B-A3B", (), 15.5, 92),
        ("Qwen2-72B", (), 23.5, 200),
        ("Llama-3-8B", ("--seq_len 131072 --gradient_accumulation_steps 1",), 23.5, 56),
    ],
)
def test_what_fits_one_card(plan_for, name, tokens, gpu, host):
    """By default a step has 8 x 2,048 tokens."""
    plan = plan_for(name, *tokens)
    assert plan.needed <= gpu * GIB
    assert plan.host_needed <= host * GIB
    assert not plan.not_understood
    assert plan.peak + plan.host_peak > 2.5 * plan.parameters


def test_the_host_holds_the_blocks_and_the_bus_carries_them(llama):
    plan = plan_of(llama, PREDICTED)
    assert plan.host["weights"] == 2 * BLOCKS
    assert plan.host["master_weights"] == pytest.approx(BLOCKS / 2, rel=1e-3)
    assert plan.largest["weights"] == 2 * (plan.parameters - BLOCKS)
    assert plan.host["buffers"] == 2 * 2 * BLOCK
    assert plan.bus.to_gpu == 2 * (8 + 1) * BLOCKS + 2 * INPUTS
    assert plan.bus.to_host == 2 * BLOCKS + 2 * INPUTS


def test_a_host_without_room_for_the_gradients_gets_a_second_pass(llama):
    large, small, tiny = (plan_of(llama, LEAST, f"--host_memory {size}") for size in (64, 32, 16))
    assert (large.second_pass, large.host["gradients"]) == (False, 2 * large.parameters)
    assert (small.second_pass, small.fits_host) == (True, True)
    assert "planned with a second pass" in " ".join(small.notes)
    assert small.bus.to_gpu - large.bus.to_gpu == 2 * BLOCKS + 2 * INPUTS
    assert (small.fits, tiny.fits) == (None, False)


def test_the_tokens_that_hide_a_copy_follow_the_card_and_the_experts(plan_for, llama):
    dense = plan_of(llama, PREDICTED).bus
    speeds = dense.assumed
    # A weight is two bytes to copy, and two operations for each token.
    assert dense.tokens_to_hide == speeds.flops * speeds.share_reached / speeds.bytes_per_second
    assert (dense.batch_size_to_hide - 1) * 2048 < dense.tokens_to_hide
    assert plan_of(llama, PREDICTED, "--gpu H100").bus.tokens_to_hide > dense.tokens_to_hide
    sparse = plan_for("Qwen3-30B-A3B").bus
    assert 10 < sparse.tokens_to_hide / dense.tokens_to_hide < 128 / 8


def test_several_gpus_shard_16_bit_weights_on_the_host(llama):
    plan = plan_of(llama, PREDICTED, "--gpus 4")
    assert (plan.job.fsdp_version, plan.at_peak["weights"]) == (2, 0)
    assert plan.host["weights"] == 2 * plan.parameters // 4
    assert plan.host_needed > 4 * plan.host_peak > 2.5 * plan.parameters + 4 * INPUTS
    assert plan.bus.to_gpu == 2 * (8 + 1) * plan.parameters // 4 + 2 * INPUTS


def test_a_quantised_base_is_refused(llama):
    with pytest.raises(InputError, match="offload cannot honour a quantised base"):
        plan_of(llama, OFFLOAD, "--lora_rank 8 --quantization_bit 4")


def test_it_is_advised_where_zero_3_is_too_large_for_the_host(llama):
    words = llama, "--gpu_memory 16 --host_memory 47 --gradient_checkpointing"
    words += ("--zero_stage 3 --offload_optimizer cpu --offload_param cpu",)
    plan = plan_of(*words)
    assert (plan.fits_gpu, plan.fits_host, plan.fits) == (True, False, False)
    change = ChangeSearch(setup_of(*words), plan).mildest
    assert change.flags.startswith(f"{OFFLOAD},moments=fp8")  # More state would not fit.
    assert plan_of(*words, change.flags).fits


def test_the_guides_table(plan_for):
    """`make offload-table` writes all of it."""
    page = offload_table.PAGE.read_text("utf-8")
    assert offload_table.OPTIM_ARGS in page
    hosts, *rows = (row.strip("| ").split(" | ") for row in re.findall(r"(?m)^\|.*GB.*", page))
    cells = {row[0]: dict(zip(hosts, row, strict=True)) for row in rows}
    plans = {name: plan_for(name) for name in ("Llama-3-8B", "Qwen2.5-32B", "Qwen2-72B")}
    for card, host in [("8 GB", 32), ("8 GB", 256), ("16 GB", 128), ("24 GB", 256)]:
        assert cells[card][f"Host of {host} GB"] == offload_table.largest(plans, card, host)
