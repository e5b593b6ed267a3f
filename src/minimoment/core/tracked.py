"""A parameter as an optimizer knows it, and the piece of it that a buffer holds."""

from dataclasses import dataclass

from minimoment.core.blocks import Blocks
from minimoment.core.roles import Role
from minimoment.core.shards import Shard


@dataclass(eq=False)
class Tracked:
    """One parameter of the model, whatever an engine later does to its tensor.

    Attributes:
        ordinal: Its number, in the order of adding. It seeds the parameter's random bits.
        decays: False exempts it from its group's weight decay.
    """

    name: str
    role: Role
    blocks: Blocks
    ordinal: int
    decays: bool = True


@dataclass(frozen=True)
class Piece:
    """A shard of a parameter, from element `offset` of the local buffer that holds it."""

    tracked: Tracked
    shard: Shard
    offset: int = 0
