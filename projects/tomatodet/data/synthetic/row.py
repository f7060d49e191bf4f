"""A generated row of plants, and camera views of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from tomatodet.data.formats.geometry import pixels_to_polygon, polygon_to_box
from tomatodet.data.synthetic.foliage import (
    draw_background,
    draw_compound_leaf,
    draw_stem,
    sample_bezier_curve,
)
from tomatodet.data.synthetic.fruit import Fruit, draw_truss, sample_truss
from tomatodet.data.synthetic.layer import NO_FRUIT, Layer

CLASSES = ("cluster", "green", "turning", "ripe", "fully_ripe")
MIN_VISIBLE_FRACTION = 0.3  # a more occluded fruit has no annotation
PLANT_SPACING, TRUSS_SPACING = 0.21, 0.24  # meters
MAX_SWAY = 0.012  # meters that a hand-held camera moves up and down


@dataclass
class Scene:
    """One RGB-D image. The N annotations are the visible fruit, followed by their trusses."""

    image: np.ndarray  # (H, W, 3) BGR
    depth: np.ndarray  # (H, W) float32 meters
    intrinsics: dict[str, Any]  # fx, fy, cx, cy, width, height
    labels: np.ndarray  # (N,) indices into CLASSES
    boxes: np.ndarray  # (N, 4) around the visible pixels
    polygons: list[np.ndarray]  # (K, 2) each
    ids: np.ndarray  # (N,) the same in every view of a row; fruit and trusses are numbered separately
    truss_ids: np.ndarray  # (N,) the id of each annotation's truss


class Row:
    """Plants in two layers between far foliage and near leaves, so that a pan has parallax and occlusion.

    Args:
        seed: The same seed gives the same plants.
        width: Of each view, in pixels.
        height: Of each view, in pixels.
        distance: From the camera to the plants, in meters.
        length: How far the camera can travel to the right, in meters.
    """

    def __init__(
        self, seed: int, width: int = 640, height: int = 480, distance: float = 0.55, length: float = 0
    ) -> None:
        rng = np.random.default_rng(seed)
        self.width, self.height, self.focal_length = width, height, 1.08 * (width * height) ** 0.5
        self.fruit: list[Fruit] = []
        self._fruit_layer_indices: list[int] = []
        self.layers = []
        for depth in (distance + 0.55, distance + 0.06, distance - 0.03, distance * 0.75):
            extra_width, extra_height = (
                round(span * self.focal_length / depth) for span in (length, 2 * MAX_SWAY)
            )
            self.layers.append(Layer(width + extra_width, height + extra_height, depth, self.focal_length))
        draw_background(self.layers[0], rng)
        span = width * distance / self.focal_length + length
        plant_count = max(round(span / PLANT_SPACING), 1)
        for plant_index in range(plant_count):
            layer_index = 1 + plant_index % 2
            offset = (plant_index + 0.5 + rng.uniform(-0.1, 0.1)) * span / plant_count - span / 2
            layer = self.layers[layer_index]
            self._draw_plant(layer_index, rng, layer.width / 2 + offset * layer.pixels_per_meter)
        near = self.layers[3]
        for _ in range(rng.poisson(7 * near.width * near.height / near.pixels_per_meter**2)):
            edge = rng.choice([-1, 1])
            base = np.array([rng.uniform(0, near.width), near.height * (0.5 + edge * rng.uniform(0.55, 0.7))])
            draw_compound_leaf(near, rng, base, -edge * np.pi / 2 + rng.normal(0, 0.7), near.distance, 1.15)

    def _draw_plant(self, layer_index: int, rng: np.random.Generator, x: float) -> None:
        layer = self.layers[layer_index]
        scale, stem_depth = layer.pixels_per_meter, layer.distance + 0.045
        start, control, end = (
            np.array([x + rng.normal(0, 0.03) * scale, y * layer.height]) for y in (0, 0.5, 1)
        )
        stem = sample_bezier_curve(start, control, end, 64)
        for base in stem[rng.integers(64, size=round(9 * layer.height / scale))]:
            angle = rng.choice([0, np.pi]) + rng.normal(0, 0.5)
            draw_compound_leaf(layer, rng, base, angle, stem_depth, rng.uniform(0.7, 1.1))
        draw_stem(layer, stem, 0.013, stem_depth, 1.1)
        truss_count = max(round(layer.height / scale / TRUSS_SPACING - rng.uniform(0, 0.7)), 1)
        for level in range(truss_count):
            node = stem[int((level + rng.uniform(0, 0.35)) / truss_count * 60)]
            top = node + np.array([rng.choice([-1, 1]) * rng.uniform(0.015, 0.04), 0.025]) * scale
            peduncle = sample_bezier_curve(node, np.array([top[0], node[1]]), top)
            draw_stem(layer, peduncle, 0.006, layer.distance + 0.02)
            truss = sample_truss(layer, rng, top, self.fruit[-1].truss_id + 1 if self.fruit else 0)
            draw_truss(layer, rng, truss, top, len(self.fruit))
            self.fruit += truss
            self._fruit_layer_indices += [layer_index] * len(truss)

    def render_view(self, x_offset: float = 0, y_offset: float = 0) -> Scene:
        """Render the view `x_offset` meters along the row and `y_offset` meters up, within `MAX_SWAY`."""
        image: np.ndarray = np.zeros((self.height, self.width, 3), np.uint8)
        depth = np.zeros((self.height, self.width), np.float32)
        fruit_ids = np.full((self.height, self.width), NO_FRUIT, np.int32)
        origins = []
        for layer in self.layers:
            left, top = (round(meters * layer.pixels_per_meter) for meters in (x_offset, MAX_SWAY - y_offset))
            origins.append((left, top))
            window = np.s_[top : top + self.height, left : left + self.width]
            transparency = cv2.cvtColor(~layer.alpha[window], cv2.COLOR_GRAY2BGR)
            image = cv2.add(layer.image[window], cv2.multiply(image, transparency, scale=1 / 255))
            is_opaque = layer.depth[window] > 0
            np.copyto(depth, layer.depth[window], where=is_opaque)
            np.copyto(fruit_ids, layer.fruit_ids[window], where=is_opaque)
        intrinsics = {
            "fx": self.focal_length,
            "fy": self.focal_length,
            "cx": (self.width - 1) / 2,
            "cy": (self.height - 1) / 2,
            "width": self.width,
            "height": self.height,
        }
        return Scene(image, depth, intrinsics, *self._compute_annotations(fruit_ids, origins))

    def _compute_annotations(
        self, fruit_ids: np.ndarray, origins: list[tuple[int, int]]
    ) -> tuple[np.ndarray, np.ndarray, list[np.ndarray], np.ndarray, np.ndarray]:
        entries, polygons = [], []
        polygons_by_truss: dict[int, list[np.ndarray]] = {}
        for fruit_id, (fruit, layer_index) in enumerate(
            zip(self.fruit, self._fruit_layer_indices, strict=True)
        ):
            center, half_extent = fruit.center - origins[layer_index], fruit.radii.max() + 2
            (left, top), (right, bottom) = np.maximum([center - half_extent, center + half_extent], 0).astype(
                int
            )
            mask = fruit_ids[top:bottom, left:right] == fruit_id
            if mask.sum() >= max(MIN_VISIBLE_FRACTION * np.pi * fruit.radii.prod(), 4):
                pixels = cv2.findNonZero(mask.view(np.uint8)).reshape(-1, 2)
                polygons.append(np.add(pixels_to_polygon(pixels), (left, top)).astype(np.float32))
                polygons_by_truss.setdefault(fruit.truss_id, []).append(polygons[-1])
                entries.append((1 + fruit.stage, fruit_id, fruit.truss_id))
        for truss_id, members in polygons_by_truss.items():
            polygons.append(cv2.convexHull(np.concatenate(members)).reshape(-1, 2))
            entries.append((0, truss_id, truss_id))
        boxes = np.array(list(map(polygon_to_box, polygons)), np.float32).reshape(-1, 4)
        labels, ids, truss_ids = np.array(entries, np.int64).reshape(-1, 3).T
        return labels, boxes, polygons, ids, truss_ids


def render_scene(seed: int, width: int = 640, height: int = 480, distance: float = 0.55) -> Scene:
    """Render one view of a `Row` with these arguments. A greater `distance` gives more and smaller fruit."""
    return Row(seed, width, height, distance).render_view()


def compute_pan_path(frames: int) -> np.ndarray:
    """Return the (frames,) fraction of the row covered by a camera that pauses once and reverses once."""
    speeds = np.interp(
        np.linspace(0, 1, frames),
        [0, 0.24, 0.28, 0.36, 0.4, 0.6, 0.65, 0.72, 0.77, 1],
        [1, 1, 0, 0, 1, 1, -1, -1, 1, 1],
    )
    positions = np.cumsum(speeds) - speeds[0]
    return positions / max(positions[-1], 1)


def render_pan(
    seed: int, frames: int = 300, width: int = 640, height: int = 480, length: float = 1.5
) -> Iterator[Scene]:
    """Yield `frames` views of a swaying camera that moves `length` meters along a `Row`, by `pan_path`."""
    row = Row(seed, width, height, length=length)
    for frame_index, fraction in enumerate(compute_pan_path(frames)):
        yield row.render_view(fraction * length, MAX_SWAY * 0.7 * np.sin(frame_index / 9))
