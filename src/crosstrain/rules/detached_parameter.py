"""A move replaces a trainable tensor with a copy that is not trained.

`nn.Parameter(...).to(device)` is the parameter itself on a CPU, and a plain copy on a GPU. Kept on a module, the copy
is silently left out of `parameters()` and of checkpoints. Given to an optimizer, it raises "can't optimize a non-leaf
Tensor". Its `.grad` stays None. And if the optimizer holds the original, the copy never sees an update.

Make it on the device, as in `nn.Parameter(torch.ones(n, device=device))`, or let `model.to(device)` move it. `run`
makes the copy the trainable tensor; it cannot repair a copy whose original the optimizer holds.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from crosstrain.findings.model import Note
from crosstrain.findings.sites import locate
from crosstrain.hooks.modules import Assigning
from crosstrain.hooks.optimizers import AddingParameters
from crosstrain.rules import _words
from crosstrain.rules._inspector import Explanation, Fault, Inspector
from crosstrain.virtual.aliases import StaleRead
from crosstrain.virtual.attributes import GradientMissing

_RULE = "detached-parameter"
_HELP = "make it on the device, as in `torch.zeros(n, device=device, requires_grad=True)`"


def watch(inspector: Inspector) -> None:
    def report(message: str, help: str, copy: Tensor, remedy: Callable[[], Any]) -> None:
        def explain() -> Explanation:
            return Explanation(message, help, [_words.origin(copy, "the tensor", ", which made a copy")])

        if apply := inspector.report(_RULE, Fault(explain, remedy)):
            apply()

    def assigning(event: Assigning) -> None:
        copy, name = event.value, event.name
        if not isinstance(original := _moved_leaf(copy), nn.Parameter):
            return
        is_own = event.module._parameters.get(name) is original

        def register() -> None:
            if is_own:
                original.data = copy.data
            event.value = original if is_own else nn.Parameter(copy.detach())

        help = "assign the `nn.Parameter` itself; `model.to(device)` moves it"
        if is_own:
            report(f"`{name}` is a parameter, and cannot be set to its moved copy", help, copy, register)
        elif not _is_registered(original):
            report(f"`{name}` is a moved copy of a parameter, so it is never trained or saved", help, copy, register)

    def adding(event: AddingParameters) -> None:
        for copy in event.parameters:
            if _moved_leaf(copy) is not None and not copy.retains_grad:
                message = "an optimizer is given a moved copy, which is no leaf and cannot be trained"
                report(message, _HELP, copy, lambda copy=copy: copy.detach_().requires_grad_())  # type: ignore[misc]

    def missing(event: GradientMissing) -> None:
        original = _moved_leaf(event.tensor)
        if original is not None and (gradient := original.grad) is not None:
            message = "`.grad` of a moved copy is None; the gradient went to the original"
            report(message, _HELP, event.tensor, lambda: setattr(event, "gradient", gradient.to(event.tensor.device)))

    def stale(event: StaleRead) -> None:
        if event.reader.trained and event.writer.move is None:
            explanation = Explanation(
                f"{_words.name(event.tensor, 'a moved copy')} is used again, but only its original was updated",
                _HELP,
                [
                    Note("this move made the copy", locate(event.reader.move)),
                    Note("the original is updated here", locate(event.write)),
                ],
                cause=event.reader.move,
            )
            inspector.report(_RULE, Fault(lambda: explanation, variant=event.reader.move))

    inspector.listen(Assigning, assigning)
    inspector.listen(AddingParameters, adding)
    inspector.listen(GradientMissing, missing)
    inspector.listen(StaleRead, stale)


def _moved_leaf(copy: Tensor) -> Tensor | None:
    """The leaf of which this is a copy on another device, and nothing more."""
    node = copy.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return None
    leaf = getattr(node.next_functions[0][0], "variable", None)
    return leaf if leaf is not None and leaf.dtype == copy.dtype and leaf.device != copy.device else None


def _is_registered(parameter: nn.Parameter) -> bool:
    """A copy of some module's parameter is a cache, and gradients reach the original through it."""
    tables = [holder for holder in gc.get_referrers(parameter) if type(holder) is dict]
    holders = (holder for holder in gc.get_referrers(*tables) if type(holder) is dict)
    return any(holder.get("_parameters") is table for holder in holders for table in tables)
