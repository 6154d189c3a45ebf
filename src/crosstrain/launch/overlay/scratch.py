"""Clears away what a rehearsal leaves: its scratch folder, and the cache folders made for it in vain."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress

_RECORD = "borrowed"

_locks: dict[str, list[int]] = {}
"""For each scratch folder, descriptors that keep other rehearsals from removing the folders in use."""


def borrow_folder(folder: str, scratch: str) -> None:
    """Make a real folder, since the kernel lets through only what exists. It is removed later if it is still empty."""
    _make_folder(folder, scratch)
    with suppress(OSError):
        _locks.setdefault(scratch, []).append(descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


def _make_folder(folder: str, scratch: str) -> None:
    if os.path.lexists(folder):
        return
    _make_folder(os.path.dirname(folder), scratch)
    with suppress(OSError):
        os.mkdir(folder)
        with open(os.path.join(scratch, _RECORD), "ab") as record:
            record.write(os.fsencode(folder) + b"\0")


def remove_scratch(path: str | os.PathLike[str]) -> None:
    """Remove a scratch folder, although overlayfs and the program leave folders in it that nobody may enter."""
    for descriptor in _locks.pop(os.path.realpath(path), ()):
        os.close(descriptor)
    with suppress(FileNotFoundError), open(os.path.join(path, _RECORD), "rb") as record:
        for folder in reversed(record.read().split(b"\0")):
            with suppress(OSError):
                _remove_if_unused(folder)
    _remove_tree(path)


def _remove_if_unused(folder: bytes) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.rmdir(folder)
    finally:
        os.close(descriptor)


def _remove_tree(folder: str | os.PathLike[str]) -> None:
    with suppress(OSError):
        os.chmod(folder, 0o700)
        for entry in list(os.scandir(folder)):
            with suppress(OSError):
                _remove_tree(entry) if entry.is_dir(follow_symlinks=False) else os.unlink(entry)
        os.rmdir(folder)
