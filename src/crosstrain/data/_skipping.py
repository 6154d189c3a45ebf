"""Leaves out the samples that cannot be read."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import Dataset, IterableDataset

_MOST_IN_A_ROW = 100


class SkipUnreadable(Dataset[Any]):
    """A map-style data set without its samples that raise or are None.

    A batch is shorter by the samples that it loses. If it loses all, it holds the next readable sample, so that a
    loader keeps its length, and ranks their steps.

    `skipped` has the indices met in this process; each worker keeps its own. `on_skip` is called with the index and
    the exception (None for a sample that is None), and by default warns once for each sample.
    """

    def __init__(self, dataset: Any, on_skip: Callable[[Any, Exception | None], object] | None = None) -> None:
        if not hasattr(dataset, "__getitem__") or isinstance(dataset, IterableDataset):
            raise TypeError("SkipUnreadable needs a map-style data set: a stream cannot go on after it has raised")
        self.dataset = dataset
        self.skipped: set[Any] = set()
        self._on_skip = on_skip

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {len(self):,} samples")
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        return self.readable(indices) or [self.next_readable(indices[-1])]

    def readable(self, indices: Sequence[Any]) -> list[Any]:
        return [sample for index in indices if (sample := self._read(index)) is not None]

    def next_readable(self, index: Any) -> Any:
        for step in range(1, min(len(self), _MOST_IN_A_ROW)):
            if (sample := self._read((int(index) + step) % len(self))) is not None:
                return sample
        raise RuntimeError(f"neither sample {index} nor those after it can be read") from self._error

    def _read(self, index: Any) -> Any:
        self._error = None
        try:
            if (sample := self.dataset[index]) is not None:
                return sample
        except Exception as error:
            self._error = error
        if self._on_skip:
            self._on_skip(index, self._error)
        elif index not in self.skipped:
            why = f"it raised {self._error!r}" if self._error else "it is None"
            warnings.warn(f"skipped sample {index} ({len(self.skipped) + 1} so far): {why}", stacklevel=2)
        self.skipped.add(index)
        return None
