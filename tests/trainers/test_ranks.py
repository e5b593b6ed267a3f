"""The real Trainer on two ranks, under DeepSpeed and FSDP, against one process."""

import adam_mini
import pytest
import torch

import minimoment as mm
from tests import ranks
from tests.models import tiny_qwen2
from tests.trainers import common

MINI = "minimoment.torch.optimizers.AdamMini"
LAYERWISE = ["ddp-layerwise", "fsdp2-layerwise", "offload", "fsdp2-offload"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def results(folder):
    tiny_qwen2().save_pretrained(folder / "model")
    ranks.launch(2, ranks.ROOT / "tests/trainers/on_ranks.py", folder)
    return torch.load(folder / "results.pt")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    mm.register()
    args = common.arguments(tmp_path_factory.mktemp("alone"), optim_args="moments=fp32")
    trainer = common.trainer_for(args)
    assert type(common.train(trainer)) is mm.AdamMini
    assert min(common.grad_norms(trainer)) > args.max_grad_norm
    return trainer


def assert_same_run(found, trainer, reports_norms=True):
    # A step moves a weight by about 3e-3, and other blocks would change that by its own size.
    torch.testing.assert_close(found["weights"], common.weights(trainer.model), rtol=0, atol=1e-5)
    expected = common.grad_norms(trainer) if reports_norms else []
    assert found["grad_norms"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "case",
    [
        "zero0",
        "zero1",
        "zero2",
        "zero3",
        "zero3-offload",
        "fsdp1",
        "fsdp2",
        "unregistered",
        *LAYERWISE,
    ],
)
def test_two_ranks_step_our_optimizer_and_agree_with_one_process(results, alone, case):
    assert (results[case]["stepped"], results[case]["backends"]) == (MINI, ("numba",))
    assert_same_run(results[case], alone, reports_norms=case != "zero0")


def test_stepping_in_backward_under_fsdp2_agrees_with_one_process(results, tmp_path):
    mm.register()
    trainer = common.trainer_for(common.arguments(tmp_path, **common.IN_BACKWARD))
    trainer.train()
    assert_same_run(results["fsdp2-in-backward"], trainer)


@pytest.mark.parametrize("case", ["muon-zero2", "muon-zero3", "muon-fsdp2"])
def test_muon_agrees_with_one_process_and_resumes(results, case, tmp_path):
    mm.register()
    trainer = common.trainer_for(common.arguments(tmp_path, **common.MUON))
    assert common.train(trainer).param_groups[0]["muon_beta"] == 0.9
    assert results[case]["stepped"] == "minimoment.torch.optimizers.Muon"
    start = common.weights(tiny_qwen2())
    found, expected = (
        torch.cat([(run[name] - start[name]).flatten() for name in start])
        for run in (results[case]["weights"], common.weights(trainer.model))
    )
    # A gradient's last place may change how Newton-Schulz rounds in bf16.
    assert (found - expected).norm() < 0.05 * expected.norm()
    torch.testing.assert_close(results[case]["resumed"], results[case]["weights"], rtol=0, atol=0)


def test_one_process_resumes_from_offloaded_ranks(results, folder, alone, tmp_path):
    trainer = common.trainer_for(common.arguments(tmp_path, optim_args="moments=fp32"))
    common.train(trainer, folder / "offload/checkpoint-2")
    assert_same_run(results["offload"], trainer)


def test_offload_turns_on_fsdp2_and_keeps_no_other_copy_of_the_weights(results):
    found = results["offloaded"]
    assert found["log"][0] == "minimoment turns on FSDP2, to offload the model on 2 ranks."
    assert "offloads the blocks to the host" in found["log"][1]
    assert len(found["log"]) == 2
    assert found["first_block_alive"][:2] == [True, False]
    assert {weight.dtype for weight in found["bf16"]["weights"].values()} == {torch.bfloat16}
    for run in found["lora"], found["bf16"]:
        torch.testing.assert_close(run["resumed"], run["weights"], rtol=0, atol=0)
    torch.testing.assert_close(found["best"], found["bf16"]["weights"], rtol=0, atol=0)


def test_accelerates_upcast_under_fsdp2_gets_a_warning(results):
    (kept, quiet), (cast, warned) = results["upcast"][False], results["upcast"][True]
    assert (kept, len(quiet), cast) == (torch.bfloat16, 1, torch.float32)
    assert "Accelerate casts them up for --bf16" in warned[1]


@pytest.mark.parametrize("engine", ["DDP", "FSDP1", "DeepSpeed"])
def test_stepping_in_backward_is_refused_under_the_other_engines(results, engine):
    message, had_a_model = results["refused-in-backward"][engine]
    assert f"does not work with {engine}." in message
    assert "FSDP2" in message
    assert had_a_model == (engine == "DDP")


@pytest.mark.parametrize(
    "case", ["zero2", "zero3", "zero2-fp8", "fsdp1", "fsdp2", "fsdp2-in-backward", *LAYERWISE]
)
def test_resuming_is_exact(results, case):
    torch.testing.assert_close(results[case]["resumed"], results[case]["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("case", ["zero3", "zero2-fp8", "fsdp2"])
def test_torchs_adamw_goes_on_from_a_converted_checkpoint(results, case):
    start = common.weights(tiny_qwen2())
    ours, stock = (
        torch.cat([(results[case][run][name] - start[name]).flatten() for name in start])
        for run in ("weights", "converted")
    )
    error = float((stock - ours).norm() / ours.norm())
    print(f"{case}: off by {error:.3f} of the update")
    assert error < 0.1


def test_dtensors_export_what_a_full_fsdp1_state_converts_to(results):
    exported, converted = results["exported"]["exported"], results["exported"]["converted"]
    assert exported.keys() == converted.keys()
    for name, moments in exported.items():
        for key, value in moments.items():
            # The two draw their roundings by ordinals that may differ.
            assert (value - converted[name][key]).norm() <= 0.1 * value.norm()


@pytest.mark.parametrize(
    ("case", "promised"), [("zero2", 4), ("zero3", 4), ("fsdp2", 4), ("zero2-fp8", 1)]
)
def test_each_rank_keeps_half_of_the_promised_state(results, case, promised):
    each = results[case]["state_bytes"] / (tiny_qwen2().num_parameters() / 2)
    # The shared v is whole on every rank, which shows in so narrow a model.
    assert promised <= each < promised + 0.35


def test_accelerate_keeps_our_optimizer_under_offload(results):
    assert results["accelerate-offload"]["stepped"] == ["AdamMini"]


def test_without_register_accelerate_is_stopped_from_replacing_it(results):
    assert '"zero_force_ds_cpu_optimizer": false' in results["unregistered-accelerate"]["refusal"]


def test_compat_under_zero_equals_the_package_in_one_process(results, tmp_path):
    model = tiny_qwen2()
    package = common.compat_optimizer(adam_mini.Adam_mini, model)
    args = common.arguments(tmp_path, optim="adamw_torch")
    trainer = common.trainer_for(args, model, optimizers=(package, None))
    trainer.train()
    for case in ("compat-zero2", "compat-zero3"):
        assert results[case]["stepped"] == "minimoment.compat.Adam_mini"
        assert_same_run(results[case], trainer)


def test_the_peak_under_zero_2_is_below_adamws(results):
    """The set-up in which the adam-mini package runs out of memory where AdamW fits."""
    peaks = results["peaks"]
    print(f"peak bytes a parameter on one of two ranks: {peaks}")
    # Each rank has half of the state, which falls from 8 bytes a parameter to 2.
    assert peaks["AdamW"] - peaks["AdamMini"] > 2.8
