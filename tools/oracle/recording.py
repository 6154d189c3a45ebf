"""The recording's format: JSON lines, each a call with its arguments, or a probe, and the outcome of each trial."""

from __future__ import annotations

import functools
import json
import lzma
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Entry = dict[str, Any]

COMMITTED = sorted(Path(__file__).parents[2].glob("tests/operators/*.jsonl.xz"))


def load(path: Path) -> list[Entry]:
    with lzma.open(path, "rt") as file:
        return [json.loads(line) for line in file]


def save(path: Path, entries: Iterable[Entry]) -> None:
    with lzma.open(path, "wt", preset=6) as file:
        file.writelines(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries)


def is_held_out(entry: Entry) -> bool:
    """A fixed fifth of the calls."""
    return "call" in entry and zlib.crc32(json.dumps([entry["call"], entry["args"]]).encode()) % 5 == 0


def resolve(path: str) -> Any:
    return functools.reduce(getattr, path.split(".")[1:], torch)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def encode(value: Any, decimals: int) -> Any:
    """Raises TypeError for what the format cannot hold."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        flat = value.detach().flatten()
        flat = flat.real if flat.is_complex() else flat
        values = [round(number, decimals) for number in flat.tolist()]
        return {"tensor": values, "shape": list(value.shape), "dtype": dtype_name(value.dtype)}
    if isinstance(value, (list, tuple)):
        items = [encode(item, decimals) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, slice):
        return {"slice": encode([value.start, value.stop, value.step], decimals)}
    if isinstance(value, (torch.dtype, torch.memory_format, torch.layout)):
        return {"torch": str(value).removeprefix("torch.")}
    if value is Ellipsis:
        return {"ellipsis": True}
    if value is None or isinstance(value, (int, float, str)):
        return value
    raise TypeError(type(value))


def decode(node: Any, make: Callable[[Entry], Any]) -> Any:
    if isinstance(node, list):
        return [decode(item, make) for item in node]
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        return make(node)
    if "tuple" in node:
        return tuple(decode(node["tuple"], make))
    if "slice" in node:
        return slice(*decode(node["slice"], make))
    return getattr(torch, node["torch"]) if "torch" in node else Ellipsis


def arguments(entry: Entry) -> dict[int | str, Any]:
    return {**dict(enumerate(entry["args"])), **entry["kwargs"]}


def tensors(entry: Entry) -> list[tuple[int | str, Entry]]:
    """Each tensor of a call, with the position or keyword of the argument that holds it."""
    found: list[tuple[int | str, Entry]] = []
    for key, value in arguments(entry).items():
        nodes: list[Entry] = []
        decode(value, nodes.append)
        found += [(key, node) for node in nodes]
    return found
