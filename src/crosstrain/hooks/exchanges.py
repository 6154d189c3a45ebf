"""Makes each collective that Python asks of a group an operation: announced, and offered to the rules if it fails."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from crosstrain.hooks.calls import Call
from crosstrain.hooks.events import emit
from crosstrain.hooks.groups import C10D, Group, group_of
from crosstrain.hooks.operations import attempt
from crosstrain.hooks.patching import Patches

METHODS = """
    _allgather_base _reduce_scatter_base all_gather_single all_gather_single_coalesced all_to_all_single allgather
    allgather_coalesced allgather_into_tensor_coalesced allreduce allreduce_coalesced alltoall alltoall_base barrier
    broadcast gather recv recv_anysource reduce reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced
    reduce_scatter_tensor_coalesced scatter send
""".split()
PREFIX = "ProcessGroup."
"""Starts the name of each such call."""


@dataclass
class Exchanging:
    """A virtual backend refuses by raising from its listener."""

    group: Group
    method: str
    call: Call


def install(patches: Patches) -> None:
    for method in METHODS:
        patches.replace(f"{C10D}:ProcessGroup.{method}", functools.partial(_as_operation, method))


def _as_operation(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def operation(self: Any, *args: Any, **kwargs: Any) -> Any:
        group = group_of(self)
        if group is None:
            return original(self, *args, **kwargs)

        def execute(call: Call) -> Any:
            emit(Exchanging(group, method, call))
            if method == "barrier" and group.is_stood_in:
                options = torch.distributed.BarrierOptions()
                options.device = torch.device("cpu")
                options.asyncOp = getattr(call.argument(1, "opts"), "asyncOp", True)
                return original(self, options)
            return original(self, *args, **kwargs)

        return attempt(Call(operation, (self, *args), kwargs), execute)

    operation.__name__ = PREFIX + method
    return operation
