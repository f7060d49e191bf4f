"""Accuracy on transformed images: mAP under corruptions, and fruit recall by distance and under LEDs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from tomatodet.data.image_io import read_image
from tomatodet.evaluation.class_mapping import EXCLUDED, ClassMapping
from tomatodet.evaluation.corruptions import CORRUPTIONS, SEVERITIES, apply_linear_gains, corrupt_image
from tomatodet.evaluation.fruit_metrics import compute_fruit_metrics
from tomatodet.evaluation.metrics import compute_metrics
from tomatodet.structures.detections import Detections
from tomatodet.structures.sample import Sample
from tomatodet.utils.parallel import parallel_map
from tomatodet.utils.progress import track_progress

Detect = Callable[[np.ndarray], Detections]
AnnotatedImage = tuple[np.ndarray, Sample]
# Takes a BGR image, its sample and the dataset's fruit class ids. Returns None to skip the image.
Transform = Callable[[np.ndarray, Sample, Sequence[int]], AnnotatedImage | None]

MAGENTA_LED_GAINS = (1.3, 0.25, 1.3)  # linear, BGR
_PADDING_COLOR = (114, 114, 114)
_BORDER_MARGIN = 2  # pixels; a box nearer to the image's border is taken as truncated


def _transform_annotations(sample: Sample, indices: np.ndarray, scale: float, offset: np.ndarray) -> Sample:
    """Return the annotations at `indices`, multiplied by `scale` and then shifted by the (x, y) `offset`."""
    polygons = sample.get_polygons()
    return Sample(
        sample.path,
        sample.width,
        sample.height,
        sample.labels[indices],
        (sample.boxes[indices] * scale + np.tile(offset, 2)).astype(np.float32),
        sample.crowd[indices],
        [(polygons[index] * scale + offset).astype(np.float32) for index in indices],
    )


def keep_original(image: np.ndarray, sample: Sample, fruit_ids: Sequence[int]) -> AnnotatedImage:
    """The identity `Transform`."""
    return image, sample


def simulate_magenta_leds(image: np.ndarray, sample: Sample, fruit_ids: Sequence[int]) -> AnnotatedImage:
    """The `Transform` that applies `MAGENTA_LED_GAINS`."""
    return apply_linear_gains(image, MAGENTA_LED_GAINS), sample


def simulate_distance(
    image: np.ndarray, sample: Sample, fruit_ids: Sequence[int], scale: float
) -> AnnotatedImage:
    """The `Transform` that downscales the image by `scale`, centered on a gray canvas of its former size."""
    content = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    top, left = (np.subtract(image.shape[:2], content.shape[:2]) // 2).tolist()
    canvas = np.full_like(image, _PADDING_COLOR)
    canvas[top : top + content.shape[0], left : left + content.shape[1]] = content
    return canvas, _transform_annotations(sample, np.arange(len(sample.labels)), scale, np.array([left, top]))


def simulate_close_up(
    image: np.ndarray, sample: Sample, fruit_ids: Sequence[int], span: float
) -> AnnotatedImage | None:
    """The `Transform` that centers the largest untruncated fruit, and keeps only its annotation.

    The frame is a square of the image's long side, and the fruit's long side is `span` of it.
    """
    image_size = np.array([sample.width, sample.height])
    top_left, bottom_right = sample.boxes[:, :2], sample.boxes[:, 2:]
    is_untruncated = ((top_left >= _BORDER_MARGIN) & (bottom_right <= image_size - _BORDER_MARGIN)).all(1)
    areas = (bottom_right - top_left).prod(1) * (
        is_untruncated & ~sample.crowd & np.isin(sample.labels, fruit_ids)
    )
    if not areas.any():
        return None
    index = int(areas.argmax())
    frame_size = int(image_size.max())
    scale = float(span * frame_size / (bottom_right[index] - top_left[index]).max())
    offset = (frame_size - scale * (top_left[index] + bottom_right[index])) / 2
    # warpAffine addresses pixel centers, and boxes address pixel corners.
    matrix = np.column_stack([np.eye(2) * scale, offset + (scale - 1) / 2])
    close_up = cv2.warpAffine(
        image, matrix, (frame_size, frame_size), flags=cv2.INTER_CUBIC, borderValue=_PADDING_COLOR
    )
    annotated = _transform_annotations(sample, np.array([index]), scale, offset)
    return close_up, replace(annotated, width=frame_size, height=frame_size)


# By key in metrics.json: the description, and the transform.
RECALL_CONDITIONS: dict[str, tuple[str, Transform]] = {
    "original": ("unchanged", keep_original),
    "magenta_leds": ("under magenta LEDs", simulate_magenta_leds),
    "third_size": ("at a third of the size", partial(simulate_distance, scale=1 / 3)),
    "close_up_30": ("one fruit spans 30% of the frame", partial(simulate_close_up, span=0.3)),
    "close_up_55": ("one fruit spans 55% of the frame", partial(simulate_close_up, span=0.55)),
    "close_up_80": ("one fruit spans 80% of the frame", partial(simulate_close_up, span=0.8)),
}


def get_fruit_ids(mapping: ClassMapping) -> list[int]:
    """Return the indices of the dataset's classes that are scored as fruit."""
    targets = mapping.merge_fruit_classes().from_data
    return [class_id for class_id, target in enumerate(targets) if target != EXCLUDED]


def measure_recalls(
    detect: Detect,
    samples: Sequence[Sample],
    mapping: ClassMapping,
    conditions: Iterable[str] = tuple(RECALL_CONDITIONS),
) -> dict[str, float | None]:
    """Measure class-agnostic fruit recall at IoU 0.5 under each condition.

    Args:
        detect: Returns the detections of a BGR image; a default `Detector` gives what `predict` returns.
        samples: The annotated images. Each costs one call of `detect` for each condition.
        mapping: Says which classes are fruit.
        conditions: Keys of `RECALL_CONDITIONS`.

    Returns:
        The recall by condition, or None where no image has a suitable fruit.
    """
    transforms = {condition: RECALL_CONDITIONS[condition][1] for condition in conditions}
    fruit_ids = get_fruit_ids(mapping)

    def detect_transformed(sample: Sample) -> list[tuple[str, Sample, Detections]]:
        image = read_image(sample.path)
        return [
            (condition, transformed[1], detect(transformed[0]))
            for condition, transform in transforms.items()
            if (transformed := transform(image, sample, fruit_ids))
        ]

    positives = [sample for sample in samples if np.isin(sample.labels, fruit_ids).any()]
    results: dict[str, tuple[list[Sample], list[Detections]]] = {name: ([], []) for name in transforms}
    for image_results in track_progress(
        parallel_map(detect_transformed, positives), "Recall", len(positives)
    ):
        for condition, sample, detections in image_results:
            results[condition][0].append(sample)
            results[condition][1].append(detections)
    return {
        condition: compute_fruit_metrics(*result, mapping)["recall"] if result[0] else None
        for condition, result in results.items()
    }


def measure_corrupted_maps(
    detect: Detect, samples: Sequence[Sample], mapping: ClassMapping
) -> dict[str, list[dict[str, float]]]:
    """Measure mAP50 and mAP50-95 under each of `CORRUPTIONS`, at each of `SEVERITIES`.

    Args:
        detect: Returns the multi-label detections of a BGR image, down to `EVALUATION_CONF`.
        samples: The annotated images.
        mapping: The scored classes.
    """

    def measure_maps(corruption: str, severity: int) -> dict[str, float]:
        # Seeded by file name, so that an image's corruption does not depend on the other images.
        results = parallel_map(
            lambda sample: detect(
                corrupt_image(read_image(sample.path), corruption, severity, sample.path.name)
            ),
            samples,
        )
        detections = list(track_progress(results, f"{corruption} {severity}", len(samples)))
        return compute_metrics(samples, mapping.data_classes, detections, mapping).get_maps()

    return {name: [measure_maps(name, severity) for severity in SEVERITIES] for name in CORRUPTIONS}
