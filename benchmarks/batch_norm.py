"""The time of `crosstrain.nn.SyncBatchNorm`, forward and backward, as a multiple of plain batch norm's.

    python benchmarks/batch_norm.py [DEVICE]

The layer takes its synchronising path in a group of two whose collectives do nothing, so the network is left out.
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from crosstrain.nn import SyncBatchNorm

SHAPES = [(4, 64, 256, 256), (32, 256, 28, 28)]
ROUNDS = 15


def seconds(layer: torch.nn.Module, x: torch.Tensor, upstream: torch.Tensor) -> float:
    # On the CPU, the process's own time is steady on a busy machine.
    clock, repeats = (time.process_time, 1) if x.is_cpu else (time.perf_counter, 20)
    wait = getattr(torch, x.device.type).synchronize
    wait()
    start = clock()
    for _ in range(repeats):
        torch.autograd.grad(layer(x), [x, *layer.parameters()], upstream)
    wait()
    return (clock() - start) / repeats


def main(device: str = "cpu") -> None:
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    for shape in SHAPES:
        x, upstream = torch.randn(shape, device=device, requires_grad=True), torch.randn(shape, device=device)
        layers = torch.nn.BatchNorm2d(shape[1], device=device), SyncBatchNorm(shape[1], device=device)
        rounds = [[seconds(layer, x, upstream) for layer in layers] for _ in range(ROUNDS + 1)][1:]
        plain, synced = map(statistics.median, zip(*rounds, strict=True))
        print(f"{shape} on {device}: {synced / plain:.2f}x ({synced * 1e3:.2f} ms against {plain * 1e3:.2f} ms)")


if __name__ == "__main__":
    main(*sys.argv[1:])
