"""Splits nested inputs into shards, and joins nested outputs."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def parts_of(value: Any) -> dict[Any, Any] | None:
    """The items of a list, tuple, mapping or data class. None for anything else."""
    if isinstance(value, MutableMapping):
        return dict(value)
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, torch.nn.Module)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def with_parts(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, (list, tuple)):
        return getattr(type(value), "_make", type(value))(list(parts.values()))
    twin = copy.copy(value)
    for key, part in parts.items():
        if isinstance(twin, MutableMapping):
            twin[key] = part
        else:
            object.__setattr__(twin, key, part)
    return twin


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    else:
        for part in (parts_of(value) or {}).values():
            yield from tensors(part)


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """What holds no tensor stays the same object."""
    if isinstance(value, Tensor):
        return change(value)
    parts = parts_of(value) or {}
    changed = {key: map_tensors(part, change) for key, part in parts.items()}
    return value if all(changed[key] is part for key, part in parts.items()) else with_parts(value, changed)


def moved(value: Any, device: torch.device) -> Any:
    return map_tensors(value, lambda tensor: tensor.to(device))


def size(value: Any, dim: int) -> int:
    """How many samples a batch holds, going by its first tensor."""
    return next((tensor.size(dim) for tensor in tensors(value) if _has_axis(tensor, dim)), 1)


def _has_axis(tensor: Tensor, dim: int) -> bool:
    return -tensor.dim() <= dim < tensor.dim()


def scatter(batch: Any, devices: Sequence[torch.device], dim: int) -> list[Any]:
    """A batch that is too small leaves the last devices out. A tensor that lacks `dim` goes whole to each."""
    if len(devices) > 1:
        _refuse_packed(batch)
    chunks = {id(tensor): tensor.chunk(len(devices), dim) for tensor in tensors(batch) if _has_axis(tensor, dim)}
    counts = set(map(len, chunks.values()))
    if len(counts) > 1:
        sizes = sorted({tensor.size(dim) for tensor in tensors(batch) if id(tensor) in chunks})
        raise ValueError(f"cannot split the inputs alike: their sizes along dimension {dim} are {sizes}")

    def shard(index: int) -> Any:
        return map_tensors(batch, lambda t: (chunks[id(t)][index] if id(t) in chunks else t).to(devices[index]))

    return [shard(index) for index in range(counts.pop() if counts else 1)]


def _refuse_packed(value: Any) -> None:
    if isinstance(value, PackedSequence):
        raise TypeError(
            "a PackedSequence cannot be split: pass the padded batch and its lengths, and pack in `forward`"
        )
    for part in (parts_of(value) or {}).values():
        _refuse_packed(part)


def gather(outputs: Sequence[Any], device: torch.device, dim: int) -> Any:
    """Scalars become a vector with an entry for each replica, as with torch's class."""
    first = outputs[0]
    if isinstance(first, Tensor):
        here = [output.to(device) for output in outputs]
        return torch.cat(here, dim) if first.dim() else torch.stack(here)
    if (parts := parts_of(first)) is None:
        is_shared = all(output is first or (isinstance(first, str) and output == first) for output in outputs)
        return first if is_shared and type(first) not in (int, float) else list(outputs)
    columns = [parts_of(output) or {} for output in outputs]
    if any(column.keys() != parts.keys() for column in columns):
        raise ValueError(f"the replicas returned different items: {[list(column) for column in columns]}")
    return with_parts(first, {key: gather([column[key] for column in columns], device, dim) for key in parts})
