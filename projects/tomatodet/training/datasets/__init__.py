"""Datasets and samplers."""

from tomatodet.training.datasets.samplers import SampleKey, SeededSampler, ShapeGroupedBatchSampler
from tomatodet.training.datasets.sources import load_sources, reuse_loaded_sources
from tomatodet.training.datasets.tomato_dataset import TomatoDataset

__all__ = [
    "SampleKey",
    "SeededSampler",
    "ShapeGroupedBatchSampler",
    "TomatoDataset",
    "load_sources",
    "reuse_loaded_sources",
]
