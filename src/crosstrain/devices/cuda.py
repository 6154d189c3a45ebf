"""A real GPU as the target. Calls go straight to torch; the rules see those that fail."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from crosstrain.hooks import constructors, operations, stand_ins
from crosstrain.hooks.calls import Call
from crosstrain.hooks.patching import Patches


def is_present() -> bool:
    # Unlike `is_available`, this leaves CUDA usable in a forked child.
    return torch.cuda.device_count() > 0


def install(patches: Patches) -> None:
    stand_ins.watch_plain_functions(patches)
    constructors.replace_typed_constructors(patches, lambda native, twin, home: native)
    constructors.watch_default_type(patches, None)
    patches.replace("torch._C:_cuda_setDevice", _watch_set_device)
    patches.replace("torch.serialization:default_restore_location", _watch_loading)
    operations.install(patches, Call.run)


def _watch_set_device(original: Callable[[int], None]) -> Callable[[int], None]:
    @operations.as_operation
    def set_device(index: int) -> None:
        original(index)

    return set_device


def _watch_loading(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @operations.as_operation
    def load(storage: Any, device: Any) -> Any:
        return original(storage, str(device))

    return lambda storage, location: load(storage, device=location)
