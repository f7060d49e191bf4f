"""A scene's annotations with a detector's errors added, for testing what comes after detection."""

import numpy as np

from tomatodet.data.synthetic.row import CLASSES, Scene
from tomatodet.structures.detections import Detections


def simulate_detections(scene: Scene, rng: np.random.Generator, error_scale: float = 1) -> Detections:
    """Add misses (15%), wrong stages (15%), jitter (4%) and a false positive, each times `error_scale`."""
    height, width = scene.depth.shape
    is_detected = rng.random(len(scene.labels)) >= 0.15 * error_scale
    labels, boxes = scene.labels[is_detected], scene.boxes[is_detected]
    boxes = boxes + rng.normal(0, 0.04 * error_scale, boxes.shape) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    is_mislabeled = (labels > 0) & (rng.random(len(labels)) < 0.15 * error_scale)
    adjacent_labels = (labels + rng.choice([-1, 1], len(labels))).clip(1, len(CLASSES) - 1)
    labels = np.where(is_mislabeled, adjacent_labels, labels)
    corners = rng.uniform(0, (width, height), (rng.poisson(error_scale), 2))
    boxes = np.vstack([boxes, np.hstack([corners, corners + width / 14])]).clip(0, (width, height) * 2)
    scores = np.r_[np.sort(rng.uniform(0.4, 0.95, len(labels)))[::-1], np.full(len(corners), 0.35)]
    return Detections(CLASSES, width, height, np.r_[labels, np.ones(len(corners))], scores, boxes)
