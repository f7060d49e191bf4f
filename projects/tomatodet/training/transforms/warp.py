"""Affine warps of an image and its polygons into a rectangle of the training image."""

from typing import NamedTuple

import cv2
import numpy as np
import shapely
from numpy import random

from tomatodet.structures.bbox import boxes_to_corners
from tomatodet.structures.letterbox import PAD_VALUE
from tomatodet.training.datasets.image_store import Instances
from tomatodet.training.transforms.results import compute_bounds


class Tile(NamedTuple):
    """Point p of image `index` lands on `linear @ p + shift`, and is visible between the two corners."""

    index: int  # type: ignore[assignment]
    linear: np.ndarray  # (2, 2)
    shift: np.ndarray  # (2,)
    top_left: np.ndarray  # (2,) integers
    bottom_right: np.ndarray


def sample_log_uniform(bounds: tuple[float, float]) -> float:
    """A number between two positive `bounds` whose logarithm is uniform."""
    return float(np.exp(random.uniform(*np.log(bounds))))


def sample_linear_map(scale: float, degrees: float, flip: float, stretch: float = 0) -> np.ndarray:
    """A (2, 2) matrix that scales, rotates by up to `degrees`, and mirrors with probability `flip`.

    It changes the aspect ratio by a factor of up to 1 + `stretch`.
    """
    angle = np.radians(random.uniform(-degrees, degrees))
    linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    if stretch:
        linear *= (1 + stretch) ** (random.uniform(-0.5, 0.5) * np.array([1, -1]))
    return linear * [-1 if random.random() < flip else 1, 1] * scale


def warp_image(image: np.ndarray, tile: Tile) -> np.ndarray:
    """The tile's pixels, gray where the image does not reach."""
    linear, shift = tile.linear, tile.shift
    if abs(np.linalg.det(linear)) < 0.25:
        # Bilinear sampling below half size aliases, so the visible region is first halved by averaging.
        corners = boxes_to_corners(np.hstack([tile.top_left, tile.bottom_right])[None])[0]
        region = (corners - shift) @ np.linalg.inv(linear).T
        left, top = (region.min(0) - 2).clip(0).astype(int)
        right, bottom = (region.max(0) + 3).clip(0).astype(int)
        if min((visible := image[top:bottom, left:right]).shape[:2]) >= 4:
            halved = cv2.resize(visible, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
            return warp_image(halved, tile._replace(linear=2 * linear, shift=shift + linear @ (left, top)))
    # OpenCV puts pixel centers on integers; annotations put them on halves.
    shift = shift - tile.top_left + linear.sum(1) / 2 - 0.5
    size = (tile.bottom_right - tile.top_left).tolist()
    return cv2.warpAffine(image, np.column_stack([linear, shift]), size, borderValue=(PAD_VALUE,) * 3)


def warp_instances(instances: Instances, tile: Tile, min_visible: float) -> Instances:
    """The convex polygons cut to the tile, without those that keep under `min_visible` of their area."""
    matrix = np.column_stack([tile.linear, tile.shift])
    polygons = [cv2.transform(polygon[None], matrix)[0] for polygon in instances.polygons]
    bounds = compute_bounds(polygons)
    keep = np.asarray(((bounds[:, 2:] > tile.top_left) & (bounds[:, :2] < tile.bottom_right)).all(1))
    crosses_edge = ((bounds[:, :2] < tile.top_left) | (bounds[:, 2:] > tile.bottom_right)).any(1)
    rectangle = (*tile.top_left.tolist(), *tile.bottom_right.tolist())
    for index in np.flatnonzero(keep & crosses_edge):
        area = cv2.contourArea(polygons[index])
        if not area:
            keep[index] = False
            continue
        visible = shapely.clip_by_rect(shapely.polygons(polygons[index]), *rectangle)
        keep[index] = visible.area > min_visible * area
        polygons[index] = shapely.get_coordinates(visible)[:-1].astype(np.float32)
    kept = [polygons[index] for index in np.flatnonzero(keep)]
    return Instances(kept, instances.labels[keep], instances.ignore_flags[keep])
