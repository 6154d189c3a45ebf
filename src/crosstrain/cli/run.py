"""`crosstrain run`."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from typing import NoReturn

from crosstrain.cli import ranks
from crosstrain.cli.arguments import UsageError, program_command
from crosstrain.launch.settings import Settings


def main(options: argparse.Namespace) -> NoReturn:
    command = program_command(options)
    if both := set(options.repair) & set(options.no_repair):
        raise UsageError(f"--repair and --no-repair both name {min(both)!r}")
    settings = Settings(
        rehearsal=False,
        target=options.target,
        virtual=options.virtual,
        devices=ranks.virtual_devices(options) if options.virtual else options.devices,
        scratch="",
        repair=options.repair,
        no_repair=options.no_repair,
    )
    environment = settings.environment(os.environ)
    if options.target == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif not options.virtual and (options.target or options.devices):
        environment.update(_choose_gpus(options.target, options.devices))
    # Becoming the program is what gives it Python's own signals, exit codes and standard input.
    os.execve(sys.executable, command, environment)


def _choose_gpus(target: str | None, wanted: int | None) -> dict[str, str]:
    # Isolated from the working folder, whose files must not hide torch.
    probe = "import sys; sys.path[:] = filter(None, sys.path); import torch; print(torch.cuda.device_count())"
    answer = subprocess.run([sys.executable, "-c", probe], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if answer.returncode:
        raise UsageError(f"torch could not be asked for its GPUs:\n{answer.stderr.strip()}")
    present = int(answer.stdout.split()[-1])
    if target == "cuda" and not present:
        raise UsageError("this machine has no CUDA GPU that torch can use; add --virtual for a virtual one")
    if wanted is None or (not present and wanted == 1):
        return {}
    if wanted > present:
        raise UsageError(f"--devices {wanted}: this machine has {present} CUDA GPUs; add --virtual for virtual ones")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(present))))
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[:wanted])}
