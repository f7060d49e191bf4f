"""Data augmentation on MMDetection's standard keys."""

from tomatodet.training.transforms.lighting import RandomLighting
from tomatodet.training.transforms.loading import Letterbox, LoadImageFromFile
from tomatodet.training.transforms.mosaic import CornerMosaic, WindowMosaic
from tomatodet.training.transforms.packing import PackHulls
from tomatodet.training.transforms.paste import PasteFruit
from tomatodet.training.transforms.stalks import RandomStalks

__all__ = [
    "CornerMosaic",
    "Letterbox",
    "LoadImageFromFile",
    "PackHulls",
    "PasteFruit",
    "RandomLighting",
    "RandomStalks",
    "WindowMosaic",
]
