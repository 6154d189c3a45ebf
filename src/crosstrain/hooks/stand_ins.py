"""Puts a device's stand-ins in place."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from crosstrain.hooks.operations import as_operation
from crosstrain.hooks.patching import Patches


def provide(patches: Patches, stand_ins: Mapping[str, Mapping[str, Any]]) -> None:
    for module, values in stand_ins.items():
        patches.provide(module, values)


def default_variable(patches: Patches, name: str, value: str) -> None:
    if name not in os.environ:
        os.environ[name] = value
        patches.on_undo(lambda: os.environ.pop(name, None))


def watch_plain_functions(patches: Patches, check_state: Callable[[Any], None] = lambda state: None) -> None:
    """Functions that fail over a tensor's device or dtype without calling an operation."""

    def checked(original: Callable[[Any], None]) -> Callable[[Any], None]:
        def set_rng_state(new_state: Any) -> None:
            check_state(new_state)
            original(new_state)

        return as_operation(set_rng_state)

    patches.replace("torch:set_rng_state", checked)
    patches.replace("torch.random:set_rng_state", checked)
    patches.replace("torch.cuda:set_rng_state", as_operation)
    patches.replace("torch.cuda.random:set_rng_state", as_operation)
    patches.replace("torch.amp:GradScaler._unscale_grads_", as_operation)
