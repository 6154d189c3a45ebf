"""Ways to make a batch of samples that the loader's collate function refuses."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_collate

from crosstrain.data import collate
from crosstrain.data._collate import IGNORE_INDEX, Collation
from crosstrain.data._fields import Path
from crosstrain.hooks.calls import Call

TAKE_LABELS = ("embedding", "cross_entropy_loss", "nll_loss_nd")


class Batch:
    """Samples with their indices, and the function that is to join them."""

    def __init__(self, indices: list[Any], samples: list[Any], collate_fn: Callable[[Any], Any]) -> None:
        self.indices, self.samples, self.collate_fn = list(indices), list(samples), collate_fn

    def make(self, samples: list[Any] | None = None) -> Any:
        # A collate function may take its samples apart.
        return self.collate_fn([copy.copy(s) if isinstance(s, dict) else s for s in samples or self.samples])

    def pad(self, path: Path) -> None:
        if self.collate_fn is default_collate:
            self.collate_fn = collate
        else:
            self.samples = Collation().equalise(self.samples, path)

    def leave_out(self, positions: set[int], stand_in: tuple[Any, Any], keep_size: bool) -> None:
        """`stand_in` is a sound sample with its index. An empty batch would cost the loader a step."""
        pairs = list(enumerate(zip(self.indices, self.samples, strict=True)))
        kept = [stand_in if at in positions else pair for at, pair in pairs if keep_size or at not in positions]
        self.indices, self.samples = map(list, zip(*(kept or [stand_in]), strict=True))


def without_label_padding(call: Call) -> Call:
    """Padded labels may also be a decoder's input, or go to a loss that ignores some other value."""
    value = 0 if call.name == "embedding" else call.argument(4, "ignore_index", IGNORE_INDEX)
    if value == IGNORE_INDEX:
        return call
    return call.with_tensors(lambda t: t.masked_fill(t == IGNORE_INDEX, value) if t.dtype == torch.int64 else t)
