"""Trains a perceptron whose step takes about a millisecond, and prints the median seconds of 50 steps.

python small.py EPOCHS [BATCHES]
"""

import statistics
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

epochs, batches = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 200
device = "cuda" if torch.cuda.is_available() else "cpu"
rows = TensorDataset(torch.randn(32 * batches, 64), torch.randint(10, (32 * batches,)))
model = nn.Sequential(nn.Linear(64, 192), nn.ReLU(), nn.Linear(192, 192), nn.ReLU(), nn.Linear(192, 10)).to(device)
optimizer = torch.optim.Adam(model.parameters())
times = []
for _ in range(epochs):
    for inputs, labels in DataLoader(rows, 32, shuffle=True):
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        times.append(time.perf_counter())
print(statistics.median([late - early for early, late in zip(times[::50], times[50::50], strict=False)] or [0]))
