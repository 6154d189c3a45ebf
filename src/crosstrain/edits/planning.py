"""Finds the edit for each finding of a report."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, replace

from crosstrain.edits.changes import Change
from crosstrain.edits.draft import Draft
from crosstrain.edits.files import Files
from crosstrain.edits.kinds import editors_for
from crosstrain.edits.nodes import Declined
from crosstrain.findings.model import Edit, Finding
from crosstrain.findings.report import Report


@dataclass(frozen=True)
class Plan:
    finding: Finding
    edit: Edit
    changes: tuple[Change, ...]

    @property
    def key(self) -> Hashable:
        """The same after other edits have moved its lines."""
        lines = self.edit.diff.splitlines()
        return tuple(line for line in lines if line.startswith(("+", "-")))

    def clashes(self, other: Plan) -> bool:
        is_same = set(self.changes) == set(other.changes)
        return not is_same and any(mine.clashes(theirs) for mine in self.changes for theirs in other.changes)


def candidates(finding: Finding, report: Report, files: Files) -> Iterator[Plan]:
    """Best first."""
    for editor in editors_for(finding) if finding.severity != "info" else ():
        draft = Draft(finding, report.findings, files, report.target)
        try:
            summary = editor(draft)
            diff = files.changed(draft.changes).diff(files, context=0)
        except Declined:
            continue
        except Exception:
            print(f"{traceback.format_exc()}crosstrain: this edit is left out, for a bug of its own", file=sys.stderr)
            continue
        if diff:
            yield Plan(finding, Edit(finding.rule, summary, draft.is_unsafe, diff), tuple(draft.changes))


def plan(report: Report, files: Files, refused: Collection[Hashable] = ()) -> list[Plan]:
    """For each finding that has one, the best edit that is not refused."""
    best = (
        next((found for found in candidates(finding, report, files) if found.key not in refused), None)
        for finding in report.findings
    )
    return [found for found in best if found]


def with_edits(report: Report, plans: list[Plan]) -> Report:
    edits = {id(found.finding): found.edit for found in plans}
    return replace(report, findings=[replace(finding, edit=edits.get(id(finding))) for finding in report.findings])
