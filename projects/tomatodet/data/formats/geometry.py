"""Converting annotation shapes to (K, 2) polygons in pixels.

Run-length masks are never expanded, so their cost does not depend on the image size. `pycocotools.mask` can
only decode one to a full image.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from tomatodet.structures.bbox import rboxes_to_corners

_ELLIPSE_POINTS = 32
_MAX_MASK_PIXELS = 2**40


def polygon_to_box(polygon: np.ndarray) -> tuple[float, float, float, float]:
    """Return the x1, y1, x2, y2 of the horizontal box around a (K, 2) polygon."""
    return (*polygon.min(0).tolist(), *polygon.max(0).tolist())


def rbox_to_polygon(cx: float, cy: float, width: float, height: float, angle: float) -> np.ndarray:
    """Return the (4, 2) corners of a rectangle; `angle` is in radians, clockwise on screen."""
    return rboxes_to_corners(np.array([[cx, cy, width, height, angle]]))[0]


def rotate_box(box: Sequence[float], degrees: float) -> np.ndarray:
    """Return the (4, 2) corners of a horizontal `box` rotated clockwise about its center, as in CVAT."""
    x1, y1, x2, y2 = box
    return rbox_to_polygon((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, np.radians(degrees))


def ellipse_to_polygon(cx: float, cy: float, rx: float, ry: float, angle: float = 0) -> np.ndarray:
    """Return (32, 2) points on an ellipse, including the ends of both axes; `angle` is in radians."""
    phases = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    points = (rx * np.cos(phases) + 1j * ry * np.sin(phases)) * np.exp(1j * angle)
    return np.stack([cx + points.real, cy + points.imag], 1)


def compute_convex_hull(points: np.ndarray) -> np.ndarray:
    """Return the (K, 2) convex hull of (N, 2) points, which has the same horizontal and oriented boxes."""
    if not len(points):
        return points
    return cv2.convexHull(points.astype(np.float32))[:, 0].astype(np.float64)


def pixels_to_polygon(pixels: np.ndarray) -> np.ndarray:
    """Return the convex polygon around the outer edges of (N, 2) pixels, given as x and y."""
    corners = compute_convex_hull(pixels)[:, None] + [[0, 0], [1, 0], [1, 1], [0, 1]]
    return compute_convex_hull(corners.reshape(-1, 2))


def decode_run_lengths(text: str) -> np.ndarray:
    """Decode COCO's compressed run lengths: signed 5-bit groups, from the fourth run on as differences."""
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError("its run-length string is damaged")
    ends = np.flatnonzero(codes & 32 == 0)
    starts = np.concatenate([[0], ends[:-1] + 1])
    digit_indices = np.arange(len(codes)) - np.repeat(starts, ends - starts + 1)
    codes &= 31
    codes[ends] -= 32 * (codes[ends] >= 16)
    runs = np.add.reduceat(codes << 5 * digit_indices, starts)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def runs_to_polygon(runs: Sequence[int] | np.ndarray, width: int, height: int) -> np.ndarray:
    """Return the convex polygon of a row-major mask, stored as alternating runs of background and object."""
    is_valid_size = min(width, height) >= 1 and width * height <= _MAX_MASK_PIXELS
    if not is_valid_size or min(runs, default=0) < 0 or sum(runs) > width * height:
        raise ValueError(f"its run lengths do not fit a mask of {width} x {height}")
    bounds = np.cumsum(runs, dtype=np.int64)[: len(runs) // 2 * 2].reshape(-1, 2)
    first, last = (bounds[bounds[:, 1] > bounds[:, 0]] - [0, 1]).T
    wraps = first // width < last // width
    row_ends = first[wraps] // width * width + width - 1
    row_starts = last[wraps] // width * width
    pixels = np.concatenate([first, last, row_ends, row_ends + 1, row_starts, row_starts - 1])
    return pixels_to_polygon(np.stack([pixels % width, pixels // width], 1))
