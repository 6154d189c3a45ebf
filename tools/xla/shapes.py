"""Trains for 16 steps on batches of `fixed` or `changing` width, and prints how many graphs were compiled."""

import sys

import torch
import torch_xla
from torch_xla.debug import metrics

device = torch_xla.device()
model = torch.nn.Embedding(50, 8).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(16):
    words = torch.randint(50, (4, 20 if sys.argv[1] == "fixed" else 5 + step))
    optimizer.zero_grad()
    model(words.to(device)).square().mean().backward()
    optimizer.step()
    torch_xla.sync()
print(metrics.counter_value("UncachedCompile"))
