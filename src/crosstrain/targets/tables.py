"""Reads the per-operator tables in this folder. `tools/oracle` writes them."""

from __future__ import annotations

import csv
import os


def read(table: str) -> dict[str, dict[str, str]]:
    """Each operator's row, by column name."""
    with open(os.path.join(os.path.dirname(__file__), f"{table}.csv"), encoding="utf-8", newline="") as file:
        return {row["operator"]: row for row in csv.DictReader(file)}


def sets(rows: dict[str, dict[str, str]], column: str) -> dict[str, frozenset[str]]:
    """The words in one column, for the operators that have any."""
    return {operator: frozenset(row[column].split()) for operator, row in rows.items() if row[column]}
