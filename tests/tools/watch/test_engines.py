"""Each engine on two real ranks, once. integration/watch has every combination."""

import pytest

from tests.tools.watch import kit, on_ranks
from tests.tools.watch.kit import DOWN, UP

pytestmark = pytest.mark.slow
PLAIN = ["fsdp1,flat", "fsdp2,muon", "zero1,ours", "zero2,offload,accumulate,early", "zero3,ours"]
SOUND = [*PLAIN, "ddp,fp16,clip,twice", "zero2,fp16,muon"]
FAULTS = {
    "zero2,overwrite": [("engine-gradients-wrong", 4, UP)],
    "zero0,fp16": [("engine-gradients-wrong", 1, None)],  # not planted: DeepSpeed 0.20.3 has it
    "ddp,overwrite": [("engine-gradients-wrong", 4, UP), ("replicas-differ", 4, UP)],
    "ddp,drift": [("replicas-differ", 8, UP)],
    "zero3,nan,clip": [("non-finite-gradient", 7, DOWN)],
    "fsdp2,spike,clip": [("gradient-spike", 7, DOWN)],
    "ddp,accumulate,poison": [("non-finite-loss", 7, None)],
    "fsdp1,spare": [("no-gradient", 4, "spare.weight")],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    on_ranks.run_all(folder, [*SOUND, *FAULTS, "ddp,failure", "ddp,alone"])
    return folder


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_run_has_no_findings(folder, name):
    on_ranks.assert_sound(folder / name)


@pytest.mark.parametrize("name", PLAIN)
def test_the_gradients_sizes_are_those_of_one_process(folder, name):
    on_ranks.assert_sizes_of_one_process(folder, name)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_on_one_rank_is_found(folder, name):
    assert kit.brief(folder / name) == FAULTS[name]


def test_a_loss_scale_that_was_never_applied_is_measured(folder):
    run = folder / "zero0,fp16"
    assert "1024 times too small" in kit.findings(run)[0]["message"]
    # No mean is larger than its terms, and that of two is at least about half as large.
    ratio = kit.recorded(run, "optimizer_norm")[1] / kit.recorded(run, "backward_norm")[1]
    assert 0.5 < 1024 * ratio <= 1
    assert 4 < kit.recorded(run, "loss")[1] < 4.3


def test_the_rank_that_differs_is_named(folder):
    message = kit.findings(folder / "ddp,drift")[0]["message"]
    assert "on rank 1 " in message
    assert "equal at step 4" in message


@pytest.mark.parametrize(
    ("name", "place"),
    [
        (
            "ddp,accumulate,poison",
            "micro-batch 3 of 4 on rank 1 (2 sequences of length 8; 0 labels)",
        ),
        ("zero3,nan,clip", "micro-batch 1 on rank 1 (2 sequences of length 8; 16 labels)"),
    ],
)
def test_the_micro_batch_and_its_rank_are_named(folder, name, place):
    assert place in kit.findings(folder / name)[0]["message"]


def test_a_rank_that_fails_or_does_not_watch_holds_up_no_other(folder):
    assert list(kit.recorded(folder / "ddp,failure", "loss")) == [1]
    assert kit.recorded(folder / "ddp,alone", "loss") == {}


def test_engines_that_agree_do_not_part(folder):
    said = kit.said(folder / "zero1,ours", folder / "zero3,ours")
    assert "The runs agree to rounding" in said
    assert "deepspeed.zero_optimization.stage" in said
