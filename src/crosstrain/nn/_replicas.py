"""Copies of a module, one for each device, that share nothing which they may write to."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from crosstrain.nn import _metrics, _state

_TABLES = ("_parameters", "_buffers", "_modules")


class Replicas(list[nn.Module]):
    def __init__(self, module: nn.Module, devices: Sequence[torch.device]) -> None:
        self.devices = list(devices)
        self.copiers = [Copier(self.devices[0], device) for device in self.devices]
        super().__init__(copier.copy(module) for copier in self.copiers)
        self.records = [_metrics.Record(copier.modules, copier.device) for copier in self.copiers]

    @contextlib.contextmanager
    def merging(self, sizes: Sequence[int]) -> Iterator[None]:
        """Bring what the replicas do to their state in this block into the module. `sizes` are those of the shards."""
        for index, copier in enumerate(self.copiers):
            _state.share_out(copier.modules, index, sizes)
        before = [_state.Snapshot(copier.modules) for copier in self.copiers]
        yield
        _metrics.replay(self.records, sizes)
        for change in _state.changes(before, sizes):
            change.apply(self.devices[0])


class Copier:
    """Copies whatever a module refers to, so that methods and closures reach the replica and not the original."""

    def __init__(self, home: torch.device, device: torch.device) -> None:
        self.home = home
        self.device = device
        self.modules: list[tuple[nn.Module, nn.Module]] = []
        """Each original, and its replica."""
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        # Ends cycles.
        self._copies[id(value)] = value
        twin = self._copies[id(value)] = self._copy(value)
        return twin

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, (list, dict)) and len(value) <= _state.MOST_ITEMS:
            twin: Any = copy.copy(value)
            for key in value if isinstance(value, dict) else range(len(value)):
                twin[key] = self.copy(value[key])
            return twin
        if type(value) is tuple and len(value) <= _state.MOST_ITEMS:
            return tuple(map(self.copy, value))
        return self._callable(value)

    def _tensor(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            return tensor.to(self.device)
        if tensor.device != self.home:
            return tensor
        # A tensor made in inference mode does not count its writes.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
            return tensor.to(self.device, copy=True)

    def _module(self, module: nn.Module) -> nn.Module:
        replica: nn.Module = module._replicate_for_data_parallel()
        self._copies[id(module)] = replica
        self.modules.append((module, replica))
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        for table in _TABLES:
            for name, value in getattr(module, table).items():
                if is_scripted:
                    setattr(replica, name, self.copy(value))
                else:
                    getattr(replica, table)[name] = self.copy(value)
        for name, value in () if is_scripted else vars(module).items():
            if name not in _TABLES and (name not in _state.BOOKKEEPING or value):
                is_history = _metrics.is_history(module, name)
                vars(replica)[name] = list(value) if is_history else self.copy(value)
        return replica

    def _callable(self, value: Any) -> Any:
        if isinstance(value, MethodType):
            return MethodType(self.copy(value.__func__), self._if_bound(value.__self__))
        if type(value) is functools.partial:
            keywords = {name: self._if_bound(given) for name, given in value.keywords.items()}
            return functools.partial(self.copy(value.func), *map(self._if_bound, value.args), **keywords)
        if not isinstance(value, FunctionType) or not (value.__closure__ or value.__defaults__):
            return value
        cells = tuple(map(self._cell, value.__closure__ or ()))
        defaults = tuple(map(self._if_bound, value.__defaults__ or ()))
        twin = FunctionType(value.__code__, value.__globals__, value.__name__, defaults, cells)
        twin.__kwdefaults__ = value.__kwdefaults__
        vars(twin).update(vars(value))
        return twin

    def _cell(self, cell: CellType) -> CellType:
        try:
            contents = cell.cell_contents
        except ValueError:
            return cell
        twin = self._if_bound(contents)
        return cell if twin is contents else CellType(twin)

    def _if_bound(self, value: Any) -> Any:
        """A function's other captives, such as a list that a hook fills, are the caller's and stay shared."""
        is_bound = isinstance(value, (nn.Module, nn.Parameter, MethodType, FunctionType, functools.partial))
        return self.copy(value) if is_bound else value
