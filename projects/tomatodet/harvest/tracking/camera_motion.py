"""The image motion of static objects between two views of a moving camera.

Foliage, the next row and the floor fill most of a frame, and move at other speeds than the fruit. A
similarity is therefore fitted to the whole frame, and the parallax on top of it is measured on the fruit.
"""

from dataclasses import dataclass, field

import cv2
import numpy as np

from tomatodet.harvest.tracking.view import View, register_by_features, register_by_flow, track_points

_FLOW_POINTS = np.array([[0.25, 0.3], [0.75, 0.3], [0.5, 0.8]])  # in a fruit's box, from 0 to 1
_MAX_FLOW_BOXES, _MAX_TEMPLATE_BOXES = 60, 24
_NEIGHBOR_COUNT = 7
# As multiples of the whole frame's shift, which may be that of a near leaf or of the next row.
_PARALLAX_RANGE = (-0.7, 1.5)
_MIN_CORRELATION = 0.7
# In working pixels:
_SAFE_FLOW_SHIFT, _MAX_FLOW_SHIFT = 6, 14  # beyond these, parallax can exceed the range of optical flow
_MIN_SEARCH_RADIUS, _MIN_TEMPLATE_SIZE = 6, 12


@dataclass(frozen=True)
class Motion:
    """The motion from a source frame to a target frame, in frame pixels.

    Attributes:
        similarity: (2, 3) transform of the whole frame.
        points: (P, 2) positions on fruit in the source frame.
        parallax: (P, 2) their displacement on top of `similarity`.
    """

    similarity: np.ndarray = field(default_factory=lambda: np.eye(2, 3))
    points: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))
    parallax: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))

    def move_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Return (N, 4) boxes in the target frame. Each has the median parallax of its nearest points."""
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        moved_centers = centers @ self.similarity[:, :2].T + self.similarity[:, 2]
        if len(self.points) >= len(_FLOW_POINTS) and len(boxes):
            nearest = np.argsort(np.linalg.norm(centers[:, None] - self.points, axis=2))[:, :_NEIGHBOR_COUNT]
            moved_centers += np.median(self.parallax[nearest], axis=1)
        half_extents = (boxes[:, 2:] - boxes[:, :2]) / 2 * np.hypot(*self.similarity[:, 0])
        return np.hstack([moved_centers - half_extents, moved_centers + half_extents])


def estimate_motion(source: View, target: View, fruit_boxes: np.ndarray) -> Motion | None:
    """Estimate the motion between two frames of a video.

    Args:
        source, target: The earlier and the later frame.
        fruit_boxes: (N, 4) boxes in `source`, in frame pixels and in descending order of score.

    Returns:
        The motion, or None if the frames cannot be registered.
    """
    if source.scale != target.scale:
        return None
    similarity = register_by_flow(source.gray, target.gray)
    if similarity is None:
        similarity = register_by_features(source.features, target.features)
    if similarity is None:
        return None
    distance = np.linalg.norm(_compute_center_shift(similarity, target.gray))
    if distance <= _MAX_FLOW_SHIFT and source.gray.shape == target.gray.shape:
        points = _sample_points(fruit_boxes[:_MAX_FLOW_BOXES] * target.scale)
        rotation, shift = similarity[:, :2].T, similarity[:, 2]
        starts, ends = track_points(source.gray, target.gray, points, points @ rotation + shift, 11, 2)
        if distance <= _SAFE_FLOW_SHIFT or 2 * len(starts) >= len(points):
            return _build_motion(similarity, starts, ends - starts @ rotation - shift, target.scale)
    return match_fruit_templates(source.gray, target, similarity, fruit_boxes)[0]


def match_fruit_templates(
    source: np.ndarray, target: View, similarity: np.ndarray, fruit_boxes: np.ndarray
) -> tuple[Motion, np.ndarray, int]:
    """Measure parallax over a long baseline, by searching `target` for each fruit's image patch.

    Args:
        source: A gray image at the scale of `target`.
        target: The frame to search.
        similarity: (2, 3) transform from `source` to `target`, in working pixels.
        fruit_boxes: (N, 4) boxes in `source`, in frame pixels.

    Returns:
        The motion, the indices of the fruit that were found, and the number of fruit searched for.
    """
    size = np.array(target.gray.shape[::-1])
    warped = cv2.warpAffine(source, similarity, size.tolist(), borderMode=cv2.BORDER_REPLICATE)
    boxes = fruit_boxes * target.scale
    moved = Motion(similarity).move_boxes(boxes)
    # A template includes some background, since the fruit alone look alike.
    centers = (moved[:, :2] + moved[:, 2:]) / 2
    half_extents = np.maximum(0.6 * (moved[:, 2:] - moved[:, :2]), _MIN_TEMPLATE_SIZE / 2)
    is_inside = (
        (boxes[:, :2] > 1)
        & (boxes[:, 2:] < np.array(source.shape[::-1]) - 1)
        & (moved[:, :2] > 0)
        & (moved[:, 2:] < size)
    ).all(1)
    indices = np.flatnonzero(is_inside)[:_MAX_TEMPLATE_BOXES]
    # Parallax is along the direction of travel.
    shift = _compute_center_shift(similarity, target.gray)
    min_offset, max_offset = np.sort(np.outer(_PARALLAX_RANGE, shift), axis=0).round().astype(int)
    min_offset, max_offset = min_offset - _MIN_SEARCH_RADIUS, max_offset + _MIN_SEARCH_RADIUS
    radius = (max_offset - min_offset) / 2

    found_indices, offsets = [], []
    for index in indices:
        start = np.maximum(centers[index] - half_extents[index], 0).astype(int)
        end = np.minimum(centers[index] + half_extents[index], size).astype(int)
        search_start, search_end = np.maximum(start + min_offset, 0), end + max_offset
        correlations = cv2.matchTemplate(
            target.gray[search_start[1] : search_end[1], search_start[0] : search_end[0]],
            warped[start[1] : end[1], start[0] : end[0]],
            cv2.TM_CCOEFF_NORMED,
        )
        # Between equally good peaks, prefer the smaller parallax.
        x, y = (
            np.arange(count) + first
            for count, first in zip(correlations.shape[::-1], search_start - start, strict=True)
        )
        penalties = 0.05 * np.hypot(x / radius[0], y[:, None] / radius[1])
        row, column = np.unravel_index(np.argmax(correlations - penalties), correlations.shape)
        if correlations[row, column] >= _MIN_CORRELATION:
            found_indices.append(index)
            offsets.append((x[column], y[row]))
    parallax = np.repeat(np.reshape(offsets, (-1, 2)), len(_FLOW_POINTS), axis=0)
    motion = _build_motion(similarity, _sample_points(boxes[found_indices]), parallax, target.scale)
    return motion, np.array(found_indices, np.intp), len(indices)


def _compute_center_shift(similarity: np.ndarray, gray: np.ndarray) -> np.ndarray:
    center = np.array(gray.shape[::-1]) / 2
    return similarity[:, :2] @ center + similarity[:, 2] - center


def _sample_points(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, None, :2] + _FLOW_POINTS * (boxes[:, None, 2:] - boxes[:, None, :2])).reshape(-1, 2)


def _build_motion(similarity: np.ndarray, points: np.ndarray, parallax: np.ndarray, scale: float) -> Motion:
    """Convert from working pixels to frame pixels."""
    return Motion(similarity * (1, 1, 1 / scale), points / scale, parallax / scale)
