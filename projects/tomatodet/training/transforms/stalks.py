"""Stalks and calyxes in front of the fruit, as a camera above a bushy plant sees them."""

from dataclasses import dataclass

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmyolo.registry import TRANSFORMS
from numpy import random

from tomatodet.data.synthetic.foliage import sample_bezier_curve
from tomatodet.data.synthetic.layer import angle_to_vector
from tomatodet.structures.class_names import FRUIT
from tomatodet.training.transforms.results import Results, compute_bounds, get_instances, get_labels_with_role

MIN_FRUIT_WIDTH = 14  # pixels; one stroke would hide a smaller fruit
SUBPIXEL_BITS = 4


def _draw_stem(image: np.ndarray, points: np.ndarray, thickness: float, color: np.ndarray) -> None:
    """A round stem: dark edges and a lighter core."""
    line = [(points * 2**SUBPIXEL_BITS).astype(np.int32)]
    for fraction, brightness in ((1, 0.6), (0.7, 1), (0.3, 1.3)):
        width = max(round(thickness * fraction), 1)
        cv2.polylines(image, line, False, (color * brightness).tolist(), width, cv2.LINE_AA, SUBPIXEL_BITS)


def _draw_calyx(image: np.ndarray, center: np.ndarray, length: float, color: np.ndarray) -> None:
    sepal_count = random.randint(5, 7)
    for angle in random.uniform(0, 2 * np.pi) + np.arange(sepal_count) * 2 * np.pi / sepal_count:
        along = angle_to_vector(angle + random.normal(0, 0.2)) * length * random.uniform(0.6, 1.2)
        across = along[::-1] * (-1, 1) * random.uniform(0.1, 0.2)
        polygon = center + np.array([0 * along, 0.3 * along + across, along, 0.3 * along - across])
        points = [(polygon * 2**SUBPIXEL_BITS).astype(np.int32)]
        cv2.fillPoly(image, points, (color * random.uniform(0.6, 1.15)).tolist(), cv2.LINE_AA, SUBPIXEL_BITS)


def _draw_stalk(image: np.ndarray, center: np.ndarray, fruit_width: float, color: np.ndarray) -> None:
    half_length = angle_to_vector(random.uniform(0, 2 * np.pi)) * fruit_width * random.uniform(0.8, 2)
    start = center - half_length
    if random.random() < 0.5:
        _draw_calyx(image, center, fruit_width * random.uniform(0.35, 0.7), color)
        start = center
    control_point = center + fruit_width * random.uniform(-0.4, 0.4, 2)
    points = sample_bezier_curve(start, control_point, center + half_length)
    _draw_stem(image, points, fruit_width * random.uniform(0.05, 0.14), color)


@TRANSFORMS.register_module()
@dataclass(eq=False)
class RandomStalks(BaseTransform):
    """Draws stalks, half of them with a calyx, across fruit. The annotations do not change.

    Args:
        prob: The probability that an image gets stalks.
        count: The maximum number of fruit that get one.
    """

    prob: float = 0.3
    count: int = 4

    def transform(self, results: Results) -> Results:
        if random.random() >= self.prob:
            return results
        image, instances = results["img"].copy(), get_instances(results)
        boxes = compute_bounds(instances.polygons)[
            np.isin(instances.labels, get_labels_with_role(results, FRUIT))
        ]
        widths = (boxes[:, 2:] - boxes[:, :2]).min(1)
        color = np.array([random.uniform(50, 140), 140, random.uniform(70, 130)]) * random.uniform(0.5, 1.3)
        for index in random.permutation(np.flatnonzero(widths >= MIN_FRUIT_WIDTH))[: self.count]:
            width = widths[index]
            center = (boxes[index, :2] + boxes[index, 2:]) / 2 + width * random.uniform(-0.3, 0.3, 2)
            _draw_stalk(image, center, width, color)
            # A second one lies anywhere, so that a drawn stalk does not identify a fruit.
            _draw_stalk(image, random.uniform(0, image.shape[1::-1]), width, color)
        results["img"] = image
        return results
