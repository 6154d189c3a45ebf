"""Makes every trial of the gathered calls on a real GPU: `python -m oracle.record CALLS RECORDING`.

A device-side assertion spoils its process and some trials crash theirs, so each worker is started again after the
trial that ended it. A trial that ends a process without an exception has the outcome "crash".
"""

from __future__ import annotations

import json
import os
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

from oracle import recording
from oracle.recording import Entry
from oracle.trials import ALSO_ON_THE_HOST, Bench, trials_of

Job = tuple[int, str, bool]
"""An entry's index, a trial, and whether it is made on the host."""

_SECONDS_A_TRIAL = 40
_SPOILED = 3


def record(entries: list[Entry], workers: int, seconds: float, on_host: tuple[str, ...]) -> list[Entry]:
    """`on_host` names the kinds of trial to make on the host too."""
    shares: list[list[Job]] = [[] for _ in range(workers)]
    operators: dict[str, int] = {}
    for index, entry in enumerate(entries):
        # One worker takes all of an operator's calls, because some kernels are compiled on first use.
        share = shares[operators.setdefault(entry.get("call", str(index)).rstrip("_"), len(operators)) % workers]
        share += [(index, trial, False) for trial in entry.get("trials") or trials_of(entry)]
        share += [(index, trial, True) for trial in trials_of(entry) if trial.startswith(on_host)]
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(worker)) for worker in range(workers)]
        _supervise(entries, dict(zip(logs, shares, strict=True)), time.monotonic() + seconds)
        for log, share in zip(logs, shares, strict=True):
            lines = log.read_text().splitlines()
            print(f"worker {log.name}: {len(lines)} of {len(share)} trials", file=sys.stderr)
            for (index, trial, is_on_host), line in zip(share, lines, strict=False):
                _note(entries[index], trial, is_on_host, *json.loads(line))
    return [entry for entry in entries if "outcomes" in entry]


def _note(entry: Entry, trial: str, on_host: bool, outcome: str, message: str) -> None:
    if not on_host:
        entry.setdefault("outcomes", {})[trial] = outcome
        if message:
            entry.setdefault("messages", {})[trial] = message
    elif outcome.replace("cpu", "cuda") != entry["outcomes"][trial]:
        entry.setdefault("host_differs", {})[trial] = message or outcome


def _supervise(entries: list[Entry], shares: dict[Path, list[Job]], deadline: float) -> None:
    running: dict[int, Path] = {}

    def start(log: Path) -> None:
        log.touch()
        jobs = shares[log][log.read_text().count("\n") :]
        if jobs and time.monotonic() < deadline:
            if (pid := os.fork()) == 0:
                os._exit(_work(entries, jobs, log, deadline))
            running[pid] = log

    for log in shares:
        start(log)
    while running:
        pid, status = os.wait()
        log = running.pop(pid)
        if os.waitstatus_to_exitcode(status) not in (0, _SPOILED):
            with log.open("a") as file:
                print(json.dumps(["crash", ""]), file=file)
        start(log)


def _work(entries: list[Entry], jobs: list[Job], log: Path, deadline: float) -> int:
    # A failed assertion prints a line for each of the kernel's threads.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    benches: dict[int, Bench] = {}
    with log.open("a", buffering=1) as file:
        for index, trial, on_host in jobs:
            signal.alarm(_SECONDS_A_TRIAL)
            benches = {index: benches.get(index) or Bench(entries[index])}
            outcome = benches[index].attempt(trial, on_host)
            print(json.dumps(outcome), file=file)
            if time.monotonic() > deadline:
                break
            if outcome[0] == "error" and not on_host and _is_spoiled():
                return _SPOILED
    return 0


def _is_spoiled() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # This imports much of the compiler, which must not touch CUDA before the workers are forked.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    torch.use_deterministic_algorithms(False)
    limit = float(sys.argv[3]) if len(sys.argv) > 3 else 3600
    recorded = record(recording.load(Path(sys.argv[1])), len(os.sched_getaffinity(0)), limit, ALSO_ON_THE_HOST)
    recording.save(Path(sys.argv[2]), recorded)
