"""The limits of cuDNN's recurrent layers."""

from __future__ import annotations

from typing import Any

import torch

from crosstrain.hooks.calls import Call
from crosstrain.virtual.kernels import wide
from crosstrain.virtual.kernels.backward import refuse_in_backward

OPERATORS = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_CUDNN_DTYPES = (torch.float16, torch.float32, torch.float64)


def uses_cudnn(call: Call) -> bool:
    sequence = call.tensors()[0]
    return torch._C._get_cudnn_enabled() and sequence.dtype in _CUDNN_DTYPES and sequence.numel() > 0


def run(call: Call) -> Any:
    kinds = {tensor.dtype for tensor in call.tensors() if tensor.is_floating_point()}
    result = wide.run(call, kinds.pop()) if len(kinds) == 1 and kinds <= wide.NARROW else call.run()
    is_packed = isinstance(call.argument(3, "params"), (list, tuple)) and len(call.args) > 3
    if not call.argument(7 if is_packed else 6, "train") and uses_cudnn(call):
        refuse_in_backward(call, result, lambda: RuntimeError("cudnn RNN backward can only be called in training mode"))
    return result
