"""Mosaic, scaling, rotation, translation and flip as one warp per image, directly into the training image."""

from dataclasses import dataclass

import numpy as np
from mmcv.transforms import BaseTransform
from mmengine.logging import MessageHub
from mmyolo.registry import TRANSFORMS
from numpy import random

from tomatodet.structures.class_names import CLUSTER
from tomatodet.structures.letterbox import PAD_VALUE
from tomatodet.training.datasets.image_store import ImageStore
from tomatodet.training.datasets.samplers import SampleKey
from tomatodet.training.transforms.results import (
    Results,
    compute_bounds,
    concatenate_instances,
    get_image_store,
    get_labels_with_role,
    set_instances,
)
from tomatodet.training.transforms.warp import (
    Tile,
    sample_linear_map,
    sample_log_uniform,
    warp_image,
    warp_instances,
)
from tomatodet.utils.errors import TomatodetError

QUADRANTS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
CLOSE_UP_SPAN = (0.25, 1.0)  # the object's long side, as a fraction of the training image
MIN_WINDOW_FILL = 0.7  # the fraction of its window's long side below which an image is not reduced
MAX_ZOOM = 10
NEGATIVE_ZOOM = (1.5, 5)


@TRANSFORMS.register_module()
@dataclass(eq=False)
class CornerMosaic(BaseTransform):
    """The papers' augmentation: four images meet corner to corner, and are scaled and translated together.

    It loads its images from a `TomatoDataset`, so it is the first transform. It adds `img`, `gt_masks`
    (convex polygons), `gt_bboxes` (horizontal), `gt_bboxes_labels` and `gt_ignore_flags`.

    Args:
        scale: The range of the scale factor, relative to an image whose long side is the dataset's `imgsz`.
        shift: The maximum translation, as a fraction of the training image.
        flip: The probability of a horizontal flip.
        single_epochs: The number of final epochs that show single images and ignore `crop`.
        min_visible: The fraction of its area that an annotation must keep.
        mosaic: The probability of four images instead of one.
        crop: The training image's side in pixels, if less than `imgsz`. It saves time at the same scale.
        separate_negatives: Combine images without annotations only with one another, so that the head's
            `negative_weight` applies to them.
    """

    scale: tuple[float, float] = (0.5, 1.5)
    shift: float = 0.1
    flip: float = 0.5
    single_epochs: int = 10
    min_visible: float = 0.1
    mosaic: float = 1
    crop: int | None = None
    separate_negatives: bool = False

    reads_image_store = True

    def transform(self, results: Results) -> Results:
        store = get_image_store(results, self)
        if "img" in results:
            raise TomatodetError(
                f"{type(self).__name__} loads its own images: make it the pipeline's first step"
            )
        is_final = self._is_final_epoch(results["sample_key"])
        size = store.imgsz if is_final else min(self.crop or store.imgsz, store.imgsz)
        indices = [results["sample_idx"]]
        if not is_final and random.random() < self.mosaic:
            indices = random.permutation([*indices, *self._sample_partners(store, indices[0])]).tolist()
        canvas, parts = np.full((size, size, 3), PAD_VALUE, np.uint8), []
        for tile in self._arrange_tiles(results, store, indices, size):
            if (tile.bottom_right > tile.top_left).all():
                (left, top), (right, bottom) = tile.top_left, tile.bottom_right
                canvas[top:bottom, left:right] = warp_image(store.get_image(tile.index), tile)
                parts.append(warp_instances(store.get_instances(tile.index), tile, self.min_visible))
        del results["instances"]  # they describe the first image alone
        results.update(img=canvas, ori_shape=canvas.shape[:2])
        return set_instances(results, concatenate_instances(parts))

    def _sample_partners(self, store: ImageStore, index: int) -> np.ndarray:
        """The three images that share a mosaic with image `index`."""
        if not self.separate_negatives:
            return random.randint(len(store), size=3)
        return random.choice(np.flatnonzero(store.is_negative == store.is_negative[index]), 3)

    def _is_final_epoch(self, key: int) -> bool:
        if isinstance(key, SampleKey) and key.max_epochs is not None:
            return key.epoch >= key.max_epochs - self.single_epochs
        if (
            self.single_epochs
            and MessageHub.get_current_instance().get_info("max_epochs")
            and type(key) is int
        ):
            raise TomatodetError(
                f"{type(self).__name__}'s single_epochs={self.single_epochs} needs the sampler "
                "mmyolo.SeededSampler and an unwrapped dataset; otherwise set it to 0"
            )
        return False

    def _arrange_tiles(
        self, results: Results, store: ImageStore, indices: list[int], size: int
    ) -> list[Tile]:
        scale, mirrored = random.uniform(*self.scale), random.random() < self.flip
        linear = np.diag([-scale if mirrored else scale, scale])
        center = size * (0.5 + random.uniform(-self.shift, self.shift, 2))
        if len(indices) == 4:
            center += scale * store.imgsz * random.uniform(-0.5, 0.5, 2)
        tiles = []
        for index, quadrant in zip(indices, QUADRANTS, strict=False):
            image_size = store.get_size(index)
            anchor = image_size * (1 - quadrant) if len(indices) == 4 else image_size / 2
            shift = center.round() - linear @ anchor
            corners = np.sort([shift, linear @ image_size + shift], 0).clip(0, size).round().astype(int)
            tiles.append(Tile(index, linear, shift, *corners))
        return tiles


@TRANSFORMS.register_module()
@dataclass(eq=False)
class WindowMosaic(CornerMosaic):
    """Each quadrant is a window into its image with its own scale, rotation and flip, so few pixels are gray.

    Args:
        degrees: The maximum rotation. Images annotated with boxes are rotated only for an oriented model.
        focus: The fraction of windows that are aimed at an annotation, more often one of a rare class.
        stretch: The aspect ratio changes by a factor of up to 1 + `stretch`.
        close_up: The probability of a single window, zoomed until one object spans 25% to 100% of it.

    The other arguments are `CornerMosaic`'s. `scale` is sampled log-uniformly, and `shift` does not apply.
    """

    shift: float = 0
    single_epochs: int = 0
    degrees: float = 0
    focus: float = 0.5
    stretch: float = 0
    close_up: float = 0.08

    def __post_init__(self) -> None:
        if self.shift:
            raise TomatodetError("WindowMosaic places its windows at random, so it has no use for shift")

    def _arrange_tiles(
        self, results: Results, store: ImageStore, indices: list[int], size: int
    ) -> list[Tile]:
        if random.random() < self.close_up:
            return [self._sample_close_up(results, store, size)]
        center = (size * random.uniform(0.25, 0.75, 2)).astype(int) if len(indices) == 4 else (size, size)
        edges = np.array([(0, 0), center, (size, size)])
        tiles = []
        for index, quadrant in zip(indices, QUADRANTS, strict=False):
            instances, target = store.get_instances(index), None
            if len(instances.labels) and random.random() < self.focus:
                weights = store.class_weights[instances.labels]
                target = compute_bounds(
                    [instances.polygons[random.choice(len(weights), p=weights / weights.sum())]]
                )[0]
            corners = edges[quadrant, [0, 1]], edges[quadrant + 1, [0, 1]]
            filling_scale = (corners[1] - corners[0]).max() / store.imgsz
            min_scale = np.clip(MIN_WINDOW_FILL * filling_scale, *self.scale)
            scale = sample_log_uniform((min_scale, self.scale[1]))
            tiles.append(self._place_window(results, index, scale, target, *corners))
        return tiles

    def _sample_close_up(self, results: Results, store: ImageStore, size: int) -> Tile:
        index, corners = results["sample_idx"], (np.zeros(2, int), np.full(2, size))
        instances = store.get_instances(index)
        usable = ~instances.ignore_flags & ~np.isin(instances.labels, get_labels_with_role(results, CLUSTER))
        bounds = compute_bounds(instances.polygons)[usable]
        if not len(bounds):
            return self._place_window(results, index, sample_log_uniform(NEGATIVE_ZOOM), None, *corners)
        # Large objects need less zoom, so they stay sharper.
        lengths = (bounds[:, 2:] - bounds[:, :2]).max(1).astype(np.float64) + 1
        weights = lengths**3 * store.class_weights[instances.labels[usable]]
        chosen = random.choice(len(bounds), p=weights / weights.sum())
        scale = min(random.uniform(*CLOSE_UP_SPAN) * size / lengths[chosen], MAX_ZOOM)
        return self._place_window(results, index, scale, bounds[chosen], *corners, keep_whole=True)

    def _place_window(
        self,
        results: Results,
        index: int,
        scale: float,
        target: np.ndarray | None,
        top_left: np.ndarray,
        bottom_right: np.ndarray,
        keep_whole: bool = False,
    ) -> Tile:
        """A window that shows the (4,) box `target`, or a random position if that is None."""
        dataset = results["dataset"]
        can_rotate = dataset.oriented or dataset.image_store.has_polygons(index)
        linear = sample_linear_map(scale, self.degrees * can_rotate, self.flip, self.stretch)
        image_size = dataset.image_store.get_size(index)
        half_extent = np.minimum((bottom_right - top_left) / np.hypot(*linear), image_size) / 2
        if target is None:
            center = random.uniform(0, image_size)
        else:
            max_offset = 0.8 * half_extent
            if keep_whole:
                max_offset = (1.1 * half_extent - (target[2:] - target[:2]) / 2).clip(0)
            center = (target[:2] + target[2:]) / 2 + max_offset * random.uniform(-1, 1, 2)
        center = center.clip(half_extent, image_size - half_extent)
        return Tile(index, linear, (top_left + bottom_right) / 2 - linear @ center, top_left, bottom_right)
