"""What one tensor in a parameter group holds of the model."""

from dataclasses import dataclass
from typing import Any

from minimoment.core.tracked import Piece


@dataclass(frozen=True, eq=False)
class Holding:
    """An engine's answer for one tensor in `param_groups`.

    Attributes:
        pieces: Every parameter that the tensor stands for, also those with an empty shard here.
        peers: The process groups across which the pieces' other shards lie. Replicas are not peers.
        flat: The engine whose flat buffer this is ("zero" or "fsdp1"), or None.
    """

    pieces: tuple[Piece, ...]
    peers: tuple[Any, ...] = ()
    flat: str | None = None

    @property
    def name(self) -> str:
        """The tensor, for a message."""
        first = self.pieces[0].tracked.name
        return first if len(self.pieces) == 1 else f"the flat buffer that begins with {first}"
