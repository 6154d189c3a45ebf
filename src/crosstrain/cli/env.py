"""`crosstrain env`."""

from __future__ import annotations

import argparse
import dataclasses
import json

from crosstrain.cli import exit_codes
from crosstrain.devices.survey import facts, pairings


def main(options: argparse.Namespace) -> int:
    found = facts.gather()
    fields = {**dataclasses.asdict(found), "problems": pairings.problems(found)}
    if options.format == "json":
        print(json.dumps({"schema": 1, **fields}, indent=2))
    else:
        print("\n".join(line for heading, value in fields.items() for line in _lines(heading, value, "")))
    return exit_codes.PASS


def _lines(heading: str, value: object, indent: str) -> list[str]:
    if isinstance(value, dict) and value:
        below = [line for key, item in value.items() for line in _lines(key, item, indent + "  ")]
    elif isinstance(value, list) and value:
        below = [f"{indent}  - {item}" for item in value]
    else:
        return [f"{indent}{heading}: {'none' if value in (None, [], {}) else value}"]
    return [f"{indent}{heading}:", *below]
