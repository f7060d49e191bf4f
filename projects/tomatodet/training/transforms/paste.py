"""Pasting fruit by their polygons, for more fruit per image and new surroundings for each."""

from dataclasses import dataclass, field

import cv2
import numpy as np
import shapely
from mmcv.transforms import BaseTransform
from mmyolo.registry import TRANSFORMS
from numpy import random

from tomatodet.structures.class_names import CLUSTER
from tomatodet.training.datasets.image_store import ImageStore, Instances
from tomatodet.training.transforms.results import (
    Results,
    concatenate_instances,
    get_image_store,
    get_instances,
    get_labels_with_role,
    set_instances,
)
from tomatodet.training.transforms.warp import Tile, sample_linear_map, sample_log_uniform, warp_image

SUBPIXEL_BITS = 4
PILE_SPACING = (0.55, 1.0)  # between the centers of neighbors, in fruit diameters
MIN_VISIBLE = 0.3  # the fraction of a fruit in a pile that later fruit must leave uncovered


def _compute_diameter(polygon: np.ndarray) -> float:
    return 2 * cv2.minEnclosingCircle(polygon.astype(np.float32))[1]


@TRANSFORMS.register_module()
@dataclass(eq=False)
class PasteFruit(BaseTransform):
    """Pastes objects of a `TomatoDataset` that have polygons where they cover no annotation.

    Rare classes are pasted more often, and clusters never.

    Args:
        count: The number of attempts per image.
        scale: The range of the scale factor, sampled log-uniformly.
        degrees: The maximum rotation.
        stretch: The aspect ratio changes by a factor of up to 1 + `stretch`.
        min_size: The minimum width and height of a pasted object, in pixels.
        min_source_size: The minimum diameter of an object in its own image, in pixels at `imgsz`.
        min_roundness: The minimum fraction of its enclosing circle that a source fills, to skip occluded
            ones.
        pile: The probability that an attempt pastes 2 to `max_pile_size` overlapping fruit of one size. They
            also get a cluster annotation if the dataset has that class.
        max_pile_size: The maximum number of fruit in a pile.
        decoy: The probability that an attempt pastes an unannotated, fruit-shaped patch of an image
            without annotations, so that neither a round shape nor a pasted edge identifies a fruit.
        prob: The probability that an image with annotations is changed.
        negative_prob: The probability that an image without annotations is changed.
    """

    count: int = 6
    scale: tuple[float, float] = (0.5, 1.2)
    degrees: float = 30
    stretch: float = 0
    min_size: int = 0
    min_source_size: int = 0
    min_roundness: float = 0
    pile: float = 0
    max_pile_size: int = 8
    decoy: float = 0
    prob: float = 1
    negative_prob: float = 1
    _sources: tuple[ImageStore, np.ndarray, np.ndarray] | None = field(default=None, init=False, repr=False)

    reads_image_store = True

    def transform(self, results: Results) -> Results:
        store = get_image_store(results, self)
        cluster_labels = get_labels_with_role(results, CLUSTER)
        sources, cumulative_weights = self._get_sources(store, cluster_labels)
        parts = [get_instances(results)]
        prob = self.prob if len(parts[0].labels) else self.negative_prob
        if not len(sources) or (prob < 1 and random.random() >= prob):
            return results
        canvas = results["img"] = np.require(results["img"], requirements=["C", "W", "O"])
        occupied = np.zeros(canvas.shape[:2], np.uint8)
        for polygon in parts[0].polygons:
            cv2.fillPoly(occupied, [polygon.round().astype(np.int32)], (1,))
        for _ in range(self.count):
            fruit_count = random.randint(2, self.max_pile_size + 1) if random.random() < self.pile else 1
            chosen = sources[
                np.searchsorted(cumulative_weights, random.random(fruit_count) * cumulative_weights[-1])
            ]
            tiles, pile = self._place_pile(store, chosen, occupied)
            is_decoy = bool(store.negative_indices) and random.random() < self.decoy
            for tile, polygon in zip(tiles, pile.polygons, strict=True):
                _blend_patch(canvas, store, _sample_decoy(store, tile) if is_decoy else tile, polygon)
                cv2.fillPoly(occupied, [polygon.round().astype(np.int32)], (1,))
            if not is_decoy:
                parts.append(_remove_occluded_parts(pile))
                if len(tiles) > 1 and cluster_labels:
                    hull = cv2.convexHull(np.concatenate(pile.polygons)).reshape(-1, 2)
                    parts.append(Instances([hull], np.array(cluster_labels[:1]), np.zeros(1, bool)))
        return set_instances(results, concatenate_instances(parts))

    def _get_sources(self, store: ImageStore, cluster_labels: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The (N, 2) image and annotation index of each usable object, and their cumulative weights."""
        if self._sources is None or self._sources[0] is not store:
            rows = [
                (image_index, index, sample.labels[index])
                for image_index, sample in enumerate(store.samples)
                for index, polygon in enumerate(sample.polygons or ())
                if polygon is not None
                and not sample.crowd[index]
                and sample.labels[index] not in cluster_labels
                if self._is_usable(polygon * store.get_scale(image_index))
            ]
            table = np.array(rows, np.int64).reshape(-1, 3)
            self._sources = store, table[:, :2], store.class_weights[table[:, 2]].cumsum()
        return self._sources[1:]

    def _is_usable(self, polygon: np.ndarray) -> bool:
        diameter, area = _compute_diameter(polygon), cv2.contourArea(polygon.astype(np.float32))
        is_round = area > self.min_roundness * np.pi * diameter**2 / 4
        return len(polygon) > 4 and diameter >= self.min_source_size and is_round

    def _place_pile(
        self, store: ImageStore, sources: np.ndarray, occupied: np.ndarray
    ) -> tuple[list[Tile], Instances]:
        """Place each source beside an earlier one. Skip those that leave the image or cover an object."""
        size = np.array(occupied.shape[::-1])
        tiles, polygons, labels = [], [], []
        centers: list[np.ndarray] = []
        diameter = None
        for image_index, index in sources.tolist():
            sample = store.samples[image_index]
            source = sample.polygons[index] * store.get_scale(image_index)  # type: ignore[index, operator]
            source_diameter = _compute_diameter(source)
            diameter = diameter or source_diameter * sample_log_uniform(self.scale)
            center, scale = random.uniform(0, size), diameter / source_diameter
            if centers:
                angle, distance = random.uniform(0, 2 * np.pi), diameter * random.uniform(*PILE_SPACING)
                center = centers[random.randint(len(centers))] + distance * np.array(
                    [np.cos(angle), np.sin(angle)]
                )
                scale *= random.uniform(0.85, 1.15)
                if (
                    np.linalg.norm(np.array(centers) - center, axis=1).min()
                    < PILE_SPACING[0] * diameter - 1e-6
                ):
                    continue
            linear = sample_linear_map(scale, self.degrees, 0.5, self.stretch)
            shift = center - linear @ source.mean(0)
            polygon = (source @ linear.T + shift).astype(np.float32)
            top_left, bottom_right = (
                np.floor(polygon.min(0)).astype(int) - 2,
                np.ceil(polygon.max(0)).astype(int) + 2,
            )
            if (
                (top_left < 0).any()
                or (bottom_right > size).any()
                or np.ptp(polygon, axis=0).min() < self.min_size
            ):
                continue
            window = occupied[top_left[1] : bottom_right[1], top_left[0] : bottom_right[0]]
            if window.any() and (window & _rasterize_polygon(polygon - top_left, window.shape)).any():
                continue
            tiles.append(Tile(image_index, linear, shift, top_left, bottom_right))
            polygons.append(polygon)
            labels.append(sample.labels[index])
            centers.append(center)
        return tiles, Instances(polygons, np.array(labels, np.int64), np.zeros(len(labels), bool))


def _rasterize_polygon(polygon: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    points = ((polygon - 0.5) * 2**SUBPIXEL_BITS).round().astype(np.int32)
    return cv2.fillPoly(np.zeros(shape, np.uint8), [points], (255,), shift=SUBPIXEL_BITS)


def _sample_decoy(store: ImageStore, tile: Tile) -> Tile:
    """The same rectangle, filled from the middle of an image without annotations."""
    index = store.negative_indices[random.randint(len(store.negative_indices))]
    source_center = store.get_size(index) * random.uniform(0.25, 0.75, 2)
    return tile._replace(
        index=index, shift=(tile.top_left + tile.bottom_right) / 2 - tile.linear @ source_center
    )


def _blend_patch(canvas: np.ndarray, store: ImageStore, tile: Tile, polygon: np.ndarray) -> None:
    patch = warp_image(store.get_image(tile.index), tile)
    mask = _rasterize_polygon(polygon - tile.top_left, patch.shape[:2])
    opacity = cv2.GaussianBlur(mask, (5, 5), random.uniform(0.4, 1.2)).astype(np.float32) / 255
    window = canvas[tile.top_left[1] : tile.bottom_right[1], tile.top_left[0] : tile.bottom_right[0]]
    window[:] = cv2.blendLinear(patch, window, opacity, 1 - opacity)


def _remove_occluded_parts(pile: Instances) -> Instances:
    """The hull of what later fruit leave visible of each. A fruit that is nearly hidden is ignored."""
    if len(pile.polygons) < 2:
        return pile
    hulls = [shapely.polygons(cv2.convexHull(polygon).reshape(-1, 2)) for polygon in pile.polygons]
    polygons, ignore_flags, cover = list(pile.polygons), pile.ignore_flags.copy(), hulls[-1]
    for index in reversed(range(len(hulls) - 1)):
        visible = hulls[index].difference(cover)
        ignore_flags[index] = visible.area < MIN_VISIBLE * hulls[index].area
        if not ignore_flags[index]:
            polygons[index] = shapely.get_coordinates(visible.convex_hull)[:-1].astype(np.float32)
        cover = cover.union(hulls[index])
    return Instances(polygons, pile.labels, ignore_flags)
