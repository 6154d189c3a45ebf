"""Batch norm over the batches of all ranks, made of operators and one collective that every backend has."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm


# Not a subclass of torch's class, which `DistributedDataParallel` refuses on the CPU.
class SyncBatchNorm(_BatchNorm):
    """`torch.nn.SyncBatchNorm` for any device and backend, with the same arguments and state dict.

    Ranks may hold different numbers of samples, or none. In eval mode, or with one rank, it is plain batch norm.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def forward(self, input: Tensor) -> Tensor:
        return normalise_across_ranks(self, input) if has_peers(self) else super().forward(input)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: dist.ProcessGroup | None = None) -> nn.Module:
        """Replace every batch norm in `module`. The tensors stay the same objects, so optimizers stay valid."""
        if isinstance(module, _BatchNorm):
            if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
                raise ValueError(f"{type(module).__name__} has no size yet: run one batch through it, then convert it")
            options = (module.num_features, module.eps, module.momentum, module.affine, module.track_running_stats)
            twin = cls(*options, process_group or getattr(module, "process_group", None)).train(module.training)
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked", "qconfig"):
                if hasattr(module, name):
                    setattr(twin, name, getattr(module, name))
            twin._modules.update(module._modules)
            module = twin
        for name, child in module._modules.items():
            if child is not None:
                module._modules[name] = cls.convert_sync_batchnorm(child, process_group)
        return module


def has_peers(norm: Any) -> bool:
    """Whether this layer, crosstrain's or torch's, now shares its statistics with other ranks."""
    in_group = dist.is_available() and dist.is_initialized()
    return bool(norm.training and in_group and dist.get_world_size(norm.process_group) > 1)


def normalise_across_ranks(norm: Any, input: Tensor) -> Tensor:
    norm._check_input_dim(input)
    if input.size(1) != norm.num_features and (norm.affine or norm.track_running_stats):
        raise ValueError(f"expected {norm.num_features} channels (got input of size {tuple(input.shape)})")
    with torch.no_grad():
        mean, variance, count = _statistics(input.detach(), norm.process_group)
        # Reading the count waits for the device, so only a rank with next to no values does it.
        if input.numel() <= input.size(1) and count.item() == 1:
            raise ValueError("Expected more than 1 value per channel when training, got 1 on all ranks together")
        if norm.track_running_stats and norm.running_mean is not None:
            _track(norm, mean, variance, count)
    weight = torch.ones_like(mean) if norm.weight is None else norm.weight.to(mean.dtype)
    bias = torch.zeros_like(mean) if norm.bias is None else norm.bias.to(mean.dtype)
    return _Normalise.apply(input, weight, bias, mean, variance, count, norm.eps, norm.process_group)  # type: ignore[no-any-return]


def _statistics(input: Tensor, group: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the biased variance and the number of values of each channel, over all ranks."""
    channels = input.size(1)
    wide = torch.promote_types(input.dtype, torch.float32)
    # Each rank fills its own row, so that a sum gathers them.
    table = input.new_zeros((dist.get_world_size(group), 2 * channels + 1), dtype=wide)
    if input.numel():
        count = table.new_full((1,), input.numel() // channels)
        table[dist.get_rank(group)] = torch.cat([*_own_statistics(input, wide), count])
    means, variances, counts = _sum_over_ranks(table, group).split([channels, channels, 1], dim=1)
    count = counts.sum()
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    # Spreads about each rank's own mean are combined, since sums of squares cancel when the mean is large.
    return mean, (shares * (variances + (means - mean).square())).sum(0), count


def _own_statistics(input: Tensor, wide: torch.dtype) -> tuple[Tensor, Tensor]:
    if input.device.type == "cpu":
        # Several times faster than `var_mean` here. The unused running statistics set the results' dtype.
        unused = input.new_zeros((2, input.size(1)), dtype=wide)
        return torch.batch_norm_update_stats(input, unused[0], unused[1], 0.0)
    variance, mean = torch.var_mean(input.to(wide), [0, *range(2, input.dim())], correction=0)
    return mean, variance


def _sum_over_ranks(values: Tensor, group: Any) -> Tensor:
    is_out_of_reach = values.device.type not in ("cpu", "cuda") and dist.get_backend(group) == "gloo"
    total = values.cpu() if is_out_of_reach else values
    dist.all_reduce(total, group=group)
    return total.to(values.device)


def _track(norm: Any, mean: Tensor, variance: Tensor, count: Tensor) -> None:
    norm.num_batches_tracked.add_(1)
    momentum = 1 / norm.num_batches_tracked.to(mean.dtype) if norm.momentum is None else norm.momentum
    pace = count.clamp(max=1) * momentum
    unbiased = variance * (count / (count - 1).clamp(min=1))
    for running, value in ((norm.running_mean, mean), (norm.running_var, unbiased)):
        # Through `.data`, as the native kernels do: an eval-mode graph may have saved these.
        running.data.copy_(running.to(mean.dtype).lerp(value, pace))


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, count: Tensor, *rest: Any
    ) -> Tensor:
        ctx.eps, ctx.group = rest
        ctx.save_for_backward(input, weight, mean, variance, count)
        return _affine(input, weight, bias, mean, variance, ctx.eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, variance, count = ctx.saved_tensors
        inverse_deviation = (variance + ctx.eps).rsqrt()
        if input.numel():
            _, for_weight, for_bias = torch.ops.aten.native_batch_norm_backward(
                gradient, input, weight, None, None, mean, inverse_deviation, True, ctx.eps, [False, True, True]
            )
        else:
            for_weight, for_bias = torch.zeros_like(mean), torch.zeros_like(mean)
        for_input = None
        if ctx.needs_input_grad[0]:
            scale = weight * inverse_deviation
            slope, offset = _sum_over_ranks(torch.stack([for_weight, for_bias]), ctx.group) * (-scale / count)
            # What reaches the input through the statistics is affine in the normalised input: one fused kernel.
            for_input = _affine(input, slope, offset, mean, variance, ctx.eps)
            for_input.addcmul_(gradient, scale.view(-1, *[1] * (input.dim() - 2)))
        # The weight's and the bias's gradients are this rank's share, which DDP averages like any other.
        return for_input, for_weight, for_bias, None, None, None, None, None


def _affine(input: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    if not input.numel():
        return torch.empty_like(input)
    return torch.native_batch_norm(input, weight, bias, mean, variance, False, 0.0, eps)[0]
