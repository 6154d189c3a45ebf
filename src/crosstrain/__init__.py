"""Rehearse a PyTorch program on virtual devices, and run it with its faults repaired."""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager
from types import ModuleType

from crosstrain.targets import MOST_DEVICES

__all__ = ["simulate"]


def simulate(target: str = "cuda", devices: int = 1) -> AbstractContextManager[None]:
    """Give the code in a `with` block virtual devices, on which a fault raises what the hardware raises.

    Leaving the block undoes every patch, and its tensors are then plain CPU tensors.
    """
    if target != "cuda":
        raise ValueError(f"cannot simulate {target!r}: the only virtual device is 'cuda'")
    if not isinstance(devices, int) or not 1 <= devices <= MOST_DEVICES:
        raise ValueError(f"devices must be a whole number from 1 to {MOST_DEVICES}, not {devices!r}")
    # Imported late, so that the command starts without torch.
    from crosstrain.virtual import machine

    return machine.simulate(devices)


def __getattr__(name: str) -> ModuleType:
    # These import torch.
    if name in ("data", "nn"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
