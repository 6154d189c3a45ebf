"""The choice of a target: its version and mode, and whether this machine really has it."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys

from crosstrain import targets
from crosstrain.cli.arguments import UsageError

# Isolated from the working folder, whose files must not hide torch.
_PROBE = (
    "import sys; sys.path[:] = filter(None, sys.path); from crosstrain.devices import presence; "
    "kind = sys.argv[1] or presence.best(); print('', kind, presence.count(kind))"
)


def validate(options: argparse.Namespace) -> None:
    is_virtual = getattr(options, "virtual", True)
    if options.target is None and not is_virtual:
        if options.target_version or options.target_mode:
            raise UsageError("--target-version and --target-mode need a --target")
        return
    try:
        target = targets.describe(options.target or "cuda").choose(options.target_version, options.target_mode)
        target.require_room_for(options.devices or 1)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if options.target_version and not is_virtual:
        raise UsageError("a real device has the version that is installed; --target-version needs --virtual")


def real_devices(kind: str | None, wanted: int | None) -> dict[str, str]:
    """The variables that show a program `wanted` real devices. A `kind` of None is the best that is present."""
    if kind == "ipu":
        raise UsageError(
            "PopTorch needs torch 2.0.1, which is older than crosstrain supports; "
            "add --virtual to rehearse an IPU, or leave out --target to run the program on this machine's device"
        )
    probe = [sys.executable, "-c", _PROBE, kind or ""]
    answer = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if answer.returncode:
        raise UsageError(f"torch could not be asked for its devices:\n{answer.stderr.strip()}")
    found, count = answer.stdout.split()[-2:]
    target, present = targets.describe("cuda" if found == "cpu" else found), int(count)
    if kind and not present:
        raise UsageError(f"this machine has no {target.noun} that torch can use; add --virtual for a virtual one")
    if wanted is None or (not present and wanted == 1):
        return {}
    if wanted > present:
        have = f"{present} {target.noun}{'s' * (present != 1)}"
        raise UsageError(f"--devices {wanted}: this machine has {have}; add --virtual for virtual ones")
    if target.visibility_variable is None:
        if wanted < present:
            raise UsageError(f"--devices {wanted}: {target.title} has no way to hide some of its {present} devices")
        return {}
    visible = os.environ.get(target.visibility_variable, ",".join(map(str, range(present))))
    return {target.visibility_variable: ",".join(visible.split(",")[:wanted])}
