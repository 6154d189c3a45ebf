"""Reads MNIST's file format."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch.utils.data import TensorDataset


def read_split(folder: Path, split: str) -> TensorDataset:
    pictures, labels = (_read(folder, split, kind) for kind in ("images", "labels"))
    if pictures.dim() != 3 or labels.shape != pictures.shape[:1]:
        raise SystemExit(f"{folder}: {split} has pictures of shape {tuple(pictures.shape)} and {labels.numel()} labels")
    return TensorDataset(pictures.unsqueeze(1) / 255, labels.long())


def _read(folder: Path, split: str, kind: str) -> torch.Tensor:
    paths = sorted(
        path for path in folder.glob("*") if path.is_file() and path.name.lower().startswith(f"{split}-{kind}")
    )
    if not paths:
        raise SystemExit(f"{folder}: there is no {split}-{kind} file; `make data` fetches the default data")
    try:
        content = gzip.decompress(paths[0].read_bytes()) if paths[0].suffix.lower() == ".gz" else paths[0].read_bytes()
        _, dtype, axes = struct.unpack_from(">HBB", content)
        shape = struct.unpack_from(f">{axes}I", content, 4)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise SystemExit(f"{paths[0]}: this is no IDX file: {error}") from None
    values = bytearray(content[4 + 4 * axes :])
    if dtype != 8 or not values or len(values) != math.prod(shape):
        raise SystemExit(
            f"{paths[0]}: it does not hold the {shape} unsigned bytes that an IDX file with its header would"
        )
    return torch.frombuffer(values, dtype=torch.uint8).view(shape)
