"""Modules that work on any device, in any program, with or without crosstrain's commands."""

from crosstrain.nn._batch_norm import SyncBatchNorm
from crosstrain.nn._data_parallel import DataParallel

__all__ = ["DataParallel", "SyncBatchNorm"]
