"""Dtypes that CUDA has no kernel for, and those that only CUDA has one for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from crosstrain.hooks.calls import Call
from crosstrain.targets import tables
from crosstrain.virtual.kernels.recovery import Recovery
from crosstrain.virtual.refusals import refuse

_ROWS = tables.read("cuda_dtypes")
_LACKS = tables.sets(_ROWS, "lacks")
STRICTER_THAN_THE_CPU = frozenset(_LACKS)


def missing_kernel(kernel: str, dtype: torch.dtype) -> NotImplementedError:
    name = torch.empty(0, dtype=dtype).type().removeprefix("torch.").removesuffix("Tensor")
    return NotImplementedError(f"\"{kernel}\" not implemented for '{name}'")


def check(call: Call) -> Callable[[Call], Any] | None:
    dtype = call.tensors()[0].dtype
    if str(dtype)[6:] in _LACKS[call.name]:
        refuse(missing_kernel(_ROWS[call.name]["kernel"], dtype))
    return None


def recover(call: Call, error: Exception) -> Recovery | None:
    return None
