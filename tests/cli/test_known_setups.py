"""Kinds of set-up for which a wrong answer is easy to give, from the files to the output."""

import json
from pathlib import Path

import pytest

from tests.tools.plan.cases import MODELS, write_model

SMALL = MODELS["llama"] | {"num_hidden_layers": 2, "torch_dtype": "bfloat16"}
AUTO = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
AUTO |= {"gradient_clipping": "auto", "bf16": {"enabled": "auto"}}
STAGE3 = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
FACTORY = "finetuning_type: full\ncutoff_len: 96\nper_device_train_batch_size: 3\nbf16: true\n"
FACTORY_LORA = "finetuning_type: lora\ndeepspeed: stage3.json\ngradient_accumulation_steps: 2\n"
SWIFT = "--tuner_type full --torch_dtype bfloat16 --deepspeed zero2"
TRAINER = "train.py --bf16 --per_device_train_batch_size 2 --block_size 64"


@pytest.fixture(autouse=True)
def _files(run, folder, no_other_optimizers):
    write_model(folder, "small", **SMALL)
    write_model(folder, "awq", **SMALL, quantization_config={"quant_method": "awq", "bits": 4})
    Path("stage3.json").write_text(json.dumps(AUTO | {"zero_optimization": STAGE3}))


def saved(name, text):
    Path(name).write_text(text)
    return name


@pytest.fixture
def plan(run):
    def planned(name, text, flags=""):
        return run("plan", saved(name, text), "--model", "small", *flags.split(), "--json")

    return planned


def assert_settings(report, **expected):
    assert {name: report["settings"][name] for name in expected} == expected


def test_dpo_holds_pairs_and_a_reference_model(plan):
    sft, dpo = (plan("a.yaml", f"stage: {stage}\n{FACTORY}") for stage in ("sft", "dpo"))
    assert dpo["per_device"]["reference_model"] == dpo["parameters"] * 2
    for line in ("activations", "logits"):
        assert dpo["per_device"][line] >= 1.8 * sft["per_device"][line]
    assert dpo["per_device"]["peak"] > sft["per_device"]["peak"]


def test_grpo_counts_completions_and_the_share_of_vllm(plan):
    grpo = "--rlhf_type grpo --max_completion_length 448 --use_vllm true --vllm_mode colocate"
    command = f"NPROC_PER_NODE=2 swift rlhf {SWIFT} --max_length 64 {grpo}"
    report = plan("a.sh", f"{command} --vllm_gpu_memory_utilization 0.25", "--gpu_memory 16")
    assert_settings(report, objective="grpo", seq_len=64, completion_len=448)
    assert report["per_device"]["logits"] >= 448 * SMALL["vocab_size"] * 2
    assert report["room"]["vllm"]["size"] == 4 * 2**30


def test_sequence_parallelism_leaves_each_gpu_its_part(plan):
    command = f"NPROC_PER_NODE=4 swift sft {SWIFT} --max_length"
    split = plan("a.sh", f"{command} 1024 --sequence_parallel_size 4")["per_device"]
    short = plan("a.sh", f"{command} 256")["per_device"]
    assert split["logits"] == short["logits"]
    assert split["activations"] == pytest.approx(short["activations"], rel=0.3)


def test_a_pipeline_is_refused_by_name(plan):
    sizes = "tensor_model_parallel_size: 2\npipeline_model_parallel_size: 4"
    status, error = plan("a.yaml", FACTORY + sizes, "--gpus 8")
    assert status == 2
    assert "pipeline parallelism" in error


def test_one_process_with_two_gpus_splits_the_layers(plan):
    report = plan("a.sh", "CUDA_VISIBLE_DEVICES=2,3 swift sft --max_length 64")
    assert_settings(report, gpus=2, engine="single", device_map=True)
    assert report["per_device"]["weights"] < 0.7 * 2 * report["parameters"]


def test_a_key_that_any_script_may_have_tells_no_framework(plan):
    report = plan("a.sh", f"python {TRAINER} --dataset_dir texts")
    assert_settings(report, framework="trainer", lora_rank=0)


def test_a_guess_of_trl_or_an_old_one_has_the_trainers_logits(plan):
    flags = "--torch_dtype bfloat16 --bf16 --per_device_train_batch_size 2 --max_seq_length 128"
    recipe = "use_peft: true\ndtype: bfloat16\nbf16: true\nper_device_train_batch_size: 2\n"
    plain, guessed, old, new = (
        plan(name, text)["per_device"]["logits"]
        for name, text in [
            ("a.sh", f"python mine.py --lora_r 16 {flags}"),
            ("a.sh", f"python mine.py --use_peft {flags}"),
            ("a.yaml", f"{recipe}max_seq_length: 128"),
            ("a.yaml", f"{recipe}max_length: 128"),
        ]
    )
    assert plain == guessed == old != new


def test_a_scripts_texts_and_a_saving_key_are_listed_beside_the_verdict(plan):
    own = "--role_tag from --rows_path a.jsonl --activation_offloading true"
    report = plan("a.sh", f"python {TRAINER} {own}", "--gpu_memory 80")
    assert ([each["key"] for each in report["not_understood"]], report["fits"]) == (
        own.split()[::2],
        True,
    )


def test_axolotl_has_its_own_batch_length_and_adapter(plan):
    adapter = "base_model: m\nadapter: qlora\nload_in_4bit: true\nlora_r: 24\n"
    report = plan("a.yaml", f"{adapter}bf16: auto\nsequence_len: 160\nmicro_batch_size: 3")
    assert_settings(report, lora_rank=24, quantization_bit=4, batch_size=3, seq_len=160)


def test_a_command_inside_srun_is_found_and_its_nodes_are_in_doubt(plan):
    command = f'GO="torchrun --nnodes $SLURM_NNODES --nproc_per_node 2 {TRAINER}"'
    report = plan("a.sh", f'{command}\nsrun bash -c "$GO"', "--gpu_memory 80")
    assert_settings(report, batch_size=2, gpus=2)
    assert ([each["key"] for each in report["not_understood"]], report["fits"]) == (
        ["--nnodes"],
        None,
    )


def test_expr_is_worked_out(plan):
    steps = "--gradient_accumulation_steps $(expr 48 / $n)"
    report = plan("a.sh", f"n=4\nNPROC_PER_NODE=$n swift sft {SWIFT} --max_length 256 {steps}")
    assert_settings(report, gradient_accumulation_steps=12)


def test_accelerates_parallelism_config_is_read(plan):
    saved(
        "launch.yaml",
        "distributed_type: FSDP\nnum_processes: 4\nfsdp_config:\n  fsdp_version: 2\n"
        "parallelism_config:\n  parallelism_config_dp_shard_size: 2\n"
        "  parallelism_config_cp_size: 2\n",
    )
    report = plan("a.sh", f"accelerate launch --config_file launch.yaml {TRAINER}")
    assert_settings(report, gpus=4, context_parallel=2)


def test_sbatch_lines_give_the_gpus(plan):
    lines = "#!/bin/bash\n#SBATCH --nodes=3\n#SBATCH --gpus-per-node=2\n"
    launch = "srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 2"
    report = plan("a.sh", f"{lines}{launch} {TRAINER}")
    assert (report["settings"]["gpus"], report["not_understood"]) == (6, [])


def test_trl_has_its_own_defaults(plan):
    report = plan("a.sh", "trl sft --dataset_name d --per_device_train_batch_size 1")
    assert_settings(report, gradient_checkpointing=True, seq_len=1024)


def test_a_frozen_vision_tower_does_not_train(plan, folder):
    tower = {"model_type": "clip_vision_model", "hidden_size": 64, "intermediate_size": 128}
    tower |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    write_model(folder, "llava", model_type="llava", text_config=SMALL, vision_config=tower)
    frozen, trains = (
        plan("a.yaml", f"{FACTORY}freeze_vision_tower: {switch}", "--model llava")
        for switch in ("true", "false")
    )
    assert trains["trainable_parameters"] - frozen["trainable_parameters"] > 3 * 32 * 32 * 64


def test_qlora_says_that_stacked_experts_stay_whole(plan, folder):
    write_model(folder, "moe", **SMALL | {"model_type": "mixtral", "num_local_experts": 4})
    report = plan("a.yaml", "cutoff_len: 32\nquantization_bit: 4\nbf16: true", "--model moe")
    assert any("experts are stacked" in note for note in report["notes"])


@pytest.mark.parametrize("optim", ["torch.optim.Muon", "adamw_torch_4bit", "adamw_torch_8bit"])
def test_muon_and_torchao_are_planned(plan, optim):
    adamw, other = (plan("a.yaml", f"{FACTORY}optim: {name}") for name in ("adamw_torch", optim))
    assert 0 < other["per_device"]["optimizer_state"] < adamw["per_device"]["optimizer_state"]


def test_a_v100_gets_no_bf16_and_no_flash_attention(plan):
    command = f"python {TRAINER} --attn_implementation flash_attention_2"
    report = plan("a.sh", command, "--gpu V100-16GB")
    assert (report["card_lacks"], report["fits"]) == (["bf16", "FlashAttention"], None)
    edits = {edit["text"] for edit in report["mildest_change"]["edits"]}
    assert {"--bf16 false", "--fp16 true", "--attn_implementation sdpa"} <= edits


def test_a_chunked_loss_that_can_raise_the_peak_says_why(plan):
    report = plan("a.yaml", FACTORY, "--chunked_loss")
    assert any("more than the logits that it saves" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("line", "doubted"),
    [('[ -n "$FAST" ] && N=5', True), ("unused() { N=5; }", False), ("(N=5)", False)],
)
def test_a_value_that_the_shell_may_never_set_is_not_taken(plan, line, doubted):
    command = f"python {TRAINER.replace(' 2 ', ' $N ')}"
    report = plan("a.sh", f"N=2\n{line}\n{command}", "--gpu_memory 80")
    assert_settings(report, batch_size=2)
    assert (bool(report["not_understood"]), report["fits"]) == (doubted, None if doubted else True)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("OpenRLHF", "deepspeed --module openrlhf.cli.train_sft --pretrain m --max_len 64"),
        ("verl", "python3 -m verl.trainer.main_ppo data.train_batch_size=8"),
    ],
)
@pytest.mark.parametrize("tool", ["plan", "doctor"])
def test_other_frameworks_are_refused_by_name(run, tool, name, command):
    status, error = run(tool, saved("a.sh", command))
    assert (status, f"is for {name}" in error) == (2, True)


def test_an_unknown_key_is_named_and_takes_the_verdict_away(plan, run):
    report = plan("a.yaml", f"{FACTORY}teacher_weights: big", "--gpu_memory 80")
    assert [each["key"] for each in report["not_understood"]] == ["teacher_weights"]
    assert report["fits"] is None
    text = run("plan", "a.yaml", "--model", "small", "--gpu_memory", 80)
    assert text.startswith("No verdict")
    assert "a.yaml:5 (teacher_weights)" in text.split("\n")[1]
    text = run("doctor", "a.yaml")
    assert "a.yaml:5 (teacher_weights)" in text
    assert "No findings" not in text


TYPO = {"zero_optimization": {"stage": 1, "offload_optimizer": {"pin_memroy": True}}}
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 75}}}
FSDP = "torchrun --nproc_per_node 4 t.py --bf16 --fsdp full_shard --fsdp_config"
FAULTS = {
    "unknown-key": ("a.json", json.dumps(AUTO | TYPO), "", "error"),
    "json-disagrees-with-arguments": (
        *("a.json", json.dumps(AUTO | WARMUP), "--warmup_steps 30", "error"),
    ),
    "two-checkpointings": (
        "a.sh",
        f"""{FSDP} '{{"activation_checkpointing": true}}' --gradient_checkpointing true""",
        *("", "error"),
    ),
    "quantized-needs-adapters": ("a.yaml", f"{FACTORY}quantization_bit: 8", "", "error"),
    "quantized-cannot-be-sharded": ("a.yaml", FACTORY_LORA, "--model awq", "error"),
    "no-sync-refused": ("a.yaml", FACTORY_LORA, "--versions deepspeed=0.16.1", "error"),
    "scheduler-loses-group": ("a.yaml", FACTORY_LORA, "--versions torch=2.10.0", "warning"),
    "zero3-frees-frozen-weights": (
        "a.sh",
        "deepspeed dpo.py --use_peft --gradient_checkpointing --deepspeed stage3.json "
        """--gradient_checkpointing_kwargs '{"use_reentrant": false}'""",
        *("--versions deepspeed=0.19.1,transformers=5.13.0", "warning"),
    ),
    "fp16-gradients-unscaled": (
        *("a.sh", "swift pt --train_type full --fp16 true --torch_dtype float16", "", "error"),
    ),
    "fsdp1-integer-weights": (
        *("a.sh", f"""{FSDP} '{{"version": 1}}' --load_in_8bit --use_peft""", "", "error"),
    ),
    "argument-removed": ("a.yaml", "output_dir: out\nwarmup_ratio: 0.2", "", "warning"),
}


@pytest.mark.parametrize("rule", FAULTS)
def test_the_doctor_finds(run_whole, rule):
    name, text, flags, severity = FAULTS[rule]
    status, out, _ = run_whole("doctor", saved(name, text), *flags.split())
    assert f"{severity} {rule}: " in out
    assert status == (severity == "error")


def test_a_plan_points_to_the_doctors_errors(plan, run):
    report = plan(*FAULTS["fp16-gradients-unscaled"][:2], "--seq_len 64")
    assert report["doctor_errors"] == ["fp16-gradients-unscaled"]
    text = run("plan", "a.sh", "--model", "small", "--seq_len", 64)
    assert "fp16-gradients-unscaled" in text.split("\n")[1]
