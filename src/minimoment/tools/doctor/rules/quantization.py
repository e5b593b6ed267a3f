"""Quantised models that cannot train as asked."""

from typing import NamedTuple

from minimoment.tools.doctor.evidence import issues, source
from minimoment.tools.doctor.rule import Problem, Problems, RunCase, error_if, rule
from minimoment.tools.runconfig import Origin, values

#: A framework can turn these back into 16-bit weights as it loads them.
_DEQUANTIZED = ("mxfp4", "fp8")
_TUNERS = ("finetuning_type", "tuner_type", "train_type", "sft_type", "adapter")


def _saved_quantized(case: RunCase) -> str | None:
    """The method, such as "gptq", if the checkpoint is quantised and stays so when it is loaded."""
    method = case.model_sizes.quantization if case.model_sizes else None
    return None if method in _DEQUANTIZED else method


class _Cause(NamedTuple):
    """Why the model is quantised. `description` is the start of a message."""

    origin: Origin
    description: str


def _quantization_cause(case: RunCase) -> _Cause | None:
    if method := _saved_quantized(case):
        return _Cause(case.origin("model"), f"This model was saved quantised ({method})")
    if bits := case.settings.quantization_bit:
        return _Cause(case.origin("quantization_bit"), f"This quantises the model to {bits} bits")
    return None


@rule(
    "A model is quantised, as it loads or in its checkpoint, and has no adapters. Quantised "
    "weights cannot train, and the Trainer refuses to start.",
    "Train LoRA adapters, or use the model in 16 bits.",
    source("transformers", "trainer_utils.py"),
    source("llamafactory", "hparams/parser.py"),
)
def quantized_needs_adapters(case: RunCase) -> Problems:
    cause = _quantization_cause(case)
    tuner = case.arguments.value(values.word, *_TUNERS, otherwise="full")
    if not cause or case.settings.lora_rank or tuner not in ("full", "freeze"):
        return
    if not case.knows("lora_rank"):
        return
    # A script of the user's own may add adapters without any argument for them.
    is_certain = case.origin("lora_rank").stated or case.setup.framework != "trainer"
    yield Problem(
        error_if(is_certain),
        cause.origin,
        f"{cause.description}, and a quantised model cannot train in full. The run will stop"
        + ("." if is_certain else ", unless the script adds adapters itself."),
    )


@rule(
    "LLaMA-Factory refuses ZeRO-3 and FSDP for a checkpoint that was quantised after training, "
    "such as GPTQ or AWQ, and for 8-bit loading. Elsewhere such a checkpoint gets a warning: its "
    "packed weights are not sharded.",
    "Use ZeRO-2, or load a 16-bit checkpoint in 4 bits with bitsandbytes.",
    source("llamafactory", "model/model_utils/quantization.py"),
    *issues("hiyouga/LlamaFactory", 6898),
)
def quantized_cannot_be_sharded(case: RunCase) -> Problems:
    cause, fsdp = _quantization_cause(case), case.settings.engine == "fsdp"
    if not cause or not (fsdp or case.at_stage(3)):
        return
    engine, method = "FSDP" if fsdp else "ZeRO-3", _saved_quantized(case)
    if case.setup.framework == "llamafactory":
        if method or case.settings.quantization_bit == 8:
            message = f"{cause.description}. LLaMA-Factory refuses that with {engine}."
            yield Problem("error", cause.origin, message)
    elif method in ("gptq", "awq"):
        message = f"{cause.description}. Its packed weights are buffers, "
        message += f"which {engine} does not shard."
        yield Problem("warning", cause.origin, message)


@rule(
    "FSDP1 flattens a unit's weights into one floating-point tensor. It refuses 8-bit weights, and "
    "4-bit ones that are stored as integers.",
    "Load the model in 4 bits, with bnb_4bit_quant_storage set to the dtype of its other weights.",
    *issues("bitsandbytes-foundation/bitsandbytes", 1709),
    *issues("huggingface/peft", 1432),
)
def fsdp1_integer_weights(case: RunCase) -> Problems:
    bits, where = case.settings.quantization_bit, case.origin("quantization_bit")
    # LLaMA-Factory chooses the storage of 4 bits itself, and refuses 8 before FSDP sees them.
    if case.settings.fsdp_version != 1 or case.setup.framework == "llamafactory":
        return
    storage = case.arguments.find(values.word, "bnb_4bit_quant_storage")
    if bits == 8:
        yield Problem("error", where, "FSDP1 cannot flatten 8-bit weights, and will stop the run.")
    elif bits == 4 and storage and "int" in storage.value:
        message = f"FSDP1 cannot flatten 4-bit weights that are stored as {storage.value}."
        yield Problem("error", storage.origin, message)
    elif bits == 4 and not storage and case.setup.framework != "axolotl" and case.setup.complete:
        yield Problem(
            "warning",
            where,
            "Unless the script chooses another storage, 4-bit weights are stored as uint8, which "
            "FSDP1 cannot flatten.",
        )
