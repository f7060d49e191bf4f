"""Conversions between box formats.

A horizontal box is (x1, y1, x2, y2) in pixels. An oriented box, or rbox, is (cx, cy, w, h, angle) in
mmrotate's `le90` convention: w is the long side, and the angle, in [-pi/2, pi/2) radians, rotates the x axis
onto it, clockwise on screen since y points down.
"""

from collections.abc import Iterable

import cv2
import numpy as np


def boxes_to_corners(boxes: np.ndarray) -> np.ndarray:
    """Convert (N, 4) horizontal boxes to (N, 4, 2) corners, clockwise from the top left."""
    return boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)


def rboxes_to_corners(rboxes: np.ndarray) -> np.ndarray:
    """Convert (N, 5) rboxes to (N, 4, 2) corners, clockwise on screen."""
    cos, sin = np.cos(rboxes[:, 4]), np.sin(rboxes[:, 4])
    half_w = np.stack([cos, sin], 1) * rboxes[:, 2:3] / 2
    half_h = np.stack([-sin, cos], 1) * rboxes[:, 3:4] / 2
    offsets = np.stack([-half_w - half_h, half_w - half_h, half_w + half_h, half_h - half_w], 1)
    return rboxes[:, None, :2] + offsets


def points_to_boxes(points: np.ndarray) -> np.ndarray:
    """Return the (N, 4) horizontal bounding boxes of (N, K, 2) points."""
    return np.concatenate([points.min(1), points.max(1)], 1)


def to_le90(rboxes: np.ndarray) -> np.ndarray:
    """Return the same (N, 5) rectangles with the long side first and the angle in [-pi/2, pi/2)."""
    needs_swap = rboxes[:, 3] > rboxes[:, 2]
    result = rboxes.copy()
    result[needs_swap, 2:4] = rboxes[needs_swap][:, [3, 2]]
    angles = (rboxes[:, 4].astype(np.float64) + (needs_swap + 1) * np.pi / 2) % np.pi - np.pi / 2
    # float32 rounds both ends of the range outward.
    limit = np.nextafter(result.dtype.type(np.pi / 2), result.dtype.type(0))
    result[:, 4] = np.clip(angles, -limit, limit)
    return result


def polygons_to_rboxes(polygons: Iterable[np.ndarray]) -> np.ndarray:
    """Return the (N, 5) minimum-area rectangles of N (K, 2) polygons."""
    rectangles = (cv2.minAreaRect(np.ascontiguousarray(polygon, np.float32)) for polygon in polygons)
    rboxes = [(*center, *size, np.radians(degrees)) for center, size, degrees in rectangles]
    return to_le90(np.array(rboxes, np.float32).reshape(-1, 5))
