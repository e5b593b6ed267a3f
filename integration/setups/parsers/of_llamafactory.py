"""Answers `survey.py` with the parsers of LLaMA-Factory's two trainers."""

import os
import sys

from common import batch, engine, isolate, lora, serve

os.environ["DISABLE_VERSION_CHECK"] = "1"
isolate("datasets", "kernels")

from llamafactory.hparams import parser  # noqa: E402
from llamafactory.v1.config import arg_parser  # noqa: E402

OBJECTIVES = {"pt": "sft", "rm": "reward"}


def parse(words):
    sys.argv = words[words[1:2] == ["train"] :] if words[1:] else ["", *words]
    written = parser.read_args()
    if not any("model_parallel" in key for key in written):  # Those need Megatron's own parser.
        os.environ.update(ALLOW_EXTRA_ARGS="1", ALLOW_EXTRA_KEYS="1")  # Keys of its next release
    return _parse_v1() if "train_dataset" in written else _parse_classic()


def _parse_classic():
    model, data, training, tuning, _ = parser._parse_train_args()
    adapted = tuning.finetuning_type == "lora"
    rank, bits = tuning.lora_rank * adapted, model.quantization_bit
    reference_free = tuning.stage == "dpo" and not tuning.use_ref_model
    return {
        **batch(training),
        "seq_len": data.cutoff_len,
        "objective": "orpo" if reference_free else OBJECTIVES.get(tuning.stage, tuning.stage),
        **lora(rank, tuning.lora_target, tuning.additional_target, bits),
        "trainable_layers": tuning.freeze_trainable_layers * (tuning.finetuning_type == "freeze"),
        "freeze_vision_tower": tuning.freeze_vision_tower,
        "freeze_projector": tuning.freeze_multi_modal_projector,
        "freeze_language_model": tuning.freeze_language_model,
        **engine(training.deepspeed, training.fsdp),
    }


def _parse_v1():
    model, _, training, _ = arg_parser.get_args()
    peft, distribution = model.peft_config or {}, training.dist_config or {}
    rank = peft["r"] if peft.get("name") == "lora" else 0
    bits = (model.quant_config or {}).get("quantization_bit")
    return {
        "batch_size": training.micro_batch_size,
        "seq_len": training.cutoff_len,
        **lora(rank, peft.get("target_modules", ()), peft.get("modules_to_save"), bits),
        "trainable_layers": peft.get("freeze_trainable_layers", 0),
        **engine(distribution.get("config_file"), distribution.get("name", "").startswith("fsdp")),
    }


serve(parse)
