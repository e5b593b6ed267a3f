"""TRL's `SFTTrainer`, `DPOTrainer` and `GRPOTrainer`."""

import runpy

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import minimoment as mm
from integration.trainers.commands import (
    COMPARED,
    DRY_RUN,
    FIT,
    MODES,
    RUN,
    STEPS,
    assert_fitted,
    assert_offloaded,
    assert_ours_trained,
    assert_overridden,
    assert_planned,
    assert_same_run,
    assert_stepped_in_backward,
    run,
    small_gpu,
)
from minimoment.tools.plan.from_trainer import batches
from minimoment.trainers import use_optimizer
from tests.logs import said
from tests.ranks import free_port
from tests.tools.dry_run.kit import planned, real_peak
from tests.trainers.common import IN_BACKWARD, train


@pytest.mark.parametrize("route", ["use_optimizer", "flag", "flag with LoRA"])
def test_sft_trainer(tmp_path, model_folder, sums, route):
    if route != "use_optimizer":
        mm.register()
    args = SFTConfig(
        output_dir=str(tmp_path),
        optim="adamw_torch" if route == "use_optimizer" else "adamw_mini",
        optim_args="moments=fp8",
        use_cpu=True,
        bf16=False,
        max_steps=STEPS,
        learning_rate=0.005,
        logging_steps=1,
        report_to="none",
    )
    trainer = SFTTrainer(
        str(model_folder),
        args,
        train_dataset=Dataset.from_list([{"text": row["output"]} for row in sums]),
        peft_config=LoraConfig(target_modules="all-linear") if "LoRA" in route else None,
    )
    if route == "use_optimizer":
        use_optimizer(trainer, "adamw_mini")
    assert type(train(trainer)) is mm.AdamMini
    assert_ours_trained(tmp_path / f"checkpoint-{STEPS}", torch.uint8)


def in_backward(config, folder, **settings):
    mm.register()
    return config(
        output_dir=str(folder),
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=0.002,
        logging_steps=1,
        report_to="none",
        **{**IN_BACKWARD, "model_init_kwargs": {"dtype": "bfloat16"}, **settings},
    )


def test_sft_steps_in_backward(tmp_path, model_folder, sums, caplog):
    data = Dataset.from_list([{"text": row["output"]} for row in sums])
    SFTTrainer(str(model_folder), in_backward(SFTConfig, tmp_path), train_dataset=data).train()
    assert_stepped_in_backward(tmp_path / f"checkpoint-{STEPS}")
    assert len(said(caplog)) == 1
    args = in_backward(SFTConfig, tmp_path, model_init_kwargs=None)
    SFTTrainer(str(model_folder), args, train_dataset=data).train()
    assert "model_init_kwargs" in said(caplog)[2]


@pytest.mark.parametrize("precompute", [False, True])
def test_dpo_steps_in_backward(tmp_path, model_folder, sums, caplog, precompute):
    pairs = [{"prompt": r["instruction"], "chosen": r["output"], "rejected": "No."} for r in sums]
    args = in_backward(DPOConfig, tmp_path, precompute_ref_log_probs=precompute)
    DPOTrainer(str(model_folder), args=args, train_dataset=Dataset.from_list(pairs)).train()
    assert_stepped_in_backward(tmp_path / f"checkpoint-{STEPS}")
    _, *costs = said(caplog)
    assert ["precompute_ref_log_probs" in cost for cost in costs] == [True] * (not precompute)


def compare_modes(folder, model_folder, cls, config, rows, more=None, **settings):
    mm.register()
    for name, optim_args in MODES.items():
        args = config(
            output_dir=str(folder / name),
            optim="adamw_factored",
            optim_args=optim_args,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            max_steps=STEPS,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=0.002,
            logging_steps=1,
            report_to="none",
            **{**COMPARED, **settings},
        )
        torch.manual_seed(0)
        data = Dataset.from_list(rows)
        trainer = cls(str(model_folder), args=args, train_dataset=data, **(more or {}))
        trainer.train()
    assert_same_run(folder)


def lora():
    return {"peft_config": LoraConfig(target_modules="all-linear", lora_dropout=0.1)}


@pytest.mark.parametrize(
    ("more", "settings"),
    [
        (dict, {}),
        (lora, {}),
        (dict, {"loss_type": "nll", "gradient_checkpointing": False, "neftune_noise_alpha": 5}),
    ],
    ids=["defaults", "lora", "nll"],
)
def test_layerwise_sft(tmp_path, model_folder, ragged_sums, caplog, more, settings):
    rows = [{"text": row["output"]} for row in ragged_sums]
    compare_modes(tmp_path, model_folder, SFTTrainer, SFTConfig, rows, more(), **settings)
    assert "minimoment steps layerwise" in said(caplog)[0]


@pytest.mark.parametrize("more", [dict, lora])
def test_layerwise_dpo(tmp_path, model_folder, ragged_sums, more):
    rows = [
        {"prompt": row["instruction"], "chosen": row["output"], "rejected": "No."}
        for row in ragged_sums
    ]
    compare_modes(tmp_path, model_folder, DPOTrainer, DPOConfig, rows, more())


@pytest.mark.parametrize(("more", "settings"), [(dict, {}), (lora, {"steps_per_generation": 1})])
def test_layerwise_grpo(tmp_path, model_folder, ragged_sums, more, settings):
    """With one step for each generation, it generates in the middle of a window."""

    def reward(completion_ids, **_):
        return [sum(ids) / 1000 for ids in completion_ids]

    rows = [{"prompt": row["output"]} for row in ragged_sums]
    settings = {**settings, "num_generations": 2, "max_completion_length": 8, "beta": 0.1}
    more = {**more(), "reward_funcs": reward}
    compare_modes(tmp_path, model_folder, GRPOTrainer, GRPOConfig, rows, more, **settings)


@pytest.mark.parametrize("command", ["sft", "dpo", "grpo"])
def test_offload_on_a_gpu_that_is_too_small(tmp_path, deep_model_folder, command):
    """TRL loads the model and the reference model with `device_map="auto"`."""
    row = {
        "sft": {"text": "It is 2."},
        "dpo": {"prompt": "1 + 1?", "chosen": "2.", "rejected": "No."},
        "grpo": {"prompt": "1 + 1?"},
    }
    (tmp_path / "data").mkdir()
    Dataset.from_list([row[command]] * 4).to_json(tmp_path / "data/a.jsonl")
    flags = f"""
        --model_name_or_path {deep_model_folder} --dataset_name data --output_dir out --bf16 false
        --max_steps 2 --per_device_train_batch_size 2 --report_to none --dataloader_pin_memory false
        --optim adamw_factored --optim_args offload=true
    """.split()
    if command == "grpo":
        (tmp_path / "rewards.py").write_text(
            "def by_id(completion_ids, **_): return [*map(sum, completion_ids)]"
        )
        flags += ["--reward_funcs", "rewards.by_id", "--num_generations", "2", "--beta", "0.1"]
        flags += ["--max_completion_length", "2"]
    start = "minimoment", "run", "trl", command
    assert_offloaded(run(tmp_path, *start, *flags, **small_gpu(deep_model_folder)))


def test_offload_dpo_on_two_ranks(tmp_path, model_folder, sums):
    pairs = [{"prompt": r["instruction"], "chosen": r["output"], "rejected": "No."} for r in sums]
    (tmp_path / "data").mkdir()
    Dataset.from_list(pairs).to_json(tmp_path / "data/a.jsonl")
    flags = f"""
        --model_name_or_path {model_folder} --dataset_name data --output_dir out --use_cpu
        --bf16 false --max_steps {STEPS} --learning_rate 0.005 --logging_steps 1 --report_to none
        --optim adamw_factored --optim_args offload=true
    """
    ranks = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}".split()
    start = "minimoment", "run", "torchrun", *ranks, "-m", "trl.scripts.dpo"
    assert "turns on FSDP2" in run(tmp_path, *start, *flags.split(), INSIDE_A_RANK="1")
    assert_ours_trained(tmp_path / f"out/checkpoint-{STEPS}", torch.bfloat16)


def test_runs_options_override_its_command(tmp_path, model_folder, sums):
    (tmp_path / "data").mkdir()
    Dataset.from_list([{"text": row["output"]} for row in sums]).to_json(tmp_path / "data/a.jsonl")
    flags = f"""
        --model_name_or_path {model_folder} --dataset_name data --output_dir out --use_cpu
        --bf16 false --max_steps {STEPS} --learning_rate 0.005 --logging_steps 1 --report_to none
    """
    output = run(tmp_path, *RUN, "--dtype", "bfloat16", "trl", "sft", *flags.split())
    assert_overridden(output, checkpoint := tmp_path / f"out/checkpoint-{STEPS}")
    assert {w.dtype for w in load_file(checkpoint / "model.safetensors").values()} == {
        torch.bfloat16
    }


@pytest.fixture
def command(request, tmp_path, deep_model_folder):
    """One of TRL's commands, on answers of unequal lengths."""
    rows = [{"prompt": "1 + 1?", "chosen": "2." * 2 * n, "rejected": "No."} for n in range(1, 5)]
    name, *flags = request.param.split()
    if name == "sft":
        rows = [{"text": row["chosen"]} for row in rows]
    elif name == "grpo":
        (tmp_path / "rewards.py").write_text("def by_id(completion_ids, **_): return [0.0, 1.0]")
        flags += ["--reward_funcs", "rewards.by_id", "--num_generations", "2", "--beta", "0.1"]
        flags += ["--max_completion_length", "2"]
    (tmp_path / "data").mkdir()
    Dataset.from_list(rows).to_json(tmp_path / "data/a.jsonl")
    flags += f"""
        --model_name_or_path {deep_model_folder} --dataset_name data --bf16 false --max_steps 2
        --per_device_train_batch_size 2 --report_to none --dataloader_pin_memory false
        --optim adamw_torch --adam_epsilon 1e-5
    """.split()
    return ["trl", name, *flags]


@pytest.mark.parametrize("command", ["sft", "dpo"], indirect=True)
def test_fit(tmp_path, deep_model_folder, command):
    run(tmp_path, *command, "--use_cpu", "--output_dir", "plain")
    small = small_gpu(deep_model_folder)
    assert_fitted(run(tmp_path, *FIT, *command, "--output_dir", "fitted", **small), tmp_path)


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        ("sft --use_peft --load_in_4bit --packing", "4-bit weights"),
        ("dpo --precompute_ref_log_probs", "for DPO"),
        ("grpo --use_vllm", "2 x (6 + 2) tokens"),
    ],
    indirect=["command"],
)
def test_a_dry_run_of_its_command(tmp_path, command, phrase):
    flags = ["--bf16", "true", "--attn_implementation", "kernels-community/flash-attn2"]
    output = run(tmp_path, *DRY_RUN, *command, *flags, CUDA_VISIBLE_DEVICES="0")
    assert_planned(output, phrase, "flash attention")


@pytest.mark.parametrize(
    "command", ["sft", "sft --use_peft", "dpo", "dpo --use_peft"], indirect=True
)
def test_a_dry_runs_peak_is_the_real_runs(tmp_path, monkeypatch, command):
    _, name, *flags = *command, "--use_cpu", "--save_strategy", "no"
    report = planned(tmp_path, "trl", name, *flags)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [name, *flags])
    real = real_peak(lambda: runpy.run_module(f"trl.scripts.{name}", run_name="__main__"))
    print(f"{' '.join(command[1:3])}: {report['per_device']['peak'] / real - 1:+.1%}")
    assert report["per_device"]["peak"] == pytest.approx(real, rel=0.05)


def test_the_longest_of_many_stored_rows_is_found(tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr(batches, "SECONDS", 0)  # Only the batch that is ranked first is collated.
    rows = [{"input_ids": [5] * (300 if index == 3000 else 9)} for index in range(20_000)]
    data = Dataset.from_list(rows).shuffle(seed=1)
    args = SFTConfig(tmp_path, use_cpu=True, bf16=False, report_to="none")
    trainer = SFTTrainer(str(model_folder), args, train_dataset=data)
    trainer.train_dataset = trainer.train_dataset.shuffle(seed=2)
    longest = batches.find_longest(trainer.get_train_dataloader(), 1, isolated=True)
    assert longest.shapes == {"input_ids": (8, 300)}
    assert longest.seen == longest.total == 20_000
