"""Batches of samples that are alike in length."""

from __future__ import annotations

import bisect
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch.distributed as dist
from torch.utils.data import Sampler

_STEPS_PER_POOL = 50


class LengthBucketSampler(Sampler[list[int]]):
    """A `batch_sampler` whose batches need little padding. Every rank gets as many batches, of equal sizes.

    `sizes` are the lengths to pad to, or how many such lengths to choose. Each batch then holds samples of one size
    and is full, so that `collate(samples, sizes=sampler.sizes)` makes no more shapes than there are sizes.

    A step's samples that do not divide evenly are filled up with repeats, or with `drop_last` left out. The order
    changes with each pass and is the same on every rank; `set_epoch` chooses it, as when resuming. `num_replicas` and
    `rank` come from the process group, if there is one.
    """

    def __init__(
        self,
        lengths: Iterable[int],
        batch_size: int,
        *,
        sizes: Sequence[int] | int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        self.lengths = list(map(int, lengths))
        self.batch_size, self.shuffle, self.seed, self.drop_last = batch_size, shuffle, seed, drop_last
        self._num_replicas, self._rank = num_replicas, rank
        self.epoch = 0
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size must be a whole number above 0, not {batch_size!r}")
        if min(self.lengths, default=0) < 0:
            raise ValueError(f"lengths cannot be negative, and one is {min(self.lengths)}")
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"rank must be from 0 to {self.num_replicas - 1}, not {self.rank}")
        self.sizes = None if sizes is None else _checked_sizes(sizes, self.lengths)

    # Asked late, since a launcher may join the group after the loader is built.
    @property
    def num_replicas(self) -> int:
        if self._num_replicas is not None:
            return self._num_replicas
        return dist.get_world_size() if _is_in_group() else 1

    @property
    def rank(self) -> int:
        if self._rank is not None:
            return self._rank
        return dist.get_rank() if _is_in_group() else 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        step = self.batch_size * self.num_replicas
        counts = Counter(map(self._bucket, range(len(self.lengths)))).values() if self.sizes else [len(self.lengths)]
        return sum(count // step if self.drop_last else -(-count // step) for count in counts)

    def __iter__(self) -> Iterator[list[int]]:
        chance = random.Random(f"{self.seed} {self.epoch}")
        self.epoch += 1
        order = list(range(len(self.lengths)))
        if self.shuffle:
            chance.shuffle(order)
        replicas, rank = self.num_replicas, self.rank
        steps = [step for group in self._groups(order) for step in self._steps(group)]
        if self.shuffle:
            chance.shuffle(steps)
        for step in steps:
            yield step[rank::replicas]

    def _bucket(self, index: int) -> int:
        return bisect.bisect_left(self.sizes or (), self.lengths[index])

    def _groups(self, order: list[int]) -> list[list[int]]:
        if self.sizes:
            buckets: list[list[int]] = [[] for _ in self.sizes]
            for index in order:
                buckets[self._bucket(index)].append(index)
            return buckets
        step = self.batch_size * self.num_replicas
        # Before sorting, or the longest samples would be the ones left out each time.
        order = order[: len(order) - len(order) % step] if self.drop_last else order
        pool = step * _STEPS_PER_POOL if self.shuffle else len(order) or 1
        return [sorted(order[at : at + pool], key=self.lengths.__getitem__) for at in range(0, len(order), pool)]

    def _steps(self, group: list[int]) -> Iterator[list[int]]:
        """The samples of all ranks for each step."""
        full = self.batch_size * self.num_replicas
        for start in range(0, len(group), full):
            step = group[start : start + full]
            if len(step) == full or not self.drop_last:
                missing = -len(step) % (full if self.sizes else self.num_replicas)
                yield step + [group[(start - 1 - back) % len(group)] for back in range(missing)]


def _is_in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _checked_sizes(sizes: Sequence[int] | int, lengths: list[int]) -> tuple[int, ...]:
    if not sizes or (sizes if isinstance(sizes, int) else min(sizes)) < 1:
        raise ValueError(f"sizes must be a number of lengths, or the lengths, all above 0; not {sizes!r}")
    if isinstance(sizes, int):
        ordered = sorted(lengths) or [1]
        sizes = [max(ordered[-(-len(ordered) * part // sizes) - 1], 1) for part in range(1, sizes + 1)]
    if (longest := max(lengths, default=0)) > max(sizes):
        raise ValueError(f"sample {lengths.index(longest):,} has length {longest:,}, above the largest of `sizes`")
    return tuple(sorted(set(sizes)))
