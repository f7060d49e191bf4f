"""Detecting small fruit in large images: overlapping tiles, merged with the full-image pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from tomatodet.inference.tile_merge import MIN_OBJECT_SIZE, merge_tiles
from tomatodet.structures.class_names import CLUSTER
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import compute_areas
from tomatodet.structures.letterbox import STRIDE
from tomatodet.structures.nms import keep_best_stage

# A BGR image, and the long side of the network's input for it.
View = tuple[np.ndarray, int]

OVERLAP = 0.2
MIN_TILE = 64
# Images whose long side is at most this are never tiled automatically.
MIN_TILED_IMAGE_SIZE = 1280
# The object size, in pixels of the network's input, that automatic tiles aim at.
TARGET_OBJECT_SIZE = 48

# Below this downscale factor, tiles gain too little resolution.
_MIN_DOWNSCALE_FACTOR = 1.5
# The score-weighted fraction of small objects that triggers tiling.
_MIN_SMALL_FRACTION = 0.3
# A first pass without a score this high is repeated in tiles, at `_SEARCH_ZOOM` times the resolution.
_CONFIDENT_SCORE, _SEARCH_ZOOM = 0.6, 3


def get_tile_windows(width: int, height: int, tile: int) -> np.ndarray:
    """Return (T, 4) evenly spaced windows of one size that cover the image, overlapping by 20% or more."""
    starts = [
        np.linspace(0, excess, int(np.ceil(excess / (tile * (1 - OVERLAP)))) + 1).round().astype(int)
        for excess in (max(height - tile, 0), max(width - tile, 0))
    ]
    return np.array([(x, y, min(x + tile, width), min(y + tile, height)) for y, x in product(*starts)])


@dataclass(frozen=True)
class Tiler:
    """Adds the detections of tiles to those of the full image.

    Args:
        detect_views: Runs the network once on each view, and returns detections in pixels of that view.
        imgsz: The long side of the full-image pass's input.
        conf: The score from which a detection counts as evidence, for whether to tile and in the merge.
        all_classes: Whether the detections are class-wise.
    """

    detect_views: Callable[[Sequence[View]], Sequence[Detections]]
    imgsz: int
    conf: float = 0.25
    all_classes: bool = False

    def add_tiles(self, full_image: Detections, image: np.ndarray, tile: int) -> Detections:
        """Merge `full_image`, the detections of `image`, with those of full-resolution tiles."""
        long_side = max(image.shape[:2])
        if long_side <= min(tile, self.imgsz):
            return full_image
        return self._detect_tiles(full_image, image, tile, -(-min(tile, long_side) // STRIDE) * STRIDE)

    def add_tiles_if_needed(self, full_image: Detections, image: np.ndarray) -> Detections:
        """Tile `image` ever more finely while its objects are too small, or once if none is confident."""
        long_side = max(image.shape[:2])
        if long_side <= MIN_TILED_IMAGE_SIZE:
            return full_image
        detections, downscale_factor = full_image, long_side / self.imgsz
        while factor := self._choose_downscale_factor(detections, downscale_factor, detections is full_image):
            downscale_factor = factor
            detections = self._detect_tiles(full_image, image, round(self.imgsz * factor), self.imgsz)
        return detections

    def _choose_downscale_factor(
        self, detections: Detections, downscale_factor: float, is_first_pass: bool
    ) -> float | None:
        """Return the image pixels per input pixel for the next pass, or None if none is needed."""
        if downscale_factor < _MIN_DOWNSCALE_FACTOR:
            return None
        if self.all_classes:
            detections = keep_best_stage(detections)
        detections = detections[(detections.scores > self.conf) & ~detections.has_role(CLUSTER)]
        sizes = np.sqrt(compute_areas(detections.boxes))
        is_small = sizes < MIN_OBJECT_SIZE * downscale_factor
        # Weight by score: where fruit are too small, low-score boxes are often leaves or whole trusses.
        if detections.scores[is_small].sum() > _MIN_SMALL_FRACTION * detections.scores.sum():
            return max(float(np.median(sizes[is_small])) / TARGET_OBJECT_SIZE, 1)
        if is_first_pass and detections.scores.max(initial=0) < _CONFIDENT_SCORE:
            return max(downscale_factor / _SEARCH_ZOOM, 1)
        return None

    def _detect_tiles(
        self, full_image: Detections, image: np.ndarray, tile: int, tile_imgsz: int
    ) -> Detections:
        windows = get_tile_windows(image.shape[1], image.shape[0], tile)
        tiles = self.detect_views([(image[y1:y2, x1:x2], tile_imgsz) for x1, y1, x2, y2 in windows])
        downscale_factor = max(image.shape[:2]) / self.imgsz
        return merge_tiles(full_image, downscale_factor, tiles, windows, self.all_classes, self.conf)
