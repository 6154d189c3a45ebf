"""A report as GitHub Actions' workflow commands, which show as annotations on a pull request."""

from __future__ import annotations

from crosstrain.findings import notebooks, text
from crosstrain.findings.model import Finding, Location
from crosstrain.findings.report import Report, short_path

_LEVELS = {"error": "error", "warning": "warning", "info": "notice"}
_VERDICT_LEVELS = {"pass": "notice", "fail": "error", "inconclusive": "warning"}
_IN_DATA = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = {**_IN_DATA, **str.maketrans({":": "%3A", ",": "%2C"})}


def render(report: Report) -> str:
    verdict = _command(_VERDICT_LEVELS[report.verdict], {"title": "crosstrain"}, text.closing_lines(report))
    return "".join([*map(_annotation, report.findings), verdict])


def _annotation(finding: Finding) -> str:
    properties: dict[str, object] = {"title": f"crosstrain {finding.rule}"}
    message = finding.message
    if location := finding.location:
        file, cell = notebooks.split(location.file)
        properties["file"] = short_path(file)
        if cell:
            message += _place(location)
        else:
            properties |= {"line": location.line, "col": location.column, "endColumn": location.end_column}
    notes = [f"note: {note.message}{_place(note.location)}" for note in finding.notes]
    return _command(_LEVELS[finding.severity], properties, [message, *notes, f"help: {finding.help}"])


def _place(location: Location | None) -> str:
    return f" ({short_path(location.file)}:{location.line})" if location else ""


def _command(level: str, properties: dict[str, object], lines: list[str]) -> str:
    fields = ",".join(f"{key}={str(value).translate(_IN_PROPERTY)}" for key, value in properties.items() if value)
    data = "\n".join(lines).translate(_IN_DATA)
    return f"::{level} {fields}::{data}\n"
