"""torch's default collate function, extended to samples that differ in size."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from crosstrain.data import _fields, _padding
from crosstrain.data._fields import Path, dotted, spelt

IGNORE_INDEX = -100
_PLAIN = {Tensor}
_LABEL_NAMES = frozenset({"label", "labels", "target", "targets", "tag", "tags", "y"})

Padding = float | Mapping[Any, Any] | None
Sizes = Sequence[int] | Mapping[Any, Sequence[int]] | None


class Padded(NamedTuple):
    """`lengths` and `masks` are keyed by field, and have every tensor with an axis and every list of plain values."""

    batch: Any
    lengths: dict[str, Tensor]
    """Each sample's size along its first axis."""
    masks: dict[str, Tensor]
    """True at the samples' own values, of shape (batch, length), or further if later axes were padded."""


def collate(samples: Sequence[Any], *, padding: Padding = None, sizes: Sizes = None, stack_lists: bool = False) -> Any:
    """A `collate_fn` that gives what torch's gives, and pads at the end what torch's refuses as unequal in size.

    Fields are named by key or position, joined with dots: `"tokens"`, `"meta.tags"`, `1`.

    `padding` is a number for all fields, or a value by field. By default strings are padded with `""`, integer
    labels with -100, which `cross_entropy` ignores, and the rest with 0. A label is a field named `label(s)`,
    `target(s)`, `tag(s)` or `y` (or ending so, as `ner_tags` does), or the last item of a tuple.

    `sizes` are the lengths that the first axis may have, for all tensors or by field. The smallest that fits is used.

    torch turns a list into a list of batches, one for each position, and so does this. With `stack_lists`, a list of
    numbers becomes one tensor instead.
    """
    return Collation(padding, sizes, stack_lists).of(samples)


def collate_with_masks(
    samples: Sequence[Any], *, padding: Padding = None, sizes: Sizes = None, stack_lists: bool = False
) -> Padded:
    """As `collate`, with the lengths and the masks of the fields beside the batch."""
    collation = Collation(padding, sizes, stack_lists)
    batch = collation.of(samples)
    lengths = {dotted(path): torch.tensor(list(map(len, values))) for path, (values, _) in collation.fields.items()}
    return Padded(batch, lengths, {dotted(path): mask for path, mask in collation.masks()})


class Collation:
    """The making of one batch."""

    def __init__(self, padding: Padding = None, sizes: Sizes = None, stack_lists: bool = False) -> None:
        self._padding, self._sizes, self._stack_lists = _by_field(padding), _by_field(sizes), stack_lists
        self._seen: list[Path] = []
        self.fields: dict[Path, tuple[Sequence[Any], Any]] = {}
        """For each field that has a length, the samples' values, and the tensor or the length that they became."""

    def masks(self) -> Iterator[tuple[Path, Tensor]]:
        for path, (values, made) in self.fields.items():
            if isinstance(made, Tensor):
                yield path, _padding.mask([value.shape for value in values], made.shape[1:])
            else:
                yield path, _padding.mask([(len(value),) for value in values], (made,))

    def of(self, samples: Sequence[Any]) -> Any:
        if not len(samples):
            raise ValueError("cannot collate a batch with no samples")
        batch = self._field(samples, (), False)
        for argument, table in (("padding", self._padding), ("sizes", self._sizes)):
            if isinstance(table, dict) and (unknown := table.keys() - (known := set(map(dotted, self._seen)))):
                raise ValueError(f"`{argument}` names {min(unknown)!r}, but the fields are {sorted(known - {''})[:20]}")
        return batch

    def equalise(self, samples: Sequence[Any], path: Path) -> list[Any]:
        """The samples with one field padded, for a collate function that is not ours."""
        values = [_fields.at(sample, path) for sample in samples]
        is_last = isinstance(samples[0], tuple) and path == (len(samples[0]) - 1,) != (0,)
        if _fields.is_list(values[0]):
            items, length = [part for value in values for part in value], max(map(len, values))
            blank = self._blank(items[0], items, path, is_last)
            padded = [[*value, *[blank] * (length - len(value))] for value in values]
        else:
            rows = self._tensor([torch.as_tensor(value) for value in values], path, is_last)
            padded = list(rows if isinstance(values[0], Tensor) else rows.numpy())
        return [_fields.replaced(sample, path, part) for sample, part in zip(samples, padded, strict=True)]

    def _field(self, values: Sequence[Any], path: Path, is_last: bool) -> Any:
        self._seen.append(path)
        first = values[0]
        if type(first) is Tensor and first.dim() and set(map(type, values)) == _PLAIN:
            return self._tensor(values, path, is_last)
        if _fields.named_parts(first) is not None:
            return self._record(values, path)
        if _fields.is_list(first):
            _require(all(map(_fields.is_list, values)), values, path)
            return self._list(values, path, is_last)
        if not getattr(first, "ndim", 0) or not _fields.is_array(first):
            return _torchs(values, path)
        _require(all(map(_fields.is_array, values)), values, path)
        return self._tensor([torch.as_tensor(value) for value in values], path, is_last)

    def _record(self, values: Sequence[Any], path: Path) -> Any:
        records: list[Any] = list(map(_fields.named_parts, values))
        _require(all(record is not None for record in records), values, path)
        parts: dict[Hashable, Any] = {}
        for key in records[0]:
            try:
                column = [record[key] for record in records]
            except KeyError:
                raise KeyError(f"{spelt((*path, key))} is in some samples of the batch, and not in others") from None
            # Strings stay in the container in which torch would have gathered them.
            parts[key] = self._field(tuple(column) if isinstance(values[0], tuple) else column, (*path, key), False)
        return _fields.rebuild(values[0], parts)

    def _list(self, values: Sequence[Any], path: Path, is_last: bool) -> Any:
        lengths = list(map(len, values))
        item = next((value[0] for value in values if len(value)), None)
        is_pair = isinstance(values[0], tuple) and not path
        if self._stack_lists and not is_pair and (item is None or isinstance(_innermost(item), numbers.Number)):
            with contextlib.suppress(ValueError, TypeError):
                tensors = [torch.as_tensor(value) for value in values]
                model = max(tensors, key=len)
                values = [tensor if len(tensor) else model[:0] for tensor in tensors]
            if isinstance(values[0], Tensor):
                return self._tensor(values, path, is_last)
        length = max(lengths)
        if isinstance(self._sizes, dict):
            length = self._fitted(length, path)
        if not is_pair and isinstance(item, (str, numbers.Number)):
            self.fields[path] = (values, length)
        if min(lengths) < length:
            blank = self._blank(item, [part for value in values for part in value], path, is_last)
            values = [[*value, *[blank] * (length - len(value))] for value in values]
        elif length and all(isinstance(part, (str, int, float)) for part in values[0]):
            return _torchs(values, path)
        columns = enumerate(zip(*values, strict=True))
        return [self._field(column, (*path, at), is_pair and 0 < at == length - 1) for at, column in columns]

    def _blank(self, item: Any, items: list[Any], path: Path, is_last: bool) -> Any:
        """What stands for a missing item of a list."""
        if (parts := _fields.named_parts(item)) is not None:
            blanks = {key: self._blank(part, [part, 0], (*path, key), False) for key, part in parts.items()}
            return _fields.rebuild(item, blanks)
        if _fields.is_list(item):
            return [self._blank(part, [part, 0], path, is_last) for part in item]
        if isinstance(item, (str, bytes)):
            return self._padding.get(dotted(path), item[:0]) if isinstance(self._padding, dict) else item[:0]
        if not isinstance(item, numbers.Number) and not _fields.is_array(item):
            return item
        model = torch.as_tensor(item)
        value = self._value([torch.as_tensor(part) for part in items[:64]], path, is_last)
        return torch.full_like(model, value) if _fields.is_array(item) else type(item)(value)

    def _tensor(self, tensors: Sequence[Tensor], path: Path, is_last: bool) -> Any:
        value = self._value(tensors, path, is_last)
        try:
            batch = _padding.stack(tensors, lambda length: self._fitted(length, path), value)
        except _padding.AxesDiffer as error:
            raise ValueError(f"cannot pad {spelt(path)}: {error}") from None
        batch = _torchs(tensors, path) if batch is None else batch
        self.fields[path] = (tensors, batch)
        return batch

    def _value(self, tensors: Sequence[Tensor], path: Path, is_last: bool) -> Any:
        given = self._padding.get(dotted(path)) if isinstance(self._padding, dict) else self._padding
        if given is not None or not path:
            return given or 0
        if tensors[0].dtype not in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8):
            return 0
        # Before padding, an attention mask is all ones.
        is_label = is_last and not all(bool((tensor == 1).all()) for tensor in tensors)
        return IGNORE_INDEX if is_label or str(path[-1]).lower().rpartition("_")[2] in _LABEL_NAMES else 0

    def _fitted(self, length: int, path: Path) -> int:
        sizes = self._sizes.get(dotted(path)) if isinstance(self._sizes, dict) else self._sizes
        if not sizes:
            return length
        if length > max(sizes):
            raise ValueError(f"{spelt(path)} has {length:,} items, more than the largest of `sizes`, {max(sizes):,}")
        return int(min(size for size in sizes if size >= length))


def _by_field(argument: Any) -> Any:
    return {str(key): value for key, value in argument.items()} if hasattr(argument, "items") else argument


def _innermost(item: Any) -> Any:
    return _innermost(item[0]) if _fields.is_list(item) and item else item


def _require(is_alike: bool, values: Sequence[Any], path: Path) -> None:
    if not is_alike:
        kinds = " and ".join(sorted({type(value).__name__ for value in values}))
        raise TypeError(f"cannot collate {spelt(path) if path else 'the samples'}: the batch holds {kinds}")


def _torchs(values: Sequence[Any], path: Path) -> Any:
    try:
        return default_collate(values)  # type: ignore[arg-type]
    except (TypeError, RuntimeError, ValueError) as error:
        raise TypeError(f"cannot collate {spelt(path) if path else 'the samples'}: {error}") from error
