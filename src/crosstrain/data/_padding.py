"""Stacks tensors of different shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_LARGEST_SMALL_ROW = 1 << 18


class AxesDiffer(Exception):
    pass


def stack(tensors: Sequence[Tensor], fit: Callable[[int], int], value: float) -> Tensor | None:
    """Each tensor at the start of its row. `fit` gives the first axis for the longest. None if nothing is padded."""
    if (batch := _stack_small(tensors, fit, value)) is not None:
        return batch
    shapes = {tensor.shape for tensor in tensors}
    if len(set(map(len, shapes))) > 1:
        ends = " and ".join(str(tuple(pick(shapes, key=len))) for pick in (min, max))  # type: ignore[arg-type]
        raise AxesDiffer(f"shapes {ends} differ in their number of axes")
    size = list(map(max, zip(*shapes, strict=True)))
    size[0] = fit(size[0])
    return None if shapes == {tuple(size)} else _stack_any(tensors, size, value)


def _stack_small(tensors: Sequence[Tensor], fit: Callable[[int], int], value: float) -> Tensor | None:
    """The quick way, for small tensors that differ only in their first axis: one `cat` of them and their fillers."""
    first = tensors[0]
    rest = first.shape[1:]
    # Counting elements is much cheaper than asking for shapes, and `cat` checks the other axes.
    counts, width = list(map(Tensor.numel, tensors)), rest.numel()
    most = max(counts)
    if most == min(counts) or most > _LARGEST_SMALL_ROW or not width or not first.is_cpu or first.dtype == torch.uint8:
        return None
    try:
        length = fit(most // width)
        fillers = _fillers(1 << length.bit_length(), rest, value, first.dtype)
        pieces = []
        for tensor, count in zip(tensors, counts, strict=True):
            pieces.append(tensor)
            # An empty piece would take `cat` off its fast path.
            if missing := length - count // width:
                pieces.append(fillers[missing])
        return torch.cat(pieces).view(len(tensors), length, *rest)
    except (RuntimeError, ValueError):
        return None


def _stack_any(tensors: Sequence[Tensor], size: Sequence[int], value: float) -> Tensor:
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    dtype = torch.int64 if value < 0 and dtype == torch.uint8 else dtype
    batch = tensors[0].new_empty((len(tensors), *size), dtype=dtype)
    for row, tensor in enumerate(tensors):
        own = tuple(map(slice, tensor.shape))
        batch[(row, *own)] = tensor  # type: ignore[index]
        for axis, length in enumerate(tensor.shape):
            if length < size[axis]:
                batch[(row, *own[:axis], slice(length, None))] = value  # type: ignore[index]
    return batch


def mask(shapes: Sequence[Sequence[int]], size: Sequence[int]) -> Tensor:
    """True where a batch of these shapes holds a sample's own values. It ends with the last axis that is padded."""
    columns = list(zip(*shapes, strict=True))
    axes = 1 + max((axis for axis, lengths in enumerate(columns) if min(lengths) < size[axis]), default=0)
    found = torch.ones(len(shapes), *size[:axes], dtype=torch.bool, device="cpu")
    for axis in range(axes):
        own = torch.arange(size[axis], device="cpu") < torch.tensor(columns[axis], device="cpu")[:, None]
        found &= own.view(len(shapes), *[1] * axis, size[axis], *[1] * (axes - axis - 1))
    return found


class _Fillers(dict[int, Tensor]):
    """Runs of the padding value, by length. They share one tensor, which is never handed out."""

    def __init__(self, longest: int, rest: torch.Size, value: float, dtype: torch.dtype) -> None:
        self._whole = torch.full((longest, *rest), value, dtype=dtype, device="cpu")

    def __missing__(self, length: int) -> Tensor:
        filler = self[length] = self._whole[:length]
        return filler


_fillers = functools.lru_cache(maxsize=16)(_Fillers)
