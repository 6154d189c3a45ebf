"""Gives torchmetrics' metrics the whole batch, although each replica sees a shard.

A replica updates a metric of its own, and the original is then given the replicas' arguments, joined. Adding up the
states would be wrong for every metric that does not merely count, such as a correlation or a running window.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from crosstrain.nn import _batches

WRITERS = ("forward", "update", "reset")


def is_metric(module: object) -> bool:
    # A program that has a metric has imported the library.
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(module, (library.Metric, library.MetricCollection))


def is_history(module: nn.Module, name: str) -> bool:
    """Whether this is a list that grows with every batch. It goes to a replica's device only if that computes."""
    return is_metric(module) and isinstance(vars(module).get("_defaults", {}).get(name), list)


@dataclass
class _Use:
    metric: Any
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Record:
    """What one replica does with its metrics."""

    def __init__(self, modules: Sequence[tuple[nn.Module, nn.Module]], device: torch.device) -> None:
        self.uses: list[_Use] = []
        self._device = device
        self._is_busy = False
        for original, replica in modules:
            if is_metric(original):
                vars(replica)["_device"] = device
                for method in (*WRITERS, "compute"):
                    vars(replica)[method] = self._noting(original, replica, method)

    def _noting(self, original: nn.Module, replica: nn.Module, method: str) -> Callable[..., Any]:
        own = getattr(replica, method)

        def noted(*args: Any, **kwargs: Any) -> Any:
            # Metrics call themselves and their parts.
            if self._is_busy:
                return own(*args, **kwargs)
            if method == "compute":
                self._fetch_history(replica)
            self._is_busy = True
            try:
                result = own(*args, **kwargs)
            finally:
                self._is_busy = False
            if method in WRITERS:
                self.uses.append(_Use(original, method, *_batches.map_tensors((args, kwargs), _kept)))
            return result

        return noted

    def _fetch_history(self, replica: nn.Module) -> None:
        for part in replica.modules():
            for name in [name for name in vars(part) if is_history(part, name)]:
                vars(part)[name] = _batches.moved(vars(part)[name], self._device)


def _kept(tensor: Tensor) -> Tensor:
    # The replica may go on to write to it.
    return tensor.detach().clone()


def replay(records: Sequence[Record], sizes: Sequence[int]) -> None:
    plans = [[(id(use.metric), use.method) for use in record.uses] for record in records]
    if all(plan == plans[0] for plan in plans):
        for uses in zip(*(record.uses for record in records), strict=True):
            for use in _joined([_at_home(use) for use in uses], sizes):
                getattr(use.metric, use.method)(*use.args, **use.kwargs)
    else:
        for use in (_at_home(use) for record in records for use in record.uses):
            getattr(use.metric, use.method)(*use.args, **use.kwargs)


def _at_home(use: _Use) -> _Use:
    home = next((part._device for part in use.metric.modules() if "_device" in vars(part)), None)
    arguments = _batches.map_tensors(
        (use.args, use.kwargs), lambda tensor: tensor if tensor.is_cpu else tensor.to(home)
    )
    return _Use(use.metric, use.method, *arguments)


def _joined(uses: list[_Use], sizes: Sequence[int]) -> list[_Use]:
    """The replicas' calls as one, where their arguments allow it."""
    first = uses[0]
    if any(len(use.args) != len(first.args) or list(use.kwargs) != list(first.kwargs) for use in uses):
        return uses
    rows = [(*use.args, *use.kwargs.values()) for use in uses]
    columns = list(zip(*rows, strict=True))
    if _is_mean_of_means(first.metric, columns):
        values = [sum(value * size for value, size in zip(columns[0], sizes, strict=True)) / sum(sizes)]
    elif all(map(_are_batches, columns)):
        values = [torch.cat(column) if isinstance(column[0], Tensor) else column[0] for column in columns]
    else:
        return uses
    keywords = dict(zip(first.kwargs, values[len(first.args) :], strict=True))
    return [_Use(first.metric, first.method, tuple(values[: len(first.args)]), keywords)]


def _is_mean_of_means(metric: Any, columns: list[tuple[Any, ...]]) -> bool:
    is_mean = isinstance(metric, sys.modules["torchmetrics"].MeanMetric)
    return is_mean and len(columns) == 1 and all(getattr(value, "ndim", 0) == 0 for value in columns[0])


def _are_batches(column: tuple[Any, ...]) -> bool:
    """Or else one option that all replicas agree on."""
    first = column[0]
    if isinstance(first, Tensor):
        return all(isinstance(part, Tensor) and part.dim() and part.shape[1:] == first.shape[1:] for part in column)
    return isinstance(first, (bool, type(None))) and all(part is first for part in column)
