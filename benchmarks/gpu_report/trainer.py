"""Print a real Trainer run's peak beside its plan, as JSON: `trainer.py DEVICE FLAGS...`.

The flags are those of `minimoment plan`.
"""

import json
import math
import sys
import tempfile
from typing import Any

import torch
import transformers

from minimoment.cli._output import print_json, stdout_to_stderr
from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.tools.plan.job import TrainingJob, build_job
from minimoment.tools.plan.planner import make_plan
from minimoment.tools.profiling.memory import PeakMeter
from minimoment.tools.runconfig import read_setup
from minimoment.trainers import use_optimizer

#: The first step creates the optimizer's state, so the peak comes after it.
_STEPS = 3
#: The shape of Llama-3.2-1B for a GPU, and a small one for a CPU.
_SIZES = {
    "hidden_size": (2048, 64),
    "intermediate_size": (8192, 128),
    "num_hidden_layers": (16, 2),
    "num_attention_heads": (32, 4),
    "num_key_value_heads": (8, 2),
    "vocab_size": (128256, 503),
}


def build_model(job: TrainingJob, device: str = "cpu") -> Any:
    config = transformers.AutoConfig.from_pretrained(job.model, use_cache=False)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=job.attn_implementation, dtype=getattr(torch, job.dtype)
        )
    if job.lora_rank:
        import peft

        options = {"r": job.lora_rank, "lora_dropout": job.lora_dropout}
        adapters = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **options)
        model = peft.get_peft_model(model, adapters)
    return model


def build_trainer(job: TrainingJob, device: str, folder: str) -> Any:
    model = build_model(job, device)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=device == "cpu",
        max_steps=_STEPS,
        per_device_train_batch_size=job.batch_size,
        gradient_accumulation_steps=job.gradient_accumulation_steps,
        gradient_checkpointing=job.gradient_checkpointing,
        bf16=job.mixed_precision == "bfloat16",
        optim="sgd" if job.optim in OPTIM_NAMES else job.optim,  # `use_optimizer` replaces it.
        logging_nan_inf_filter=False,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    count = _STEPS * job.batch_size * job.gradient_accumulation_steps
    rows = torch.randint(model.config.vocab_size, (count, job.seq_len))
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    if job.optim in OPTIM_NAMES:
        use_optimizer(trainer, job.optim, job.optim_args)
    return trainer


def measure(device: str, flags: list[str]) -> dict[str, Any]:
    on_cpu = device == "cpu"
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        sizes = {key: pair[on_cpu] for key, pair in _SIZES.items()}
        config = {"model_type": "llama", "tie_word_embeddings": True, **sizes}
        with open(f"{folder}/config.json", "w") as file:
            json.dump(config, file)
        shared = ["--model", folder, "--use_cpu", str(on_cpu), "--gpus", "1", "--batch_size", "1"]
        shared += ["--dtype", "bfloat16", "--bf16", "true", "--seq_len", "32" if on_cpu else "1024"]
        plan = make_plan(build_job(read_setup([], [*shared, *flags])))
        with PeakMeter(device) as meter:
            trainer = build_trainer(plan.job, device, folder)
            loss = trainer.train().training_loss
            reserved = None if on_cpu else torch.cuda.max_memory_reserved()
    if not math.isfinite(loss):
        raise ArithmeticError(f"The training loss is {loss}.")
    return {
        "parameters": plan.parameters,
        "tokens": plan.job.seq_len,
        "backend": "+".join(getattr(trainer.optimizer.optimizer, "backends", ["torch"])),
        "loss": loss,
        "phase": plan.peak_phase,
        "planned_bytes": plan.peak,
        "planned_at_peak": plan.at_peak,
        "measured_bytes": meter.added_bytes,
        "reserved_bytes": reserved,
    }


if __name__ == "__main__":
    with stdout_to_stderr():
        figures = measure(sys.argv[1], sys.argv[2:])
    print_json(figures)
