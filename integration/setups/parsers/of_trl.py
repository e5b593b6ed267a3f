"""Answers `survey.py` with TRL's parser, which the alignment handbook uses too."""

import re
from importlib import import_module
from pathlib import Path

from common import batch, engine, isolate, lora, serve

isolate("datasets", "pandas", "pyarrow", "kernels")

import trl  # noqa: E402

OBJECTIVES = {"SFT": "sft", "DPO": "dpo", "KTO": "kto", "Reward": "reward", "GRPO": "grpo"}
OBJECTIVES |= {"RLOO": "grpo", "ORPO": "orpo", "CPO": "orpo"}


def _trainer(name):
    """The kind of trainer that a script imports, or that a recipe's folder is named after."""
    if name.endswith(".py"):
        source = Path(name).read_text(encoding="utf-8")
        return re.search(r"(?m)^ *from trl\b[^(\n]*(?:\([^)]*?)?\b(\w+)Trainer\b", source)[1]
    return next((kind.upper() for kind in ("dpo", "orpo") if kind in Path(name).parts), "SFT")


def parse(words):
    kind = _trainer(words[0])
    if kind not in OBJECTIVES:
        return {"engine": "plain", "objective": kind}
    module = (
        trl if hasattr(trl, f"{kind}Config") else import_module(f"trl.experimental.{kind.lower()}")
    )
    parser = trl.TrlParser((getattr(module, f"{kind}Config"), trl.ModelConfig))
    given = words[1:] if words[0].endswith(".py") else ["--config", *words]
    training, model, _ = parser.parse_args_and_config(given, return_remaining_strings=True)
    bits = 4 if model.load_in_4bit else 8 * model.load_in_8bit
    targets = model.lora_target_modules or "peft-default"
    settings = {
        **batch(training),
        "seq_len": getattr(training, "max_length", None),
        "objective": OBJECTIVES[kind],
        **lora(model.lora_r * model.use_peft, targets, model.lora_modules_to_save, bits),
        **engine(training.deepspeed, training.fsdp),
    }
    if settings["objective"] == "grpo":
        settings["completion_len"] = training.max_completion_length
        settings["num_generations"] = training.num_generations
    return settings


serve(parse)
