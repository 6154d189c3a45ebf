"""The variations that each call is tried in.

place:gCg           each tensor on the GPU (g) or the host (c); a capital cuts the tensor down to a 0-dim one
dtype:int64         with the float32 tensors cast
mixed:1:A:B         with tensor 1 cast to A, and the other float32 tensors to B
overflow:2          in float16, with argument 2 replaced by 1e9
backward:float16    cast, and differentiated
autocast:A[:B]      under autocast to A, with the float32 tensors first cast to B
deterministic:forward, deterministic:backward
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from oracle import probes, recording
from oracle.recording import Entry

DTYPES = ("bool", "uint8", "int32", "int64", "float16", "bfloat16", "float64", "complex64")
_MIXES = ("float16:float32", "float32:float16", "float64:float32", "int64:float32")
ALSO_ON_THE_HOST = ("dtype", "mixed", "overflow", "backward")


def trials_of(entry: Entry) -> list[str]:
    if "probe" in entry:
        return ["probe"]
    operands = recording.tensors(entry)
    keys = [key for key, _ in operands]
    # The middle of a long list is like its ends.
    ends = [i for i, key in enumerate(keys) if key not in keys[:i] or key not in keys[i + 1 :]]
    trials = [f"place:{letters}" for letters in _placements([node for _, node in operands], ends)]
    if entry.get("places_only"):
        return trials
    floats = [i for i in ends if operands[i][1]["dtype"] == "float32"]
    if floats:
        trials += [f"dtype:{dtype}" for dtype in DTYPES]
        trials += [f"mixed:{i}:{mix}" for i in floats[:4] for mix in _MIXES if len(floats) > 1]
        trials += [f"overflow:{key}" for key, value in recording.arguments(entry).items() if type(value) is float]
        trials += ["backward:float16", "autocast:float16", "autocast:bfloat16", "autocast:float16:float16"]
    return [*trials, "deterministic:forward", "deterministic:backward"]


def _placements(nodes: list[Entry], varied: list[int]) -> dict[str, None]:
    count = len(nodes)
    found = ["g" * count]
    for i in varied if count > 1 else []:
        pairs = ["cg", "gc"] + (["Gg", "Cg", "Gc", "GG", "CG"] if nodes[i]["shape"] and nodes[i]["tensor"] else [])
        found += [rest * i + one + rest * (count - i - 1) for one, rest in pairs]
    return dict.fromkeys(found)


class Bench:
    """Makes one entry's trials. It keeps the entry's tensors, so that each is sent to the GPU once."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._original = functools.cache(self._make_original)

    def attempt(self, trial: str, on_host: bool = False) -> tuple[str, str]:
        """The outcome: "error", "ok" for no tensor, or the result's "DEVICE DTYPE"; and an error's message."""
        try:
            result = probes.evaluate(self._entry["probe"]) if trial == "probe" else self.call(trial, on_host)
            if not on_host:
                torch.cuda.synchronize()
        except Exception as error:
            return "error", f"{type(error).__name__}: {error}".split("\n")[0][:220]
        finally:
            torch.use_deterministic_algorithms(False)
        if not isinstance(result, Tensor):
            return "ok", ""
        return f"{result.device.type} {recording.dtype_name(result.dtype)}", ""

    def arguments(self, trial: str, on_host: bool) -> tuple[list[Any], dict[Any, Any]]:
        kind, *values = trial.split(":")
        backward = "backward" in trial
        count = len(recording.tensors(self._entry))
        letters = values[0] if kind == "place" else "cg"[not on_host] * count
        made = iter([self._operand(i, letter, _cast(kind, values, i), backward) for i, letter in enumerate(letters)])
        given = {key: recording.decode(v, lambda _: next(made)) for key, v in recording.arguments(self._entry).items()}
        if kind == "overflow":
            given[int(values[0]) if values[0].isdigit() else values[0]] = 1e9
        return [given.pop(position) for position in range(len(self._entry["args"]))], given

    def call(self, trial: str, on_host: bool) -> Any:
        kind, *values = trial.split(":")
        args, given = self.arguments(trial, on_host)
        torch.use_deterministic_algorithms(kind == "deterministic")
        with _autocast(kind, values):
            result = probes.first(recording.resolve(self._entry["call"])(*args, **given))
        if "backward" in trial:
            result.sum().backward()
        return result

    def _make_original(self, index: int, on_gpu: bool) -> Tensor:
        node = recording.tensors(self._entry)[index][1]
        tensor = torch.tensor(node["tensor"], dtype=getattr(torch, node["dtype"])).reshape(node["shape"])
        return tensor.to("cuda") if on_gpu else tensor

    def _operand(self, index: int, letter: str, dtype: str, grad: bool) -> Tensor:
        tensor = self._original(index, letter in "gG")
        if letter.isupper() and tensor.numel():
            tensor = tensor.flatten()[0]
        tensor = tensor.to(getattr(torch, dtype) if tensor.dtype == torch.float32 else tensor.dtype, copy=True)
        return tensor.requires_grad_() if grad and tensor.is_floating_point() else tensor


def _cast(kind: str, values: list[str], index: int) -> str:
    if kind == "mixed":
        return values[1] if int(values[0]) == index else values[2]
    if kind in ("dtype", "backward") or (kind == "autocast" and len(values) > 1):
        return values[-1]
    return "float16" if kind == "overflow" else "float32"


def _autocast(kind: str, values: list[str]) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast("cuda", getattr(torch, values[0])) if kind == "autocast" else contextlib.nullcontext()
