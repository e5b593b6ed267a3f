"""Answers `survey.py` with axolotl's schema and its validators."""

import os
from pathlib import Path

import yaml
from common import engine, isolate, lora, serve

os.environ["AXOLOTL_DO_NOT_TRACK"] = "1"
isolate("axolotl.telemetry", "datasets", "mistral_common", "ring_flash_attn")

from axolotl.utils.dict import DictDefault  # noqa: E402
from axolotl.utils.schemas.config import AxolotlInputConfig  # noqa: E402

OBJECTIVES = {"ipo": "dpo", "simpo": "orpo", "gdpo": "grpo"}


def parse(words):
    written = DictDefault(yaml.safe_load(Path(words[0]).read_text(encoding="utf-8")))
    config = DictDefault(AxolotlInputConfig(**written.to_dict()).model_dump(exclude_none=True))
    loss = config.rl.value if config.rl else "reward" if config.reward_model else "sft"
    targets = () if config.lora_target_linear else config.lora_target_modules or "peft-default"
    # axolotl's model loader quantises only if the adapter matches the number of bits.
    bits = {"qlora": 4 * config.load_in_4bit, "lora": 8 * config.load_in_8bit}.get(config.adapter)
    settings = {
        "batch_size": config.micro_batch_size,
        "gradient_accumulation_steps": config.gradient_accumulation_steps,
        "seq_len": config.sequence_len,
        "objective": OBJECTIVES.get(loss, loss),
        **lora(config.lora_r if config.adapter else 0, targets, config.lora_modules_to_save, bits),
        "freeze_vision_tower": bool(config.freeze_mm_modules),
        "tensor_parallel": config.tensor_parallel_size or 1,
        "context_parallel": config.context_parallel_size or 1,
        **engine(config.deepspeed, config.fsdp or config.fsdp_config),
    }
    if settings["objective"] == "grpo":
        settings["completion_len"] = config.trl.max_completion_length
        settings["num_generations"] = config.trl.num_generations
    return settings


serve(parse)
