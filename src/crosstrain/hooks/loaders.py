"""An event for each batch that a DataLoader is asked for, whose listeners may choose another batch."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from crosstrain.findings.sites import Site
from crosstrain.hooks.events import emit
from crosstrain.hooks.patching import Patches

_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"
# A sampler may be endless. About a quarter of a second's worth.
_MOST_INDICES = 2_000_000


@dataclass
class Source:
    """What a DataLoader was made of. Holding the loader itself would keep its workers alive."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    sampler: Any
    batch_size: int | None
    worker_init_fn: Callable[[int], None] | None
    site: Site | None

    @classmethod
    def of(cls, loader: Any, site: Site | None) -> Source:
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        return cls(loader.dataset, loader.collate_fn, sampler, size, loader.worker_init_fn, site)


def source_of(iterator: Any) -> Source | None:
    """Known for torch's own iterators, once hooks/samples.py is installed."""
    return vars(iterator).get("_crosstrain_source")


class Pass:
    """One pass over a DataLoader."""

    def __init__(self, iterator: Any) -> None:
        self.indices = iterator._sampler_iter
        self.iterator = weakref.ref(iterator)
        self.source = source_of(iterator)
        self.is_stream = _is_stream(iterator)
        self.issued: deque[Any] = deque()
        """The indices of the batches that workers are making."""
        self.position = 0
        """How many batches have been read."""
        self.ended = False
        self.errand: Callable[[int | None], bool] | None = None
        """To be asked before the pass is cut, with how many more batches the program would read. True delays the cut."""
        try:
            self.length: int | None = len(iterator)
        except (TypeError, NotImplementedError):
            self.length = None


@dataclass
class Detour:
    """A batch to be given next, out of its turn."""

    position: int
    indices: Any
    """These take the next batch's place. A stream has none, and is read on to the position."""


@dataclass
class Fetching:
    batches: Pass
    last: bool = False
    """A listener sets this to make the batch the last of its pass."""
    detour: Detour | None = None


@dataclass
class Fetched:
    batches: Pass
    skipped: int | None
    """How many batches were left out before this one. None when a stream was ended, with its rest unread."""
    batch: Any = None
    indices: Any = None
    """Of its samples, if known."""
    detour: Detour | None = None


@dataclass
class Exhausted:
    batches: Pass


def install(patches: Patches) -> None:
    patches.replace(f"{_ITERATOR}.__next__", _announce_batches)
    patches.replace(f"{_ITERATOR}._next_index", _note_indices)


def _pass_of(iterator: Any) -> Pass:
    batches: Pass | None = vars(iterator).get("_crosstrain_pass")
    # With persistent workers one iterator serves every pass.
    if batches is None or batches.indices is not iterator._sampler_iter:
        batches = iterator._crosstrain_pass = Pass(iterator)
    return batches


def _note_indices(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(original)
    def _next_index(self: Any) -> Any:
        indices = original(self)
        if not (batches := _pass_of(self)).is_stream:
            batches.issued.append(indices)
        return indices

    return _next_index


def _announce_batches(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def read(iterator: Any, batches: Pass) -> tuple[Any, Any]:
        try:
            batch = original(iterator)
        except StopIteration:
            emit(Exhausted(batches))
            raise
        finally:
            indices = batches.issued.popleft() if batches.issued else None
        batches.position += 1
        if batches.is_stream and not iterator._num_workers and batches.source and (size := batches.source.batch_size):
            return batch, range((batches.position - 1) * size, batches.position * size)
        return batch, indices if getattr(iterator, "_in_order", True) else None

    @functools.wraps(original)
    def __next__(self: Any) -> Any:
        batches = _pass_of(self)
        if batches.ended:
            raise StopIteration
        emit(request := Fetching(batches))
        batches.ended = request.last
        skipped: int | None = 0
        if request.detour and batches.is_stream:
            while batches.position < request.detour.position:
                read(self, batches)
        elif request.detour and not request.last:
            # Workers fetch ahead. What they have is dropped, and asked for again behind the detour.
            ahead, position = list(batches.issued), batches.position
            rest = itertools.islice(self._sampler_iter, 0 if ahead else 1, None)
            batches.indices = self._sampler_iter = itertools.chain([request.detour.indices], ahead[1:], rest)
            for _ in ahead:
                read(self, batches)
            batches.position = position
        if not request.last or batches.is_stream:
            batch, skipped = read(self, batches), None if request.last else 0
        else:
            skipped = _keep_last_indices(self, request.detour)
            batches.indices = self._sampler_iter
            batch = read(self, batches)
            with contextlib.suppress(StopIteration):
                while True:
                    batch = read(self, batches)
                    skipped += 1
        emit(Fetched(batches, skipped, *batch, request.detour))
        return batch[0]

    return __next__


def _is_stream(iterator: Any) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(iterator._dataset, IterableDataset)


def _keep_last_indices(iterator: Any, detour: Detour | None) -> int:
    """Leave only the sampler's last batch to be fetched, and return how many were dropped."""
    kept, batches, indices = [], 0, 0
    for batch in iterator._sampler_iter:
        kept, batches = [batch], batches + 1
        indices += 1 + (len(batch) if isinstance(batch, list) else 0)
        if indices > _MOST_INDICES:
            break
    if detour and kept and isinstance(kept[0], list) and len(kept[0]) == len(detour.indices):
        kept = [detour.indices]
    iterator._sampler_iter = iter(kept)
    return batches - len(kept)
