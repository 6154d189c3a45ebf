"""Counts the live storages on each virtual device, for `torch.cuda.memory_allocated` and its kin."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

import torch

_BLOCK = 512


@dataclass
class _Tally:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, amount: int) -> None:
        self.current += amount
        self.allocated += amount
        self.peak = max(self.peak, self.current)

    def remove(self, amount: int) -> None:
        self.current -= amount
        self.freed += amount


_tallies: defaultdict[int, tuple[_Tally, _Tally]] = defaultdict(lambda: (_Tally(), _Tally()))


def claim(device: torch.device, size: int) -> int:
    size = -(-size // _BLOCK) * _BLOCK
    if size:
        sizes, counts = _tallies[device.index]
        sizes.add(size)
        counts.add(1)
    return size


def release(device: torch.device, size: int, tallies: Any = _tallies) -> None:
    sizes, counts = tallies[device.index]
    sizes.remove(size)
    counts.remove(1)


def allocated(index: int) -> int:
    return _tallies[index][0].current


def reset_peak(index: int) -> None:
    for tally in _tallies[index]:
        tally.peak = tally.current


def reset_totals(index: int) -> None:
    for tally in _tallies[index]:
        tally.allocated = tally.freed = 0


def statistics(index: int) -> dict[str, Any]:
    """In the shape of CUDA's caching allocator, for an allocator with one pool that caches nothing."""
    sizes, counts = _tallies[index]
    none = asdict(_Tally())

    def pools(tally: _Tally) -> dict[str, Any]:
        return {"all": asdict(tally), "large_pool": asdict(tally), "small_pool": none}

    return {
        **{f"{kind}_bytes": pools(sizes) for kind in ("allocated", "active", "requested", "reserved")},
        **{kind: pools(counts) for kind in ("allocation", "active", "segment")},
        **{kind: pools(_Tally()) for kind in ("inactive_split", "inactive_split_bytes")},
        **dict.fromkeys(("oversize_allocations", "oversize_segments"), none),
        **{"num_alloc_retries": 0, "num_ooms": 0, "num_sync_all_streams": 0, "max_split_size": -1},
    }
