"""Matching detections to annotations by COCO's rule, for all images and IoU thresholds at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tomatodet.evaluation.class_mapping import EXCLUDED, ClassMapping
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import (
    AlignedOverlap,
    compute_aligned_intersection,
    compute_aligned_iou,
    compute_areas,
    find_overlapping_pairs,
)
from tomatodet.structures.nms import nms
from tomatodet.structures.sample import Sample

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
UNMATCHED = -1
_PAIR_CHUNK_SIZE = 8192  # keeps the temporaries of the overlap function in the CPU cache


@dataclass(frozen=True)
class Instances:
    """The annotations or the detections of a whole split, in the scored classes."""

    image_indices: np.ndarray  # (N,) indices into the samples, ascending
    class_ids: np.ndarray  # (N,) indices into `ClassMapping.classes`
    bboxes: np.ndarray  # (N, 4) horizontal boxes or (N, 5) rboxes, in pixels
    scores: np.ndarray  # (N,) descending within an image; ones for annotations

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: np.ndarray) -> "Instances":
        return Instances(
            self.image_indices[index], self.class_ids[index], self.bboxes[index], self.scores[index]
        )


class Pairs(NamedTuple):
    """Overlapping pairs of a detection and an annotation, by detection and then by descending overlap."""

    pred_indices: np.ndarray
    gt_indices: np.ndarray
    overlaps: np.ndarray


@dataclass(frozen=True)
class Matches:
    """The result of matching a split, from which every metric is computed."""

    mapping: ClassMapping
    image_count: int
    gt_instances: Instances  # without crowd regions
    pred_instances: Instances
    pairs: Pairs  # with `gt_instances`
    crowd_overlaps: np.ndarray  # (predictions,) the largest fraction inside a crowd region of its class
    gt_indices: np.ndarray  # (thresholds, predictions) the matched index of `gt_instances`, or UNMATCHED
    ignored: np.ndarray  # (thresholds, predictions) neither a true nor a false positive

    @property
    def oriented(self) -> bool:
        return self.pred_instances.bboxes.shape[1] == 5

    def count_annotations(self) -> np.ndarray:
        """Return the (classes,) number of annotations of each scored class."""
        return np.bincount(self.gt_instances.class_ids, minlength=len(self.mapping.classes))

    def rank_predictions(self, class_id: int) -> np.ndarray:
        """Return the indices of `pred_instances` of one class, by descending score."""
        indices = np.flatnonzero(self.pred_instances.class_ids == class_id)
        return indices[np.argsort(-self.pred_instances.scores[indices], kind="stable")]


def _concatenate_images(
    class_ids: Sequence[np.ndarray], bboxes: Sequence[np.ndarray], scores: np.ndarray
) -> Instances:
    image_indices = np.repeat(np.arange(len(class_ids)), list(map(len, class_ids)))
    return Instances(
        image_indices, np.concatenate(class_ids), np.concatenate(bboxes, dtype=np.float64), scores
    )


def _gather_annotations(
    samples: Sequence[Sample], mapping: ClassMapping, oriented: bool
) -> tuple[Instances, Instances]:
    """Return the annotations and the crowd regions."""
    scored_ids = np.array(mapping.from_data, int)
    is_crowd = np.concatenate([sample.crowd for sample in samples]).astype(bool)
    instances = _concatenate_images(
        [scored_ids[sample.labels.astype(int)] for sample in samples],
        [sample.get_rboxes() if oriented else sample.boxes for sample in samples],
        np.ones(len(is_crowd)),
    )
    is_scored = instances.class_ids != EXCLUDED
    return instances[is_scored & ~is_crowd], instances[is_scored & is_crowd]


def _suppress_merged_classes(
    detections: Detections, scored_ids: np.ndarray, merged_ids: np.ndarray
) -> Detections:
    """Repeat NMS within each merged class, or a fruit detected as two stages would be a false positive."""
    class_ids = scored_ids[detections.labels]
    keep = ~np.isin(class_ids, merged_ids)
    indices = np.flatnonzero(~keep)
    keep[indices[nms(detections.native_boxes[indices], detections.scores[indices], class_ids[indices])]] = (
        True
    )
    return detections[keep]


def gather_predictions(detections: Sequence[Detections], mapping: ClassMapping) -> Instances:
    """Return the detections of all images as they are scored: in the scored classes, without duplicates.

    Args:
        detections: The result of each image, with the classes `mapping.model_classes`.
        mapping: The scored classes.
    """
    scored_ids = np.array(mapping.from_model, int)
    merged_ids = np.flatnonzero(np.bincount(scored_ids[scored_ids != EXCLUDED]) > 1)
    if len(merged_ids):
        detections = [_suppress_merged_classes(result, scored_ids, merged_ids) for result in detections]
    if any(result.oriented for result in detections):
        bboxes = [np.zeros((0, 5)) if result.rboxes is None else result.rboxes for result in detections]
    else:
        bboxes = [result.boxes for result in detections]
    instances = _concatenate_images(
        [scored_ids[result.labels] for result in detections],
        bboxes,
        np.concatenate([result.scores for result in detections], dtype=np.float64),
    )
    order = np.lexsort((-instances.scores, instances.image_indices))
    return instances[order[instances.class_ids[order] != EXCLUDED]]


def _get_circumscribed_boxes(rboxes: np.ndarray) -> np.ndarray:
    radii = np.hypot(rboxes[:, 2:3], rboxes[:, 3:4]) / 2
    return np.concatenate([rboxes[:, :2] - radii, rboxes[:, :2] + radii], 1)


def _compute_iof(pred_bboxes: np.ndarray, crowd_bboxes: np.ndarray) -> np.ndarray:
    """Return the intersection over the area of the detection."""
    return compute_aligned_intersection(pred_bboxes, crowd_bboxes) / np.maximum(
        compute_areas(pred_bboxes), 1e-12
    )


def find_pairs(
    pred_instances: Instances, gt_instances: Instances, overlap: AlignedOverlap, *, same_class: bool = True
) -> Pairs:
    """Find the detections and annotations of one image whose overlap reaches the lowest IoU threshold.

    Args:
        pred_instances: The detections.
        gt_instances: The annotations.
        overlap: The overlap of aligned boxes, such as `aligned_iou`.
        same_class: Pair only instances of one class.
    """
    pred_bounds, gt_bounds = pred_instances.bboxes, gt_instances.bboxes
    if overlap not in (compute_aligned_iou, _compute_iof):
        # ProbIoU's Gaussians extend beyond their rectangles.
        pred_bounds, gt_bounds = _get_circumscribed_boxes(pred_bounds), _get_circumscribed_boxes(gt_bounds)
    shared_images = np.intersect1d(pred_instances.image_indices, gt_instances.image_indices)
    spans = [
        np.searchsorted(instances.image_indices, shared_images, side).tolist()
        for instances in (pred_instances, gt_instances)
        for side in ("left", "right")
    ]
    candidates: list[np.ndarray] = [np.zeros((2, 0), int)]
    for pred_start, pred_end, gt_start, gt_end in zip(*spans, strict=True):
        pair = np.stack(find_overlapping_pairs(pred_bounds[pred_start:pred_end], gt_bounds[gt_start:gt_end]))
        pair += [[pred_start], [gt_start]]
        if same_class:
            pair = pair[:, pred_instances.class_ids[pair[0]] == gt_instances.class_ids[pair[1]]]
        candidates.append(pair)
    pred_indices, gt_indices = np.concatenate(candidates, 1)

    overlaps: np.ndarray = np.zeros(len(pred_indices))
    for start in range(0, len(overlaps), _PAIR_CHUNK_SIZE):
        chunk = slice(start, start + _PAIR_CHUNK_SIZE)
        overlaps[chunk] = overlap(
            pred_instances.bboxes[pred_indices[chunk]], gt_instances.bboxes[gt_indices[chunk]]
        )
    kept = np.flatnonzero(overlaps >= IOU_THRESHOLDS[0])
    # On a tie pycocotools takes the later annotation.
    kept = kept[np.lexsort((-gt_indices[kept], -overlaps[kept], pred_indices[kept]))]
    return Pairs(pred_indices[kept], gt_indices[kept], overlaps[kept])


def match_greedily(pred_indices: np.ndarray, gt_indices: np.ndarray, pred_count: int) -> np.ndarray:
    """Accept pairs in the given order, as long as both members are unmatched.

    A pair that is the first of both its detection and its annotation is certain, so each iteration accepts
    all such pairs at once.

    Args:
        pred_indices: (P,) the detection of each pair, ascending.
        gt_indices: (P,) the annotation of each pair.
        pred_count: The number of detections.

    Returns:
        (pred_count,) the annotation of each detection, or `UNMATCHED`.
    """
    assignment = np.full(pred_count, UNMATCHED)
    gt_is_matched = np.zeros(gt_indices.max(initial=0) + 1, bool)
    while len(pred_indices):
        pair_indices = np.arange(len(pred_indices))
        first_pair_of_gt = np.full(len(gt_is_matched), len(pred_indices))
        np.minimum.at(first_pair_of_gt, gt_indices, pair_indices)
        certain = (np.diff(pred_indices, prepend=-1) != 0) & (first_pair_of_gt[gt_indices] == pair_indices)
        assignment[pred_indices[certain]] = gt_indices[certain]
        gt_is_matched[gt_indices[certain]] = True
        remaining = (assignment[pred_indices] == UNMATCHED) & ~gt_is_matched[gt_indices]
        pred_indices, gt_indices = pred_indices[remaining], gt_indices[remaining]
    return assignment


def _match_at_thresholds(pairs: Pairs, pred_count: int) -> np.ndarray:
    gt_indices = np.empty((len(IOU_THRESHOLDS), pred_count), np.int32)
    for index, threshold in enumerate(IOU_THRESHOLDS):
        passing = pairs.overlaps >= threshold
        gt_indices[index] = match_greedily(pairs.pred_indices[passing], pairs.gt_indices[passing], pred_count)
    return gt_indices


def match_detections(
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    mapping: ClassMapping,
    overlap: AlignedOverlap = compute_aligned_iou,
) -> Matches:
    """Match each detection, by descending score, to the free annotation of its class that it overlaps most.

    Args:
        samples: The annotated images.
        detections: One result for each sample. Rboxes are matched to the annotations' minimum-area
            rectangles.
        mapping: The scored classes.
        overlap: `aligned_iou`, or `aligned_prob_iou` for rboxes.
    """
    if len(samples) != len(detections) or not samples:
        raise ValueError(f"cannot match {len(detections)} results to {len(samples)} samples")
    pred_instances = gather_predictions(detections, mapping)
    gt_instances, crowd_regions = _gather_annotations(samples, mapping, pred_instances.bboxes.shape[1] == 5)
    pairs = find_pairs(pred_instances, gt_instances, overlap)
    gt_indices = _match_at_thresholds(pairs, len(pred_instances))

    crowd_pairs = find_pairs(pred_instances, crowd_regions, _compute_iof)
    crowd_overlaps = np.zeros(len(pred_instances))
    np.maximum.at(crowd_overlaps, crowd_pairs.pred_indices, crowd_pairs.overlaps)
    ignored = (gt_indices == UNMATCHED) & (crowd_overlaps >= IOU_THRESHOLDS[:, None])
    return Matches(
        mapping, len(samples), gt_instances, pred_instances, pairs, crowd_overlaps, gt_indices, ignored
    )


def restrict_to_area_range(matches: Matches, min_area: float, max_area: float) -> Matches:
    """Match again as COCO does for one object size.

    A detection prefers annotations within the range. It is ignored if it matches one outside the range, or
    matches none and is outside the range itself.

    Args:
        matches: The matches of all sizes.
        min_area: The smallest box area in square pixels, inclusive.
        max_area: The largest, inclusive.
    """
    gt_areas = compute_areas(matches.gt_instances.bboxes)
    pred_areas = compute_areas(matches.pred_instances.bboxes)
    gt_in_range = (min_area <= gt_areas) & (gt_areas <= max_area)
    pred_in_range = (min_area <= pred_areas) & (pred_areas <= max_area)

    pairs = matches.pairs
    pair_in_range = gt_in_range[pairs.gt_indices]
    # A detection that overlaps a crowd region more than an ignored annotation leaves that annotation free.
    kept = np.flatnonzero(pair_in_range | (pairs.overlaps >= matches.crowd_overlaps[pairs.pred_indices]))
    kept = kept[np.lexsort((~pair_in_range[kept], pairs.pred_indices[kept]))]
    all_gt_indices = _match_at_thresholds(Pairs(*(column[kept] for column in pairs)), len(pred_areas))

    # The appended element is what UNMATCHED, as an index, selects.
    new_indices = np.append(np.where(gt_in_range, gt_in_range.cumsum() - 1, UNMATCHED), UNMATCHED)
    gt_indices = new_indices[all_gt_indices]
    in_crowd = matches.crowd_overlaps >= IOU_THRESHOLDS[:, None]
    ignored = (gt_indices == UNMATCHED) & ((all_gt_indices != UNMATCHED) | in_crowd | ~pred_in_range)
    return replace(
        matches,
        gt_instances=matches.gt_instances[gt_in_range],
        pairs=Pairs(
            pairs.pred_indices[pair_in_range],
            new_indices[pairs.gt_indices[pair_in_range]],
            pairs.overlaps[pair_in_range],
        ),
        gt_indices=gt_indices,
        ignored=ignored,
    )
