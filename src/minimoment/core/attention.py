"""Finding the heads of an attention layer from its attributes."""

from dataclasses import replace

from minimoment.core.names import projection_kind
from minimoment.core.roles import Role, attention


def with_heads(role: Role, letters: str, owner: object) -> Role:
    role = replace(role, kind=projection_kind(letters))
    head = getattr(owner, "head_dim", None) or getattr(owner, "attention_head_size", 0)
    lines = role.view.lines(role.axis)
    return attention(role, [(p, lines // len(letters) // (head or 1)) for p in letters], head or 0)
