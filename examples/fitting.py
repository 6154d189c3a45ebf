"""A Lightning Trainer that resumes by itself, and predictions from all of its ranks."""

from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


def make_trainer(output: Path, **options: Any) -> L.Trainer:
    keeper = ModelCheckpoint(output, filename="last", enable_version_counter=False)
    return L.Trainer(default_root_dir=output, callbacks=[keeper], **options)


def last_checkpoint(output: Path) -> Path | None:
    return path if (path := output / "last.ckpt").exists() else None


def predict(trainer: L.Trainer, model: L.LightningModule, loader: DataLoader) -> list[torch.Tensor]:
    """Each column of what `predict_step` returns, in no particular order of rows."""
    batches = [[column.cpu() for column in batch] for batch in trainer.predict(model, loader) or []]
    if dist.is_initialized():
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, batches)
        batches = [batch for share in by_rank for batch in share]
    return [torch.cat(column) for column in zip(*batches, strict=True)]
