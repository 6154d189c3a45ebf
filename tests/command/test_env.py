"""`crosstrain env`, with vendors' tools played by scripts."""

import json
import os

import psutil
import pytest
from programs import ENVIRONMENT, crosstrain

from crosstrain.devices.survey import facts, pairings

SMI = ["index, name, driver_version, memory.total [MiB]", "0, Tesla V100, 470.57.02, 16160 MiB"]


def tool(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)


def test_the_report_has_the_tools_answers_and_no_secret(tmp_path):
    tool(tmp_path, "nvidia-smi", "\n".join(f"echo '{line}'" for line in SMI))
    tool(tmp_path, "hl-smi", "echo 'cannot open /home/someone/lib.so'; exit 9")
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HF_TOKEN": "hf_secret", "NCCL_DEBUG": "INFO"}
    ended = crosstrain(tmp_path, "env", "--format", "json", env=ENVIRONMENT | variables)
    report = json.loads(ended.stdout)
    assert report["torch"]["version"].startswith(report["libraries"]["torch"])
    assert (report["tools"]["nvidia-smi"], report["variables"]["NCCL_DEBUG"]) == (SMI, "INFO")
    assert "hl-smi is broken: exit status 9: cannot open .../lib.so" in report["problems"]
    assert "hf_secret" not in ended.stdout


def test_a_tool_that_hangs_is_ended(tmp_path, monkeypatch):
    tool(tmp_path, "gc-info", f"sleep 600 & echo $! > {tmp_path}/child; wait")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(facts, "_TOOL_SECONDS", 2)
    assert facts._ask_tool("gc-info") == ["error: no answer in 2 s"]
    child = int((tmp_path / "child").read_text())
    others = [other for other in psutil.process_iter() if other.pid == child]
    assert all(other.status() == psutil.STATUS_ZOMBIE for other in psutil.wait_procs(others, timeout=2)[1])


@pytest.mark.parametrize(
    ("torch", "libraries", "problem"),
    [
        ({"cuda": "11.8"}, {"torch": "2.9.0", "torch-xla": "2.9.1"}, None),
        ({"cuda": None}, {}, "built without CUDA"),
        ({"cuda": "12.8"}, {}, "needs driver 525 or later, not 470"),
        ({"architectures": "sm_75 sm_80 compute_90"}, {}, "no kernels for sm_70"),
        ({}, {"torch": "2.13.0", "torch-xla": "2.9.0"}, "torch-xla 2.9.0 was built for"),
        ({}, {"torch": "2.9.0", "poptorch": "3.3"}, "poptorch needs torch 2.0.1"),
        ({}, {"torch": "2.9.0", "torchvision": "0.20"}, "torchvision 0.20 needs torch==2.5.0, but 2.9.0 is"),
        ({}, {"lightning": "2.6.0", "pytorch-lightning": "1.9.5"}, "differ"),
    ],
)
def test_bad_pairings(monkeypatch, torch, libraries, problem):
    monkeypatch.setattr(pairings.metadata, "requires", {"torchvision": ["torch==2.5.0"]}.get)
    seen = {"version": "2.9.0", "cuda": "11.8", "architectures": "sm_70", "devices": ["cuda:0 V100, sm_70"], **torch}
    found = pairings.problems(facts.Facts({"tpu_chips": 0}, libraries, seen, {"nvidia-smi": SMI}, {}))
    assert [problem in line for line in found] == ([True] if problem else [])
