"""AFBF-YOLO's five offline augmentations of each training image: flip, blur, noise, rotation and scaling."""

from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np
import shapely

from tomatodet.data.formats.geometry import compute_convex_hull, ellipse_to_polygon, polygon_to_box
from tomatodet.structures.bbox import boxes_to_corners, points_to_boxes, polygons_to_rboxes, rboxes_to_corners
from tomatodet.structures.sample import Sample

# The paper gives no magnitudes.
BLUR_SIGMA_RANGE = (0.8, 1.6)  # pixels, for a long side of 640
NOISE_SIGMA_RANGE = (5, 15)  # intensity levels
DEGREE_RANGE = (5, 20)
SCALE_RANGE = (1.1, 1.4)  # or the reciprocal
MIN_VISIBLE_FRACTION = 0.2
BORDER_COLOR = (114, 114, 114)


def _clip_polygon(points: np.ndarray, width: int, height: int) -> np.ndarray | None:
    """Return the part of a polygon inside the image, or None if that is too small a fraction."""
    if points.min() >= 0 and (points <= (width, height)).all():
        return points
    full = shapely.convex_hull(shapely.multipoints(points))
    visible = shapely.clip_by_rect(full, 0, 0, width, height)
    if visible.area > MIN_VISIBLE_FRACTION * full.area:
        return compute_convex_hull(shapely.get_coordinates(visible))
    return None


def _warp_annotations(sample: Sample, matrix: np.ndarray) -> Sample:
    """Apply a (2, 3) affine `matrix` that keeps the image size."""
    indices, boxes, polygons = [], [], []
    for index, (box, polygon) in enumerate(zip(sample.boxes, sample.get_polygons(), strict=True)):
        has_polygon = sample.polygons is not None and sample.polygons[index] is not None
        if not has_polygon and matrix[0, 1]:
            # Fruit are round: the rotated corners of a box would give too large a box.
            polygon = ellipse_to_polygon(*(box[:2] + box[2:]) / 2, *(box[2:] - box[:2]) / 2)
        points = _clip_polygon(polygon @ matrix[:, :2].T + matrix[:, 2], sample.width, sample.height)
        if points is None:
            continue
        if has_polygon and len(polygon) == 4 != len(points):
            points = rboxes_to_corners(polygons_to_rboxes([points]))[0]  # an oriented box stays one
        indices.append(index)
        boxes.append(polygon_to_box(points))
        polygons.append(points.astype(np.float32) if has_polygon else None)
    return replace(
        sample.select_annotations(np.array(indices, np.int64)),
        boxes=np.array(boxes, np.float32).reshape(-1, 4),
        polygons=polygons if sample.polygons else None,
    )


def _flip_annotations(sample: Sample) -> Sample:
    def flip_points(points: np.ndarray) -> np.ndarray:
        return (points * (-1, 1) + (sample.width, 0)).astype(np.float32)

    boxes = points_to_boxes(flip_points(boxes_to_corners(sample.boxes)))
    polygons = [None if polygon is None else flip_points(polygon)[::-1] for polygon in sample.polygons or ()]
    return replace(sample, boxes=boxes, polygons=polygons or None)


def _warp_image(image: np.ndarray, sample: Sample, degrees: float, scale: float) -> tuple[np.ndarray, Sample]:
    width, height = sample.width, sample.height
    # Annotations measure from a pixel's corner, and OpenCV from its center.
    annotation_matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, scale)
    pixel_matrix = cv2.getRotationMatrix2D((width / 2 - 0.5, height / 2 - 0.5), degrees, scale)
    warped = cv2.warpAffine(image, pixel_matrix, (width, height), borderValue=BORDER_COLOR)
    return warped, _warp_annotations(sample, annotation_matrix)


def generate_augmentations(
    image: np.ndarray, sample: Sample, rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray, Sample]]:
    """Yield the name, (H, W, 3) image and annotations of each augmentation of `image` and its `sample`."""
    yield "flip", cv2.flip(image, 1), _flip_annotations(sample)
    blur_sigma = rng.uniform(*BLUR_SIGMA_RANGE) * max(image.shape) / 640
    yield "blur", cv2.GaussianBlur(image, (0, 0), blur_sigma), sample
    noise = rng.standard_normal(image.shape, np.float32) * rng.uniform(*NOISE_SIGMA_RANGE)
    yield "noise", cv2.add(image, noise, dtype=cv2.CV_8U), sample
    yield "rotation", *_warp_image(image, sample, rng.uniform(*DEGREE_RANGE) * rng.choice((-1, 1)), 1)
    yield "scaling", *_warp_image(image, sample, 0, rng.uniform(*SCALE_RANGE) ** rng.choice((-1, 1)))
