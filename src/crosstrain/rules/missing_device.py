"""The program names a device that the machine does not have.

Either a second GPU on a machine with one ("CUDA error: invalid device ordinal"), or another kind of device, such as
a hard-coded `"mps"`. If the real machine has more GPUs, say so with `--devices`.

Choose the device once, from what is present. `run` uses the current GPU in place of the missing device.
"""

from __future__ import annotations

import re
from typing import Any

import torch

from crosstrain.hooks.operations import Failure
from crosstrain.hooks.requests import on_device, requested_device
from crosstrain.rules._inspector import Explanation, Fault, Inspector

_ABSENT = re.compile(
    r"invalid device ordinal|Invalid device id|not linked with support for|not compiled with \w+ enabled"
    r"|with arguments from the '(MPS|XPU|HPU|XLA)' backend|Attempting to deserialize object on"
    r"|don't know how to restore data location|No module named 'torch\.\w+'"
)
_CHOOSERS = ("set_device", "exchange_device", "get_device_properties")


def diagnose(failure: Failure, inspector: Inspector) -> Fault | None:
    call = failure.call
    if not _ABSENT.search(str(failure.error)) or not torch.cuda.device_count():
        return None
    missing = call.argument(0, "device") if call.name in _CHOOSERS else requested_device(call)
    if missing is None:
        return None
    name = f"cuda:{missing}" if isinstance(missing, int) else str(missing)

    def explain() -> Explanation:
        count = torch.cuda.device_count()
        help = 'choose from what is present, as in `"cuda" if torch.cuda.is_available() else "cpu"`'
        if name.startswith("cuda"):
            help = "stay below `torch.cuda.device_count()`; if the real machine has more GPUs, pass `--devices`"
        return Explanation(
            f"there is no {name} on a machine with {count} CUDA GPU{'s' * (count > 1)}", help, cause=name
        )

    def remedy() -> Any:
        index = torch.cuda.current_device()
        if call.name in _CHOOSERS:
            return call.with_argument(0, "device", index).run()
        return on_device(call, torch.device("cuda", index)).run()

    return Fault(explain, remedy)
