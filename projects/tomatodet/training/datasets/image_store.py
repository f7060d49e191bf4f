"""Random access to a dataset's images and polygons at the training size."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from tomatodet.data.image_io import read_image
from tomatodet.structures.letterbox import letterbox
from tomatodet.structures.sample import Sample


class Instances(NamedTuple):
    """The annotations of one image. Both kinds of box depend on the convex hull alone."""

    polygons: list[np.ndarray]  # (K, 2) float32 each, in pixels
    labels: np.ndarray  # (N,) int64
    ignore_flags: np.ndarray  # (N,) bool


class ImageStore:
    """Images with their long side at `imgsz`, for the transforms that combine several.

    Args:
        samples: The images, with training labels. A repeated sample is stored once.
        imgsz: The long side, in pixels.
        cache_mb: The memory for decoded images, in MiB.
    """

    def __init__(self, samples: Sequence[Sample], imgsz: int, cache_mb: int) -> None:
        self.samples, self.imgsz, self.cache_mb = samples, imgsz, cache_mb
        self._images: dict[object, np.ndarray] = {}
        self._instances: dict[object, Instances] = {}

    def __len__(self) -> int:
        return len(self.samples)

    def __deepcopy__(self, memo: dict) -> "ImageStore":
        return self  # transforms copy their `results`, which refer to this read-only store

    def fill_cache(self) -> None:
        """Decode images up to `cache_mb`. Workers that are forked afterwards share this memory."""
        free_bytes = self.cache_mb << 20
        for index, sample in enumerate(self.samples):
            if free_bytes < 3 * self.imgsz**2:
                break
            if sample.path not in self._images:
                self._images[sample.path] = self.get_image(index)
                free_bytes -= self._images[sample.path].nbytes

    def get_scale(self, index: int) -> float:
        """Stored pixels per pixel of the original image."""
        sample = self.samples[index]
        return self.imgsz / max(sample.width, sample.height)

    def get_size(self, index: int) -> np.ndarray:
        """The stored (width, height), before rounding."""
        sample = self.samples[index]
        return np.array([sample.width, sample.height]) * self.get_scale(index)

    def get_image(self, index: int) -> np.ndarray:
        """The (H, W, 3) BGR image, which the caller must not modify."""
        path = self.samples[index].path
        if path in self._images:
            return self._images[path]
        width, height = (max(1, round(length)) for length in self.get_size(index).tolist())
        return letterbox(read_image(path, self.imgsz), self.imgsz, (height, width))[0]

    def get_instances(self, index: int) -> Instances:
        """The convex hull of each annotation, in stored pixels. The caller must not modify them."""
        sample = self.samples[index]
        if sample.path not in self._instances:
            scaled = (np.asarray(each * self.get_scale(index), np.float32) for each in sample.get_polygons())
            hulls = [cv2.convexHull(np.ascontiguousarray(polygon)).reshape(-1, 2) for polygon in scaled]
            self._instances[sample.path] = Instances(hulls, sample.labels, sample.crowd)
        return self._instances[sample.path]

    def has_polygons(self, index: int) -> bool:
        """Whether all annotations are polygons, which unlike boxes stay tight under rotation."""
        sample = self.samples[index]
        if not sample.polygons:
            return not len(sample.labels)
        return all(polygon is not None for polygon in sample.polygons)

    @cached_property
    def class_weights(self) -> np.ndarray:
        """A sampling weight for each label: the inverse square root of its instance count."""
        counts = np.bincount(np.concatenate([sample.labels for sample in self.samples]), minlength=1)
        return np.maximum(counts, 1) ** -0.5

    @cached_property
    def is_negative(self) -> np.ndarray:
        """For each image, whether it has no annotations."""
        return np.array([not len(sample.labels) for sample in self.samples])

    @cached_property
    def negative_indices(self) -> list[int]:
        """The images without annotations."""
        return np.flatnonzero(self.is_negative).tolist()
