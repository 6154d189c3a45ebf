"""Prints, as JSON, the operators that fall back to the CPU in each probe. It runs on torch_xla or on its stand-in."""

import json
import sys
from pathlib import Path

import torch
import torch_xla
from torch import nn
from torch.nn import functional as F
from torch_xla.debug import metrics

device = torch_xla.device()


def floats(*shape):
    return torch.rand(*shape).to(device).requires_grad_()


def ids(high, *shape):
    return torch.randint(high, shape).to(device)


def on(layer):
    return layer.to(device)


def fallbacks(probe):
    metrics.clear_all()
    result = eval(probe, {"torch": torch, "nn": nn, "F": F, "floats": floats, "ids": ids, "on": on, "device": device})
    if result.requires_grad:
        result.sum().backward()
    torch_xla.sync()
    return sorted(set(metrics.executed_fallback_ops()) - {"aten::_local_scalar_dense"})


probes = Path(__file__).with_name("probes.txt").read_text().splitlines()
json.dump({probe: fallbacks(probe) for probe in probes}, sys.stdout)
