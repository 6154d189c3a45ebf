"""Trains DistilBERT on "cuda", and prints the least seconds of a step. With `faulty`, its input stays on the host."""

import sys
import time

import torch
from transformers import DistilBertConfig, DistilBertForSequenceClassification

is_faulty = sys.argv[1] == "faulty"
device = "cuda" if is_faulty or torch.cuda.is_available() else "cpu"
model = DistilBertForSequenceClassification(DistilBertConfig()).to(device)
optimizer = torch.optim.AdamW(model.parameters())
words, labels = torch.randint(30_000, (16, 128) if torch.cuda.is_available() else (2, 32)), torch.tensor([0, 1])
times = []
for _ in range(40 if torch.cuda.is_available() else 8):
    start = time.perf_counter()
    loss = model(words if is_faulty else words.to(device), labels=labels.repeat(len(words) // 2).to(device)).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    times.append(time.perf_counter() - start)
print(min(times))
