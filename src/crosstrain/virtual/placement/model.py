"""The verdict on where a call's operands are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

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
    each_result: list[torch.device | None] | None = None
    """Where each result is, for the few calls whose results may be on several devices."""


def is_accelerator(device: torch.device | None) -> bool:
    return device is not None and device.type not in ("cpu", "meta")
