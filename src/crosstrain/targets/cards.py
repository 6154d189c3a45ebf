"""The GPUs that `--gpu` can name, and sizes of memory as people write them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

MIB = 2**20
GIB = 2**30

_UNITS = {"m": MIB, "g": GIB, "t": 2**40}


@dataclass(frozen=True)
class Card:
    name: str
    memory: int
    """The total that CUDA reports, which is less than the size on the box."""
    capability: tuple[int, int] = (9, 0)

    @property
    def context(self) -> int:
        """What CUDA and its libraries take before the first tensor. It grows with the number of multiprocessors."""
        return (600 if self.capability >= (9, 0) else 450 if self.capability >= (8, 0) else 300) * MIB


CARDS = {
    "t4": Card("Tesla T4", 15_095 * MIB, (7, 5)),
    "v100-16gb": Card("Tesla V100-SXM2-16GB", 16_144 * MIB, (7, 0)),
    "v100-32gb": Card("Tesla V100-SXM2-32GB", 32_494 * MIB, (7, 0)),
    "a10": Card("NVIDIA A10", 22_590 * MIB, (8, 6)),
    "a10g": Card("NVIDIA A10G", 22_590 * MIB, (8, 6)),
    "a40": Card("NVIDIA A40", 45_490 * MIB, (8, 6)),
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", 40_440 * MIB, (8, 0)),
    "a100-80gb": Card("NVIDIA A100-SXM4-80GB", 81_150 * MIB, (8, 0)),
    "a6000": Card("NVIDIA RTX A6000", 48_550 * MIB, (8, 6)),
    "l4": Card("NVIDIA L4", 22_565 * MIB, (8, 9)),
    "l40s": Card("NVIDIA L40S", 45_460 * MIB, (8, 9)),
    "h100": Card("NVIDIA H100 80GB HBM3", 81_080 * MIB),
    "h200": Card("NVIDIA H200", 143_155 * MIB),
    "b200": Card("NVIDIA B200", 182_630 * MIB, (10, 0)),
    "rtx-3060": Card("NVIDIA GeForce RTX 3060", 11_910 * MIB, (8, 6)),
    "rtx-3080": Card("NVIDIA GeForce RTX 3080", 9_880 * MIB, (8, 6)),
    "rtx-3090": Card("NVIDIA GeForce RTX 3090", 24_130 * MIB, (8, 6)),
    "rtx-4080": Card("NVIDIA GeForce RTX 4080", 15_950 * MIB, (8, 9)),
    "rtx-4090": Card("NVIDIA GeForce RTX 4090", 24_090 * MIB, (8, 9)),
    "rtx-5090": Card("NVIDIA GeForce RTX 5090", 32_110 * MIB, (12, 0)),
}


def find(name: str) -> str:
    """A card's key, however it is spelt. Of a card sold in two sizes, the bare name means the smaller."""

    def letters(text: str) -> str:
        return re.sub(r"nvidia|geforce|tesla|rtx|[\W_]", "", text.lower()).removesuffix("gb")

    for key, card in CARDS.items():
        if letters(name) in (letters(key), letters(card.name), letters(re.sub(r"-\d+gb", "", key))):
            return key
    raise ValueError(f"no GPU is called {name!r}; choose from {', '.join(CARDS)}, or give its size with --memory")


def parse_size(text: str) -> int:
    """A card's "16 GB" is 16 GiB, so both spellings mean that."""
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([mgt])(i?b)?\s*", text.lower())
    size = float(found[1]) * _UNITS[found[2]] if found else 0
    if not 1 <= size < math.inf:
        raise ValueError(f"{text!r} is not a size of memory, such as 16GiB or 500MiB")
    return int(size)


def choose(gpu: str | None, memory: int | None) -> Card | None:
    if gpu is None:
        return Card("the device", memory) if memory else None
    card = CARDS[gpu]
    return Card(card.name, memory or card.memory, card.capability)
