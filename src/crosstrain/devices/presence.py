"""Which real devices this machine has."""

from __future__ import annotations

import glob
import importlib
import os
import sys
from importlib.machinery import PathFinder

import torch

from crosstrain import targets


def best() -> str:
    """Imports no vendor's package, since the program may have variables to set first."""
    if torch.cuda.device_count():
        return "cuda"
    if _is_installed("habana_frameworks") and glob.glob("/dev/accel/accel*"):
        return "hpu"
    if _is_installed("torch_xla") and _has_xla_hardware():
        return "xla"
    return next((kind for kind in ("xpu", "mps") if count(kind)), "cpu")


def count(kind: str) -> int:
    package = targets.describe(kind).package
    if kind == "cpu" or (package and not _is_installed(package)):
        return 0
    if kind == "xla":
        # With no hardware torch_xla quietly computes on the CPU, which counts only if it was asked for.
        is_wanted = "PJRT_DEVICE" in os.environ or _has_xla_hardware()
        return int(importlib.import_module("torch_xla").device_count()) if is_wanted else 0
    if package:
        importlib.import_module(f"{package}.torch")
    # Unlike `is_available`, this leaves CUDA usable in a forked child.
    return int(getattr(torch, kind).device_count())


def _is_installed(package: str) -> bool:
    return PathFinder.find_spec(package, sys.path) is not None


def _has_xla_hardware() -> bool:
    if "PJRT_DEVICE" in os.environ:
        return os.environ["PJRT_DEVICE"] != "CPU"
    return _is_installed("libtpu") and bool(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))
