"""Reads CUDA's autocast policies from the header that torch installs."""

from __future__ import annotations

import re
from pathlib import Path

import torch

_LISTS = {
    "LOWER_PRECISION_FP": "narrow",
    "FP32": "float32",
    "FP32_SET_OPT_DTYPE": "float32_unless_given",
    "DIFFERENT_REDISPATCH_SIGNATURE": "float32_unless_given",
    "PROMOTE": "widest",
}


def rows() -> list[dict[str, str]]:
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", " ")
    policies = {}
    for macro, policy in _LISTS.items():
        (body,) = re.findall(rf"#define AT_FORALL_{macro}\(_\)(.*)", header)
        policies.update(dict.fromkeys(re.findall(r"\b_\((?:ADD_NS\()?(\w+)", body), policy))
    return [{"operator": operator, "policy": policy} for operator, policy in sorted(policies.items())]
