"""A finding and its parts."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]
Repair = Literal["default", "opt-in", "none"]


@dataclass(frozen=True)
class Location:
    """A place in the user's files. Columns count characters from 1, and `end_column` is exclusive."""

    file: str
    line: int
    column: int | None = None
    end_column: int | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any] | None) -> Location | None:
        return cls(**fields) if fields else None


@dataclass(frozen=True)
class Note:
    message: str
    location: Location | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Note:
        return cls(fields["message"], Location.parse(fields["location"]))


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    message: str
    help: str
    location: Location | None
    facts: dict[str, Any] = field(default_factory=dict, kw_only=True, compare=False, repr=False)
    """What a source edit needs to know; see facts.py."""
    notes: tuple[Note, ...] = ()
    repair: Repair = "none"
    rank: int = 0

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for one fault that several processes found."""
        places = [self.location, *(note.location for note in self.notes[:1])]
        return (self.rule, self.severity, *((place.file, place.line) for place in places if place))

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Finding:
        parts = {"location": Location.parse(fields["location"]), "notes": tuple(map(Note.parse, fields["notes"]))}
        return cls(**{**fields, **parts})
