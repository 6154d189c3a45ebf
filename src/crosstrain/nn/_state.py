"""Finds the attributes and buffers that replicas changed, and merges them into what one device would hold."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from crosstrain.nn import _batches, _metrics, _writes

# Longer lists and dicts, such as vocabularies, are shared and not searched.
MOST_ITEMS = 256
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_DERIVED = BOOKKEEPING | {"_is_replica", "_former_parameters", "_flat_weights", "_flat_weight_refs"}
_ABSENT = object()

# The attributes that hold an entry for each sample, such as a recurrent state, and the axis of those entries.
_sample_axes: weakref.WeakKeyDictionary[nn.Module, dict[str, int]] = weakref.WeakKeyDictionary()


def _state(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in (*vars(module).items(), *module._buffers.items()) if name not in _DERIVED}


def _fingerprint(value: Any) -> Any:
    if isinstance(value, Tensor):
        return id(value), value.is_inference() or value._version
    if isinstance(value, (list, dict)) and len(value) <= 2 * MOST_ITEMS:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(key, _fingerprint(item) if isinstance(item, Tensor) else _shallow(item)) for key, item in items]
    return _shallow(value)


def _shallow(value: Any) -> Any:
    if isinstance(value, (list, dict)):
        return id(value), len(value)
    return value if isinstance(value, (int, float, str)) else (id(value),)


class Snapshot:
    """One replica's state, before it runs."""

    def __init__(self, modules: Sequence[tuple[nn.Module, nn.Module]]) -> None:
        measuring = {id(part) for module, _ in modules if _metrics.is_metric(module) for part in module.modules()}
        self.modules = [
            pair for pair in modules if id(pair[0]) not in measuring and not isinstance(pair[0], torch.jit.ScriptModule)
        ]
        # The values are kept too, so that no other object takes their ids.
        self._values = [_state(replica) for _, replica in self.modules]
        self._prints = [{name: _fingerprint(value) for name, value in state.items()} for state in self._values]

    def changed(self, position: int) -> dict[str, Any]:
        module, replica = self.modules[position]
        before = self._prints[position]
        # Norm kernels write to their statistics without counting it.
        uncounted = module._buffers if isinstance(module, nn.modules.batchnorm._NormBase) and module.training else ()
        state = _state(replica).items()
        return {name: new for name, new in state if name in uncounted or _fingerprint(new) != before.get(name, _ABSENT)}

    def is_assigned(self, position: int, name: str, value: Any) -> bool:
        return self._values[position].get(name, _ABSENT) is not value


@dataclass
class Change:
    module: nn.Module
    name: str
    values: list[Any]
    """Of the replicas that changed it."""
    sizes: list[int]
    is_assigned: bool

    def apply(self, home: torch.device) -> None:
        module, name = self.module, self.name
        table = module._buffers if name in module._buffers else vars(module)
        old = table.get(name)
        values = [_batches.map_tensors(value, lambda t: t if t.is_cpu else t.to(home)) for value in self.values]
        # torch's own layers keep the first replica's statistics, as they do under torch's class.
        is_torchs = type(module).__module__.startswith("torch.") or isinstance(module, nn.modules.batchnorm._NormBase)
        kind = _writes.kind_of(type(module), name)
        new = values[0] if is_torchs else _merged(old, values, self.sizes, kind, self.is_assigned)
        if self.is_assigned and (axis := _joined_axis(values[0], new)) is not None:
            _sample_axes.setdefault(module, {})[name] = axis
        if self.is_assigned or not isinstance(old, (Tensor, list, dict)):
            table[name] = new
        elif isinstance(old, Tensor):
            with torch.inference_mode(old.is_inference()):
                old.data.copy_(new.detach())
        elif new is not old:
            old.clear()
            old.extend(new) if isinstance(old, list) else old.update(new)


def _joined_axis(part: Any, whole: Any) -> int | None:
    pairs = zip(_batches.tensors(part), _batches.tensors(whole), strict=False)
    return next((axis for a, b in pairs for axis in range(min(a.dim(), b.dim())) if a.size(axis) != b.size(axis)), None)


def share_out(modules: Sequence[tuple[nn.Module, nn.Module]], index: int, sizes: Sequence[int]) -> None:
    """Leave a replica only its own samples' entries of what an earlier call joined."""
    for module, replica in modules:
        for name, axis in _sample_axes.get(module, {}).items():

            def own(tensor: Tensor, axis: int = axis) -> Tensor:
                is_whole = tensor.dim() > axis and tensor.size(axis) == sum(sizes)
                return tensor.split(list(sizes), axis)[index].contiguous() if is_whole else tensor

            table = replica._buffers if name in replica._buffers else vars(replica)
            if name in table:
                table[name] = _batches.map_tensors(table[name], own)


def changes(snapshots: Sequence[Snapshot], sizes: Sequence[int]) -> Iterator[Change]:
    for position, (module, _) in enumerate(snapshots[0].modules):
        found: dict[str, Change] = {}
        for snapshot, size in zip(snapshots, sizes, strict=True):
            for name, value in snapshot.changed(position).items():
                is_assigned = snapshot.is_assigned(position, name, value)
                change = found.setdefault(name, Change(module, name, [], [], is_assigned))
                change.values.append(value)
                change.sizes.append(size)
        yield from found.values()


def _merged(old: Any, values: list[Any], sizes: list[int], kind: _writes.Kind, is_assigned: bool) -> Any:
    first = values[0]
    if len(values) == 1 or any(type(value) is not type(first) for value in values):
        return first
    if isinstance(first, list) and isinstance(old, list) and not is_assigned:
        if first is old:
            return old
        if any(len(value) > len(old) for value in values):
            return old + [item for value in values for item in value[len(old) :]]
    if isinstance(first, (list, tuple, dict)):
        return _merged_parts(old, values, sizes, kind, is_assigned)
    if kind == "step" or not isinstance(first, (Tensor, int, float)) or isinstance(first, bool):
        return first
    if kind == "add" and isinstance(old, (Tensor, int, float)):
        return first + sum(value - old for value in values[1:])
    if not isinstance(first, Tensor):
        return _mean(values, sizes) if isinstance(first, float) else first
    if is_assigned and (axis := _sample_axis(old, values, sizes)) is not None:
        return torch.cat(values, axis)
    if any(value.shape != first.shape for value in values):
        return first
    if is_assigned:
        return _mean(values, sizes) if first.is_floating_point() else first
    # An entry that only some replicas wrote, such as a row of a memory bank, is theirs alone.
    written = torch.stack([value != old for value in values])
    stacked = torch.stack(values)
    new = stacked.gather(0, written.byte().argmax(0, keepdim=True))[0]
    return torch.where(written.all(0), _mean(values, sizes), new) if first.is_floating_point() else new


def _merged_parts(old: Any, values: list[Any], sizes: list[int], kind: _writes.Kind, is_assigned: bool) -> Any:
    before = _batches.parts_of(old) or {}
    columns = [_batches.parts_of(value) or {} for value in values]
    parts = {}
    for key in dict.fromkeys(key for column in columns for key in column):
        items, shares = zip(*((c[key], size) for c, size in zip(columns, sizes, strict=True) if key in c), strict=True)
        start = before.get(key, 0 if kind == "add" else None)
        parts[key] = _merged(start, list(items), list(shares), kind, is_assigned or not isinstance(start, list))
    return _batches.with_parts(values[0], parts)


def _mean(values: list[Any], sizes: list[int]) -> Any:
    # As offsets from the first, so that equal values stay exactly as they are.
    first, total = values[0], max(sum(sizes), 1)
    offsets = [(value - first) * (size / total) for value, size in zip(values[1:], sizes[1:], strict=True)]
    return first + sum(offset.nan_to_num(0.0) if isinstance(offset, Tensor) else offset for offset in offsets)


def _sample_axis(old: Any, values: list[Tensor], sizes: list[int]) -> int | None:
    """The axis along which each replica's tensor has an entry for each of its samples."""
    first = values[0]
    if isinstance(old, Tensor) and old.shape == first.shape and not first.requires_grad:
        return None
    if not first.requires_grad and all(value.shape == first.shape and value.equal(first) for value in values[1:]):
        return None
    for axis in range(first.dim()):
        shapes = [(*first.shape[:axis], size, *first.shape[axis + 1 :]) for size in sizes]
        if [value.shape for value in values] == shapes:
            return axis
    return None
