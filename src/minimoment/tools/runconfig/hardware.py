"""Finds the features that a run needs and its GPU does not have, for `plan` and `doctor`."""

from minimoment.tools.cards import Card, find_card
from minimoment.tools.runconfig.settings import RunSettings


def card_of(settings: RunSettings) -> Card | None:
    """The GPU model that `--gpu` or Slurm names, if any."""
    return find_card(settings.gpu) if settings.gpu else None


def missing_features(settings: RunSettings) -> dict[str, str]:
    """Each feature that the run's GPU does not have, with the setting that asks for it."""
    card = card_of(settings)
    missing: dict[str, str] = {}
    if card is None:
        return missing
    bf16_setting = _setting_that_needs_bf16(settings)
    if bf16_setting and not card.bf16:
        missing["bf16"] = bf16_setting
    if settings.attn_implementation == "flash" and not card.flash_attention:
        missing["FlashAttention"] = "attn_implementation"
    return missing


def _setting_that_needs_bf16(settings: RunSettings) -> str | None:
    if settings.mixed_precision == "bfloat16":
        return "mixed_precision"
    if settings.trainable_dtype == "bfloat16":
        return "trainable_dtype"
    # Any GPU can store frozen bf16 weights, because fp16 mixed precision casts them on each use.
    only_stored = settings.trainable_dtype and settings.mixed_precision
    if settings.dtype == "bfloat16" and not only_stored:
        return "dtype"
    return None
