"""What a run asks of its card, and the card lacks. `plan` and `doctor` both ask."""

from minimoment.tools.cards import Card, find_card
from minimoment.tools.runconfig.settings import RunSettings


def card_of(settings: RunSettings) -> Card | None:
    return find_card(settings.gpu) if settings.gpu else None


def lacks(settings: RunSettings) -> dict[str, str]:
    """Each feature that the named card lacks, with the setting that asks for it."""
    card = card_of(settings)
    found: dict[str, str] = {}
    # Any card can store frozen bf16 weights, which fp16 mixed precision casts as it uses them.
    for setting in ("mixed_precision", "trainable_dtype" if settings.trainable_dtype else "dtype"):
        if card and not card.bf16 and getattr(settings, setting) == "bfloat16":
            found.setdefault("bf16", setting)
    if card and not card.bf16 and settings.dtype == "bfloat16" and not settings.mixed_precision:
        found.setdefault("bf16", "dtype")
    if card and not card.flash_attention and settings.attn_implementation == "flash":
        found["FlashAttention"] = "attn_implementation"
    return found
