"""Class-agnostic metrics of what `predict` returns: is each fruit detected, and nothing else?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tomatodet.evaluation.class_mapping import ClassMapping
from tomatodet.evaluation.matching import UNMATCHED, match_detections
from tomatodet.evaluation.metrics import compute_ap
from tomatodet.structures.detections import Detections
from tomatodet.structures.nms import keep_best_stage
from tomatodet.structures.sample import Sample


def _divide(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def keep_one_stage_per_fruit(detections: Sequence[Detections], mapping: ClassMapping) -> list[Detections]:
    """Reduce each image's multi-label detections to what `predict` returns, under the roles of `mapping`."""
    if mapping.role_overrides:
        roles = mapping.get_model_roles()
        detections = [replace(result, roles=roles) for result in detections]
    return list(map(keep_best_stage, detections))


def compute_fruit_metrics(
    samples: Sequence[Sample], detections: Sequence[Detections], mapping: ClassMapping
) -> dict[str, Any]:
    """Score all fruit classes as one, at IoU 0.5.

    Args:
        samples: The annotated images.
        detections: One result for each sample, with one stage per fruit.
        mapping: Says which classes are fruit.

    Returns:
        `ap50`, `precision` and `recall`, None where undefined, and the annotation count as `labels`.
    """
    matches = match_detections(samples, detections, mapping.merge_fruit_classes())
    counted = ~matches.ignored[0]
    tp_count = np.count_nonzero(counted & (matches.gt_indices[0] != UNMATCHED))
    gt_count = len(matches.gt_instances)
    return {
        "ap50": float(compute_ap(matches, 1)[0, 0]) if gt_count else None,
        "precision": _divide(tp_count, counted.sum()),
        "recall": _divide(tp_count, gt_count),
        "labels": gt_count,
    }


def compute_negative_metrics(samples: Sequence[Sample], detections: Sequence[Detections]) -> dict[str, Any]:
    """Count the images without any annotation that have a detection of any class.

    Args:
        samples: The images; those with annotations are skipped.
        detections: One result for each sample.

    Returns:
        The number of negative `images`, the number `with_detections`, and their `fraction`, which is None
        without negative images.
    """
    has_detection = [
        len(result) > 0 for sample, result in zip(samples, detections, strict=True) if not len(sample.labels)
    ]
    return {
        "images": len(has_detection),
        "with_detections": sum(has_detection),
        "fraction": _divide(sum(has_detection), len(has_detection)),
    }
