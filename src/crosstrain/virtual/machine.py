"""Assembles a machine with virtual GPUs."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from crosstrain.hooks import autograd, compilers, constructors, operations, stand_ins
from crosstrain.hooks.events import emit
from crosstrain.hooks.patching import Patches
from crosstrain.hooks.requests import HOST
from crosstrain.virtual import attributes, cuda_api, legacy, peers, storages
from crosstrain.virtual.driver import Driver
from crosstrain.virtual.executor import Executor
from crosstrain.virtual.generators import RandomStreams, require_host_state
from crosstrain.virtual.labels import mark, mark_if_unknown
from crosstrain.virtual.refusals import Approximated
from crosstrain.virtual.work import Meter

_driver: Driver | None = None


def install(patches: Patches, devices: int, meter: Meter | None = None, tag_devices: bool = True) -> None:
    global _driver
    driver = _driver = Driver(devices)
    random = RandomStreams()
    patches.on_undo(_forget_driver)

    stand_ins.provide(patches, cuda_api.device_calls(driver, random))
    stand_ins.provide(patches, cuda_api.presence(driver))
    stand_ins.provide(patches, {"torch._C": peers.STAND_INS})
    stand_ins.watch_plain_functions(patches, require_host_state)
    # Keeps Transformers from downloading kernels that exist for CUDA alone.
    stand_ins.default_variable(patches, "USE_HUB_KERNELS", "0")
    patches.replace_all(storages.replacements(driver, tag_devices))
    patches.replace_all({"torch._C:_group_tensors_by_device_and_dtype": _group_by_label})
    constructors.replace_typed_constructors(patches, functools.partial(legacy.constructor, driver))
    constructors.watch_default_type(patches, driver.set_default_device)
    constructors.watch_borrowed_memory(patches, mark_if_unknown)
    autograd.install(patches, attributes.place_of, attributes.adopt_gradient)
    compilers.install(patches, lambda what: emit(Approximated(what)))
    operations.install(patches, Executor(driver, random, meter), Executor.whole)


@contextlib.contextmanager
def simulate(devices: int) -> Iterator[None]:
    if _driver is not None:
        with _driver.showing(devices):
            yield
        return
    # Whatever exists already is on the host, even if an earlier block had it on a device.
    for thing in gc.get_objects():
        if issubclass(type(thing), Tensor):
            mark(thing, HOST, "simulate")
    patches = Patches()
    try:
        install(patches, devices)
        yield
    finally:
        patches.undo()


def _forget_driver() -> None:
    global _driver
    _driver = None


def _group_by_label(original: Callable[..., Any]) -> Callable[..., Any]:
    def _group_tensors_by_device_and_dtype(lists: list[list[Any]], with_indices: bool = False) -> Any:
        rows: defaultdict[torch.device, list[int]] = defaultdict(list)
        for row, tensor in enumerate(lists[0] if lists else ()):
            rows[tensor.device].append(row)
        if not rows:
            return original(lists, with_indices)
        groups = {}
        for device, chosen in rows.items():
            part = [[column[row] for row in chosen] if column else [] for column in lists]
            for (_, dtype), (columns, indices) in original(part, with_indices).items():
                groups[device, dtype] = (columns, [chosen[index] for index in indices])
        return groups

    return _group_tensors_by_device_and_dtype
