"""Batching for samples that differ in size. These are plain parts for any program; docs/data.md describes them."""

from crosstrain.data._buckets import LengthBucketSampler
from crosstrain.data._collate import Padded, collate, collate_with_masks
from crosstrain.data._skipping import SkipUnreadable

__all__ = ["LengthBucketSampler", "Padded", "SkipUnreadable", "collate", "collate_with_masks"]
