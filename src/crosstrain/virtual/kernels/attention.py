"""`scaled_dot_product_attention`, whose CUDA backends the program may have narrowed down to ones that the CPU lacks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

from crosstrain.hooks.calls import Call
from crosstrain.virtual.kernels import wide
from crosstrain.virtual.kernels.dtypes import missing_kernel
from crosstrain.virtual.refusals import refuse


def run(call: Call) -> Any:
    if cuda.math_sdp_enabled():
        return _compute(call)
    query = call.argument(0, "query")
    if not _has_fused_kernel(query, call.argument(3, "attn_mask")):
        reason = missing_kernel("the enabled attention backends", query.dtype)
        refuse(RuntimeError(f"No available kernel. Aborting execution: {reason} with these arguments"))
    cuda.enable_math_sdp(True)
    try:
        return _compute(call)
    finally:
        cuda.enable_math_sdp(False)


def _has_fused_kernel(query: Tensor, mask: Tensor | None) -> bool:
    if query.dtype not in wide.NARROW:
        return query.dtype == torch.float32 and cuda.mem_efficient_sdp_enabled()
    return cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled() or (cuda.flash_sdp_enabled() and mask is None)


def _compute(call: Call) -> Any:
    kinds = {call.argument(position, name).dtype for position, name in enumerate(("query", "key", "value"))}
    return wide.run(call, kinds.pop()) if len(kinds) == 1 and kinds <= wide.NARROW else call.run()
