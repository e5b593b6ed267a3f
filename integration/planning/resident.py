"""Train TinyLlama-1.1B's shape with offload on the simulated GPU, and compare it with its plan.

An ordinary Trainer script loads the model from disk under `minimoment run`, in a process of its
own. That takes about 5 GiB. The simulated device's memory is the process's, so the RSS is compared
with the plan's host and device together, less the allowance for CUDA's libraries.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

CONFIG = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
FLAGS = """
--optim adamw_factored --optim_args offload=true,momentum=false,master_bits=20,clip=predicted
--per_device_train_batch_size 1 --gradient_accumulation_steps 2 --max_length 32 --max_steps 2
--save_strategy no --report_to none --logging_steps 1 --disable_tqdm true
""".split()  # noqa: SIM905
SCRIPT = """
import dataclasses, torch, transformers

Own = dataclasses.make_dataclass("Own", [("model_name_or_path", str), ("max_length", int)])
parser = transformers.HfArgumentParser([Own, transformers.TrainingArguments])
own, arguments = parser.parse_args_into_dataclasses()
model = transformers.AutoModelForCausalLM.from_pretrained(
    own.model_name_or_path, attn_implementation="eager"
)
rows = torch.randint(model.config.vocab_size, (64, own.max_length))
data = [{"input_ids": row, "labels": row} for row in rows]
transformers.Trainer(model, arguments, train_dataset=data).train()
"""
TOLERANCES = {"device": 0.05, "rss": 0.10}


def save_model(folder):
    import torch

    from benchmarks.one_card.train import random_model

    Path(folder, "config.json").write_text(json.dumps(CONFIG))
    random_model(folder, torch.device("cpu")).save_pretrained(folder)


def train(folder):
    from minimoment.cli import app
    from tests.simulation import device, gpu

    gpu.install("sm_90")
    os.environ["ACCELERATE_TORCH_DEVICE"] = device.DEVICE
    script = Path(folder, "train.py")
    script.write_text(SCRIPT)
    words = [*FLAGS, "--model_name_or_path", folder, "--output_dir", folder]
    app(["run", str(script), *words], standalone_mode=False)
    rss = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    Path(folder, "peaks.json").write_text(json.dumps({"device": device.counters.peak, "rss": rss}))


def planned_peaks(folder):
    from minimoment.tools.plan.overhead import host_overhead
    from tests.tools.plan.cases import plan_of

    plan = plan_of("--model", folder, "--attn_implementation eager", *FLAGS)
    host = plan.host_needed - host_overhead(plan.job)["cuda_libraries"].size
    return {"device": plan.peak, "rss": host + plan.peak}


def main():
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak RSS begins at its parent's, so this process imports torch only afterwards.
        for part in (save_model, train):
            command = [sys.executable, "-m", __spec__.name, part.__name__, folder]
            subprocess.run(command, check=True, stdout=sys.stderr)
        measured = json.loads(Path(folder, "peaks.json").read_text())
        planned = planned_peaks(folder)
    errors = {name: planned[name] / measured[name] - 1 for name in measured}
    print("| Peak | Planned, MiB | Measured, MiB | Error |\n|---|--:|--:|--:|")
    for name, error in errors.items():
        print(f"| {name} | {planned[name] >> 20:,} | {measured[name] >> 20:,} | {error:+.1%} |")
    if any(abs(errors[name]) > limit for name, limit in TOLERANCES.items()):
        sys.exit("A plan is too far off.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        {"save_model": save_model, "train": train}[sys.argv[1]](sys.argv[2])
    else:
        main()
