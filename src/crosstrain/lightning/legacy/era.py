"""Reports each outdated use, and works out from them which Lightning the program was written for."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from crosstrain.lightning.incidents import Incident, get_past
from crosstrain.lightning.legacy.changes import Change, Version, table, version

_CURRENT = (2, 0)
# The Trainer's arguments that date a program from below.
_ADDED = {
    **dict.fromkeys(("gradient_clip_algorithm", "max_time"), (1, 3)),
    **dict.fromkeys(("devices", "ipus", "reload_dataloaders_every_n_epochs"), (1, 4)),
    **dict.fromkeys(("strategy", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"), (1, 5)),
    "detect_anomaly": (1, 5),
    "inference_mode": (1, 8),
    **dict.fromkeys(("use_distributed_sampler", "barebones"), _CURRENT),
}


class Era:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.since: Version = (0,)
        self.before: Version | None = None
        self.waiting: list[Callable[[], object]] = []
        """Called once the program is known to be old."""

    @property
    def is_old(self) -> bool:
        return self.before is not None

    @property
    def is_current(self) -> bool:
        return self.since >= _CURRENT

    def written_before(self, limit: Version | None) -> None:
        if limit is not None and limit <= _CURRENT:
            self.before = min(self.before or limit, limit)
            while self.waiting:
                self.waiting.pop()()

    def when_old(self, action: Callable[[], object]) -> None:
        if self.is_old:
            action()
        else:
            self.waiting.append(action)

    def note_arguments(self, given: Iterable[str], precision: object) -> None:
        dates = [_ADDED[name] for name in given if name in _ADDED]
        if str(precision).endswith(("-mixed", "-true")):
            dates.append(_CURRENT)
        self.since = max([self.since, *dates])

    def predates(self, behaviour: str, or_may: bool = False) -> bool:
        """`or_may` is for an old behaviour that no later program can have wanted to lose."""
        changed = version(table()[behaviour].removed)
        if self.before is None or self.since >= min(changed, _CURRENT):
            return False
        return or_may or self.before <= changed


era = Era()


def _facts(change: Change) -> dict[str, Any]:
    """`change` is the row's key in the table."""
    return {"kind": change.kind, "change": change.old}


def removed(key: str | Change, shown: str = "", is_evidence: bool = True, **details: Any) -> bool:
    """Report a removed API, and say whether to restore it. `shown` is how the program spells it."""
    change = table()[key] if isinstance(key, str) else key
    if change.kind in ("argument", "keyword"):
        shown = shown or f"{change.name}({change.parameters[0]}=...)"
    message = f"`{shown or change.old.rpartition(':')[2]}` was removed in {change.library} {change.removed}"
    way_past = "repair" if change.restored else "none" if change.kind == "name" and not change.new else "rehearse"
    details = {"message": message, "help": change.help, "subject": change.old, "way_past": way_past, **details}
    details["facts"] = {**_facts(change), **details.get("facts", {})}
    restore = get_past(Incident("removed-api", **details))
    if restore and is_evidence and change.library == "Lightning":
        # Not the version that deprecated it: programs went on using it until it was gone.
        era.written_before(version(change.removed))
    return restore


def changed(behaviour: str, or_may: bool = False, **details: Any) -> bool:
    """Report a silent change that matters at this point of an old program, and say whether to undo it."""
    return era.predates(behaviour, or_may) and get_past(change_of_default(behaviour, **details))


def change_of_default(behaviour: str, **details: Any) -> Incident:
    change = table()[behaviour]
    details["facts"] = {**_facts(change), **details.get("facts", {})}
    return Incident("changed-default", change.new, change.help, subject=behaviour, severity="warning", **details)
