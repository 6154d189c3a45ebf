"""A file per kind of fault. A file's name is its rule's id, and its docstring is what `crosstrain explain` prints.

A rule has any of `diagnose(failure, inspector)`, which is offered every call that raised; `watch(inspector)`, which
listens to other events; and `explain_exit(error)`, which is offered the exception that ends the program.
Files that start with an underscore are shared parts. This file imports no torch.
"""

from __future__ import annotations

import ast
from pathlib import Path

READ_VALUES = ("half-overflow", "rank-drift", "replica-lost-update", "shared-samples")
"""These are off in a rehearsal with shapes alone."""
_FOLDER = Path(__file__).parent


def ids() -> list[str]:
    return sorted(path.stem.replace("_", "-") for path in _FOLDER.glob("[a-z]*.py"))


def module_name(rule: str) -> str:
    return f"{__name__}.{rule.replace('-', '_')}"


def explanation(rule: str) -> str:
    """The first line is a summary. The file is parsed, not imported, so that this answers at once."""
    source = (_FOLDER / f"{rule.replace('-', '_')}.py").read_text(encoding="utf-8")
    return ast.get_docstring(ast.parse(source)) or ""
