"""`minimoment run` with whichever of paddlenlp and paddleformers this environment has."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.paddle.fleet_stand_ins import launch_paddle

IS_NLP = find_spec("paddlenlp") is not None
SCRIPT = Path(__file__).with_name("train.py")


def checkpoints(form):
    """The arguments that choose a format. An empty one is Paddle's plain files."""
    formats = dict.fromkeys(("save_checkpoint_format", "load_checkpoint_format"), form)
    return {"unified_checkpoint": form == "unified_checkpoint", **({} if IS_NLP else formats)}


COMMON = {
    "device": "cpu",
    "max_steps": 8,
    "save_steps": 4,
    "logging_steps": 1,
    "learning_rate": 0.01,
    "weight_decay": 0.1,
    "per_device_train_batch_size": 8,
    "amp_master_grad": False,
    "report_to": "none",
    "disable_tqdm": True,
    "overwrite_output_dir": True,
    **({} if IS_NLP else {"save_to_hf": False, "convert_from_hf": False}),
    **checkpoints("unified_checkpoint"),
}
O2 = {"fp16_opt_level": "O2"}
#: Each case's Trainer arguments, its model, and the class and momentum that it should get.
CASES = {
    "full": ({"optim": "adamw_mini"}, {}, "AdamMini", "bfloat16"),
    "lora": ({"optim": "adamw_mini"}, {"lora": True}, "AdamMini", "bfloat16"),
    "full in bf16": (
        {"optim": "adamw_16bit_moment", **O2},
        {"half": "bfloat16"},
        "AdamW",
        "bfloat16",
    ),
    "lora in fp16": (
        {"optim": "adam_mini", "optim_args": "moments=fp8,master_bits=24", **O2},
        {"lora": True, "half": "float16"},
        "AdamMini",
        "uint8",
    ),
    "flags and a plain checkpoint": (
        checkpoints(""),
        {"flags": ["--optim", "adamw_factored", "--optim_args", "moments=fp32"]},
        "AdamFactored",
        "float32",
    ),
    "untouched": ({"optim": "adamw"}, {}, None, "float32"),
}


def write_cases(folder, cases):
    listed = []
    for name, (arguments, options, *_) in cases.items():
        file = folder / f"{name}.json"
        file.write_text(json.dumps({**COMMON, **arguments, "output_dir": str(folder / name)}))
        listed.append({"file": str(file), **options})
    (folder / "cases.json").write_text(json.dumps(listed))
    return folder / "cases.json"


def run_cases(folder, cases, *options):
    command = [sys.executable, "-m", "minimoment", "run", *options, SCRIPT]
    command.append(write_cases(folder, cases))
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr[-4000:]
    (folder / "log.txt").write_text(done.stderr)
    return folder


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_cases(tmp_path_factory.mktemp("runs"), CASES)


def result_of(folder, case):
    return json.loads((folder / case / "result.json").read_text())


def check_learnt_and_resumed(result):
    assert result["losses"][-1] < result["losses"][0] - 0.02
    assert result["resumed losses"] == result["losses"][4:]
    assert result["differ"] == []


def test_runs_options_override_the_file(tmp_path):
    options = "--optim", "adamw_factored", "--optim_args", "moments=fp8"
    result = result_of(run_cases(tmp_path, {"a": CASES["untouched"]}, *options), "a")
    assert result["class"] == "minimoment.paddle.optimizers.AdamFactored"
    assert result["momentum"] == ["paddle.uint8"]
    assert (tmp_path / "log.txt").read_text().count("Optimizer: minimoment.AdamFactored") == 1


def test_there_is_no_torch():
    assert find_spec("torch") is None


@pytest.mark.parametrize("case", CASES)
def test_trains_saves_and_resumes_exactly(results, case):
    arguments, options, cls, momentum = CASES[case]
    result = result_of(results, case)
    ours = f"minimoment.paddle.optimizers.{cls}"
    assert result["class"] == (ours if cls else "paddle.optimizer.adamw.AdamW")
    assert result["momentum"] == [f"paddle.{momentum}"]
    assert result["masters"] == ("half" in options)
    check_learnt_and_resumed(result)
    index = results / case / "checkpoint-4" / "optimizer.safetensors.index.json"
    assert index.exists() == arguments.get("unified_checkpoint", True)


def test_the_optimizer_is_given_the_model(results):
    full, lora = (
        {name.split(".", 3 + (case == "lora"))[-1]: n for name, n in blocks.items()}
        for case in ("full", "lora")
        for blocks in [result_of(results, case)["blocks"]]
    )
    attention = {"qkv_proj": 4 + 2 + 16} if IS_NLP else {"q_proj": 4, "k_proj": 2, "v_proj": 16}
    for name, blocks in attention.items():
        assert full[f"self_attn.{name}.weight"] == blocks
    assert (lora["mlp.up_proj.lora_A"], lora["mlp.up_proj.lora_B"]) == (4, 48)


MODE = {
    "optim": "adamw_factored",
    "optim_args": "step_in_backward=true,momentum=false,master_bits=20",
    "gradient_accumulation_steps": 2,
    **O2,
}
HALF = {"half": "bfloat16"}
RESUMED = {
    "unified": (MODE, HALF),
    "plain": ({**MODE, **checkpoints("")}, HALF),
    "master grad": ({**MODE, "bf16": True, "amp_master_grad": True}, {}),
}
if not IS_NLP:
    FLEX = {**checkpoints("flex_checkpoint"), "flex_ckpt_comm_method": "broadcast"}
    RESUMED["flex"] = {**MODE, **FLEX}, {**HALF, "no fleet": True}
STILL = {**MODE, "learning_rate": 1e-12}
IN_BACKWARD = {
    **RESUMED,
    # An epoch has 8 batches: two windows and two left over.
    "short window": (
        {**MODE, "gradient_accumulation_steps": 3, "per_device_train_batch_size": 32},
        {},
    ),
    "one pass": ({**STILL, "gradient_accumulation_steps": 1}, {}),
    "two passes": (STILL, {}),
}


@pytest.fixture(scope="module")
def in_backward(tmp_path_factory):
    return run_cases(tmp_path_factory.mktemp("in_backward"), IN_BACKWARD)


@pytest.mark.parametrize("case", RESUMED)
def test_stepping_in_backward_resumes_exactly(in_backward, case):
    result = result_of(in_backward, case)
    assert (result["steps"], result["momentum"]) == ([16], ["paddle.bool"])
    assert len(result["norms"]) == 8
    check_learnt_and_resumed(result)


def test_in_backward_an_epochs_last_batches_are_a_short_window(in_backward):
    assert result_of(in_backward, "short window")["steps"] == [8 * 3 + 3 * 2]


def test_in_backward_the_norm_is_that_of_the_last_batchs_share(in_backward):
    one, two = (result_of(in_backward, case)["norms"] for case in ("one pass", "two passes"))
    assert [2 * norm for norm in two[:4]] == pytest.approx(one[1::2], rel=1e-4)
    assert min(two) > 0


def test_in_backward_each_run_tells_what_differs(in_backward):
    log = (in_backward / "log.txt").read_text()
    assert log.count("max_grad_norm=1 became max_grad_ratio=2") == 2 * len(IN_BACKWARD)
    assert log.count("amp_master_grad copies") == 2
    assert "fp16_opt_level O2" in log


STAGE_1 = {"optim": "adamw_mini", "sharding": "stage1", **O2}
STAGE_1 |= {"sharding_parallel_config": "disable_stage1_reduce_avg"}
if IS_NLP:
    SHARDED = {"whole": (STAGE_1, {})}
else:
    STAGE_1 |= {"amp_master_grad": True, "bf16": True}  # Without them it cannot clip any optimizer.
    SHARDED = {"whole": ({**STAGE_1, "split_param": False}, {})}
    BY_RANK = {"unified_checkpoint_config": "ignore_merge_optimizer"}
    SHARDED["flex"] = {**SHARDED["whole"][0], **checkpoints("flex_checkpoint")}, {}
    SHARDED["flex, no momentum"] = {**SHARDED["flex"][0], "optim_args": "momentum=false"}, {}
    SHARDED["slices"] = {**STAGE_1, **BY_RANK}, {}


@pytest.mark.parametrize("case", SHARDED)
def test_stage_1_resumes_exactly(case, tmp_path):
    cases = write_cases(tmp_path, {case: SHARDED[case]})
    launch_paddle(2, "-m", "minimoment", "run", SCRIPT.with_name("rank.py"), cases)
    result = result_of(tmp_path, case)
    assert result["class"].endswith("AdamMini")
    check_learnt_and_resumed(result)
    files = "optimizer_state/*.distcp" if "flex" in case else "optimizer*.safetensors"
    assert len(list((tmp_path / case / "checkpoint-4").glob(files))) == 2
