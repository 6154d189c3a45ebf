"""A tensor on the target has a dtype that the target lacks.

An Apple GPU raises for float64, which is NumPy's default and so arrives with `torch.from_numpy`. Gaudi raises for
complex numbers, and PopTorch for those and bfloat16. Gaudi, PopTorch, TPUs and some Intel GPUs accept float64 and do
not have it; computing in it there is a warning.

Cast before the move, as in `x.float().to(device)`. `run` uses float32 in place of float64 and bfloat16. Complex
numbers have no repair: compute with them on the CPU.
"""

from __future__ import annotations

import re
from typing import Any

import torch

from crosstrain import targets
from crosstrain.findings.sites import direct_user_site
from crosstrain.hooks.calls import Call
from crosstrain.hooks.operations import Failure
from crosstrain.hooks.requests import as_to
from crosstrain.rules import _words
from crosstrain.rules._inspector import Explanation, Fault, Inspector
from crosstrain.virtual.others.events import Float64Used

_REFUSAL = re.compile(r"MPS framework doesn't support (\w+)|^(\w+) is not supported on this device")
_SUBSTITUTES = {torch.float64: torch.float32, torch.bfloat16: torch.float32, torch.complex128: torch.complex64}
_CASTS = {"double": torch.float64, "bfloat16": torch.bfloat16, "cdouble": torch.complex128}


def watch(inspector: Inspector) -> None:
    def used(event: Float64Used) -> None:
        # A library's bookkeeping in float64 is nothing that the user can change.
        if direct_user_site() or any(tensor.requires_grad for tensor in event.call.tensors()):
            inspector.report("unsupported-dtype", Fault(lambda: _caveat(event.call), severity="warning"))

    inspector.listen(Float64Used, used)


def _caveat(call: Call) -> Explanation:
    return Explanation(
        f"{_words.operation(call)} computes in float64, but {targets.current().float64_caveat}",
        "use float32 on the device, or compute this on the CPU if it needs the precision",
        [_words.origin(tensor, "the float64 tensor") for tensor in call.tensors() if tensor.dtype == torch.float64][:1],
        cause="float64",
    )


def diagnose(failure: Failure, inspector: Inspector) -> Fault | None:
    call, target = failure.call, targets.current()
    match = _REFUSAL.search(str(failure.error))
    if not match or (name := match[1] or match[2]) not in target.refused_dtypes:
        return None
    dtype = getattr(torch, name)
    substitute = _SUBSTITUTES.get(dtype)
    if substitute is not None and _words.dtype_name(substitute) in target.refused_dtypes:
        substitute = None

    def explain() -> Explanation:
        help = "compute this on the CPU, and move only real numbers to the device"
        if substitute is not None:
            help = f"use {_words.dtype_name(substitute)} on the device; cast before the move, not after it"
        sources = [tensor for tensor in call.tensors() if tensor.dtype == dtype][:1]
        return Explanation(
            f"{target.title} has no {name}",
            help,
            [_words.origin(tensor, f"the {name} tensor") for tensor in sources],
            facts={"kind": "unsupported-dtype", "dtype": name},
        )

    return Fault(
        explain,
        None if substitute is None else lambda: _run_as(call, dtype, substitute),
        is_consequence=any(tensor.dtype == dtype for tensor in _words.on_accelerator(call)),
    )


def _run_as(call: Call, dtype: torch.dtype, substitute: torch.dtype) -> Any:
    if call.name in _CASTS:
        return call.args[0].to(substitute)

    def swap(value: Any) -> Any:
        is_named = value is dtype or (value is float and dtype == torch.float64)
        return substitute if is_named else value

    call = as_to(call)
    # The dtype may be implied, by an array or by torch's default.
    is_implied = not call.tensors() and not any(swap(value) is not value for value in call.args)
    options = {key: swap(value) for key, value in call.kwargs.items()} | ({"dtype": substitute} if is_implied else {})
    narrowed = Call(call.func, tuple(map(swap, call.args)), options)
    return narrowed.with_tensors(lambda tensor: tensor.to(substitute) if tensor.dtype == dtype else tensor).run()
