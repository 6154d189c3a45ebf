"""The bookkeeping of CUDA's caching allocator, which decides how much is reserved and when a request fails."""

from __future__ import annotations

import bisect
import os

from crosstrain.targets.cards import MIB

_GRAIN = 512
_LARGEST_SMALL = MIB
_SMALL_SEGMENT = 2 * MIB
_LARGEST_SHARED = 10 * MIB
_SHARED_SEGMENT = 20 * MIB


def round_up(size: int, grain: int) -> int:
    return -(-size // grain) * grain


def _segment_size(size: int) -> int:
    if size <= _LARGEST_SMALL:
        return _SMALL_SEGMENT
    return _SHARED_SEGMENT if size < _LARGEST_SHARED else round_up(size, _SMALL_SEGMENT)


class _Pool:
    """The free parts of some segments."""

    def __init__(self, least_remainder: int) -> None:
        self.least_remainder = least_remainder
        self.by_size: list[tuple[int, int]] = []
        self.size_at: dict[int, int] = {}
        self.start_before: dict[int, int] = {}

    def add(self, start: int, size: int) -> None:
        bisect.insort(self.by_size, (size, start))
        self.size_at[start] = size
        self.start_before[start + size] = start

    def take(self, start: int) -> int:
        size = self.size_at.pop(start)
        del self.start_before[start + size], self.by_size[bisect.bisect_left(self.by_size, (size, start))]
        return size

    def best_fit(self, size: int) -> int | None:
        position = bisect.bisect_left(self.by_size, (size, -(2**62)))
        return self.by_size[position][1] if position < len(self.by_size) else None


class CachingAllocator:
    """Takes segments from the driver, hands out the best-fitting part of one, and gives back only whole segments."""

    def __init__(self) -> None:
        self.reserved = 0
        self._pools = (_Pool(_GRAIN), _Pool(_LARGEST_SMALL + 1))
        self._segments: dict[int, int] = {}
        self._lowest = 0

    def growth(self, size: int) -> int:
        """How much more must be reserved to serve this request."""
        size = round_up(size, _GRAIN)
        return _segment_size(size) if self._pools[size > _LARGEST_SMALL].best_fit(size) is None else 0

    def allocate(self, size: int) -> tuple[int, int]:
        """The block's address, and its size, which includes a remainder too small to be of use."""
        size = round_up(size, _GRAIN)
        pool = self._pools[size > _LARGEST_SMALL]
        if (start := pool.best_fit(size)) is not None:
            whole = pool.take(start)
        else:
            whole = _segment_size(size)
            # The gap keeps neighbouring segments from merging.
            start = self._lowest = self._lowest - whole - _GRAIN
            self._segments[start] = whole
            self.reserved += whole
        if whole - size < pool.least_remainder:
            return start, whole
        pool.add(start + size, whole - size)
        return start, size

    def free(self, start: int, size: int) -> None:
        pool = self._pools[size > _LARGEST_SMALL]
        if start + size in pool.size_at:
            size += pool.take(start + size)
        if (earlier := pool.start_before.get(start)) is not None:
            start, size = earlier, size + pool.take(earlier)
        pool.add(start, size)

    def empty_cache(self) -> None:
        for pool in self._pools:
            for size, start in list(pool.by_size):
                if self._segments.get(start) == size:
                    self.reserved -= pool.take(start)
                    del self._segments[start]


class ExpandingAllocator:
    """With `expandable_segments:True`, pages are mapped as they are needed, and next to nothing is lost in gaps."""

    def __init__(self) -> None:
        self.reserved = self._used = 0

    def growth(self, size: int) -> int:
        return max(round_up(self._used + size, _SHARED_SEGMENT) - self.reserved, 0)

    def allocate(self, size: int) -> tuple[int, int]:
        size = round_up(size, _GRAIN)
        self.reserved += self.growth(size)
        self._used += size
        return 0, size

    def free(self, start: int, size: int) -> None:
        self._used -= size

    def empty_cache(self) -> None:
        self.reserved = round_up(self._used, _SHARED_SEGMENT)


def configured(kind: str) -> CachingAllocator | ExpandingAllocator:
    """Other devices' allocators are not modelled: they are taken to waste nothing."""
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    expands = kind != "cuda" or "expandable_segments:True" in settings.replace(" ", "")
    return ExpandingAllocator() if expands else CachingAllocator()
