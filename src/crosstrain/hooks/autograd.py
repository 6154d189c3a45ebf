"""Announces backward passes, and each gradient that autograd hands to the program's code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from crosstrain.hooks.events import emit
from crosstrain.hooks.patching import Patches

Mark = Callable[[Any], Any]
"""Notes what a gradient needs to know about its tensor, without keeping the tensor alive."""
Adopt = Callable[[Any, Any], Any]
"""Given a gradient and the mark of its tensor, returns the gradient that the program sees."""


@dataclass
class Backward:
    """A backward pass has ended."""


def install(patches: Patches, mark: Mark, adopt: Adopt) -> None:
    from torch import Tensor

    def adopt_all(gradients: Any, marks: list[Any]) -> tuple[Any, ...]:
        if len(gradients) != len(marks):
            return tuple(gradients)
        return tuple(adopt(g, m) if isinstance(g, Tensor) else g for g, m in zip(gradients, marks, strict=True))

    def mark_all(values: Any) -> list[Any]:
        return [mark(value) if isinstance(value, Tensor) else None for value in values]

    def engine(original: Callable[..., Any]) -> Callable[..., Any]:
        def _engine_run_backward(*args: Any, **kwargs: Any) -> Any:
            gradients = original(*args, **kwargs)
            emit(Backward())
            inputs = args[4] if len(args) > 4 else kwargs.get("inputs", ())
            return gradients and adopt_all(gradients, mark_all(inputs))

        return _engine_run_backward

    def tensor_hook(original: Callable[..., Any]) -> Callable[..., Any]:

        @functools.wraps(original)
        def register_hook(self: Tensor, hook: Callable[[Any], Any]) -> Any:
            if hasattr(hook, "adopts_gradients"):
                return original(self, hook)
            # A leaf can still move after its hook is registered.
            leaf, marked = (self, None) if self.is_leaf else (None, mark(self))

            @functools.wraps(hook)
            def adopting(gradient: Tensor | None) -> Any:
                return hook(*adopt_all([gradient], [marked if leaf is None else mark(leaf)]))

            adopting.adopts_gradients = True  # type: ignore[attr-defined]
            return original(self, adopting)

        return register_hook

    def function_apply(original: Any) -> Any:
        def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
            result = original.__func__(cls, *args, **kwargs)
            outputs = result if isinstance(result, tuple) else (result,)
            for output in outputs:
                if isinstance(output, Tensor) and hasattr(output.grad_fn, "_forward_cls"):
                    output.grad_fn._crosstrain_outputs = mark_all(outputs)  # type: ignore[union-attr]
                    break
            return result

        return classmethod(apply)

    def function_backward(original: Callable[..., Any]) -> Callable[..., Any]:
        def apply(self: Any, *gradients: Any) -> Any:
            return original(self, *adopt_all(gradients, getattr(self, "_crosstrain_outputs", [])))

        return apply

    patches.replace("torch.autograd:_engine_run_backward", engine)
    patches.replace("torch:Tensor.register_hook", tensor_hook)
    patches.replace("torch.autograd.function:Function.apply", function_apply)
    patches.replace("torch.autograd.function:BackwardCFunction.apply", function_backward)
    patches.replace("torch.autograd.graph:saved_tensors_hooks.__init__", _watch_packing)


def _watch_packing(original: Callable[..., None]) -> Callable[..., None]:
    from crosstrain.hooks.operations import watching

    def __init__(self: Any, pack_hook: Callable[..., Any], unpack_hook: Callable[..., Any]) -> None:
        # Packing happens inside an operation, where the mode is off. torch's own hooks need no device.
        if not getattr(pack_hook, "__module__", "").startswith("torch."):
            pack_hook = watching()(pack_hook)
        original(self, pack_hook, unpack_hook)

    return __init__
