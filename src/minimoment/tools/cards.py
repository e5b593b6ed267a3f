"""GPUs by name: how much memory a process can have, and what they lack."""

import re
from typing import NamedTuple

from minimoment.core.errors import InputError, nearest


class Card(NamedTuple):
    """A model of GPU.

    Attributes:
        gibibytes: The "total capacity" in torch's out-of-memory messages, rounded down. It is less
            than the size in the name, since the driver and ECC take their part.
        capability: CUDA's compute capability.
    """

    name: str
    gibibytes: float
    capability: float

    @property
    def memory(self) -> int:
        return int(self.gibibytes * 2**30)

    @property
    def bf16(self) -> bool:
        return self.capability >= 8

    @property
    def flash_attention(self) -> bool:
        """FlashAttention 2, which is also the kernel behind torch's flash back end."""
        return self.capability >= 8


CARDS = (
    Card("P100-16GB", 15.8, 6.0),
    Card("V100-16GB", 15.7, 7.0),
    Card("V100-32GB", 31.7, 7.0),
    Card("T4-16GB", 14.5, 7.5),
    Card("RTX2080Ti-11GB", 10.5, 7.5),
    Card("A100-40GB", 39.3, 8.0),
    Card("A100-80GB", 79.1, 8.0),
    Card("A800-80GB", 79.1, 8.0),
    Card("A10-24GB", 21.9, 8.6),
    Card("A10G-24GB", 21.9, 8.6),
    Card("A40-48GB", 44.3, 8.6),
    Card("A5000-24GB", 23.5, 8.6),
    Card("A6000-48GB", 47.4, 8.6),
    Card("RTX3090-24GB", 23.5, 8.6),
    Card("RTX4090-24GB", 23.5, 8.9),
    Card("L4-24GB", 21.9, 8.9),
    Card("L20-48GB", 44.3, 8.9),
    Card("L40-48GB", 44.3, 8.9),
    Card("L40S-48GB", 44.3, 8.9),
    Card("H20-96GB", 94.9, 9.0),
    Card("H100-80GB", 79.1, 9.0),
    Card("H800-80GB", 79.1, 9.0),
    Card("H200-141GB", 139.7, 9.0),
    Card("B200-180GB", 178.3, 10.0),
    Card("RTX5090-32GB", 31.3, 12.0),
)
#: What nvidia-smi prints beside the model and the size.
_DECORATION = re.compile(r"nvidia|tesla|geforce|rtx|sxm\d?|pcie|hbm\d?e?|[\W_]")


def find_card(name: str) -> Card:
    """The card of a name such as "V100-32GB", "4090" or nvidia-smi's "NVIDIA H100 80GB HBM3"."""
    wanted = _key(name)
    found = [card for card in CARDS if wanted in (_key(card.name), _key(card.name.split("-")[0]))]
    if len(found) > 1:
        sizes = " or ".join(card.name for card in found)
        raise InputError(f"The GPU {name!r:.40} comes in several sizes. Say {sizes}.")
    if not found:
        raise InputError(
            f"The GPU {name!r:.40} is not known. {nearest(name[:40], (c.name for c in CARDS))} "
            "For another, give its size with --gpu_memory."
        )
    return found[0]


def _key(name: str) -> str:
    return _DECORATION.sub("", re.sub(r"(?<=[\W_])(\d+) ?g(i?b)?", r"\1gb", name.lower()))
