"""Refusals that wait for the backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from crosstrain.findings.sites import user_site
from crosstrain.hooks import operations
from crosstrain.hooks.calls import Call, tensors_in
from crosstrain.virtual.refusals import refuse


def refuse_in_backward(call: Call, result: Any, objection: Callable[[], Exception | None]) -> None:
    """When a gradient reaches `result`, refuse with the error that `objection` then gives, if it gives one."""
    # Without its operands: a hook that held them could keep its own graph alive.
    forward, site = Call(call.func, (), {}), user_site()

    def before_backward(_gradients: Any) -> None:
        if (error := objection()) is not None:
            error.forward_site = site  # type: ignore[attr-defined]
            operations.attempt(forward, lambda _: refuse(error))

    for node in {tensor.grad_fn for tensor in tensors_in((result,))}:
        if node is not None:
            node.register_prehook(before_backward)
