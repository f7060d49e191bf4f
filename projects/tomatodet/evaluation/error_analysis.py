"""Errors at one score threshold: false negatives, false positives and misclassified ripeness stages."""

from dataclasses import dataclass

import numpy as np

from tomatodet.evaluation.matching import UNMATCHED, Instances, Matches, find_pairs, match_greedily
from tomatodet.structures.class_names import FRUIT
from tomatodet.structures.iou import compute_aligned_iou, compute_areas


@dataclass(frozen=True)
class MatchResult:
    """Detections matched to annotations at IoU 0.5, regardless of the ripeness stage."""

    classes: tuple[str, ...]
    gt_instances: Instances
    pred_instances: Instances
    gt_indices: np.ndarray  # (predictions,) indices into `gt_instances`, or UNMATCHED

    def get_false_negatives(self) -> np.ndarray:
        """Return the indices of the unmatched `gt_instances`, by descending area."""
        indices = np.setdiff1d(np.arange(len(self.gt_instances)), self.gt_indices)
        return indices[np.argsort(-compute_areas(self.gt_instances.bboxes[indices]), kind="stable")]

    def get_false_positives(self) -> np.ndarray:
        """Return the indices of the unmatched `pred_instances`, by descending score."""
        return self._sort_by_score(np.flatnonzero(self.gt_indices == UNMATCHED))

    def get_misclassified(self) -> np.ndarray:
        """Return the indices of the `pred_instances` matched to another class, by descending score."""
        indices = np.flatnonzero(self.gt_indices != UNMATCHED)
        gt_class_ids = self.gt_instances.class_ids[self.gt_indices[indices]]
        return self._sort_by_score(indices[self.pred_instances.class_ids[indices] != gt_class_ids])

    def _sort_by_score(self, indices: np.ndarray) -> np.ndarray:
        return indices[np.argsort(-self.pred_instances.scores[indices], kind="stable")]

    def compute_confusion_matrix(self) -> np.ndarray:
        """Return counts by (annotated, predicted) class; the last row and column are the background."""
        background_id = len(self.classes)
        counts = np.zeros((background_id + 1, background_id + 1), int)
        gt_class_ids = np.append(self.gt_instances.class_ids, background_id)[self.gt_indices]
        np.add.at(counts, (gt_class_ids, self.pred_instances.class_ids), 1)
        np.add.at(counts, (self.gt_instances.class_ids[self.get_false_negatives()], background_id), 1)
        return counts


def analyze_errors(matches: Matches, conf: float) -> MatchResult:
    """Keep the true positives, and match the remaining fruit to free annotations of another stage.

    Args:
        matches: The matched split, with one stage per fruit.
        conf: The score threshold.
    """
    kept = (matches.pred_instances.scores >= conf) & ~matches.ignored[0]
    pred_instances, gt_instances = matches.pred_instances[kept], matches.gt_instances
    assignment = matches.gt_indices[0, kept]
    pred_indices, gt_indices, _ = find_pairs(
        pred_instances, gt_instances, compute_aligned_iou, same_class=False
    )
    is_fruit = np.array([role == FRUIT for role in matches.mapping.roles], bool)
    is_free = (
        (assignment[pred_indices] == UNMATCHED)
        & ~np.isin(gt_indices, assignment)
        & is_fruit[pred_instances.class_ids[pred_indices]]
        & is_fruit[gt_instances.class_ids[gt_indices]]
    )
    cross_class = match_greedily(pred_indices[is_free], gt_indices[is_free], len(pred_instances))
    return MatchResult(
        matches.mapping.classes, gt_instances, pred_instances, np.maximum(assignment, cross_class)
    )
