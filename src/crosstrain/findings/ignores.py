"""`# crosstrain: ignore[rule]` comments."""

from __future__ import annotations

import contextlib
import linecache
import re
import tokenize

from crosstrain.findings.model import Finding, Location

_COMMENT = re.compile(r"#\s*crosstrain:\s*ignore\s*\[([^\]]*)\]", re.IGNORECASE)


def is_ignored(finding: Finding) -> bool:
    """The comment may stand where the fault shows, or where its first note says that it began."""
    places = [finding.location, *(note.location for note in finding.notes[:1])]
    return any(finding.rule in _rules_named_at(place) for place in places if place)


def _rules_named_at(location: Location) -> set[str]:
    """By the comments on any line of the statement."""
    lines = linecache.getlines(location.file)
    named: set[str] = set()
    if not any(map(_COMMENT.search, lines)):
        return named
    in_statement = False
    # A notebook's magics need not be Python.
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(iter(lines).__next__):
            if token.type == tokenize.COMMENT:
                if in_statement and (match := _COMMENT.search(token.string)):
                    named.update(match[1].lower().replace(",", " ").split())
            elif token.type == tokenize.NEWLINE:
                if token.start[0] >= location.line:
                    return named
                named, in_statement = set(), False
            elif token.type != tokenize.NL:
                in_statement = True
    return set()
