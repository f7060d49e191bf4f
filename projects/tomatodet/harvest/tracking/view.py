"""A downscaled grayscale frame, and the two ways to register one to another."""

from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np

WORKING_SIZE = 320  # pixels along the long side
_MIN_SIDE = 16
_CORNER_COUNT, _MIN_FLOW_INLIERS = 80, 8
# Features use a finer image, in which fewer descriptors straddle a depth edge.
_FEATURE_IMAGE_SIZE, _FEATURE_COUNT, _MIN_FEATURE_INLIERS = 640, 600, 14
_MAX_DISTANCE_RATIO = 0.8  # between a descriptor's best and second-best match
_MAX_SCALE_CHANGE = 2
_MIN_CONTRAST = 4  # the standard deviation of gray levels under which an image is only sensor noise


class Features(NamedTuple):
    points: np.ndarray  # (K, 2) working pixels
    descriptors: np.ndarray  # (K, 32) ORB


class View:
    """A frame at the working size.

    Args:
        frame: An (H, W, 3) BGR image.

    Attributes:
        scale: Working pixels per frame pixel.
    """

    def __init__(self, frame: np.ndarray) -> None:
        self.scale = WORKING_SIZE / max(frame.shape[:2])
        self._full_gray = cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)
        self.gray = _resize_image(self._full_gray, self.scale)

    @cached_property
    def is_blank(self) -> bool:
        """Whether the frame has no detail, as with a covered lens."""
        return cv2.meanStdDev(self.gray)[1].item() < _MIN_CONTRAST

    @cached_property
    def features(self) -> Features:
        scale = min(_FEATURE_IMAGE_SIZE / max(self._full_gray.shape), 1)
        gray = _resize_image(self._full_gray, scale)
        orb = cv2.ORB.create(_FEATURE_COUNT, nlevels=3, edgeThreshold=12, patchSize=23, fastThreshold=8)
        keypoints = orb.detect(gray, None)
        for keypoint in keypoints:
            keypoint.angle = 0  # the camera rolls little, and rotation invariance makes leaves look alike
        keypoints, descriptors = orb.compute(gray, keypoints)
        if not keypoints:
            return Features(np.empty((0, 2), np.float32), np.empty((0, 32), np.uint8))
        return Features(
            np.asarray(cv2.KeyPoint.convert(keypoints)) * np.float32(self.scale / scale), descriptors
        )


def _resize_image(image: np.ndarray, scale: float) -> np.ndarray:
    size = [max(round(side * scale), _MIN_SIDE) for side in image.shape[::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def register_by_flow(source: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Estimate a similarity from sparse optical flow, which is fast and precise for nearby views.

    Args:
        source, target: Gray images.

    Returns:
        The (2, 3) transform from `source` to `target`, or None if too few corners agree on one.
    """
    corners = cv2.goodFeaturesToTrack(source, _CORNER_COUNT, 0.01, 14)
    if corners is None or source.shape != target.shape:
        return None
    # Flow converges only over short distances, so it starts from the shift that phase correlation finds.
    shift, _ = cv2.phaseCorrelate(*(cv2.pyrDown(gray).astype(np.float32) for gray in (source, target)))
    starts, ends = track_points(source, target, corners[:, 0], corners[:, 0] + 2 * np.array(shift), 15, 3)
    return _fit_similarity(starts, ends, 1, _MIN_FLOW_INLIERS)


def register_by_features(source: Features, target: Features) -> np.ndarray | None:
    """Estimate a similarity from descriptor matches, which needs only that the two views overlap.

    Returns:
        The (2, 3) transform from `source` to `target`, or None if too few matches agree on one.
    """
    if min(len(source.points), len(target.points)) < _MIN_FEATURE_INLIERS:
        return None
    neighbors = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(source.descriptors, target.descriptors, 2)
    source_by_target = {
        best.trainIdx: best.queryIdx
        for best, second in neighbors
        if best.distance < _MAX_DISTANCE_RATIO * second.distance
    }
    starts, ends = source.points[list(source_by_target.values())], target.points[list(source_by_target)]
    return _fit_similarity(starts, ends, 3, _MIN_FEATURE_INLIERS)


def track_points(
    source: np.ndarray, target: np.ndarray, points: np.ndarray, guesses: np.ndarray, window: int, levels: int
) -> tuple[np.ndarray, np.ndarray]:
    """Track points with pyramidal Lucas-Kanade flow.

    Args:
        source, target: Gray images of one size.
        points: (N, 2) positions in `source`.
        guesses: (N, 2) initial positions in `target`.
        window: The window size in pixels.
        levels: The number of pyramid levels above the image.

    Returns:
        The (K, 2) starts and ends of the points that track back to their start, clear of the border.
    """
    if not len(points):
        return points, points
    starts = points.astype(np.float32)
    options: dict[str, Any] = {
        "winSize": (window, window),
        "maxLevel": levels,
        "flags": cv2.OPTFLOW_USE_INITIAL_FLOW,
    }
    ends, status, _ = cv2.calcOpticalFlowPyrLK(source, target, starts, guesses.astype(np.float32), **options)
    returns, return_status, _ = cv2.calcOpticalFlowPyrLK(
        target, source, ends, (ends + points - guesses).astype(np.float32), **options
    )
    max_position = np.array(target.shape[::-1]) - window / 2
    is_inside = ((np.minimum(starts, ends) > window / 2) & (np.maximum(starts, ends) < max_position)).all(1)
    is_consistent = np.logical_and(status, return_status).ravel() & (np.abs(returns - starts).max(1) < 0.5)
    return points[is_inside & is_consistent], ends[is_inside & is_consistent]


def _fit_similarity(
    starts: np.ndarray, ends: np.ndarray, max_error: float, min_inliers: int
) -> np.ndarray | None:
    if len(starts) < min_inliers:
        return None
    similarity, inlier_mask = cv2.estimateAffinePartial2D(starts, ends, ransacReprojThreshold=max_error)
    if similarity is None or inlier_mask.sum() < min_inliers:
        return None
    return similarity if 1 / _MAX_SCALE_CHANGE < np.hypot(*similarity[:, 0]) < _MAX_SCALE_CHANGE else None
