"""The errors that the hardware raises for operands in the wrong place."""

from __future__ import annotations

import torch

from crosstrain.hooks.calls import Call
from crosstrain.virtual.placement.parameters import Operand

_SAME_DEVICE = "Expected all tensors to be on the same device, but"


def two_devices(first: torch.device, second: torch.device) -> Exception:
    return RuntimeError(f"{_SAME_DEVICE} found at least two devices, {first} and {second}!")


def mismatch(call: Call, stray: Operand, found: torch.device, wanted: torch.device) -> Exception:
    return two_devices(wanted, found)


def host_only(call: Call, operand: Operand, found: torch.device) -> Exception:
    if call.name == "numpy":
        advice = "Use Tensor.cpu() to copy the tensor to host memory first."
        return TypeError(f"can't convert {found} device type tensor to numpy. {advice}")
    if call.name in ("apply_", "map_", "map2_"):
        return TypeError(f"{call.name} is only implemented on CPU tensors")
    if call.name == "_pack_padded_sequence":
        return RuntimeError(f"'lengths' argument should be a 1D CPU int64 tensor, but got 1D {found} Long tensor")
    if call.name == "tensor_split":
        return RuntimeError(f"tensor_split expected tensor_indices_or_sections to be on cpu, but it's on {found}")
    backend = found.type.upper()
    return NotImplementedError(f"Could not run 'aten::{call.name}' with arguments from the '{backend}' backend.")
