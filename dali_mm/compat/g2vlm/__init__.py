"""The classes and functions of G2VLM's loader, built on a ``Loader``."""

from dali_mm.compat.g2vlm.collate import DataLoader, SimpleCustomBatch, collate_wrapper
from dali_mm.compat.g2vlm.config import DATASET_INFO, DataConfig
from dali_mm.compat.g2vlm.dataset import PackedDataset
from dali_mm.compat.g2vlm.groups import DATASET_REGISTRY
from dali_mm.compat.g2vlm.tokens import add_special_tokens

__all__ = [
    "DATASET_INFO",
    "DATASET_REGISTRY",
    "DataConfig",
    "DataLoader",
    "PackedDataset",
    "SimpleCustomBatch",
    "add_special_tokens",
    "collate_wrapper",
]
