"""Events for the switches that a program throws, whose effect shows far from where it throws them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from crosstrain.hooks.events import emit
from crosstrain.hooks.patching import Patches


@dataclass
class DeterminismSet:
    pass


@dataclass
class RecurrentModeSet:
    """`train()` or `eval()` reached a recurrent layer."""

    layer: nn.RNNBase


def install(patches: Patches) -> None:
    patches.replace("torch:use_deterministic_algorithms", _announcing(lambda *_: DeterminismSet()))
    patches.replace("torch.nn:RNNBase.train", _announcing(lambda layer, *_: RecurrentModeSet(layer)))


def _announcing(event: Callable[..., object]) -> Callable[[Any], Any]:
    def replace(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def switch(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            emit(event(*args))
            return result

        return switch

    return replace
