"""Reads rows of a user, the items that they took before, and the item that they took next."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tables
import torch
from torch.utils.data import TensorDataset

_MOST_HEADINGS = 3


@dataclass
class Histories:
    users: list[str]
    items: list[str]
    """Item 0 is padding."""
    train: TensorDataset
    test: TensorDataset
    """Each user's last row."""


def read(path: Path, window: int, users: Sequence[str] = (), items: Sequence[str] = ()) -> Histories:
    """Given `users` and `items`, as a checkpoint has them, the rows may name no others."""
    rows = tables.read_rows(path)
    headings = sum(1 for _ in itertools.takewhile(lambda row: "[" not in "".join(row.cells), rows[:_MOST_HEADINGS]))
    for row in rows[:headings]:
        if len(row.cells) > 2 and row.cells[-1].lower().startswith("user"):
            row.refuse("the columns must be in this order: user, [past items], next item")
    codes = {
        "user": {name: code for code, name in enumerate(users)},
        "item": {name: code for code, name in enumerate(items or [""])},
    }

    def code(kind: str, name: str, row: tables.Row) -> int:
        name = name.removesuffix(".0")  # As pandas writes a column of whole numbers that once had a gap.
        if not name or (users and name not in codes[kind]):
            row.refuse(f"the checkpoint knows no {kind} {name!r}" if name else f"the {kind} is missing")
        return codes[kind].setdefault(name, len(codes[kind]))

    coded = []
    for row in rows[headings:]:
        # Between commas, a list that is not quoted comes as several cells.
        listed = re.fullmatch(r"\[([^][()]*)\]", ",".join(row.cells[1:-1]))
        if listed is None:
            row.refuse("expected a user, [past items] and the next item")
        past = [code("item", name, row) for name in re.findall(r"[^\s,;'\"]+", listed[1])[-window:]]
        coded.append(
            [code("user", row.cells[0], row), *[0] * (window - len(past)), *past, code("item", row.cells[-1], row)]
        )
    last = {row[0]: position for position, row in enumerate(coded)}
    if len(last) == len(coded):
        raise SystemExit(f"{path}: each user's last row is held out, which leaves none to train on")
    table, is_last = torch.tensor(coded), torch.zeros(len(coded), dtype=torch.bool)
    is_last[list(last.values())] = True
    train, test = (TensorDataset(part[:, 0], part[:, 1:-1], part[:, -1]) for part in (table[~is_last], table[is_last]))
    return Histories(list(codes["user"]), list(codes["item"]), train, test)
