"""verify's verdicts on two real DeepSpeed ranks: sound set-ups, and each kind of fault."""

import json

import pytest

from tests.tools.verify.cases import run_cases

pytestmark = pytest.mark.slow

TWO = "--gradient_accumulation_steps 2"
AUTO_ADAMW = {
    "type": "AdamW",
    "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
}
CONFIGS = {
    "section.json": {
        "zero_optimization": {"stage": 2, "overlap_comm": True, "round_robin_gradients": True},
        "optimizer": AUTO_ADAMW,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
        "gradient_clipping": "auto",
    },
    "omits.json": {"zero_optimization": {"stage": 2}, "optimizer": {"type": "AdamW", "params": {}}},
    "hpz.json": {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 2}},
    "bare.json": {"zero_optimization": {"stage": 2}},
    "fp32_sums.json": {
        "zero_optimization": {"stage": 1},
        "data_types": {"grad_accum_dtype": "fp32"},
    },
    "summed.json": {"zero_optimization": {"stage": 2}, "gradient_allreduce_op": "sum"},
}
OFFLOAD = "--offload_optimizer cpu"
MINI = "--optim adamw_mini --optim_args backend=portable"
#: Words, and the optimizer that steps.
SOUND = {
    f"--zero_stage 0 {TWO}": "torch.AdamW",
    "--zero_stage 0 --bf16 --weight_decay 0.1": "torch.AdamW",
    f"--zero_stage 1 {TWO} --max_grad_norm 0 --optim sgd": "torch.SGD",
    f"fp32_sums.json {TWO} --bf16": "torch.AdamW",
    "--zero_stage 2 --gradient_accumulation_steps 4": "torch.AdamW",
    f"--zero_stage 2 {TWO} --fp16 --max_grad_norm 20": "torch.AdamW",
    f"--zero_stage 2 {TWO} --bf16 {OFFLOAD} --weight_decay 0.1": "DeepSpeedCPUAdam",
    "section.json --bf16 --weight_decay 0.1 --adam_beta2 0.95": "FusedAdam",
    "summed.json": "torch.AdamW",
    "hpz.json": "torch.AdamW",
    f"--zero_stage 3 {TWO} --bf16 --gradient_checkpointing": "torch.AdamW",
    f"--zero_stage 3 {OFFLOAD} --offload_param cpu {MINI}": "minimoment.AdamMini",
    "--zero_stage 2 --optim muon_factored --optim_args backend=portable": "minimoment.Muon",
    "--zero_stage 2 --optim adafactor": None,
}
#: A fault to inject and words; then the one cause to be named, and what its message says.
FAULTY = {
    # With two ranks and two micro-batches, only the control step tells these two apart.
    ("ranks_summed", f"--zero_stage 2 {TWO}"): ("averaging", "summed, and not averaged"),
    ("divided_twice", f"--zero_stage 2 {TWO}"): ("accumulation", "0.5 times"),
    ("never_reduced", f"--zero_stage 2 {TWO} --bf16"): ("averaging", "weights 2, 0"),
    ("last_micro_batch_only", f"--zero_stage 3 {TWO}"): ("accumulation", "only the last"),
    ("never_zeroed", "--zero_stage 0"): ("zeroing", "not zeroed"),
    ("never_clipped", "--zero_stage 3"): ("clipping", "was not clipped"),
    ("clipped_by_own_norm", "--zero_stage 2 --bf16"): ("clipping", "different factors"),
    ("stepped_twice", "--zero_stage 2 --bf16"): ("optimizer", "updates of torch.AdamW differ"),
    ("never_stepped", "--zero_stage 2"): ("optimizer", "did not call"),
    ("never_gathered", "--zero_stage 2"): ("weights", "never reached"),
    ("bucket_overwritten", "--zero_stage 2 --bf16"): ("gradients", "no sum"),
    ("bucket_not_finite", "--zero_stage 2 --bf16"): ("gradients", "inf or NaN"),
    ("loss_never_scaled", "--zero_stage 2 --fp16"): ("gradients", "loss scale"),
    (None, "bare.json --max_grad_norm 0.3"): ("clipping", "scaled to 1, though the limit is 0.3"),
    (None, "omits.json --weight_decay 0.1"): ("optimizer", "no weight decay"),
    (None, "omits.json --bf16 --adam_beta2 0.99"): ("optimizer", "betas [0.9, 0.999]"),
    (None, "section.json --optim adamw_mini"): (
        "optimizer",
        "FusedAdam stepped, and not adamw_mini",
    ),
    (None, f"--zero_stage 2 {OFFLOAD} --optim sgd"): ("optimizer", "DeepSpeedCPUAdam stepped"),
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    for name, config in CONFIGS.items():
        (folder / name).write_text(json.dumps(config))

    def split(words):
        return [str(folder / word) if word in CONFIGS else word for word in words.split()]

    cases = [(None, words) for words in SOUND] + list(FAULTY)
    found = run_cases([(split(words), fault) for fault, words in cases], folder)
    return dict(zip(cases, found, strict=True))


@pytest.mark.parametrize("words", SOUND)
def test_a_sound_set_up_raises_no_alarm(reports, words):
    report = reports[None, words]
    assert (report["sound"], report["findings"]) == (True, [])
    assert report["run"]["optimizer"] == SOUND[words]
    for check in report["checks"]:
        if check["name"] == "updates" and SOUND[words] is None:
            assert check["error"] is None
        else:  # With room to spare, for other hardware.
            assert check["error"] <= check["tolerance"] / 2


@pytest.mark.parametrize("case", FAULTY, ids=lambda case: case[0] or case[1])
def test_a_fault_is_named(reports, case):
    cause, words = FAULTY[case]
    assert not reports[case]["sound"]
    [finding] = reports[case]["findings"]
    assert finding["cause"] == cause
    assert words in finding["message"]


def test_a_stand_in_for_an_op_that_is_not_built_is_owned_up_to(reports):
    said = reports[None, "section.json --bf16 --weight_decay 0.1 --adam_beta2 0.95"][
        "not_exercised"
    ]
    assert any("FusedAdam" in line and "--compile_ops" in line for line in said)
    assert any("scheduler" in line for line in said)
