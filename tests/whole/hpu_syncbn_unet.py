"""Train a U-Net with synchronised batch norm on two Gaudi HPUs.

torchrun --nproc_per_node=2 bug.py
"""

import itertools

import habana_frameworks.torch as htorch
import habana_frameworks.torch.core as htcore
import torch
import torch.distributed as dist
from habana_frameworks.torch.distributed.hccl import initialize_distributed_hpu
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Tiles(Dataset):
    def __init__(self, count, side, classes):
        self.count, self.side, self.classes = count, side, classes

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        picture = torch.rand(3, self.side, self.side)
        mask = torch.randint(0, self.classes, (1, self.side, self.side), dtype=torch.long)
        return picture, mask


def conv_pair(inputs, outputs):
    layers = []
    for width in (inputs, outputs):
        layers += [nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, colours, classes, widths=(4, 8, 16, 32)):
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(conv_pair(narrow, wide), nn.MaxPool2d(2))
            for narrow, wide in zip((colours, *widths), widths, strict=False)
        )
        rising = widths[::-1]
        self.grow = nn.ModuleList(
            nn.ConvTranspose2d(wide, narrow, 2, stride=2) for wide, narrow in itertools.pairwise(rising)
        )
        self.merge = nn.ModuleList(conv_pair(2 * narrow, narrow) for narrow in rising[1:])
        self.finish = nn.Sequential(nn.ConvTranspose2d(widths[0], 4, 2, stride=2), nn.Conv2d(4, classes, 1))

    def forward(self, x):
        skips = []
        for stage in self.down:
            x = stage(x)
            skips.append(x)
        for grow, merge, skip in zip(self.grow, self.merge, skips[-2::-1], strict=False):
            x = merge(torch.cat([grow(x), skip], dim=1))
        return self.finish(x)


device = "hpu"
world_size, rank, local_rank = initialize_distributed_hpu()
import habana_frameworks.torch.distributed.hccl  # noqa: E402, F401

dist.init_process_group(backend="hccl", init_method="env://", world_size=world_size, rank=rank)
dist.barrier()

batches = DataLoader(Tiles(count=16, side=32, classes=3), batch_size=4, shuffle=True)

net = UNet(colours=3, classes=12).to(device)
net = nn.SyncBatchNorm.convert_sync_batchnorm(net)
net = nn.DataParallel(net)
objective = nn.CrossEntropyLoss().to(device)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)

for epoch in range(2):
    net.train()
    total = 0.0
    for pictures, masks in batches:
        pictures, masks = pictures.to(device), masks.to(device)
        scores = net(pictures)
        loss = objective(scores, masks)
        optimizer.zero_grad()
        loss.backward()
        htcore.mark_step()
        optimizer.step()
        htcore.mark_step()
        total += loss.item()
        htorch.hpu.synchronize()
    print(f"epoch {epoch + 1}: loss {total / len(batches):.4f}")

print("done")
