"""A report as SARIF 2.1.0, for code-scanning services."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from crosstrain.findings import notebooks
from crosstrain.findings.model import Finding, Location
from crosstrain.findings.report import Report, short_path

_LEVELS = {"error": "error", "warning": "warning", "info": "note"}


def render(report: Report, explain: Callable[[str], str]) -> str:
    """`explain` gives a rule's text."""
    rules = sorted({finding.rule for finding in report.findings})
    reasons = [{"level": "error", "message": _message(report.reason)}] if report.reason else []
    run = {
        "tool": {"driver": {"name": "crosstrain", "rules": [_rule(rule, explain(rule)) for rule in rules]}},
        "columnKind": "unicodeCodePoints",
        "results": [{**_result(finding), "ruleIndex": rules.index(finding.rule)} for finding in report.findings],
        "invocations": [{"executionSuccessful": report.reason is None, "toolExecutionNotifications": reasons}],
        "properties": {"verdict": report.verdict, "target": report.target},
    }
    return json.dumps({"version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(rule: str, text: str) -> dict[str, Any]:
    return {"id": rule, "shortDescription": {"text": text.splitlines()[0]}, "help": {"text": text}}


def _result(finding: Finding) -> dict[str, Any]:
    unplaced = [f"note: {note.message}" for note in finding.notes if not note.location]
    return {
        "ruleId": finding.rule,
        "level": _LEVELS[finding.severity],
        "message": _message("\n".join([finding.message, *unplaced, f"help: {finding.help}"])),
        "locations": [_location(finding.location)] if finding.location else [],
        "relatedLocations": [
            {"id": number, "message": _message(note.message), **_location(note.location)}
            for number, note in enumerate(finding.notes)
            if note.location
        ],
    }


def _message(text: str) -> dict[str, str]:
    # SARIF reads `[text](target)` as a link, and `{0}` as a placeholder.
    return {"text": re.sub(r"[{}]", r"\g<0>\g<0>", re.sub(r"\[([^\[\]]*)\](?=\()", r"\\[\1\\]", text))}


def _location(location: Location) -> dict[str, Any]:
    file, cell = notebooks.split(location.file)
    path = short_path(file)
    artifact = {"artifactLocation": {"uri": Path(path).as_uri() if os.path.isabs(path) else quote(os.fsencode(path))}}
    if cell:
        # A region would be read as lines of the notebook's JSON.
        return {"physicalLocation": artifact, "logicalLocations": [{"name": f"cell {cell}, line {location.line}"}]}
    region = {"startLine": location.line, "startColumn": location.column, "endColumn": location.end_column}
    return {"physicalLocation": {**artifact, "region": {key: value for key, value in region.items() if value}}}
