"""Visualizations of annotations, detections and errors for the report pages."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np

from tomatodet.data.image_io import read_image
from tomatodet.evaluation.class_mapping import ClassMapping
from tomatodet.evaluation.corruptions import CORRUPTIONS, corrupt_image
from tomatodet.evaluation.error_analysis import MatchResult
from tomatodet.evaluation.matching import UNMATCHED, Instances
from tomatodet.evaluation.robustness import RECALL_CONDITIONS, get_fruit_ids
from tomatodet.structures.bbox import boxes_to_corners, rboxes_to_corners
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import to_horizontal_boxes
from tomatodet.structures.sample import Sample
from tomatodet.visualization.drawing import draw_detections
from tomatodet.visualization.html import CaptionedImage, embed_image
from tomatodet.visualization.panels import arrange_panels, resize_to_panel

_MAX_ERRORS_PER_TYPE = 12
_CROP_SIZE = 240
_EXAMPLE_SIZE = 320
_EXAMPLE_SEVERITY = 2
_PANEL_SIZE = 600
_GT_COLOR, _PRED_COLOR, _PADDING_COLOR = (255, 255, 255), (255, 80, 255), (60, 60, 60)


def _render_crop(sample: Sample, image_index: int, bbox: np.ndarray, errors: MatchResult) -> np.ndarray:
    """Return a square crop around `bbox`, drawn thick among the image's annotations and detections."""
    top_left, bottom_right = to_horizontal_boxes(bbox[None]).reshape(2, 2)
    window_size = max(1.8 * (bottom_right - top_left).max(), 48)
    origin, zoom = (top_left + bottom_right - window_size) / 2, _CROP_SIZE / window_size
    image = read_image(sample.path, min_side=round(max(sample.width, sample.height) * zoom))
    matrix = np.column_stack([np.eye(2) * zoom * sample.width / image.shape[1], -origin * zoom])
    crop = cv2.warpAffine(image, matrix, (_CROP_SIZE, _CROP_SIZE), borderValue=_PADDING_COLOR)
    to_corners = rboxes_to_corners if len(bbox) == 5 else boxes_to_corners
    for instances, color in ((errors.gt_instances, _GT_COLOR), (errors.pred_instances, _PRED_COLOR)):
        bboxes = instances.bboxes[instances.image_indices == image_index]
        polygons = ((to_corners(bboxes) - origin) * zoom).round().astype(np.int32)
        for other_bbox, polygon in zip(bboxes, polygons, strict=True):
            thickness = 3 if (other_bbox == bbox).all() else 1
            cv2.polylines(crop, [polygon], True, color, thickness, cv2.LINE_AA)
    return crop


def render_worst_errors(
    errors: MatchResult, samples: Sequence[Sample]
) -> dict[str, tuple[int, list[CaptionedImage]]]:
    """Return, for each type of error, its count and crops of the worst cases."""

    def render_error(instances: Instances, index: int) -> CaptionedImage:
        caption = errors.classes[instances.class_ids[index]]
        if instances is errors.pred_instances:
            caption += f" {instances.scores[index]:.2f}"
            if (gt_index := errors.gt_indices[index]) != UNMATCHED:
                caption += f", annotated {errors.classes[errors.gt_instances.class_ids[gt_index]]}"
        image_index = instances.image_indices[index]
        crop = _render_crop(samples[image_index], image_index, instances.bboxes[index], errors)
        return embed_image(crop), f"{caption} ({samples[image_index].path.name})"

    error_types = {
        "False negatives": (errors.gt_instances, errors.get_false_negatives()),
        "False positives": (errors.pred_instances, errors.get_false_positives()),
        "Wrong stages": (errors.pred_instances, errors.get_misclassified()),
    }
    return {
        title: (len(indices), [render_error(instances, index) for index in indices[:_MAX_ERRORS_PER_TYPE]])
        for title, (instances, indices) in error_types.items()
    }


def render_corruption_examples(samples: Sequence[Sample], mapping: ClassMapping) -> list[CaptionedImage]:
    """Return the first annotated image under each recall condition and each corruption."""
    sample = next(sample for sample in samples if len(sample.labels))
    image = read_image(sample.path)
    examples = [
        (transformed[0], description)
        for description, transform in RECALL_CONDITIONS.values()
        if (transformed := transform(image, sample, get_fruit_ids(mapping)))
    ]
    examples += [
        (
            corrupt_image(image, name, _EXAMPLE_SEVERITY, sample.path.name),
            f"{name}, severity {_EXAMPLE_SEVERITY}",
        )
        for name in CORRUPTIONS
    ]
    return [(embed_image(example, _EXAMPLE_SIZE), caption) for example, caption in examples]


def _select_image(
    instances: Instances, image_index: int, sample: Sample, classes: tuple[str, ...]
) -> Detections:
    selected = instances[instances.image_indices == image_index]
    boxes = to_horizontal_boxes(selected.bboxes)
    rboxes = selected.bboxes if selected.bboxes.shape[1] == 5 else None
    return Detections(
        classes, sample.width, sample.height, selected.class_ids, selected.scores, boxes, rboxes
    )


def _count_errors_by_image(errors: MatchResult, image_count: int) -> np.ndarray:
    pred_indices = np.concatenate([errors.get_false_positives(), errors.get_misclassified()])
    image_indices = np.concatenate(
        [
            errors.gt_instances.image_indices[errors.get_false_negatives()],
            errors.pred_instances.image_indices[pred_indices],
        ]
    )
    return np.bincount(image_indices, minlength=image_count)


def render_side_by_side(
    errors_by_model: Mapping[str, MatchResult],
    samples: Sequence[Sample],
    directory: Path,
    image_count: int = 4,
) -> list[CaptionedImage]:
    """Draw the annotations and each model on the images where the models' error counts differ most.

    Args:
        errors_by_model: Each model's matches, by name.
        samples: The scored images.
        directory: Receives `side_by_side_N.jpg`.
        image_count: The number of images.
    """
    error_counts = [_count_errors_by_image(errors, len(samples)) for errors in errors_by_model.values()]
    image_indices = np.argsort(-np.ptp(error_counts, axis=0), kind="stable")[:image_count]
    baseline = next(iter(errors_by_model.values()))
    grids = []
    for rank, image_index in enumerate(image_indices, 1):
        sample = samples[image_index]
        image = resize_to_panel(read_image(sample.path, _PANEL_SIZE), _PANEL_SIZE)
        annotations = _select_image(baseline.gt_instances, image_index, sample, baseline.classes)
        panels = [("annotations", draw_detections(image, annotations, annotations.names))]
        for name, errors in errors_by_model.items():
            detections = _select_image(errors.pred_instances, image_index, sample, errors.classes)
            panels.append((name, draw_detections(image, detections)))
        grid = arrange_panels(panels, column_count=len(panels) if len(panels) <= 4 else 3)
        source = embed_image(grid, max(grid.shape), directory / f"side_by_side_{rank}.jpg")
        grids.append((source, sample.path.name))
    return grids
