"""Precision, recall, F1 and COCO's average precision."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tomatodet.evaluation.class_mapping import ClassMapping, build_class_mapping
from tomatodet.evaluation.matching import (
    IOU_THRESHOLDS,
    UNMATCHED,
    Matches,
    match_detections,
    restrict_to_area_range,
)
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import AlignedOverlap, compute_aligned_iou
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError

# The headline metrics: keys of metrics.json and history.csv, with their column titles.
METRICS = {"precision": "P", "recall": "R", "f1": "F1", "map50": "mAP50", "map50_95": "mAP50-95"}
# COCO's object sizes, as box areas in square pixels.
AREA_RANGES = {"map_small": (0, 32**2), "map_medium": (32**2, 96**2), "map_large": (96**2, np.inf)}
EVALUATION_CONF = 0.001  # the score threshold at which to detect for mAP
DEFAULT_CONF = 0.25  # stands in for the best threshold where there is no true positive
RECALL_GRID = np.linspace(0, 1, 101)
CONF_GRID = np.linspace(0, 1, 1000)
_F1_SMOOTHING_WINDOW = 101  # points of CONF_GRID
_IOU_75_INDEX = 5


@dataclass(frozen=True)
class EvaluationResult:
    """Means over the annotated classes, from 0 to 1. P, R and F1 are at IoU 0.5 and at `best_conf`."""

    precision: float
    recall: float
    f1: float
    map50: float
    map50_95: float
    map75: float
    best_conf: float
    per_class: dict[str, dict[str, float]]  # the six metrics, and the annotation count as `labels`
    matches: Matches = field(repr=False)

    def get_maps(self) -> dict[str, float]:
        """Return `map50` and `map50_95` by name."""
        return {"map50": self.map50, "map50_95": self.map50_95}

    def get_size_maps(self) -> dict[str, float | None]:
        """Return mAP50-95 for each of `AREA_RANGES`, or None where it has no annotation."""
        size_maps: dict[str, float | None] = {}
        for key, area_range in AREA_RANGES.items():
            matches = restrict_to_area_range(self.matches, *area_range)
            size_maps[key] = float(np.nanmean(compute_ap(matches))) if len(matches.gt_instances) else None
        return size_maps

    def to_dict(self) -> dict[str, Any]:
        """Return the entries of metrics.json."""
        means = {name: getattr(self, name) for name in (*METRICS, "map75")}
        return {**means, **self.get_size_maps(), "best_conf": self.best_conf, "per_class": self.per_class}


def _compute_precision_envelope(tp_counts: np.ndarray, pred_counts: np.ndarray) -> np.ndarray:
    """Return the highest precision at or after each point, from cumulative counts along the last axis."""
    return np.maximum.accumulate((tp_counts / np.maximum(pred_counts, 1))[..., ::-1], -1)[..., ::-1]


def compute_weighted_ap(
    matches: Matches,
    pred_weights: np.ndarray,
    gt_counts: np.ndarray,
    threshold_count: int = len(IOU_THRESHOLDS),
) -> np.ndarray:
    """Compute COCO's 101-point AP for B weightings of the detections.

    Args:
        matches: The matched split.
        pred_weights: (B, predictions) how often each detection counts: a mask gives the AP of a subset, and
            resampled counts a bootstrap.
        gt_counts: (B, classes) the number of annotations under each weighting.
        threshold_count: How many of `IOU_THRESHOLDS` to compute.

    Returns:
        (B, classes, threshold_count) AP; NaN for a class without annotations.
    """
    ap = np.zeros((*gt_counts.shape, threshold_count))
    for class_id, class_gt_counts in enumerate(gt_counts.T):
        ranking = matches.rank_predictions(class_id)
        weights = pred_weights.take(ranking, 1)
        all_pred_counts = weights.cumsum(1, np.int32)
        for index in range(threshold_count):
            tp_ranks = np.flatnonzero(matches.gt_indices[index, ranking] != UNMATCHED)
            tp_counts = weights.take(tp_ranks, 1).cumsum(1, np.int32)
            ignored = matches.ignored[index, ranking]
            pred_counts = (weights * ~ignored).cumsum(1, np.int32) if ignored.any() else all_pred_counts
            recalls = tp_counts / np.maximum(class_gt_counts, 1)[:, None]
            grid_steps = np.diff(np.searchsorted(RECALL_GRID, recalls, "right"), prepend=0)
            precisions = _compute_precision_envelope(tp_counts, pred_counts.take(tp_ranks, 1))
            ap[:, class_id, index] = (grid_steps * precisions).sum(1) / len(RECALL_GRID)
    ap[gt_counts == 0] = np.nan
    return ap


def compute_ap(matches: Matches, threshold_count: int = len(IOU_THRESHOLDS)) -> np.ndarray:
    """Return the (classes, threshold_count) AP of `matches`; NaN for a class without annotations."""
    weights = np.ones((1, len(matches.pred_instances)), np.int8)
    return compute_weighted_ap(matches, weights, matches.count_annotations()[None], threshold_count)[0]


def _accumulate_ranking(matches: Matches, class_id: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return one class's descending scores, with the cumulative true positives and detections at IoU 0.5."""
    ranking = matches.rank_predictions(class_id)
    ranking = ranking[~matches.ignored[0, ranking]]
    tp_counts = np.cumsum(matches.gt_indices[0, ranking] != UNMATCHED)
    return matches.pred_instances.scores[ranking], tp_counts, np.arange(1, len(ranking) + 1)


def compute_pr_curve(matches: Matches, class_id: int) -> np.ndarray:
    """Return an annotated class's precision at each point of `RECALL_GRID`; the mean is its AP50."""
    _, tp_counts, pred_counts = _accumulate_ranking(matches, class_id)
    recalls = tp_counts / matches.count_annotations()[class_id]
    precisions = np.append(_compute_precision_envelope(tp_counts, pred_counts), 0)
    return precisions[np.searchsorted(recalls, RECALL_GRID)]


def compute_conf_curves(matches: Matches, class_id: int) -> np.ndarray:
    """Return an annotated class's (3, len(CONF_GRID)) precision, recall and F1 by score threshold."""
    scores, tp_counts, pred_counts = _accumulate_ranking(matches, class_id)
    if not tp_counts.any():
        return np.zeros((3, len(CONF_GRID)))
    precision = np.interp(-CONF_GRID, -scores, tp_counts / pred_counts, left=1)
    recall = np.interp(-CONF_GRID, -scores, tp_counts / matches.count_annotations()[class_id], left=0)
    return np.stack([precision, recall, 2 * precision * recall / np.maximum(precision + recall, 1e-16)])


def _find_f1_peak(f1: np.ndarray) -> int:
    """Return the index of the maximum of smoothed F1, or the center of a plateau."""
    window = np.ones(_F1_SMOOTHING_WINDOW) / _F1_SMOOTHING_WINDOW
    smoothed = np.convolve(np.pad(f1, _F1_SMOOTHING_WINDOW // 2, "edge"), window, "valid")
    maxima = np.flatnonzero(smoothed >= smoothed.max() - 1e-12)
    return int(maxima[len(maxima) // 2])


def summarize_matches(matches: Matches) -> EvaluationResult:
    """Compute the metrics of `matches`, which must have at least one annotation."""
    classes, gt_counts = matches.mapping.classes, matches.count_annotations()
    annotated_ids = np.flatnonzero(gt_counts)
    if not len(annotated_ids):
        raise TomatodetError(
            f"the {matches.image_count} images to score have no annotations of {', '.join(classes)}"
        )
    ap = compute_ap(matches)[annotated_ids]
    curves = np.stack([compute_conf_curves(matches, class_id) for class_id in annotated_ids])
    peak_index = _find_f1_peak(curves[:, 2].mean(0))
    keys = (*METRICS, "map75")
    table = np.column_stack([curves[..., peak_index], ap[:, 0], ap.mean(1), ap[:, _IOU_75_INDEX]])
    return EvaluationResult(
        **dict(zip(keys, table.mean(0).tolist(), strict=True)),
        best_conf=float(CONF_GRID[peak_index]) if curves.any() else DEFAULT_CONF,
        per_class={
            classes[class_id]: dict(zip(keys, values, strict=True), labels=int(gt_counts[class_id]))
            for class_id, values in zip(annotated_ids, table.tolist(), strict=True)
        },
        matches=matches,
    )


def compute_metrics(
    samples: Sequence[Sample],
    data_classes: Sequence[str],
    detections: Sequence[Detections],
    mapping: ClassMapping | None = None,
    overlap: AlignedOverlap = compute_aligned_iou,
) -> EvaluationResult:
    """Score detections against annotations.

    Args:
        samples: The annotated images.
        data_classes: The names that the samples' labels index.
        detections: One result for each sample, all with the same `classes`. Rboxes are matched to the
            annotations' minimum-area rectangles.
        mapping: The scored classes; by default, classes match by name.
        overlap: `aligned_iou`, which is polygon IoU for rboxes, or `aligned_prob_iou`.
    """
    if not samples:
        raise TomatodetError("there are no images to score")
    mapping = mapping or build_class_mapping(detections[0].classes, data_classes)
    return summarize_matches(match_detections(samples, detections, mapping, overlap))
