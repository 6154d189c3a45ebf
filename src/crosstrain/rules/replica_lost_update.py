"""What a replica of `nn.DataParallel` assigns to an attribute is lost.

Replicas are made anew at each call and then dropped, so `self.steps += 1` or `self.features = x` in `forward` never
reaches the module. Nothing is raised: a counter stays at zero, a running average never moves, and a loss that is kept
on the module is stale. With one device there are no replicas, and the same code works.

It is an error once the program reads the value that was not updated. An attribute that is only used within one call is
fine, and so is a cached tensor. Writing to a buffer in place lasts only for the first replica: a total then misses the
other replicas' samples, which is a warning.

Return the value from `forward`, or use `crosstrain.nn.DataParallel`, which merges the replicas' attributes into the
module. `run` switches to it.
"""

from __future__ import annotations

import os
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from crosstrain.findings.model import Location, Note, Severity
from crosstrain.findings.sites import Site, direct_user_site, is_user_file
from crosstrain.hooks import attribute_reads
from crosstrain.hooks.replicas import Spread, running
from crosstrain.nn import _batches, _writes
from crosstrain.nn._state import Change
from crosstrain.rules import _spreads
from crosstrain.rules._inspector import Explanation, Fault, Inspector
from crosstrain.rules._spreads import USE_OURS, Finished, Restored, wrapped_here

_RULE = "replica-lost-update"
_HELP = f"return the value from `forward` and keep it outside; {USE_OURS}"


@dataclass
class _Lost:
    values: list[Any]
    sizes: list[int]
    site: Site
    wrapped: Note | None
    root: weakref.ref[nn.Module]
    home: torch.device
    stale: Any
    facts: dict[str, Any]
    is_merged: bool = False

    def merge(self, module: nn.Module, name: str) -> None:
        if not self.is_merged:
            self.is_merged = True
            Change(module, name, self.values, self.sizes, is_assigned=True).apply(self.home)


_lost: weakref.WeakKeyDictionary[nn.Module, dict[str, _Lost]] = weakref.WeakKeyDictionary()


def watch(inspector: Inspector) -> None:
    def finished(event: Finished) -> None:
        _warn_of_partial_totals(event.spread, inspector)
        if not event.spread.cure:
            _note_lost(event.spread)

    def restored(event: Restored) -> None:
        # The call is made again, and must start from what the call before it should have left.
        for module in event.spread.module.modules():
            for name, lost in _lost.get(module, {}).items():
                if not lost.is_merged and _held(module, name) is lost.stale:
                    Change(module, name, lost.values, lost.sizes, is_assigned=True).apply(lost.home)
            _lost.pop(module, None)
        if inspector.is_rehearsal:
            _note_lost(event.spread, is_merged=True)

    inspector.listen(Finished, finished)
    inspector.listen(Restored, restored)
    inspector.listen(attribute_reads.Reading, lambda event: _judge_read(event.module, event.name, inspector))
    inspector.listen(attribute_reads.Overwritten, lambda event: _lost.get(event.module, {}).pop(event.name, None))


def _held(module: nn.Module, name: str) -> Any:
    return module._buffers.get(name, vars(module).get(name))


def _note_lost(spread: Spread, is_merged: bool = False) -> None:
    shares = list(zip(spread.replicas, _spreads.sizes(spread), strict=True))
    for module, name in dict.fromkeys(key for replica in spread.replicas for key in replica.assigned):
        made = [
            (*replica.assigned[module, name], size) for replica, size in shares if (module, name) in replica.assigned
        ]
        values, sites, sizes = map(list, zip(*made, strict=True))
        stale = _held(module, name)
        if not isinstance(values[0], (nn.Module, nn.Parameter, torch.device)) and not _same(values[0], stale):
            root, home = weakref.ref(spread.module), spread.devices[0]
            lost = _Lost(
                values, sizes, sites[0], wrapped_here(spread), root, home, stale, _spreads.facts(spread), is_merged
            )
            _lost.setdefault(module, {})[name] = lost
            attribute_reads.ask_for(type(module), name)


def _same(one: Any, other: Any) -> bool:
    """Apart from the device and the dtype."""
    if one is other:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        with torch._C.DisableTorchFunction():
            return one.shape == other.shape and one.equal(other.to(one.device, one.dtype))
    if (parts := _batches.parts_of(one)) is not None and (others := _batches.parts_of(other)) is not None:
        return parts.keys() == others.keys() and all(_same(part, others[key]) for key, part in parts.items())
    return isinstance(one, (int, float, str, torch.dtype)) and type(one) is type(other) and one == other


def _judge_read(module: nn.Module, name: str, inspector: Inspector) -> None:
    current = running()
    if current and (pair := current[1].pairs.get(id(module))):
        module = pair[0]
        if (module, name) in current[1].assigned:
            return
    lost = _lost.get(module, {}).get(name)
    if lost is None or not (lost.is_merged or _held(module, name) is lost.stale) or not (site := direct_user_site()):
        return
    severity = _severity_between_calls(module, name, lost) if current else "error"
    if severity is None:
        return
    notes = [Note(f"`{name}` is read here, without that update", site.location), lost.wrapped]
    message = f"`{name}` is assigned in a replica, so the module never gets the new value"
    explanation = Explanation(
        message, _HELP, notes[site.line == lost.site.line :], (type(module), name), lost.site.location, facts=lost.facts
    )
    fault = Fault(lambda: explanation, lambda: lost.merge(module, name), variant=name, severity=severity)
    if current:
        _spreads.report(inspector, _RULE, current[0], fault)
    elif merge := inspector.report(_RULE, fault):
        merge()
        if (root := lost.root()) is not None:
            _spreads.prescribe_for(root)


def _severity_between_calls(module: nn.Module, name: str, lost: _Lost) -> Severity | None:
    """State that one call leaves for the next is an error. A cache that is filled again is only slow."""
    is_guarded = _writes.is_guarded(lost.site.code.co_filename, lost.site.line, name)
    if not is_guarded and _writes.kind_of(type(module), name) != "set":
        return "error"
    if next(_batches.tensors(lost.values), None) is None:
        return "warning"
    if all(_same(lost.values[0], value) for value in lost.values):
        return None
    return "warning" if is_guarded else "error"


def _warn_of_partial_totals(spread: Spread, inspector: Inspector) -> None:
    for module, copy in spread.replicas[-1].pairs.values() if len(spread.replicas) > 1 else ():
        for name, buffer in module._buffers.items():
            adds = [write for write in _writes.writes(type(module), name) if is_user_file(write.file)]
            if not adds or _writes.kind_of(type(module), name) != "add" or (module, name) in _rebound(spread):
                continue
            if not _same(copy._buffers.get(name), buffer):
                write = next((write for write in adds if write.kind == "add"), adds[0])
                message = f"only the first replica's additions to `{name}` last, so it misses the others' samples"
                location = Location(os.path.abspath(write.file), write.line)
                explanation = Explanation(message, _HELP, [wrapped_here(spread)], (type(module), name), location)
                _spreads.report(inspector, _RULE, spread, _spreads.plain(explanation, "warning"))


def _rebound(spread: Spread) -> set[tuple[nn.Module, str]]:
    return {key for key, (value, _) in spread.replicas[0].assigned.items() if value is not _held(*key)}
