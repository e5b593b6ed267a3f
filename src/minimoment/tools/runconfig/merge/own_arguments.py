"""Judges from its name and value what an argument of a user's own script can do to memory."""

import re
from typing import Literal

Judgement = Literal["harmless", "only_saves", "unknown"]


def _words(alternatives: str) -> re.Pattern[str]:
    """A pattern that finds any of these as whole words of a name, in the singular or the plural."""
    return re.compile(rf"(?<![a-z])({'|'.join(alternatives.split())})s?(?![a-z])")


#: As the first word, these make the rest of a name irrelevant.
_RECORDS = _words("wandb swanlab mlflow tensorboard comet hub logging save(?!_mem) warmup lr")
_OUTPUTS = re.compile(r"(out|output|save)_(dir|path|name)$")
#: A name with a value that says only what the plan has already.
_LABELS = re.compile(
    r"model_type=(auto|(llama|qwen|chatglm|glm|mistral|baichuan|bloom|gemma|phi|gpt)[\d._]*)"
    r"|(task|mode|stage)=(\w+_)?sft"
)
_EVALUATION = _words("eval val valid validation test dev")
#: These suggest a further model, an adapter or a file of further settings.
_MODELS = _words(
    r"model teacher student ref reference reward critic draft ema kd kl distill\w* tower encoder "
    r"decoder vae clip(?!_grad) discriminator q?lora adapter peft config cfg arg"
)
#: As the last word, these name a place or a text.
_PLACES_AND_TEXTS = _words(
    "dir directory folder file filename path root url prompt template tag column field key split "
    "suffix token"
)
_SIZES = _words(
    "len length seq max_token num_token new_token batch bs bsz size dim rank layer head expert "
    "hidden pixel image video frame audio patch resolution bit dtype precision quant\\w* attn "
    "attention optim optimizer loss generation beam negative packing parallel mem memory "
    "utilization"
)
#: These are about data, logs or the schedule, unless the name also has one of `_SIZES`.
_BOOKKEEPING = _words(
    "data dataset corpus prompt template tokenizer seed worker proc epoch lr learning_rate warmup "
    "scheduler decay log report tracking wandb project exp experiment job run_name cache "
    "shuffle resume overwrite timeout verbose debug interval save checkpointing_step train_step"
)
_DEGREES = _words(r"parallel\w* tp sp pp cp ep ulysses ring")
#: A switch with one of these can only save memory when it is on.
_SAVINGS = _words(
    r"freeze frozen fix offload\w* liger unsloth fused flash\w* xformers checkpointing "
    r"grad\w*_(ckpt|checkpoint) recompute"
)
_ON_BY_DEFAULT = _words(
    r"q?lora adapter peft attn attention flash\w* sdpa bf16 fp16 amp no disable"
)
_WEAKENS = _words("no disable selective partial kwarg")
_OFF = ("false", "none", "no", "")


def judge(name: str, value: object) -> Judgement:
    name, text = name.lower(), str(value).strip().lower()
    if _RECORDS.match(name) or (_DEGREES.search(name) and text == "1"):
        return "harmless"
    if _OUTPUTS.search(name) or _LABELS.fullmatch(f"{name}={text}"):
        return "harmless"
    if text in _OFF:
        if re.match("(tune|train|unfreeze)_", name):
            return "only_saves"
        # The plan may count on a saving that such a switch turns off.
        return "unknown" if _ON_BY_DEFAULT.search(name) else "harmless"
    if text == "true" and _SAVINGS.search(name) and not _WEAKENS.search(name):
        return "only_saves"
    if _MODELS.search(name):
        return "unknown"
    last_word = name.rpartition("_")[2]
    is_text = _PLACES_AND_TEXTS.fullmatch(last_word) and not text.isdecimal()
    if is_text or _EVALUATION.search(name) or last_word == "lr":
        return "harmless"
    is_fraction = re.fullmatch(r"0?\.\d+|\de-\d+", text)
    is_minor = is_fraction or _BOOKKEEPING.search(name)
    return "harmless" if is_minor and not _SIZES.search(name) else "unknown"


def suggests_tensors(name: str) -> bool:
    """Whether a name speaks of a model or of a size."""
    return bool(_MODELS.search(name.lower()) or _SIZES.search(name.lower()))
