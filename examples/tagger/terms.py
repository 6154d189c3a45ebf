"""Reads rows of a fine class, a coarse class and any number of terms, and finds the checkpoint in an archive."""

import re
import tarfile
from pathlib import Path

import tables

_HEADING = re.compile(r"(?i)(fine|class|label|type|level)([ _-]?(class|label|type|\d))?")


def files(folder: Path, start: str) -> list[Path]:
    found = sorted(path for path in folder.glob("*") if re.fullmatch(rf"(?i){start}.*\.(csv|tsv|txt)", path.name))
    if not found:
        raise SystemExit(f"{folder}: there is no {start}*.csv; `make data` fetches the default data")
    return found


def read_classes(path: Path) -> list[list[str]]:
    """The names at each level."""
    rows = _without_headings(path)
    for row in rows:
        if len(row.cells) != 2 or not all(row.cells):
            row.refuse("expected a fine class and a coarse class")
    return [sorted({unescape(row.cells[level]).casefold() for row in rows}) for level in range(2)]


def read_labelled(paths: list[Path], classes: list[list[str]]) -> list[tuple[str, list[int]]]:
    codes = [{name: code for code, name in enumerate(names)} for names in classes]
    samples = []
    for row in (row for path in paths for row in _without_headings(path)):
        if len(row.cells) <= len(classes):
            row.refuse("expected a fine class, a coarse class and at least one term")
        names = [unescape(cell).casefold() for cell in row.cells[: len(classes)]]
        for cell, name, known in zip(row.cells, names, codes, strict=False):
            if name not in known:
                row.refuse(f"unknown class {cell!r}")
        samples.append(
            (joined(row.cells[len(classes) :]), [known[name] for name, known in zip(names, codes, strict=True)])
        )
    return samples


def joined(terms: list[str]) -> str:
    return ", ".join(unescape(term) for term in terms if term)


def unescape(cell: str) -> str:
    units = re.sub(r"\\u([0-9a-fA-F]{4})", lambda escape: chr(int(escape[1], 16)), cell)
    # A character beyond 16 bits is written as two escapes.
    return units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _without_headings(path: Path) -> list[tables.Row]:
    rows = tables.read_rows(path)
    while rows and (len(rows[0].cells) == 1 or _HEADING.fullmatch(rows[0].cells[0])):
        del rows[0]
    if not rows:
        raise SystemExit(f"{path}: no row has classes, separated by tabs, semicolons or commas")
    return rows


def checkpoint_in(path: Path, folder: Path) -> Path:
    """`path` is a checkpoint, an archive with one, or a folder with `model.tar.gz`."""
    path = path / "model.tar.gz" if path.is_dir() else path
    if not path.is_file():
        raise SystemExit(f"{path}: there is no such file")
    if path.suffix.lower() == ".ckpt":
        return path
    try:
        with tarfile.open(path) as archive:
            members = [member for member in archive if member.isfile() and member.name.endswith(".ckpt")]
            if not members:
                raise SystemExit(f"{path}: it holds no .ckpt file")
            chosen = max(members, key=lambda member: (member.name.endswith("last.ckpt"), member.mtime))
            # Under a name of our own, whatever path the archive gives it.
            archive.extract(chosen.replace(name="archived.ckpt"), folder, filter="data")
    except (tarfile.TarError, EOFError) as error:
        raise SystemExit(f"{path}: {error}") from None
    return folder / "archived.ckpt"
