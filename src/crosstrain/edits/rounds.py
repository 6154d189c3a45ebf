"""Edits and rehearses in turns, until no edit is left, and takes back what a rehearsal does not bear out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from crosstrain.edits.files import Files
from crosstrain.edits.nodes import Declined
from crosstrain.edits.planning import Plan, plan, with_edits
from crosstrain.findings.model import Edit, Finding
from crosstrain.findings.report import Report

_MOST_REHEARSALS = 40
_MOST_TRIES = 4
"""How many rounds in a row may leave a fault standing."""


@dataclass
class Round:
    files: Files
    report: Report
    made: list[Plan] = field(default_factory=list)
    """The edits that led here from the round before."""
    most: int | None = None
    """How many edits to make at once from here, after a larger set did harm."""


def fix(files: Files, rehearse: Callable[[Files], Report], unsafe: bool) -> tuple[Files, Report]:
    """The edited files, and their report, which also lists the edits that were kept and those taken back."""
    rounds = [Round(files, rehearse(files))]
    refused: dict[Hashable, Edit] = {}
    rehearsals = 1
    while True:
        now = rounds[-1]
        plans = plan(now.report, now.files, refused)
        if suspects := _suspects(rounds, plans):
            rounds.pop()
            if len({suspect.key for suspect in suspects}) == 1:
                refused[suspects[0].key] = suspects[0].edit
            else:
                rounds[-1].most = len(now.made) // 2
            continue
        chosen = _compatible([found for found in plans if unsafe or not found.edit.unsafe])[: now.most]
        if not chosen or now.report.own_bug or rehearsals >= _MOST_REHEARSALS:
            kept = list(dict.fromkeys(made.edit for done in rounds for made in done.made))
            left = {finding.rule for finding in now.report.findings}
            taken_back = [edit for edit in refused.values() if edit.rule in left]
            return now.files, replace(with_edits(now.report, plans), edits=kept, taken_back=taken_back)
        try:
            edited = now.files.changed(change for found in chosen for change in found.changes)
        except Declined:
            now.most = len(chosen) // 2
            continue
        rounds.append(Round(edited, rehearse(edited), chosen))
        rehearsals += 1


def _compatible(plans: list[Plan]) -> list[Plan]:
    """An edit that is in another's way waits for the next round."""
    chosen: list[Plan] = []
    for found in plans:
        if not any(map(found.clashes, chosen)):
            chosen.append(found)
    return chosen


def _fault(finding: Finding) -> Hashable:
    return finding.rule, finding.subject, finding.message


def _tally(report: Report) -> Counter[Hashable]:
    return Counter(_fault(finding) for finding in report.findings if finding.severity != "info")


def _suspects(rounds: list[Round], plans: list[Plan]) -> list[Plan]:
    """The last round's edits that may have done harm, or did no good. `plans` are those that could follow."""
    if len(rounds) < 2:
        return []
    before, now = rounds[-2:]
    curable = {_fault(found.finding) for found in plans}
    if _is_worse(now, before.report, curable):
        return now.made
    for made in now.made:
        fault = _fault(made.finding)
        counts = [_tally(done.report)[fault] for done in rounds[-_MOST_TRIES - 1 :]]
        is_stuck = len(counts) > _MOST_TRIES and counts == sorted(counts) and counts[0]
        # One line may hold the same fault twice, and a rehearsal shows it once.
        if counts[-1] >= counts[-2] and (fault not in curable or is_stuck):
            return [made]
    return []


def _is_worse(now: Round, before: Report, curable: set[Hashable]) -> bool:
    after = now.report
    if after.own_bug:
        return True
    known = _tally(before)
    errors = [finding for finding in after.findings if finding.severity == "error" and _fault(finding) not in known]
    lasting = [finding for finding in errors if _fault(finding) not in curable]
    if before.reason is None:
        # Everything was seen before, so what is new is the edit's doing.
        is_cut_short = after.reason is not None and len(lasting) == len(errors)
        return is_cut_short or bool({finding.rule for finding in lasting} - {old.rule for old in before.findings})
    # Getting past a fault shows those behind it, but must not end the program sooner.
    if after.reason is None or not lasting:
        return False
    written = {line[1:].strip() for made in now.made for line in made.edit.diff.splitlines() if line.startswith("+")}
    places = (finding.location for finding in lasting if finding.rule == "program-error" and finding.location)
    return after.steps < before.steps or any(now.files.line(place) in written for place in places)
