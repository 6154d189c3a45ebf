"""Numbers that do not fit in half precision."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from crosstrain.hooks.calls import Call
from crosstrain.virtual.kernels.recovery import Recovery
from crosstrain.virtual.refusals import refuse


def recover(call: Call, error: Exception) -> Recovery | None:
    message = str(error)
    if "Half without overflow" not in message and "BFloat16 without overflow" not in message:
        return None
    refuse(error)
    clamped = _clamped(call, torch.float16 if "Half" in message else torch.bfloat16)
    return lambda _: clamped.run()


def _clamped(call: Call, dtype: torch.dtype) -> Call:
    largest = torch.finfo(dtype).max

    def clamp(value: Any) -> Any:
        is_number = isinstance(value, (int, float)) or (isinstance(value, Tensor) and value.dim() == 0)
        return math.copysign(largest, value) if is_number and largest < abs(value) < math.inf else value

    return Call(call.func, tuple(map(clamp, call.args)), {key: clamp(value) for key, value in call.kwargs.items()})
