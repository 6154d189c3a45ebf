"""Writes through libraries with native code, over real files, and prints what it reads back."""

import os
import warnings

import h5py
import numpy as np
import pandas as pd
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer, models
from torch.utils.tensorboard import SummaryWriter

warnings.simplefilter("ignore")
path, weights = "checkpoints/best.pt", torch.arange(3.0)

torch.save(weights, path)
print(torch.load(path), torch.load("latest", mmap=True))
torch.jit.save(torch.jit.trace(torch.nn.ReLU(), weights), path)
print(torch.jit.load(path)(weights))
save_file({"weights": weights}, path)
print(load_file(path))
torch.distributed.FileStore("store", 2).set("key", "value")
print(torch.distributed.FileStore("store", 2).get("key"))

Tokenizer(models.BPE({"a": 0}, [])).save(path)
Tokenizer.from_file(path).model.save("data")
print(Tokenizer.from_file(path).get_vocab(), sorted(os.listdir("data")))

np.save("array.npy", np.zeros(2))
np.load("array.npy", mmap_mode="r+")[0] = 1
np.arange(2, dtype=np.uint8).tofile(path)
np.savetxt("notes.txt", np.load("array.npy"))
print(np.loadtxt("notes.txt"), np.fromfile(path, np.uint8))

pd.DataFrame({"x": [2]}).to_csv("data/a.csv", mode="a", header=False, index=False)
Image.new("L", (2, 3)).save("data/image.png")
print(pd.read_csv("data/a.csv").x.tolist(), Image.open("data/image.png").size)

for mode in "w", "a", "r+":
    with h5py.File(path, mode) as file:
        file[mode] = [1]
print(list(h5py.File(path)))

with SummaryWriter("runs/1") as writer:
    writer.add_scalar("loss", 0.5, 1)
print(EventAccumulator("runs/1").Reload().Scalars("loss")[0].value)

print(list(torch.utils.data.DataLoader(weights, num_workers=1)))
