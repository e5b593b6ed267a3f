"""`minimoment plan` and `minimoment diff`, on three runs that went wrong in public."""

import json

import pytest

from tests.tools.plan.cases import OFFLOAD, write_model
from tests.tools.plan.host import large_host  # noqa: F401
from tests.tools.plan.known import known_model

GIB = 2**30
CATEGORIES = [
    *("weights", "gradients", "master_weights", "optimizer_state", "optimizer_temporaries"),
    *("activations", "logits", "buffers", "peak"),
]


def write(folder, name, content):
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return name


@pytest.mark.slow
def test_under_lora_no_optimizer_helps(run, folder):
    """PaddleNLP#10413."""
    arguments = {"model_name_or_path": str(known_model(folder, "Llama-3-8B")), "lora": True}
    arguments |= {"fp16": True, "fp16_opt_level": "O2", "recompute": True, "sharding": "stage1"}
    arguments |= {"per_device_train_batch_size": 1, "max_length": 2048, "optim": "adamw_mini"}
    words = "plan", write(folder, "lora.json", arguments), "--gpu_memory", 32

    report = run(*words, "--optim", "adamw", "--json")
    assert list(report["per_device"]) == CATEGORIES
    assert all(type(size) is int for size in report["per_device"].values())
    assert report["trainable_parameters"] == 20_971_520
    assert report["per_device"]["optimizer_state"] == 0.15625 * GIB
    assert report["between_steps"] == pytest.approx(15.395 * GIB, rel=0.02)
    assert report["fits"] is True
    assert [other["fits"] for other in report["full_training"]] == [False] * 5

    text = " ".join(run(*words).split())
    for part in ("It fits in 32.00 GiB", "so no optimizer can help", "Full training with", "█"):
        assert part in text
    assert "built-in optimizer of that name differs" in text


@pytest.mark.slow
def test_a_smaller_optimizer_can_run_out_of_memory(run, folder, no_other_optimizers):
    """zyushun/Adam-mini#15, where the failed allocation was 8.80 GiB."""
    zero = {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 2e8}
    config = write(folder, "z2.json", {"bf16": {"enabled": "auto"}, "zero_optimization": zero})
    words = ["plan", config, "--model", known_model(folder, "Qwen-14B"), "--bf16", "--json"]
    words += ["--seq_len", 8192, "--gradient_checkpointing", "--gpus", 6, "--optim"]
    adamw, package, ours = (
        run(*words, optim) for optim in ("adamw_torch_fused", "adam_mini_package", "adamw_mini")
    )
    extra = package["per_device"]["optimizer_temporaries"] - 4 * package["parameters"] / 6
    assert extra / GIB == pytest.approx(2 * 8.80, abs=0.01)
    assert package["per_device"]["optimizer_state"] < adamw["per_device"]["optimizer_state"]
    assert package["phases"]["step"] > adamw["phases"]["step"] > ours["phases"]["step"]
    assert package["peak_phase"] == "step"
    assert any("flat float32 partition" in note for note in package["notes"])


@pytest.mark.slow
def test_the_same_settings_in_three_frameworks(run, folder):
    """QwenLM/Qwen#994."""
    zero = {"stage": 3, "offload_param": {"device": "cpu"}, "stage3_max_live_parameters": 1e9}
    config = {"bf16": {"enabled": "auto"}, "optimizer": {"type": "AdamW"}}
    write(folder, "z3.json", {**config, "zero_optimization": zero})
    common = (
        "torchrun --nproc_per_node 4 {} --bf16 True --lora_rank 64 --lora_dropout 0.05 "
        "--per_device_train_batch_size 1 --gradient_accumulation_steps 4 --gradient_checkpointing"
    )
    own, factory, swift = (
        write(folder, f"{number}.sh", common.format(program))
        for number, program in enumerate(
            [
                "finetune.py --use_lora --deepspeed z3.json --model_max_length 6144",
                "src/train_bash.py --finetuning_type lora --deepspeed z3.json --cutoff_len 6144",
                "llm_sft.py --sft_type lora --deepspeed_config_path z3.json --max_length 6144",
            ]
        )
    )
    model = known_model(folder, "Qwen-14B").rename(folder / "Qwen-14B-Chat")

    report = run("diff", own, factory, "--model", model, "--json")
    (cause,) = (cause for cause in report["causes"] if cause["effects"])
    assert list(cause["settings"]) == ["logits_dtype"]
    assert cause["effects"]["logits"] / GIB == pytest.approx(5.2, abs=0.1)
    assert cause["effects"]["peak"] == report["difference"]["peak"] > 5 * GIB

    report = run("diff", own, swift, "--model", model, "--json")
    (cause,) = (cause for cause in report["causes"] if cause["effects"])
    assert list(cause["settings"]) == ["sharded_loading"]
    assert cause["effects"]["weights"] > 25 * GIB
    assert report["b"]["peak_phase"] == "load"
    assert report["b"]["phases"]["load"] / GIB == pytest.approx(26.4, abs=0.6)

    text = run("diff", own, factory, "--model", model)
    assert any(
        line.split()[:1] == ["logits"] and "logits_dtype" in line for line in text.split("\n")
    )
    assert "nearest built-in architecture" in " ".join(text.split())


@pytest.mark.slow
def test_the_causes_add_up_to_the_difference(run, folder):
    b = "--zero_stage 2 --gpus 4 --bf16 --optim adamw_mini --gradient_checkpointing"
    scripts = ["python train.py --batch_size 1", f"--batch_size 1 {b}"]
    report = run("diff", *scripts, "--model", known_model(folder, "Llama-2-7B"), "--json")
    for figure, difference in report["difference"].items():
        assert sum(cause["effects"].get(figure, 0) for cause in report["causes"]) == difference
    effects = {next(iter(cause["settings"])): cause["effects"] for cause in report["causes"]}
    assert effects["gradient_checkpointing"]["activations"] < -5 * GIB
    assert effects["optim"]["optimizer_state"] < 0
    assert "weights" not in effects["optim"]


@pytest.mark.slow
def test_changes_are_ranked_and_do_what_they_say(run, folder, no_other_optimizers):
    words = ["plan", "--model", known_model(folder, "Llama-2-7B"), "--gpu_memory", 30, "--json"]
    words += ["--batch_size", 2]  # With one sequence, the gradients make the peak.
    report = run(*words)
    savings = [change["saves"] for change in report["changes"]]
    assert report["fits"] is False
    assert savings == sorted(savings, reverse=True)
    assert "--gradient_checkpointing true" in [change["flags"] for change in report["changes"]]
    fitting = [c for c in [*report["changes"], report["combined_change"]] if c and c["fits"]]
    for change in (fitting[0], fitting[-1]):
        assert run(*words, *change["flags"].split())["per_device"]["peak"] == change["peak"]
    assert "seq_len" in report["assumed"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["plan"], "Add --model"),
        (["plan", "--model", "./nowhere"], "does not exist"),
        (["diff", "--bf16"], "two set-ups"),
    ],
)
def test_unusable_input_exits_with_2(run, words, message):
    status, text = run(*words)
    assert status == 2
    assert message in text


@pytest.mark.slow
def test_small_steps_are_offered_and_explained(run, folder, no_other_optimizers, monkeypatch):
    monkeypatch.setattr("minimoment.tools.plan.changes.ChangeSearch.ranked", lambda _: [])
    mode = "--optim adamw_factored --optim_args step_in_backward=true,momentum=false,master_bits=20"
    shared = ["--model", known_model(folder, "Llama-3-8B"), "--gradient_checkpointing"]
    shared += ["--gradient_accumulation_steps", 8]
    text = " ".join(run("plan", *shared, "--gpu_memory", 24).replace("\\\n", "").split())
    for part in (mode, "no momentum", "lr / sqrt(8)", "max_grad_norm becomes max_grad_ratio=2"):
        assert part in text
    changes = run("plan", *shared, "--gpu_memory", 24, "--json")["changes"]
    (offer,) = (change for change in changes if change["flags"] == mode)
    assert "the training differs" in offer["notes"][0]

    report = run("diff", "--optim adamw_mini", mode, *shared, "--json")
    (cause,) = report["causes"]
    assert list(cause["settings"]) == ["optim", "optim_args", "step_in_backward"]
    assert report["b"]["per_device"]["peak"] == offer["peak"]


@pytest.mark.slow
def test_the_hosts_memory_is_part_of_the_verdict(run, folder, no_other_optimizers):
    words = ["plan", "--model", write_model(folder, "llama"), "--seq_len", 8, *OFFLOAD.split()]
    report = run(*words, "--gpu_memory", 8, "--host_memory", 8, "--json")
    allowances = sum(item["size"] for item in report["host_room"].values())
    assert report["host_needed"] == report["host"]["peak"] + allowances
    assert (report["fits"], report["fits_host"], report["second_pass"]) == (True, True, False)
    assert report["bus"]["to_gpu"] > report["bus"]["to_host"] > report["host"]["weights"]

    text = " ".join(run(*words, "--host_memory", 1).split())
    assert text.startswith("It does not fit in the host's 1.00 GiB")
    for part in ("On the GPU it needs", "an allowance for Python", "None of it was measured"):
        assert part in text
