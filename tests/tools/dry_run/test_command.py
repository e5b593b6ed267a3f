"""`minimoment run --dry-run` on scripts and launch files that expect a machine full of GPUs."""

import json
import re
import sys

import pytest
from transformers import LlamaConfig

from tests.ranks import ROOT
from tests.tools.dry_run.kit import SCRIPT, dry_run, planned
from tests.tools.plan.known import known_model

pytestmark = pytest.mark.slow
GIB = 2**30
SEVENTY_B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
SEVENTY_B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
SMALL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}

GPU_SCRIPT = f"""
import os, resource, sys
sys.path.append({str(SCRIPT.parent)!r})
import bitsandbytes, flash_attn, peft, script, torch, transformers as hf, wandb

torch.distributed.init_process_group("nccl")
torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
torch.distributed.barrier()
wandb.init(project="mine").log({{"started": 1}})
dtype = torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
model = hf.AutoModelForCausalLM.from_pretrained(
    "model",
    dtype=dtype,
    device_map={{"": rank}},
    attn_implementation="flash_attention_2",
    quantization_config=hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=dtype),
)
model.resize_token_embeddings(128260)
rows = model.get_input_embeddings().weight.data
rows[-4:] = rows[:-4].mean(0, keepdim=True)
targets = [n for n, m in model.named_modules() if isinstance(m, bitsandbytes.nn.Linear4bit)]
model = peft.prepare_model_for_kbit_training(model)
adapters = peft.LoraConfig(r=64, target_modules=targets[::7], lora_dropout=0.1)
model = peft.get_peft_model(model, adapters)
model.generate(torch.tensor([[1, 2]], device="cuda"), max_new_tokens=500)
model.save_pretrained("precious")
model.push_to_hub("me/mine")
hf.ByT5Tokenizer().push_to_hub("me/mine")
torch.save(model.state_dict(), "precious/weights.pt")
args = hf.TrainingArguments(
    "runs/first", per_device_train_batch_size=1, bf16=True, tf32=True, optim="paged_adamw_8bit",
    gradient_accumulation_steps=32 // torch.distributed.get_world_size(),
    report_to="wandb", push_to_hub=True,
)
trainer = hf.Trainer(model, args, script.pad, script.texts(), script.texts())
print("loss before:", trainer.evaluate()["eval_loss"])
print("resident:", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)
trainer.train()
"""


def assert_has(report, settings):
    assert {name: report["settings"][name] for name in settings} == settings


@pytest.fixture
def folder(tmp_path):
    LlamaConfig(**SMALL, dtype="bfloat16").save_pretrained(tmp_path / "model")
    return tmp_path


def test_a_70b_qlora_launch_needs_no_gpu_and_leaves_no_trace(tmp_path):
    LlamaConfig(**SEVENTY_B).save_pretrained(tmp_path / "model")
    (tmp_path / "precious").mkdir()
    (tmp_path / "precious" / "weights.pt").write_text("trained")
    (tmp_path / "train.py").write_text(GPU_SCRIPT)
    (tmp_path / "launch.sh").write_text(
        "export PYTHONPATH=.\n"
        "torchrun --nnodes 2 --nproc_per_node 4 --master_addr 127.0.0.1 train.py > log 2>&1\n"
        "rm -r precious\n"
    )
    report = planned(tmp_path, "--gpu", "A100-80GB", "bash", "launch.sh")

    expected = {"gpus": 8, "engine": "ddp", "gradient_accumulation_steps": 4, "seq_len": 192}
    expected |= {"quantization_bit": 4, "lora_rank": 64, "attn_implementation": "flash"}
    expected |= {"dtype": "bfloat16", "optim": "paged_adamw_8bit", "gradient_checkpointing": True}
    assert_has(report, expected)
    assert report["trainable_parameters"] == 80 * 64 * 2 * 8192
    tables, matrices = 2 * 128260 * 8192, 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
    stored = 4 * (tables + report["trainable_parameters"]) + matrices * (1 / 2 + 4 / 64)
    assert report["per_device"]["weights"] == pytest.approx(stored, rel=1e-3)
    assert report["fits"] is True

    resident = int((tmp_path / "log").read_text().partition("resident:")[2].split()[0])
    assert resident * (1 if sys.platform == "darwin" else 1024) < 1.5 * GIB
    assert (tmp_path / "precious" / "weights.pt").read_text() == "trained"
    written = {str(each.relative_to(tmp_path)) for each in tmp_path.rglob("*")}
    assert written - {"model", "model/config.json", "train.py", "launch.sh", "log"} == {
        *("precious", "precious/weights.pt")
    }


def test_deepspeeds_launcher_and_config(folder):
    zero = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}
    (folder / "ds.json").write_text(json.dumps({**zero, "bf16": {"enabled": "auto"}}))
    launch = ["deepspeed", "--include", "localhost:0,2,5", SCRIPT, "sft", "model"]
    report = planned(folder, *launch[:3], "--no_local_rank", *launch[3:], "--deepspeed", "ds.json")
    expected = {"gpus": 3, "engine": "deepspeed", "zero_stage": 3, "offload_optimizer": "cpu"}
    assert_has(report, {**expected, "sharded_loading": True})


def test_accelerates_launcher_and_config(folder):
    fsdp = {"fsdp_version": 2, "fsdp_reshard_after_forward": False, "fsdp_offload_params": False}
    config = {"distributed_type": "FSDP", "num_processes": 4, "mixed_precision": "fp16"}
    config |= {"compute_environment": "LOCAL_MACHINE", "fsdp_config": fsdp}
    (folder / "fsdp.json").write_text(json.dumps(config))
    launch = ["accelerate", "launch", "--config_file", "fsdp.json", SCRIPT, "sft", "model"]
    expected = {"gpus": 4, "fsdp_version": 2, "zero_stage": 2, "mixed_precision": "float16"}
    assert_has(planned(folder, *launch), expected)


def test_a_command_in_the_background_is_waited_for(folder):
    (folder / "start.sh").write_text(f"nohup python {SCRIPT} sft model --bf16 > log 2>&1 &")
    assert dry_run(folder, "bash", "start.sh").stdout.startswith("It needs")


def test_the_guide_shows_what_it_plans_with_fit(tmp_path):
    known_model(tmp_path, "Llama-3-8B")
    options = "--fit --gpu RTX4090 --host_memory 128"
    flags = "--bf16 --per_device_train_batch_size 1 --gradient_accumulation_steps 8"
    done = dry_run(tmp_path, *options.split(), SCRIPT, "long_texts", "Llama-3-8B", *flags.split())
    printed, guide = " ".join(done.stdout.split()), (ROOT / "docs/fitting.md").read_text("utf-8")
    verdict, choice = (" ".join(x.split()) for x in re.findall(r"(?s)```text\n(.*?)```", guide)[:2])
    assert printed.startswith(f"{choice} It fits in 23.50 GiB")
    assert f"the run needs {re.search('needs (.*?),', verdict)[1]}" in printed
    assert verdict[verdict.index("The longest") :] in printed


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("print('prepared')", "ended without calling a Trainer's train()"),
        ("open('missing.json')", "failed (exit status 1) before it reached a Trainer"),
        ("import torch; torch.nn.Linear(2, 2).cuda().bias.sum().backward()", "a loop of its own"),
    ],
)
def test_a_script_that_reaches_no_trainer(tmp_path, code, message):
    (tmp_path / "other.py").write_text(code)
    done = dry_run(tmp_path, "-m", "other", status=2)
    assert message in done.stderr
    assert not done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [("--gpu RTX409", "RTX4090"), ("--fit", "needs the card"), ("--gpus 0", "--gpus")],
)
def test_bad_options_are_refused_before_the_script_runs(tmp_path, words, message):
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    assert message in dry_run(tmp_path, *words.split(), "train.py", status=2).stderr
    assert not (tmp_path / "ran").exists()
