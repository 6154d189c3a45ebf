"""Run by three ranks. Rank 0 prints, for each setting, its largest difference from batch norm on the whole batch.

python ranks_of_batch_norm.py [DEVICE]
"""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from crosstrain.nn import SyncBatchNorm

DEVICE = sys.argv[1] if sys.argv[1:] else "cpu"
SETTINGS = {
    "uneven": {},
    "empty rank": {"sizes": (4, 0, 3)},
    "empty first rank": {"sizes": (0, 4, 3)},
    "one sample each": {"sizes": (1, 1, 1), "shape": ()},
    "cumulative": {"momentum": None},
    "not affine": {"affine": False},
    "untracked": {"track_running_stats": False},
    "sequences": {"shape": (7,)},
    "sub-group": {"members": (0, 2)},
    "channels last": {"layout": torch.channels_last},
    "large mean": {"mean": 1e4, "dtype": torch.float32},
    "bfloat16": {"dtype": torch.bfloat16, "weights": torch.float32},
    "float16": {"dtype": torch.float16},
}


def difference(sizes=(5, 1, 3), shape=(3, 2), members=(0, 1, 2), mean=2.0, dtype=torch.float64, **options):
    weights, layout = options.pop("weights", dtype), options.pop("layout", torch.preserve_format)
    group = dist.new_group(list(members))
    if dist.get_rank() not in members:
        return 0.0
    torch.manual_seed(0)
    sizes, own = [sizes[member] for member in members], dist.get_rank(group)
    whole = (nn.BatchNorm2d if len(shape) == 2 else nn.BatchNorm1d)(4, dtype=torch.float64, **options)
    for parameter in whole.parameters():
        parameter.data = torch.randn(4).to(weights).double()
    synced = SyncBatchNorm(4, process_group=group, device=DEVICE, dtype=weights, **options)
    synced.load_state_dict(whole.state_dict())
    pairs = []
    for _ in range(3):
        x = (torch.randn(sum(sizes), 4, *shape, dtype=torch.float64) + mean).to(dtype).double().requires_grad_()
        upstream = torch.randn_like(x).to(dtype)
        shard = x.detach().split(sizes)[own].to(DEVICE, dtype).clone(memory_format=layout).requires_grad_()
        expected, actual = whole(x), synced(shard)
        expected.backward(upstream.double())
        actual.backward(upstream.split(sizes)[own].to(DEVICE))
        pairs += [(expected.split(sizes)[own], actual), (x.grad.split(sizes)[own], shard.grad)]
    for one, other in zip(whole.parameters(), synced.parameters(), strict=True):
        dist.all_reduce(other.grad, group=group)
        pairs.append((one.grad, other.grad))
    pairs += zip(whole.buffers(), synced.buffers(), strict=True)
    return max((one - other.cpu()).abs().max().nan_to_num(1e9).item() for one, other in pairs if one.numel())


def count_collectives():
    host = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=host) as forward:
        output = SyncBatchNorm(4, device=DEVICE)(torch.randn(2, 4, device=DEVICE, requires_grad=True))
    with torch.profiler.profile(activities=host) as backward:
        output.sum().backward()
    return [sum(event.name.startswith("c10d::") for event in part.events()) for part in (forward, backward)]


def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=3)
    differences = torch.tensor([difference(**options) for options in SETTINGS.values()], dtype=torch.float64)
    dist.all_reduce(differences, dist.ReduceOp.MAX)
    collectives = count_collectives()
    if rank == 0:
        print(json.dumps({**dict(zip(SETTINGS, differences.tolist(), strict=True)), "collectives": collectives}))
        sys.stdout.flush()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (os.path.abspath("store"),), nprocs=3, start_method="fork")
