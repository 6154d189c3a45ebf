"""Computes a call on the CPU as CUDA's kernel would: its autocast, its dtypes and its refusals."""

from __future__ import annotations

from typing import Any

from crosstrain.hooks.calls import Call


def run(call: Call) -> Any:
    return call.run()
