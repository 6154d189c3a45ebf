"""Reads folders of pictures and masks, and draws predictions beside them."""

import re
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import TensorDataset

_SLAB = 10


def read(folder: Path, side: int) -> tuple[TensorDataset, TensorDataset]:
    """Neighbouring slices are nearly the same, so every fourth slab of them is held out whole."""
    images, masks = (_pictures(folder, kind) for kind in ("images", "masks"))
    if lone := images.keys() ^ masks.keys():
        raise SystemExit(f"{(images | masks)[min(lone)]}: there is no file of that name in the other folder")
    if len(images) < 4:
        raise SystemExit(f"{folder}: it needs at least 4 pictures, and has {len(images)}")
    names = sorted(images, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))
    pictures = torch.stack([_load(images[name], side, Image.Resampling.BILINEAR) for name in names])
    truths = torch.stack([_load(masks[name], side, Image.Resampling.NEAREST) > 0 for name in names]).float()
    pictures /= pictures.max().clamp(min=1)
    is_held_out = torch.arange(len(names)) // min(_SLAB, len(names) // 4) % 4 == 2
    return TensorDataset(pictures[~is_held_out], truths[~is_held_out]), TensorDataset(
        pictures[is_held_out], truths[is_held_out]
    )


def _pictures(folder: Path, kind: str) -> dict[str, Path]:
    inner = next((path for path in folder.glob("*") if path.name.lower() == kind), None)
    if inner is None:
        raise SystemExit(f"{folder}: there is no folder {kind!r}; `make data` fetches the default data")
    paths = (path for path in inner.iterdir() if path.suffix.lower() in Image.registered_extensions())
    return {path.stem.lower(): path for path in paths if not path.name.startswith(".")}


def _load(path: Path, side: int, resampling: Image.Resampling) -> Tensor:
    try:
        with Image.open(path) as picture:
            return torch.from_numpy(np.array(picture.convert("F").resize((side, side), resampling)))[None]
    except OSError as error:
        raise SystemExit(f"{path}: {error}") from None


def draw(folder: Path, pictures: Tensor, truths: Tensor, predictions: Tensor) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(0, len(pictures), max(len(pictures) // 8, 1)):
        strip = torch.cat([pictures[index, 0], truths[index, 0], predictions[index, 0]], 1)
        Image.fromarray((255 * strip).byte().numpy()).save(folder / f"{index:03}.png")
