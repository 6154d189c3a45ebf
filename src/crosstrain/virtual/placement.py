"""Which operands of a call may be on which devices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from crosstrain.hooks.calls import Call
from crosstrain.hooks.requests import HOST

DeviceOf = Callable[[Tensor], "torch.device | None"]


@dataclass
class Placement:
    device: torch.device
    """Where the result is; with `strays`, the device that they should have been on."""
    strays: list[Tensor] = field(default_factory=list)
    """Operands that are not on `device`, and must be."""
    host_only: list[Tensor] = field(default_factory=list)
    """Operands that are on a device, and must be on the host."""
    error: Exception | None = None
    """What the hardware raises, if there are any of either."""


def place(call: Call, operands: list[Tensor], device_of: DeviceOf) -> Placement:
    """Judge a call with at least one operand on a device. An operand whose device is None is never at fault."""
    devices = [device_of(tensor) for tensor in operands]
    device = next(d for d in devices if d is not None and d != HOST)
    if call.name == "numpy" and not call.kwargs.get("force"):
        error = TypeError(
            f"can't convert {device} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
        return Placement(device, host_only=operands, error=error)
    if call.name in ("copy_", "_has_compatible_shallow_copy_type", "__setitem__") or (
        call.name == "__getitem__" and devices[0] != HOST
    ):
        return Placement(devices[0] or device)
    strays = [
        t for t, d in zip(operands, devices, strict=True) if d is not None and d != device and (t.dim() or d != HOST)
    ]
    if not strays:
        return Placement(device)
    found = f"{device} and {device_of(strays[0])}"
    message = f"Expected all tensors to be on the same device, but found at least two devices, {found}!"
    return Placement(device, strays, error=RuntimeError(message))
