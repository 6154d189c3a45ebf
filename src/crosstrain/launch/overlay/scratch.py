"""Clears away what a rehearsal leaves: its scratch folder, and the cache folders made for it in vain."""

from __future__ import annotations

import os
from contextlib import suppress

_RECORD = "borrowed"


def borrow_folder(folder: str, scratch: str) -> None:
    """Make a real folder, since the kernel lets through only what exists. It is removed later if it is still empty."""
    if os.path.lexists(folder):
        return
    borrow_folder(os.path.dirname(folder), scratch)
    with suppress(OSError):
        os.mkdir(folder)
        with open(os.path.join(scratch, _RECORD), "ab") as record:
            record.write(os.fsencode(folder) + b"\0")


def remove_scratch(path: str | os.PathLike[str]) -> None:
    """Remove a scratch folder, although overlayfs and the program leave folders in it that nobody may enter."""
    with suppress(FileNotFoundError), open(os.path.join(path, _RECORD), "rb") as record:
        for folder in reversed(record.read().split(b"\0")):
            with suppress(OSError):
                os.rmdir(folder)
    _remove_tree(path)


def _remove_tree(folder: str | os.PathLike[str]) -> None:
    with suppress(OSError):
        os.chmod(folder, 0o700)
        for entry in list(os.scandir(folder)):
            with suppress(OSError):
                _remove_tree(entry) if entry.is_dir(follow_symlinks=False) else os.unlink(entry)
        os.rmdir(folder)
