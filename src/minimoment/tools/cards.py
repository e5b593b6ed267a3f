"""The GPU models that `--gpu` can name, with their usable memory and their compute capability."""

import re
from typing import NamedTuple

from minimoment.core.errors import InputError, choices_hint


class Card(NamedTuple):
    """A model of GPU.

    Attributes:
        gibibytes: The "total capacity" in torch's out-of-memory messages, rounded down. It is less
            than the size in the name, since the driver and ECC take their part.
        capability: CUDA's compute capability.
        teraflops: Its nominal rate for dense 16-bit products. We have measured none of them.
    """

    name: str
    gibibytes: float
    capability: float
    teraflops: int

    @property
    def memory(self) -> int:
        return int(self.gibibytes * 2**30)

    @property
    def bf16(self) -> bool:
        return self.capability >= 8

    @property
    def pcie(self) -> int:
        """The generation of PCIe that came with its architecture."""
        return 3 if self.capability < 8 else 4 if self.capability < 9 else 5

    @property
    def flash_attention(self) -> bool:
        """Whether it runs FlashAttention 2, which is also the kernel of torch's flash back end."""
        return self.capability >= 8


CARDS = (
    Card("P100-16GB", 15.8, 6.0, 19),
    Card("V100-16GB", 15.7, 7.0, 125),
    Card("V100-32GB", 31.7, 7.0, 125),
    Card("T4-16GB", 14.5, 7.5, 65),
    Card("RTX2080Ti-11GB", 10.5, 7.5, 54),
    Card("A100-40GB", 39.3, 8.0, 312),
    Card("A100-80GB", 79.1, 8.0, 312),
    Card("A800-80GB", 79.1, 8.0, 312),
    Card("A10-24GB", 21.9, 8.6, 125),
    Card("A10G-24GB", 21.9, 8.6, 70),
    Card("A40-48GB", 44.3, 8.6, 150),
    Card("A5000-24GB", 23.5, 8.6, 111),
    Card("A6000-48GB", 47.4, 8.6, 155),
    Card("RTX3090-24GB", 23.5, 8.6, 71),
    Card("RTX4090-24GB", 23.5, 8.9, 165),
    Card("L4-24GB", 21.9, 8.9, 121),
    Card("L20-48GB", 44.3, 8.9, 120),
    Card("L40-48GB", 44.3, 8.9, 181),
    Card("L40S-48GB", 44.3, 8.9, 362),
    Card("H20-96GB", 94.9, 9.0, 148),
    Card("H100-80GB", 79.1, 9.0, 989),
    Card("H800-80GB", 79.1, 9.0, 989),
    Card("H200-141GB", 139.7, 9.0, 989),
    Card("B200-180GB", 178.3, 10.0, 2250),
    Card("RTX5090-32GB", 31.3, 12.0, 210),
)
#: The parts of nvidia-smi's name for a card that are neither its model nor its size.
_DECORATION = re.compile(r"nvidia|tesla|geforce|rtx|sxm\d?|pcie|hbm\d?e?|[\W_]")


def find_card(name: str) -> Card:
    """Look up a name such as "V100-32GB", "4090" or nvidia-smi's "NVIDIA H100 80GB HBM3"."""
    wanted = _normalize(name)
    matches = []
    for card in CARDS:
        model_without_size = card.name.partition("-")[0]
        if wanted in (_normalize(card.name), _normalize(model_without_size)):
            matches.append(card)
    if len(matches) > 1:
        sizes = " or ".join(card.name for card in matches)
        raise InputError(f"The GPU {name!r:.40} comes in several sizes. Say {sizes}.")
    if not matches:
        suggestion = choices_hint(name[:40], (card.name for card in CARDS))
        raise InputError(
            f"The GPU {name!r:.40} is not known. {suggestion} "
            "For another, give its size with --gpu_memory."
        )
    return matches[0]


def _normalize(name: str) -> str:
    """Reduce a name such as "Tesla V100-SXM2-32GiB" to its model and size, "v10032gb"."""
    with_size_in_gb = re.sub(r"(?<=[\W_])(\d+) ?g(i?b)?", r"\1gb", name.lower())
    return _DECORATION.sub("", with_size_in_gb)
