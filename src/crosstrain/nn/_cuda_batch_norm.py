"""Batch norm over all ranks from CUDA's fused kernels. A GPU waits longer for many small kernels than for the maths."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

# The kernel that merges the ranks' statistics divides by the count so far, so an empty rank's is not quite zero.
_NEXT_TO_NONE = 1e-30


def has_kernels(input: Tensor) -> bool:
    """Not so a virtual GPU, nor any device while the compiler, which fuses by itself, is tracing."""
    return not torch.compiler.is_compiling() and torch._C._dispatch_keys(input).has(torch._C.DispatchKey.CUDA)


def normalise(norm: Any, input: Tensor) -> Tensor:
    channels, group = input.size(1), norm.process_group
    input = _dense(input)
    with torch.no_grad():
        wide = torch.promote_types(input.dtype, torch.float32)
        table = input.new_zeros((dist.get_world_size(group), 2 * channels + 1), dtype=wide)
        row = table[dist.get_rank(group)]
        if input.numel():
            count = row.new_full((1,), input.numel() // channels)
            torch.cat([*torch.batch_norm_stats(input, norm.eps), count], out=row)
        else:
            row[channels:-1], row[-1] = 1, _NEXT_TO_NONE
        dist.all_reduce(table, group=group)
        means, inverses, counts = table.split_with_sizes([channels, channels, 1], dim=1)
        # Reading the count waits for the device, so only a rank with next to no values does it.
        total = round(counts.sum().item()) if input.numel() <= channels else None
        if total == 1:
            raise ValueError("Expected more than 1 value per channel when training, got 1 on all ranks together")
        momentum, running = 0.0, [norm.running_mean, norm.running_var]
        if norm.track_running_stats and norm.running_mean is not None:
            norm.num_batches_tracked.add_(1)
            momentum = 1 / norm.num_batches_tracked.item() if norm.momentum is None else norm.momentum
        if total == 0 or not norm.track_running_stats or norm.running_mean is None:
            running = [None, None]
        # The kernel takes its dtype from the running statistics.
        widened = [row.new_zeros(channels) if tensor is None else tensor.to(wide) for tensor in running]
        mean, inverse = torch.batch_norm_gather_stats_with_counts(
            input, means, inverses, widened[0], widened[1], momentum, norm.eps, counts.view(-1)
        )
        for tensor, updated in zip(running, widened, strict=True):
            if tensor is not None and tensor is not updated:
                tensor.data.copy_(updated)
    return _Normalise.apply(input, norm.weight, norm.bias, mean, inverse, counts, norm.eps, group)  # type: ignore[no-any-return]


def _dense(tensor: Tensor) -> Tensor:
    layouts = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return tensor if any(tensor.is_contiguous(memory_format=layout) for layout in layouts) else tensor.contiguous()


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
        mean, inverse, counts, eps, ctx.group = rest
        ctx.save_for_backward(input, weight, mean, inverse, counts)
        if not input.numel():
            return torch.empty_like(input)
        return torch.batch_norm_elemt(input, weight, bias, mean, inverse, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse, counts = ctx.saved_tensors
        wanted, gradient = ctx.needs_input_grad[:3], _dense(gradient)
        if input.numel():
            *sums, for_weight, for_bias = torch.batch_norm_backward_reduce(
                gradient, input, mean, inverse, weight, *wanted
            )
        else:
            *sums, for_weight, for_bias = mean.new_zeros((4, len(mean))).unbind()
        for_input = None
        if wanted[0]:
            dist.all_reduce(totals := torch.stack(sums), group=ctx.group)
            scale = None if weight is None else weight.to(mean.dtype)
            arguments = (gradient, input, mean, inverse, scale, *totals.unbind(), counts.view(-1).int())
            for_input = torch.batch_norm_backward_elemt(*arguments) if input.numel() else torch.empty_like(input)
        return for_input, for_weight if wanted[1] else None, for_bias if wanted[2] else None, *[None] * 5
