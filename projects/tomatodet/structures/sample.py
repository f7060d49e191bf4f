"""One image and its annotations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tomatodet.structures.bbox import boxes_to_corners, polygons_to_rboxes


@dataclass
class Sample:
    """One image and its N annotations, in pixels of the EXIF-transposed image."""

    path: Path  # what `read_image` reads: an image file, or a LabelMe file that embeds its image
    width: int
    height: int
    labels: np.ndarray  # (N,) indices into Dataset.classes
    boxes: np.ndarray  # (N, 4) float32 x1, y1, x2, y2
    crowd: np.ndarray  # (N,) bool: ignore regions, which are neither a target nor background
    polygons: Sequence[np.ndarray | None] | None = None  # (K, 2) each; None for a horizontal box
    difficult: np.ndarray | None = None  # (N,) DOTA's and VOC's flag, kept only for conversion; None if all 0

    def get_polygons(self) -> list[np.ndarray]:
        """Return each annotation's (K, 2) polygon, or else the four corners of its box."""
        corners = boxes_to_corners(self.boxes)
        if self.polygons is None:
            return list(corners)
        return [
            box if polygon is None else polygon for box, polygon in zip(corners, self.polygons, strict=True)
        ]

    def get_rboxes(self) -> np.ndarray:
        """Return the (N, 5) minimum-area rectangles around the polygons."""
        return polygons_to_rboxes(self.get_polygons())

    def select_annotations(self, indices: np.ndarray) -> "Sample":
        """Return a copy with the annotations at the (M,) integer `indices`."""
        return replace(
            self,
            labels=self.labels[indices],
            boxes=self.boxes[indices],
            crowd=self.crowd[indices],
            polygons=[self.polygons[index] for index in indices] if self.polygons else None,
            difficult=None if self.difficult is None else self.difficult[indices],
        )
