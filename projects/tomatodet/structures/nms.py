"""Greedy non-maximum suppression (NMS) by exact IoU, and the selection of detections from anchors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from tomatodet.structures.class_names import CLUSTER, FRUIT, get_class_roles
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import compute_aligned_iou, find_overlapping_pairs, to_horizontal_boxes

HORIZONTAL_NMS_IOU = 0.7
# Two squares on one round fruit, 45 degrees apart, have an IoU of only 0.71.
ORIENTED_NMS_IOU = 0.5
# A fruit gives about ten candidates, so only evaluation's very low threshold approaches this.
MAX_CANDIDATES = 30_000

_BLOCK_SIZE = 256
# OpenCV compares each box with every kept box, which is faster than a sweep up to about this count.
_MAX_OPENCV_BOXES = 1200

# The signature of `nms`.
NmsFunction = Callable[[np.ndarray, np.ndarray, np.ndarray, float | None], np.ndarray]


class Selection(NamedTuple):
    """K detections, in descending order of score."""

    anchor_indices: np.ndarray  # (K,)
    labels: np.ndarray  # (K,)
    scores: np.ndarray  # (K,)
    class_probs: np.ndarray  # (K, C): the anchor's scores, normalized within the label's group


def get_nms_iou(oriented: bool) -> float:
    """Return the default IoU threshold of NMS."""
    return ORIENTED_NMS_IOU if oriented else HORIZONTAL_NMS_IOU


def get_suppression_groups(classes: Sequence[str], roles: Sequence[str] | None = None) -> np.ndarray:
    """Return each class's (C,) NMS group: 0 for fruit, 1 for clusters, and a unique id for any other class.

    `roles` defaults to the roles that the names imply.
    """
    shared_groups = {FRUIT: 0, CLUSTER: 1}
    roles = roles or get_class_roles(classes)
    return np.array([shared_groups.get(role, 2 + index) for index, role in enumerate(roles)], np.int64)


def nms(boxes: np.ndarray, scores: np.ndarray, groups: np.ndarray, iou: float | None = None) -> np.ndarray:
    """Return the indices of the boxes to keep, in descending order of score.

    Args:
        boxes: (N, 4) horizontal or (N, 5) oriented boxes.
        scores: (N,).
        groups: (N,) integers. A box suppresses only boxes of its own group.
        iou: The IoU above which a box is suppressed; by default `get_nms_iou`'s.
    """
    order = np.argsort(-scores, kind="stable")
    if len(order) < 2:
        return order
    sorted_boxes = boxes[order].astype(np.float64)
    oriented = sorted_boxes.shape[1] == 5
    # An x offset per group keeps boxes of different groups from overlapping.
    offsets = groups[order] * (4 * np.abs(sorted_boxes).max() + 1)
    sorted_boxes[:, [0] if oriented else [0, 2]] += offsets[:, None]
    if iou is None:
        iou = get_nms_iou(oriented)
    if oriented or len(order) > _MAX_OPENCV_BOXES:
        return order[_suppress_by_sweep(sorted_boxes, iou)]
    sorted_boxes[:, 2:] -= sorted_boxes[:, :2]
    ranks = np.arange(len(order), 0, -1, dtype=np.float32)
    return order[cv2.dnn.NMSBoxes(sorted_boxes, ranks, 0, iou)]  # type: ignore[arg-type]


def select_detections(
    boxes: np.ndarray,
    scores: np.ndarray,
    groups: np.ndarray,
    conf: float,
    *,
    all_classes: bool = False,
    iou: float | None = None,
    max_candidates: int = MAX_CANDIDATES,
    nms_function: NmsFunction = nms,
) -> Selection:
    """Apply the score threshold and NMS to a network's anchors.

    An anchor gives one candidate per group, with the group's best class as its label and the group's total
    as its score. A fruit between two stages splits its score, and so passes only by the total.

    Args:
        boxes: (A, 4) horizontal or (A, 5) oriented boxes.
        scores: (A, C) class scores.
        groups: (C,) from `get_suppression_groups`.
        conf: The score that a candidate must exceed.
        all_classes: Give one candidate per class, with that class's score, and run class-wise NMS, as mAP
            requires.
        iou: The IoU threshold of NMS; by default `get_nms_iou`'s.
        max_candidates: How many of the best candidates enter NMS.
        nms_function: A replacement for `nms`, such as a GPU's.
    """
    same_group = groups[:, None] == groups
    totals = scores @ same_group
    if all_classes:
        anchors, labels = np.nonzero(scores > conf)
    else:
        is_first_of_group = same_group.argmax(0) == np.arange(len(groups))
        anchors, first_labels = np.nonzero((totals > conf) & is_first_of_group)
        labels = (scores[anchors] * same_group[first_labels]).argmax(1)
    # NMS prefers the anchor that is surest of its label: the largest total often has an ambiguous stage.
    label_scores = scores[anchors, labels]
    if len(anchors) > max_candidates:
        best = np.sort(np.argpartition(-label_scores, max_candidates)[:max_candidates])
        anchors, labels, label_scores = anchors[best], labels[best], label_scores[best]
    kept = nms_function(boxes[anchors], label_scores, labels if all_classes else groups[labels], iou)
    if not all_classes:
        kept = kept[np.argsort(-totals[anchors[kept], labels[kept]], kind="stable")]

    anchors, labels = anchors[kept], labels[kept]
    kept_totals = totals[anchors, labels]
    class_probs = scores[anchors] * same_group[labels] / kept_totals[:, None]
    return Selection(
        anchors, labels, label_scores[kept] if all_classes else np.minimum(kept_totals, 1), class_probs
    )


def keep_best_stage(detections: Detections) -> Detections:
    """Convert class-wise detections (`all_classes`) to one detection per fruit, scored by its total.

    The totals come from `class_probs`, or without them from the boxes that each kept one suppresses.
    """
    groups = get_suppression_groups(detections.classes, detections.roles)[detections.labels]
    indices = nms(detections.native_boxes, detections.scores, groups)
    best = detections[indices]
    if best.class_probs is None:
        class_scores = _gather_class_scores(detections, indices, groups)
        totals = class_scores.sum(1)
        best.class_probs = class_scores / np.maximum(totals[:, None], 1e-12)
    else:
        totals = best.scores / np.maximum(best.class_probs[np.arange(len(best)), best.labels], 1e-4)
    # Other tools' scores need not be probabilities, so the limit of 1 never lowers one.
    best.scores = np.minimum(totals, np.maximum(best.scores, 1))
    return best[np.argsort(-totals, kind="stable")]


def _gather_class_scores(detections: Detections, indices: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return (K, C) scores for the kept `indices`: per class, the best score that each one suppressed."""
    boxes = detections.native_boxes
    kept, others = find_overlapping_pairs(boxes[indices], boxes)
    is_duplicate = compute_aligned_iou(boxes[indices[kept]], boxes[others]) > get_nms_iou(detections.oriented)
    is_duplicate &= groups[indices[kept]] == groups[others]
    is_duplicate &= detections.scores[others] <= detections.scores[indices[kept]]
    kept, others = kept[is_duplicate], others[is_duplicate]
    class_scores = np.zeros((len(indices), len(detections.classes)), np.float32)
    class_scores[np.arange(len(indices)), detections.labels[indices]] = detections.scores[indices]
    np.maximum.at(class_scores, (kept, detections.labels[others]), detections.scores[others])
    return class_scores


def _suppress_by_sweep(sorted_boxes: np.ndarray, iou: float) -> np.ndarray:
    """Run NMS block by block, so that most boxes meet only the kept ones and memory stays bounded."""
    bounds = to_horizontal_boxes(sorted_boxes)

    def find_duplicates(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs of an index in `first` (ascending) and a larger one in `second` above `iou`."""
        first_indices, second_indices = find_overlapping_pairs(bounds[first], bounds[second])
        better, worse = first[first_indices], second[second_indices]
        better, worse = better[better < worse], worse[better < worse]
        is_duplicate = compute_aligned_iou(sorted_boxes[better], sorted_boxes[worse]) > iou
        return better[is_duplicate], worse[is_duplicate]

    kept: np.ndarray = np.empty(0, np.int64)
    for start in range(0, len(sorted_boxes), _BLOCK_SIZE):
        block: np.ndarray = np.arange(start, min(start + _BLOCK_SIZE, len(sorted_boxes)))
        if len(kept):
            block = np.setdiff1d(block, find_duplicates(kept, block)[1])
        suppressed: set[int] = set()
        for better, worse in zip(*map(np.ndarray.tolist, find_duplicates(block, block)), strict=True):
            if better not in suppressed:
                suppressed.add(worse)
        survivors = [index for index in block.tolist() if index not in suppressed]
        kept = np.append(kept, np.array(survivors, np.int64))
    return kept
