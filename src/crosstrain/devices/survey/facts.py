"""Gathers versions, variables and the answers of vendors' tools. Only what is listed here is read, so no secret is."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from crosstrain.devices.survey import ask_torch

_LIBRARIES = """
    crosstrain torch torchvision torchaudio triton numpy pandas lightning pytorch-lightning lightning-fabric
    torchmetrics transformers accelerate deepspeed xformers flash-attn torch-xla libtpu habana-torch-plugin
    lightning-habana poptorch lightning-graphcore intel-extension-for-pytorch
""".split()
_VARIABLES = """
    CUDA_VISIBLE_DEVICES CUDA_LAUNCH_BLOCKING CUBLAS_WORKSPACE_CONFIG PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF
    HIP_VISIBLE_DEVICES NCCL_DEBUG NCCL_P2P_DISABLE NCCL_IB_DISABLE HABANA_VISIBLE_MODULES PT_HPU_LAZY_MODE PJRT_DEVICE
    TPU_ACCELERATOR_TYPE PYTORCH_ENABLE_MPS_FALLBACK ZE_AFFINITY_MASK OMP_NUM_THREADS
""".split()
# Queries, because these tools' full output names the host, serial numbers and other people's processes.
_TOOLS = {
    "nvidia-smi": ["--query-gpu=index,name,driver_version,memory.total,memory.used", "--format=csv"],
    "hl-smi": ["-Q", "index,name,driver_version,memory.total,memory.used", "-f", "csv"],
    "gc-info": ["--ipu-count"],
}
_TOOL_SECONDS, _TORCH_SECONDS = 10, 60
_MOST_LINES, _MOST_BYTES = 70, 65536
_GOOGLE = "0x1ae0"
_TPU_CHIPS = {"0x0027", "0x005e", "0x0056", "0x0062", "0x0063", "0x006f", "0x0076"}


@dataclass
class Facts:
    system: dict[str, Any]
    libraries: dict[str, str]
    torch: dict[str, Any]
    """Holds only `error` when torch did not answer."""
    tools: dict[str, list[str]]
    variables: dict[str, str]


class _NoAnswer(Exception):
    pass


def gather() -> Facts:
    with ThreadPoolExecutor() as pool:
        tools = {name: pool.submit(_ask_tool, name) for name in _TOOLS if shutil.which(name)}
        torch = _ask_torch()
    system = {
        "os": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "cores": os.cpu_count(),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "tpu_chips": _count_tpu_chips(),
    }
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    return Facts(system, _libraries(), torch, {name: answer.result() for name, answer in tools.items()}, variables)


def _libraries() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _count_tpu_chips() -> int:
    """From the PCI bus, because `torch_xla` would ask a cloud's metadata server."""
    count = 0
    for folder in map(Path, glob.glob("/sys/bus/pci/devices/*")):
        with contextlib.suppress(OSError):
            vendor, device = ((folder / name).read_text().strip() for name in ("vendor", "device"))
            count += vendor == _GOOGLE and device in _TPU_CHIPS
    return count


def _ask_torch() -> dict[str, Any]:
    try:
        lines = _ask([sys.executable, ask_torch.__file__], _TORCH_SECONDS)
    except _NoAnswer as error:
        return {"error": str(error)}
    return json.loads(next(line for line in reversed(lines) if line.startswith('{"version"')))  # type: ignore[no-any-return]


def _ask_tool(name: str) -> list[str]:
    try:
        return _ask([name, *_TOOLS[name]], _TOOL_SECONDS)[:_MOST_LINES]
    except _NoAnswer as error:
        return [f"error: {error}"]


def _ask(command: list[str], seconds: int) -> list[str]:
    # torch would import every vendor's package that is installed.
    environment = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    # With a pipe, or with a wait after the kill, a process that is stuck in a driver would hold this one.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, start_new_session=True
            )
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            raise _NoAnswer(f"no answer in {seconds} s") from None
        except OSError as error:
            raise _NoAnswer(error.strerror) from None
        output.seek(0)
        text = output.read(_MOST_BYTES).decode(errors="replace")
    text = re.sub(r"(?<![\w/])/(?:[^\s/:'\"]+/)+", ".../", text)
    lines = ["".join(filter(str.isprintable, line)).strip() for line in text.splitlines() if line.strip()]
    if status:
        raise _NoAnswer(": ".join([f"exit status {status}", *lines[-1:]]))
    return lines
