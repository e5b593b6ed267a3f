"""What the advice says near a limit: a thin margin, the host's memory, and `master_bits=16`."""

import pytest

from minimoment.cli._advice import has_thin_margin, print_mildest, print_verdict
from minimoment.tools.plan.changes import ChangeSearch
from tests.tools.plan.cases import IN_BACKWARD, MODELS, OFFLOAD, plan_of, setup_of, write_model

GIB = 2**30


@pytest.fixture(scope="module")
def model(folder):
    """About a billion parameters, in few tensors."""
    sizes = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 4}
    path = write_model(folder, "billion", **MODELS["llama"] | sizes, dtype="bfloat16")
    return f"--model {path} --seq_len 1 --batch_size 1 --gradient_checkpointing"


@pytest.fixture
def advise(model, monkeypatch, capfd):
    """Search on a machine of this many GiB. It gives the search, and the text of its advice."""

    def call(flags, machine):
        size = int(machine * GIB)
        monkeypatch.setattr("minimoment.tools.plan.changes.this_machines_memory", lambda: size)
        setup = setup_of(model, flags)
        search = ChangeSearch(setup, plan_of(model, flags))
        print_mildest(setup, search.mildest, search.host_limit)
        return search, " ".join(capfd.readouterr().out.split())

    return call


@pytest.mark.parametrize(
    ("gpu", "host", "thin"),
    [(1.05, 2, "GPU"), (2, 1.05, "host"), (1.15, 1.15, ""), (0.95, 1.05, "")],
)
def test_a_thin_margin_is_said_to_be(model, capfd, gpu, host, thin):
    first = plan_of(model, OFFLOAD)
    sizes = int(gpu * first.needed) >> 20, int(host * first.host_needed) >> 20
    plan = plan_of(model, OFFLOAD, "--gpu_memory {}MiB --host_memory {}MiB".format(*sizes))
    print_verdict(plan)
    text = capfd.readouterr().out
    assert has_thin_margin(plan) == ("is thin" in text) == bool(thin)
    assert not thin or f"The margin on the {thin} is thin" in text


def test_this_machines_memory_is_named_as_an_assumption(advise):
    search, text = advise("--gpu_memory 4", machine=64)
    assert "offload=true" in search.mildest.flags
    assert "64.00 GiB of host memory, which is this machine's. For another size, add --host" in text
    assert "larger host" not in text

    _, text = advise("--gpu_memory 4 --host_memory 64", machine=1)
    assert "offload=true" in text
    assert "assumes" not in text


def test_a_change_that_takes_nothing_on_the_host_assumes_nothing(advise, model):
    needed = plan_of(model).needed
    search, _ = advise(f"--optim adamw_torch --gpu_memory {(needed >> 20) + 1}MiB", machine=1)
    assert (search.mildest.flags, search.host_limit) == ("--optim adamw_torch_fused", None)


def test_a_milder_change_for_a_larger_host_is_shown(advise):
    search, text = advise("--gpu_memory 4", machine=8)
    assert search.mildest.plan.host_needed <= 8 * GIB < search.host_limit.milder.plan.host_needed
    assert "On a larger host, a milder change fits" in text
    given, _ = advise("--gpu_memory 4 --host_memory 8", machine=64)
    assert (given.mildest.flags, given.host_limit.milder) == (search.mildest.flags, None)


def test_where_no_change_is_enough_the_host_is_the_reason(advise, monkeypatch):
    monkeypatch.setattr("minimoment.tools.plan.changes.candidates_for", lambda *_, **__: [])
    search, text = advise("--gpu_memory 2.8", machine=3)
    assert search.mildest is None
    assert 3 * GIB < search.host_limit.least_needed < search.host_limit.milder.plan.host_needed
    assert "No change that was tried is enough with 3.00 GiB on the host" in text
    assert "On a larger host, this change fits" in text


@pytest.mark.parametrize("mode", ["", f"{IN_BACKWARD}=20"], ids=["ordinary", "small steps"])
def test_16_bits_are_offered_before_adapters(advise, model, mode):
    needed = plan_of(model, f"{IN_BACKWARD}=16").needed
    search, text = advise(f"{mode} --gpu_memory {(needed >> 20) + 1}MiB --host_memory 1", machine=1)
    assert search.mildest.flags == f"{IN_BACKWARD}=16"
    assert "rounding noise costs loss over a long run" in text
    assert "is thin" in text
