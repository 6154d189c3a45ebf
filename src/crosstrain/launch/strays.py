"""Ends the processes that a program has left behind."""

from __future__ import annotations

import contextlib
import os
import time

import psutil

from crosstrain.launch.settings import VARIABLE


def end(mark: str, session: int | None = None) -> None:
    """Every other process that carries these settings, which hold the command's process id, or is in the session."""
    while strays := [other for other in psutil.process_iter() if _belongs(other, mark, session)]:
        for other in strays:
            with contextlib.suppress(psutil.Error):
                other.kill()
        time.sleep(0.02)


def _belongs(other: psutil.Process, mark: str, session: int | None) -> bool:
    try:
        if other.pid == os.getpid() or other.status() == psutil.STATUS_ZOMBIE:
            return False
        return other.environ().get(VARIABLE) == mark or os.getsid(other.pid) == session
    except (psutil.Error, OSError):
        return False
