"""Kernels that CUDA refuses under `torch.use_deterministic_algorithms(True)`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from crosstrain.hooks.calls import Call
from crosstrain.targets import tables
from crosstrain.virtual.kernels.backward import refuse_in_backward

_ROWS = tables.read("cuda_nondeterministic")


def run(call: Call, compute: Callable[[Call], Any]) -> Any:
    row = _ROWS.get(call.name)
    if row is None:
        return compute(call)
    result = compute(call)
    if row["backward"] and result.shape[-2:] != (1, 1):
        refuse_in_backward(call, result, functools.partial(_objection, row["backward"]))
    return result


def _objection(kernel: str) -> Exception | None:
    if not torch.are_deterministic_algorithms_enabled():
        return None
    message = f"{kernel} does not have a deterministic implementation, but you set 'torch.use_deterministic_algorithms"
    if torch.is_deterministic_algorithms_warn_only_enabled():
        warnings.warn(f"{message}(True, warn_only=True)'.", stacklevel=1)
        return None
    return RuntimeError(f"{message}(True)'.")
