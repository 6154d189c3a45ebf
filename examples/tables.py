"""Reads tables as people save them, and writes tables that a spreadsheet will not run."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn


class Row(NamedTuple):
    path: Path
    line: int
    cells: list[str]

    def refuse(self, cause: str) -> NoReturn:
        raise SystemExit(f"{self.path}:{self.line}: {cause}")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"{path}: {error.strerror}; `make data` fetches the default data") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SystemExit(f"{path}:{line}: this is not UTF-8 text; save it as UTF-8") from None


def read_rows(path: Path) -> list[Row]:
    """The rows that hold anything, split at tabs, or else at semicolons or commas."""
    text = read_text(path)
    lines = [line for line in text.split("\n", 200)[:200] if line.strip()]
    separator = next((mark for mark in "\t;" if 2 * sum(mark in line for line in lines) >= len(lines)), ",")
    reader, rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), []
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any("\n" in cell for cell in cells):
                Row(path, reader.line_num - "".join(cells).count("\n"), cells).refuse("a quote here is never closed")
            while cells and not cells[-1]:
                cells.pop()
            rows += [Row(path, reader.line_num, cells)] if cells else []
    except csv.Error as error:
        Row(path, reader.line_num, []).refuse(str(error))
    if not rows:
        raise SystemExit(f"{path}: there are no rows")
    return rows


def write_rows(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([_as_text(cell) for cell in row] for row in rows)


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")) else cell
