"""Intersection over union (IoU) of horizontal and oriented boxes, in the formats of `bbox`.

The `aligned_*` functions compare `a[i]` with `b[i]`; the others compare all pairs and return (N, M). All
compute in float64, and a box without area overlaps nothing.
"""

from collections.abc import Callable

import numpy as np

from tomatodet.structures.bbox import rboxes_to_corners

AlignedOverlap = Callable[[np.ndarray, np.ndarray], np.ndarray]

_EPS = 1e-12
_PROB_IOU_EPS = 1e-7


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the (...) areas of (..., 4) horizontal boxes or (..., 5) rboxes."""
    boxes = np.asarray(boxes, np.float64)
    if boxes.shape[-1] == 5:
        return boxes[..., 2] * boxes[..., 3]
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def to_horizontal_boxes(boxes: np.ndarray) -> np.ndarray:
    """Return the (N, 4) bounding boxes of (N, 5) rboxes; (N, 4) boxes are returned unchanged."""
    if boxes.shape[1] == 4:
        return boxes
    cos, sin = np.abs(np.cos(boxes[:, 4:])), np.abs(np.sin(boxes[:, 4:]))
    half_extent = (boxes[:, 2:4] * cos + boxes[:, 3:1:-1] * sin) / 2
    return np.concatenate([boxes[:, :2] - half_extent, boxes[:, :2] + half_extent], 1)


def find_overlapping_pairs(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices into `a` (ascending) and `b` of the pairs whose bounding boxes overlap.

    A sweep along x avoids the (N, M) matrix. `a` and `b` are horizontal or oriented boxes.
    """
    a, b = to_horizontal_boxes(a), to_horizontal_boxes(b)
    x1_order = np.argsort(b[:, 0])
    first = np.searchsorted(np.maximum.accumulate(b[x1_order, 2]), a[:, 0], "right")
    counts = np.maximum(np.searchsorted(b[x1_order, 0], a[:, 2]) - first, 0)
    a_indices = np.repeat(np.arange(len(a)), counts)
    b_indices = x1_order[np.arange(len(a_indices)) + np.repeat(first + counts - np.cumsum(counts), counts)]
    a, b = a.take(a_indices, 0), b.take(b_indices, 0)
    overlaps = (a[:, 1] < b[:, 3]) & (b[:, 1] < a[:, 3]) & (a[:, 0] < b[:, 2])
    return a_indices[overlaps], b_indices[overlaps]


def _compute_box_intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def _compute_rbox_intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Apply Green's theorem to b's boundary, clamped to a.

    In a's frame, clamping b's boundary to a's sides gives a path that encloses exactly the intersection.
    No step decides whether edges cross, so collinear edges are no special case.
    """
    cos, sin = np.cos(a[:, 4]), np.sin(a[:, 4])
    dx, dy = b[:, 0] - a[:, 0], b[:, 1] - a[:, 1]
    local = np.stack([dx * cos + dy * sin, dy * cos - dx * sin, b[:, 2], b[:, 3], b[:, 4] - a[:, 4]], 1)
    x, y = np.ascontiguousarray(rboxes_to_corners(local).T)
    half_width, half_height = a[:, 2] / 2, a[:, 3] / 2
    next_corner = [1, 2, 3, 0]

    run, rise = x[next_corner] - x, y[next_corner] - y
    start = x.clip(-half_width, half_width)
    end = start[next_corner]
    run[run == 0] = 1  # such an edge sweeps no area
    y_start, y_end = y + rise * ((start - x) / run).clip(0, 1), y + rise * ((end - x) / run).clip(0, 1)

    y_min, y_max = np.minimum(y_start, y_end), np.maximum(y_start, y_end)
    span = np.maximum(y_max - y_min, _EPS)
    fraction_below, fraction_above = (
        ((-half_height - y_min) / span).clip(0, 1),
        ((y_max - half_height) / span).clip(0, 1),
    )
    middle = (y_min.clip(-half_height, half_height) + y_max.clip(-half_height, half_height)) / 2
    mean_y = middle * (1 - fraction_below - fraction_above) + half_height * (fraction_above - fraction_below)
    return np.abs(((end - start) * mean_y).sum(0))


def compute_aligned_intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the (N,) intersection areas of paired (N, 4) horizontal boxes or (N, 5) rboxes."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return _compute_rbox_intersection(a, b) if a.shape[-1] == 5 else _compute_box_intersection(a, b)


def compute_aligned_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the (N,) exact IoU of paired (N, 4) horizontal boxes or (N, 5) rboxes."""
    intersection = compute_aligned_intersection(a, b)
    return np.minimum(intersection / np.maximum(compute_areas(a) + compute_areas(b) - intersection, _EPS), 1)


def _compute_covariance(rboxes: np.ndarray) -> np.ndarray:
    """Return the (3, ...) xx, yy and xy moments of a uniform density on each rbox."""
    w_variance, h_variance = rboxes[..., 2] ** 2 / 12, rboxes[..., 3] ** 2 / 12
    cos, sin = np.cos(rboxes[..., 4]), np.sin(rboxes[..., 4])
    return np.stack(
        [
            w_variance * cos**2 + h_variance * sin**2,
            w_variance * sin**2 + h_variance * cos**2,
            (w_variance - h_variance) * cos * sin,
        ]
    )


def compute_aligned_prob_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the (N,) ProbIoU of paired (N, 5) rboxes: 1 - the Hellinger distance of their Gaussians."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    xx, yy, xy = (_compute_covariance(a) + _compute_covariance(b)) / 2
    determinant = np.maximum(xx * yy - xy**2, _EPS)
    dx, dy = a[..., 0] - b[..., 0], a[..., 1] - b[..., 1]
    center_term = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / determinant / 8
    shape_term = np.log(determinant / np.maximum(compute_areas(a) * compute_areas(b) / 144, _EPS**2)) / 2
    distance = (center_term + shape_term).clip(_PROB_IOU_EPS, 100)
    return np.maximum(1 - np.sqrt(1 - np.exp(-distance) + _PROB_IOU_EPS), 0)


def box_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the (N, M) IoU of (N, 4) and (M, 4) horizontal boxes."""
    return compute_aligned_iou(a[:, None], b[None])


def rbox_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the (N, M) polygon IoU of (N, 5) and (M, 5) rboxes."""
    a_indices, b_indices = find_overlapping_pairs(a, b)
    result = np.zeros((len(a), len(b)))
    result[a_indices, b_indices] = compute_aligned_iou(a[a_indices], b[b_indices])
    return result


def prob_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the (N, M) ProbIoU of (N, 5) and (M, 5) rboxes."""
    return compute_aligned_prob_iou(a[:, None], b[None])
