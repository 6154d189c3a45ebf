"""An event for each batch that a DataLoader is asked for, whose listener may skip to the last one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from crosstrain.hooks.events import emit
from crosstrain.hooks.patching import Patches

# A sampler may be endless. About a quarter of a second's worth.
_MOST_INDICES = 2_000_000


class Pass:
    """One pass over a DataLoader."""

    def __init__(self, iterator: Any) -> None:
        self.indices = iterator._sampler_iter
        self.ended = False
        try:
            self.length: int | None = len(iterator)
        except (TypeError, NotImplementedError):
            self.length = None


@dataclass
class Fetching:
    batches: Pass
    last: bool = False
    """A listener sets this to make the batch the last of its pass."""


@dataclass
class Fetched:
    batches: Pass
    skipped: int | None
    """How many batches were left out before this one. None when a stream was ended, with its rest unread."""


def install(patches: Patches) -> None:
    patches.replace("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", _announce_batches)


def _announce_batches(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(original)
    def __next__(self: Any) -> Any:
        batches = vars(self).get("_crosstrain_pass")
        # With persistent workers one iterator serves every pass.
        if batches is None or batches.indices is not self._sampler_iter:
            batches = self._crosstrain_pass = Pass(self)
        if batches.ended:
            raise StopIteration
        emit(request := Fetching(batches))
        batches.ended = request.last
        skipped: int | None
        if not request.last:
            batch, skipped = original(self), 0
        elif _is_stream(self):
            batch, skipped = original(self), None
        else:
            skipped = _keep_last_indices(self)
            batches.indices = self._sampler_iter
            batch = original(self)
            # Workers fetch ahead, so their batches come first.
            with contextlib.suppress(StopIteration):
                while True:
                    batch = original(self)
                    skipped += 1
        emit(Fetched(batches, skipped))
        return batch

    return __next__


def _is_stream(iterator: Any) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(iterator._dataset, IterableDataset)


def _keep_last_indices(iterator: Any) -> int:
    """Leave only the sampler's last batch to be fetched, and return how many were dropped."""
    kept, batches, indices = [], 0, 0
    for batch in iterator._sampler_iter:
        kept, batches = [batch], batches + 1
        indices += 1 + (len(batch) if isinstance(batch, list) else 0)
        if indices > _MOST_INDICES:
            break
    iterator._sampler_iter = iter(kept)
    return batches - len(kept)
