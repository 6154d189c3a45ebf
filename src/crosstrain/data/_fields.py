"""The fields of a sample or a batch, and the paths that lead to them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor

Path = tuple[Hashable, ...]


class Attribute(str):
    """A step of a path that is written `.name`."""


def dotted(path: Path) -> str:
    """As arguments name a field: `meta.tokens`, or `1` for a tuple's second item."""
    return ".".join(map(str, path))


def spelt(path: Path) -> str:
    """As messages name it: `['meta']['tokens']`."""
    steps = "".join(f".{step}" if isinstance(step, Attribute) else f"[{step!r}]" for step in path)
    return f"`{steps}`" if path else "it"


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (hasattr(value, "__array_function__") and hasattr(value, "ndim"))


def named_parts(value: Any) -> Mapping[Hashable, Any] | None:
    """The fields of a mapping, a named tuple or a dataclass."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(map(Attribute, value._fields), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {Attribute(field.name): getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuild(model: Any, parts: dict[Hashable, Any]) -> Any:
    """Something of `model`'s type with these fields, made as torch's collate makes it."""
    if isinstance(model, tuple):
        return type(model)(*parts.values())
    if not isinstance(model, Mapping):
        # The constructor may validate or convert, and was written for one sample.
        clone = copy.copy(model)
        for name, value in parts.items():
            object.__setattr__(clone, str(name), value)
        return clone
    try:
        if not isinstance(model, MutableMapping):
            return type(model)(parts)  # type: ignore[call-arg]
        clone = copy.copy(model)
        clone.update(parts)
        return clone
    except TypeError:
        return parts


def at(value: Any, path: Path) -> Any:
    for step in path:
        value = (named_parts(value) or value)[step]
    return value


def replaced(value: Any, path: Path, part: Any) -> Any:
    """A copy with `part` at `path`."""
    if not path:
        return part
    changed = replaced(at(value, path[:1]), path[1:], part)
    if (parts := named_parts(value)) is not None:
        return rebuild(value, {**parts, path[0]: changed})
    items = [changed if position == path[0] else item for position, item in enumerate(value)]
    return tuple(items) if isinstance(value, tuple) else items


def tensors(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif (parts := named_parts(value)) is not None:
        for key, part in parts.items():
            yield from tensors(part, (*path, key))
    elif isinstance(value, (list, tuple)):
        for position, part in enumerate(value):
            if not isinstance(part, (str, int, float)):
                yield from tensors(part, (*path, position))
