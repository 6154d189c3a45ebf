"""Probes: the lines of probes.txt, for facts that no single call shows. A probe's last expression is its result."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint


def read(file: str) -> list[str]:
    lines = Path(__file__).with_name(file).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def first(result: Any) -> Any:
    while isinstance(result, (tuple, list)) and result:
        result = result[0]
    return result


def evaluate(probe: str) -> Any:
    *statements, last = ast.parse(probe).body
    assert isinstance(last, ast.Expr)
    with contextlib.ExitStack() as stack:
        names = _names(stack)
        exec(compile(ast.Module(statements, []), "<probe>", "exec"), names)
        return first(eval(compile(ast.Expression(last.value), "<probe>", "eval"), names))


def _names(stack: contextlib.ExitStack) -> dict[str, Any]:
    def random(device: str) -> Callable[..., Tensor]:
        return lambda *shape: torch.rand(shape, device=device)

    def step(optimizer: Callable[..., torch.optim.Optimizer], parameters: list[Tensor], **options: Any) -> Tensor:
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter.requires_grad_())
        optimizer(parameters, **options).step()
        return parameters[0]

    return {
        "torch": torch,
        "nn": nn,
        "F": nn.functional,
        "rnn": nn.utils.rnn,
        "optim": torch.optim,
        "sdpa": nn.functional.scaled_dot_product_attention,
        "g": random("cuda"),
        "c": random("cpu"),
        "G": functools.partial(torch.tensor, device="cuda"),
        "C": torch.tensor,
        "checkpoint": checkpoint,
        "step": step,
        "back": lambda result: first(result).sum().backward(),
        "enter": stack.enter_context,
        "amp": lambda dtype=torch.float16: stack.enter_context(torch.autocast("cuda", dtype)),
        "only": lambda backend: stack.enter_context(sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION"))),
        "strict": functools.partial(torch.use_deterministic_algorithms, True),
    }
