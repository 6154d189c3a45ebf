"""Trains on N samples that are made as they are read, and prints the scan's seconds and the peak memory in KiB."""

import itertools
import resource
import sys
import time

import torch


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return int(sys.argv[1])

    def __getitem__(self, index):
        return torch.rand(2048), index % 10


model = torch.nn.Linear(2048, 10).cuda()
optimizer, times = torch.optim.SGD(model.parameters()), []
for rows, labels in torch.utils.data.DataLoader(Rows(), 8, shuffle=True):
    torch.nn.functional.cross_entropy(model(rows.cuda()), labels.cuda()).backward()
    optimizer.step()
    times.append(time.perf_counter())
# The scan is the one long pause between two steps.
print(
    max(late - early for early, late in itertools.pairwise(times)), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
)
