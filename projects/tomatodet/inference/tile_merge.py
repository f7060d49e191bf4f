"""Merging the detections of overlapping tiles and of the full image, so that each object appears once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tomatodet.structures.bbox import points_to_boxes, polygons_to_rboxes
from tomatodet.structures.class_names import CLUSTER
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import (
    compute_aligned_intersection,
    compute_aligned_iou,
    compute_areas,
    find_overlapping_pairs,
)
from tomatodet.structures.nms import get_suppression_groups

# Boxes of different views above this IoU are one object.
DUPLICATE_IOU = 0.5
# A truncated box with this fraction of its area inside a complete one is a fragment of it.
FRAGMENT_COVERAGE = 0.7
# In input pixels of the full-image pass: below these sizes its boxes are unreliable, or coarse.
_UNRELIABLE_SIZE, _COARSE_SIZE = 10, 32
# In the same pixels: below this size it misses objects.
MIN_OBJECT_SIZE = 24
# In image pixels: the median object size from which an image can be a close-up.
_CLOSE_UP_SIZE = 112
# A tile's detection is evidence of a distant object from the first score; from the second it is always kept.
_CONFIDENT_SCORE, _CERTAIN_SCORE = 0.8, 0.9
# Factors on the scores by which duplicates are ranked.
_COARSE_PRIORITY, _STITCHED_PRIORITY = 0.5, 0.4


def merge_tiles(
    full_image: Detections,
    downscale_factor: float,
    tiles: Sequence[Detections],
    windows: np.ndarray,
    all_classes: bool = False,
    conf: float = 0.25,
) -> Detections:
    """Merge the detections of the full image and of its tiles.

    Args:
        full_image: The detections of the full-image pass.
        downscale_factor: Image pixels per input pixel in that pass.
        tiles: The detections of each tile, in its own pixels.
        windows: (T, 4) x1, y1, x2, y2 of the tiles in the image.
        all_classes: Whether the detections are class-wise, so that only boxes of one class are duplicates.
        conf: The score from which a detection of the full-image pass counts as evidence.
    """
    windows = np.vstack([windows, [0, 0, full_image.width, full_image.height]])
    detections, view_ids = _concatenate_views([*tiles, full_image], windows)
    groups = detections.labels
    if not all_classes:
        groups = get_suppression_groups(detections.classes, detections.roles)[groups]
    from_full_image = view_ids == len(tiles)
    sizes = np.sqrt(compute_areas(detections.boxes)) / downscale_factor
    is_truncated = _touches_seam(detections, windows[view_ids])
    is_unreliable = from_full_image & (sizes < _UNRELIABLE_SIZE)

    first, second = _find_competing_pairs(detections, view_ids, groups)
    boxes = detections.native_boxes
    coverage = compute_aligned_intersection(boxes[first], boxes[second]) / np.maximum(
        compute_areas(boxes[first]), 1e-9
    )
    is_fragment = np.zeros(len(detections), bool)
    is_complete = ~is_truncated & ~is_unreliable
    is_fragment[first[is_truncated[first] & is_complete[second] & (coverage > FRAGMENT_COVERAGE)]] = True
    # At high magnification, a highlight or a calyx on a large fruit looks like a small fruit.
    is_large = from_full_image & (sizes > 2 * _COARSE_SIZE)
    is_detail = (sizes[first] < 0.5 * sizes[second]) & (detections.scores[first] < detections.scores[second])
    is_detail &= _is_center_in_ellipse(detections.boxes[first], detections.boxes[second])
    is_fragment[first[is_large[second] & is_detail]] = True

    label_scores = detections.scores if all_classes else detections.label_scores
    priorities = label_scores * np.where(from_full_image & (sizes < _COARSE_SIZE), _COARSE_PRIORITY, 1)
    is_unmatched = is_truncated & ~is_fragment
    pair_mask = is_unmatched[first] & is_unmatched[second]
    detections, is_stitched = _stitch_fragments(
        detections, windows[view_ids], first[pair_mask], second[pair_mask]
    )
    priorities[is_stitched] *= _STITCHED_PRIORITY

    is_candidate = (is_complete & ~is_fragment) | is_stitched
    is_spurious = _find_spurious(detections, from_full_image, is_candidate, downscale_factor, conf)
    indices = np.flatnonzero(is_candidate & ~is_spurious)
    indices = indices[np.argsort(-priorities[indices], kind="stable")]
    indices = indices[_suppress_duplicates(detections[indices], view_ids[indices], groups[indices])]
    return detections[indices[np.argsort(-detections.scores[indices], kind="stable")]]


def _concatenate_views(views: Sequence[Detections], windows: np.ndarray) -> tuple[Detections, np.ndarray]:
    """Return all detections in pixels of the last view, the full image, and the index of each one's view."""
    view_ids = np.repeat(np.arange(len(views)), [len(view) for view in views])
    offsets = windows[view_ids, :2]
    arrays = {
        name: np.concatenate([getattr(view, name) for view in views])
        for name in ("labels", "scores", "boxes", "rboxes", "class_probs")
        if getattr(views[-1], name) is not None
    }
    arrays["boxes"] += np.tile(offsets, 2)
    if "rboxes" in arrays:
        arrays["rboxes"][:, :2] += offsets
    return replace(views[-1], **arrays), view_ids


def _find_competing_pairs(
    detections: Detections, view_ids: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the overlapping index pairs of one group and different views: each view has had its NMS."""
    first, second = find_overlapping_pairs(detections.boxes, detections.boxes)
    pair_mask = (view_ids[first] != view_ids[second]) & (groups[first] == groups[second])
    return first[pair_mask], second[pair_mask]


def _find_spurious(
    detections: Detections,
    from_full_image: np.ndarray,
    is_candidate: np.ndarray,
    downscale_factor: float,
    conf: float,
) -> np.ndarray:
    """Return the (N,) mask of the tiles' detections that the full-image pass contradicts.

    Without their context, a leaf, a petal or the visible part of an occluded fruit looks like a fruit. So the
    full-image pass decides on objects that are large enough for it, and in a close-up on all objects.
    """
    sizes = np.sqrt(compute_areas(detections.boxes)) / downscale_factor
    is_cluster = detections.has_role(CLUSTER)
    is_evidence = from_full_image & (detections.scores > conf)
    groups = get_suppression_groups(detections.classes, detections.roles)[detections.labels]
    first, second = _find_competing_pairs(detections, from_full_image, groups)
    is_duplicate = compute_aligned_iou(detections.boxes[first], detections.boxes[second]) > DUPLICATE_IOU
    is_uncertain = ~from_full_image & (detections.scores < _CERTAIN_SCORE)
    is_unconfirmed = is_candidate & ~from_full_image
    is_unconfirmed[first[is_duplicate & is_evidence[second]]] = False

    # A few near fruit in front of many confident distant ones are not a close-up.
    is_distant = is_unconfirmed & (sizes < MIN_OBJECT_SIZE) & (detections.scores > _CONFIDENT_SCORE)
    scene_sizes = sizes[(is_evidence | is_distant) & ~is_cluster]
    if len(scene_sizes) and np.median(scene_sizes) > max(_COARSE_SIZE, _CLOSE_UP_SIZE / downscale_factor):
        return is_uncertain & (is_unconfirmed | (sizes > _COARSE_SIZE))
    # A cluster is detected by its fruit, which may be too small although the cluster is not.
    return is_uncertain & is_unconfirmed & (sizes > _COARSE_SIZE) & ~is_cluster


def _suppress_duplicates(detections: Detections, view_ids: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the (N,) mask of greedy NMS between views, for `detections` in descending order of priority."""
    first, second = _find_competing_pairs(detections, view_ids, groups)
    boxes = detections.native_boxes
    pair_mask = (first < second) & (compute_aligned_iou(boxes[first], boxes[second]) > DUPLICATE_IOU)
    keep_mask = np.ones(len(detections), bool)
    for better, worse in zip(first[pair_mask].tolist(), second[pair_mask].tolist(), strict=True):
        keep_mask[worse] &= not keep_mask[better]
    return keep_mask


def _is_center_in_ellipse(small_boxes: np.ndarray, large_boxes: np.ndarray) -> np.ndarray:
    """Return whether each small box's center lies in the ellipse inscribed in the paired large box."""
    offsets = small_boxes[:, :2] + small_boxes[:, 2:] - large_boxes[:, :2] - large_boxes[:, 2:]
    return np.hypot(*(offsets / np.maximum(large_boxes[:, 2:] - large_boxes[:, :2], 1e-3)).T) < 1


def _touches_seam(detections: Detections, windows: np.ndarray) -> np.ndarray:
    """Return whether each box touches a side of its (N, 4) window that is not the image's border."""
    boxes = detections.boxes
    margins = 0.004 * (windows[:, 2:] - windows[:, :2]) + 0.03 * (boxes[:, 2:] - boxes[:, :2])
    gaps = np.hstack([boxes[:, :2] - windows[:, :2], windows[:, 2:] - boxes[:, 2:]])
    is_seam = windows != (0, 0, detections.width, detections.height)
    return ((gaps < np.tile(margins, 2)) & is_seam).any(1)


def _stitch_fragments(
    detections: Detections, windows: np.ndarray, first: np.ndarray, second: np.ndarray
) -> tuple[Detections, np.ndarray]:
    """Join the fragment pairs `first`, `second` that agree where their (N, 4) `windows` overlap.

    Returns:
        The detections, in which each object's best fragment has the joined box, and a mask of those.
    """
    top_left = np.tile(np.maximum(windows[first, :2], windows[second, :2]), 2)
    bottom_right = np.tile(np.minimum(windows[first, 2:], windows[second, 2:]), 2)
    clipped_boxes = [detections.boxes[indices].clip(top_left, bottom_right) for indices in (first, second)]
    pair_mask = compute_aligned_iou(*clipped_boxes) > DUPLICATE_IOU
    first, second = first[pair_mask], second[pair_mask]
    # Connected components by label propagation: the light install has no SciPy.
    component_ids = np.arange(len(detections))
    while (component_ids[first] != component_ids[second]).any():
        np.minimum.at(component_ids, first, component_ids[second])
        np.minimum.at(component_ids, second, component_ids[first])

    is_stitched = np.zeros(len(detections), bool)
    stitched, corners = detections[np.arange(len(detections))], detections.get_corners()
    # Fruit are round, so the corners of a fragment's oriented box lie outside the fruit: chamfer them.
    octagons = np.hstack([0.7 * corners + 0.3 * np.roll(corners, step, 1) for step in (1, -1)])
    for component_id in np.unique(component_ids[first]):
        fragments = np.flatnonzero(component_ids == component_id)
        best = fragments[detections.scores[fragments].argmax()]
        is_stitched[best] = True
        stitched.boxes[best] = points_to_boxes(detections.boxes[fragments].reshape(1, -1, 2))[0]
        if stitched.rboxes is not None:
            stitched.rboxes[best] = polygons_to_rboxes([octagons[fragments].reshape(-1, 2)])[0]
    return stitched, is_stitched
