"""Keeps a rehearsal from changing the user's files, while the program reads back what it wrote.

Where Linux allows it, the program runs in a mount namespace made of overlay mounts. Elsewhere Python's file functions
go through a path overlay, and Landlock, if there is one, refuses the writes that miss it.
"""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from crosstrain.hooks import moves
from crosstrain.launch.overlay.caches import download_caches
from crosstrain.launch.overlay.entry import TIER_VARIABLE
from crosstrain.launch.overlay.scratch import borrow_folder, remove_scratch

if TYPE_CHECKING:
    from crosstrain.findings.journal import Journal
    from crosstrain.hooks.patching import Patches
    from crosstrain.launch.settings import Settings

__all__ = ["blocked_write", "confined", "install", "remove_scratch"]

CHOICE_VARIABLE = "CROSSTRAIN_OVERLAY"
_CACHES_VARIABLE = "CROSSTRAIN_OVERLAY_CACHES"


def confined(command: list[str], settings: Settings, environment: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """The command and environment to start, in this working folder. The program keeps the process id."""
    scratch = os.path.realpath(settings.scratch)
    home = environment.get("HOME") or os.path.expanduser("~")
    own = [os.path.realpath(path) for path in (".", home, environment.get("TMPDIR", "/tmp"), "/tmp", "/var/tmp")]
    named = [os.path.realpath(word.rpartition("=")[2]) for word in command[1:]]
    caches = download_caches(environment, [*own, *(path for path in named if path.endswith((".py", ".ipynb")))])
    for cache in caches:
        borrow_folder(cache, scratch)
    environment = {name: value for name, value in environment.items() if name != TIER_VARIABLE}
    environment[_CACHES_VARIABLE] = os.pathsep.join(caches)
    if sys.platform != "linux":
        return command, environment
    plan = (f"{scratch}/layers", [*caches, scratch], [*own, *named], environment.get(CHOICE_VARIABLE) != "paths")
    code = f"import sys; sys.path.append({__path__[0]!a}); from entry.main import main; main{plan!a}"
    return [sys.executable, "-I", "-S", "-c", code, *command], environment


def install(patches: Patches, settings: Settings, journal: Journal) -> None:
    """Do this process's share. Called before the program is read."""
    if os.environ.get(TIER_VARIABLE) == "mounts":
        moves.install(patches)
        return
    from crosstrain.hooks import files
    from crosstrain.launch.overlay.paths import PathOverlay

    scratch = os.path.realpath(settings.scratch)
    os.makedirs(f"{scratch}/upper", exist_ok=True)
    caches = list(filter(None, os.environ.get(_CACHES_VARIABLE, "").split(os.pathsep)))
    files.install(patches, PathOverlay(f"{scratch}/upper", scratch, caches))


def blocked_write(error: BaseException) -> str | None:
    """Why the overlay, and not the program, may have caused an exception."""
    return None
