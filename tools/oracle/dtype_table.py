"""Where CUDA's dtypes differ from those of the installed CPU kernels, by the recordings and by torch's OpInfo."""

from __future__ import annotations

import re
from collections import defaultdict

import torch

from oracle import recording
from oracle.natives import Native
from oracle.trials import Bench

_NARROW = {"float16", "bfloat16", "complex32"}
_KNOWN = {"bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64", "complex64", "complex128", *_NARROW}
# No recording tries the second of each pair.
_ALIKE = (("int32", "int8"), ("int32", "int16"), ("complex64", "complex128"))
# Whether these work hangs on an argument. virtual/kernels/dtypes.py decides.
_CONDITIONAL = set(
    "div einsum floor_divide fmod inner logcumsumexp matmul norm remainder scatter_reduce tensordot".split()
)

Support = dict[tuple[str, str], set[tuple[bool, bool]]]
"""For an operator and a dtype: whether the CPU and CUDA took it, in each piece of evidence."""


def rows(natives: list[Native]) -> list[dict[str, str]]:
    recorded, kernels = _recorded(natives)
    declared = _declared()
    table: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for operator, dtype in sorted(recorded.keys() | declared.keys()):
        seen, said = recorded.get((operator, dtype), set()), declared.get((operator, dtype), set())
        if operator in _CONDITIONAL or operator.startswith("fft_"):
            continue
        # OpInfo describes the installed version, which may have kernels that the recorded one lacked.
        on_cuda, on_the_cpu = (any(pair[side] for pair in seen | said) for side in (1, 0))
        if not on_cuda and (on_the_cpu or dtype in _NARROW):
            table[operator]["lacks" if on_the_cpu else "both_lack"].append(dtype)
        elif (False, True) in (seen or said) and dtype not in _NARROW:
            table[operator]["adds"].append(dtype)
    return [
        {
            "operator": operator,
            **{column: " ".join(row[column]) for column in ("lacks", "adds", "both_lack")},
            "kernel": kernels.get(operator, "") if row["lacks"] else "",
        }
        for operator, row in table.items()
    ]


def _recorded(natives: list[Native]) -> tuple[Support, dict[str, str]]:
    support: Support = defaultdict(set)
    kernels = {}
    for native in natives:
        entry, operator = native.entry, native.call.name.removesuffix("_")
        nodes = [node for _, node in recording.tensors(entry)]
        if not nodes or nodes[0]["dtype"] != "float32" or not all(node["tensor"] for node in nodes):
            continue
        bench, outcomes = Bench(entry), entry["outcomes"]
        tried = {trial[6:]: outcome for trial, outcome in outcomes.items() if trial.startswith("dtype:")}
        on_the_gpu = outcomes.get("place:" + "g" * len(nodes))
        if on_the_gpu == "error" and any(o != "error" for t, o in outcomes.items() if "place:" in t and "g" in t):
            continue
        if "AttributeError" in str(entry.get("messages")) or not tried or on_the_gpu is None:
            continue
        for dtype, outcome in {**tried, "float32": on_the_gpu}.items():
            on_the_cpu = bench.attempt(f"dtype:{dtype}", on_host=True)[0] != "error"
            support[operator, dtype].add((on_the_cpu, outcome not in ("error", "crash")))
            named = re.search(r'"(\w+)" not implemented', entry.get("messages", {}).get(f"dtype:{dtype}", ""))
            if named and on_the_cpu:
                kernels[operator] = named[1]
    for operator, dtype in list(support):
        for alike in (second for first, second in _ALIKE if first == dtype):
            support[operator, alike] = support[operator, dtype]
    return support, kernels


def _declared() -> Support:
    from torch.testing._internal import common_cuda

    # OpInfo asks these which card it runs on.
    for name in vars(common_cuda):
        if needed := re.fullmatch(r"SM(\d+)OrLater", name):
            setattr(common_cuda, name, int(needed[1]) <= 90)
    from torch.testing._internal.common_methods_invocations import op_db

    support: Support = defaultdict(set)
    for info in op_db:
        operator = info.name.removeprefix("nn.functional.").replace(".", "_").removesuffix("_")
        if torch._C._jit_get_schemas_for_operator(f"aten::{operator}"):
            cpu, cuda = (set(map(recording.dtype_name, info.supported_dtypes(kind))) for kind in ("cpu", "cuda"))
            for dtype in _KNOWN if cpu else ():
                # OpInfo leaves complex32 out of many operators that take it.
                if dtype != "complex32":
                    support[operator, dtype].add((dtype in cpu, dtype in cuda))
    return support
