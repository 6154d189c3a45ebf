"""One process's part in a program of several. docs/ranks.md describes it from the outside."""

from __future__ import annotations

import os
import sys
from datetime import timedelta

from crosstrain.findings.model import own_rank
from crosstrain.hooks import launchers
from crosstrain.hooks.events import listen
from crosstrain.hooks.patching import Patches
from crosstrain.launch.settings import Settings

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def install(patches: Patches, settings: Settings) -> None:
    # Lightning sets only the local rank.
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "")
    if rank.isdecimal() and not settings.is_first_process and os.environ.get("WORLD_SIZE") != "1":
        own_rank[:] = [int(rank)]
    launchers.install(patches)
    if settings.rehearsal:
        launchers.meet_in_files(patches, settings.scratch)
    patches.when_imported("torch", lambda _: _attach(patches, settings))


def reason_to_doubt(error: BaseException) -> str | None:
    """Whether the program failed only because nothing started it as a rank."""
    unset = [name for name in _LAUNCHER_VARIABLES if name not in os.environ]
    if isinstance(error, KeyError):
        wants_launcher = bool(error.args) and error.args[0] in unset
    else:
        wants_launcher = any(f"environment variable {name} expected" in str(error) for name in unset)
    if wants_launcher and not own_rank:
        return "the program expects a launcher such as torchrun; pass `--nproc-per-node`"
    return "this build of torch has no MPI" if "doesn't have MPI built in" in str(error) else None


def _attach(patches: Patches, settings: Settings) -> None:
    import torch

    if not torch.distributed.is_available():
        return
    from crosstrain.hooks import exchanges, groups

    def device() -> str:
        if settings.target or settings.virtual:
            return settings.target or "cuda"
        present = torch.accelerator.current_accelerator(check_available=True)
        return present.type if present else "cpu"

    def note_rank(event: groups.Forming) -> None:
        if event.group.is_world:
            own_rank[:] = [event.group.rank] if len(event.group.members) > 1 else []
        if settings.rehearsal:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

    listen(groups.Forming, note_rank)
    # A rehearsal is slower than the target, and tells a hang by other means.
    timeout = timedelta(days=1) if settings.rehearsal else None
    groups.install(patches, groups.Machine(device, settings.virtual and settings.target != "cpu", timeout))
    exchanges.install(patches)
