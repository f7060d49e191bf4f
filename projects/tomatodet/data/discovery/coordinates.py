"""Converting annotations from their file's coordinates to pixels of the EXIF-transposed image."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from tomatodet.data.discovery.classes import BACKGROUND_LABEL, IGNORE_LABEL
from tomatodet.data.formats.raw_annotation import RawAnnotation
from tomatodet.data.image_io import ImageHeader
from tomatodet.data.validation.issues import ValidationIssue
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError

MAX_COORDINATE = 1e7
_SIZE_TOLERANCE = 0.02


def _fits_inside(annotation: RawAnnotation, width: float, height: float) -> bool:
    return bool((annotation.boxes.reshape(-1, 2) <= np.multiply((width, height), 1 + _SIZE_TOLERANCE)).all())


def _has_aspect_ratio(size: tuple[float, float], width: int, height: int) -> bool:
    return abs(size[0] * height / (size[1] * width) - 1) < _SIZE_TOLERANCE


def ignores_exif(annotation: RawAnnotation, header: ImageHeader) -> bool | None:
    """Return whether the labelling tool ignored a 90-degree EXIF rotation, or None if that is unknown."""
    size = annotation.image_size
    if not header.transpose or not min(size) > 0 or _has_aspect_ratio((1, 1), header.width, header.height):
        return None
    if not _has_aspect_ratio(size, header.height, header.width):
        return False
    # Some tools display the transposed image and still record its stored size.
    return _fits_inside(annotation, *size) or not _fits_inside(annotation, *size[::-1])


def _compute_scale(
    image: Path, annotation: RawAnnotation, width: int, height: int, issues: list[ValidationIssue]
) -> tuple[float, float]:
    """Return the x and y factors from the file's coordinates to an image of `width` and `height`."""
    if annotation.is_normalized:
        return width, height
    size = annotation.image_size
    if size == (width, height) or not min(size) > 0 or not len(annotation.labels):
        return 1, 1
    mismatch = f"{annotation.source} gives {image.name} as {size[0]:g} x {size[1]:g}, not {width} x {height}"
    if _fits_inside(annotation, width, height) and not _fits_inside(annotation, *size):
        message = f"{mismatch}: only the image's size fits the annotations"
        issues.append(ValidationIssue("wrong sizes in annotation files", image, message))
        return 1, 1
    if _has_aspect_ratio(size, width, height):
        message = f"{mismatch}: the annotations are scaled to fit"
        issues.append(ValidationIssue("images resized after labelling", image, message))
        return width / size[0], height / size[1]
    raise TomatodetError(
        f"{mismatch}, so the image may be cropped, stretched or rotated: restore it, or correct the size"
    )


def _apply_orientation(points: np.ndarray, header: ImageHeader) -> np.ndarray:
    points = points[:, ::-1] if header.transpose else points
    return np.where((header.flip_x, header.flip_y), (header.width, header.height) - points, points)


def _is_horizontal_box(polygon: np.ndarray) -> bool:
    if len(polygon) != 4:
        return False
    (x1, y1), (x2, y2), (x3, y3), (x4, y4) = polygon.tolist()
    return (x1, x3, y2, y4) == (x2, x4, y3, y1) or (y1, y3, x2, x4) == (y2, y4, x3, x1)


def _transform_polygons(
    polygons: list[np.ndarray | None], transform: Callable[[np.ndarray], np.ndarray]
) -> list[np.ndarray | None] | None:
    """Transform all points in one call. A polygon that is only its own box becomes None."""
    kept = {i: p for i, p in enumerate(polygons) if p is not None and not _is_horizontal_box(p)}
    if not kept:
        return None
    points, start = transform(np.concatenate(list(kept.values()))), 0
    result: list[np.ndarray | None] = [None] * len(polygons)
    for index, polygon in kept.items():
        result[index] = points[start : start + len(polygon)]
        start += len(polygon)
    return result


def _expand_ignore_regions(sample: Sample, class_count: int) -> Sample:
    """Repeat each region without a class for every class, since an ignore region applies to one class."""
    is_ignored = sample.labels == IGNORE_LABEL
    indices = np.repeat(np.arange(len(is_ignored)), np.where(is_ignored, class_count, 1))
    sample = sample.select_annotations(indices)
    sample.labels[is_ignored[indices]] = np.tile(np.arange(class_count), is_ignored.sum())
    return replace(sample, crowd=sample.crowd | is_ignored[indices])


def build_sample(
    image: Path,
    header: ImageHeader,
    annotation: RawAnnotation,
    labels: np.ndarray,
    class_count: int,
    uses_stored_pixels: bool,
    issues: list[ValidationIssue],
) -> Sample:
    """Convert one image's annotation to a `Sample`, without the shapes that are not areas.

    Args:
        image: The image's path.
        header: Its size and orientation.
        annotation: Its N shapes.
        labels: (N,) the dataset's class indices, `IGNORE_LABEL` or `BACKGROUND_LABEL`.
        class_count: The number of the dataset's classes.
        uses_stored_pixels: The shapes were drawn without the EXIF orientation applied.
        issues: Receives the warnings.

    Raises:
        TomatodetError: If the coordinates cannot belong to this image.
    """
    width, height = (header.height, header.width) if uses_stored_pixels and header.transpose else header[:2]
    scale = np.array(_compute_scale(image, annotation, width, height, issues))

    def transform(points: np.ndarray) -> np.ndarray:
        points = points * scale
        if not np.abs(points).max(initial=0) < MAX_COORDINATE:
            raise TomatodetError(
                f"{annotation.source}: a coordinate for {image.name} is not a number, or is huge"
            )
        return (_apply_orientation(points, header) if uses_stored_pixels else points).astype(np.float32)

    boxes = transform(annotation.boxes.reshape(-1, 2)).reshape(-1, 4)
    crowd = np.zeros(len(boxes), bool) if annotation.crowd is None else annotation.crowd
    polygons = _transform_polygons(annotation.polygons, transform) if annotation.polygons else None
    sample = Sample(image, header.width, header.height, labels, boxes, crowd, polygons, annotation.difficult)
    skipped = annotation.skipped
    if not (boxes[:, 2:] > boxes[:, :2]).all() or labels.min(initial=0) < 0:
        sample.boxes = np.sort(boxes.reshape(-1, 2, 2), 1).reshape(-1, 4)  # corners come in drag order
        has_area = (sample.boxes[:, 2:] > sample.boxes[:, :2]).all(1)
        is_background = labels == BACKGROUND_LABEL
        counts = {"box without area": int(np.sum(~has_area)), "_background_ shape": int(is_background.sum())}
        skipped = Counter(counts) + (skipped or Counter())
        sample = sample.select_annotations(np.flatnonzero(has_area & ~is_background))
        sample = _expand_ignore_regions(sample, class_count)
    if skipped:
        summary = ", ".join(f"{count} {kind}" for kind, count in skipped.items())
        message = f"{annotation.source} has for {image.name}: {summary}"
        issues.append(ValidationIssue("shapes that are left out", image, message, count=skipped.total()))
    return sample
