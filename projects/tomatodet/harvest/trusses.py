"""Assigning fruit to trusses, and each truss's ripeness and readiness."""

from typing import Any

import numpy as np

from tomatodet.harvest.ripeness import ReadyRule, get_ripe_class_mask
from tomatodet.structures.class_names import CLUSTER, FRUIT
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import compute_aligned_intersection, compute_areas, find_overlapping_pairs

NO_TRUSS = -1
MIN_CONTAINMENT = 0.6  # the fraction of a fruit's box inside its truss's box
MAX_DEPTH_GAP = 0.15  # meters between a fruit and its truss's median depth
NESTED_CONTAINMENT = 0.65  # the fraction of the smaller cluster box inside the larger
SAME_TRUSS_DEPTH_GAP = 0.04  # meters between the median depths of two boxes on one truss
# The largest margin between a truss's box and its fruit, in fruit sizes: left, top, right, bottom. The top
# has room for a stalk.
MAX_MARGINS = (0.2, 0.6, 0.2, 0.2)
MAX_FRUIT_GAP = 0.35  # fruit sizes between a fruit and the next, along the truss
MAX_LOOSE_GAP = 0.2  # fruit sizes; a loose fruit this near to a truss's fruit may be on the truss
BORDER_MARGIN = 0.005  # of the image size; a box closer to the border is truncated


def suppress_nested_trusses(detections: Detections) -> Detections:
    """Drop each cluster that is nested with a higher-scoring one, unless their depths differ."""
    indices = np.flatnonzero(detections.has_role(CLUSTER))
    indices = indices[np.argsort(-detections.scores[indices], kind="stable")]
    boxes = detections.boxes[indices]
    first, second = find_overlapping_pairs(boxes, boxes)
    min_areas = np.minimum(compute_areas(boxes[first]), compute_areas(boxes[second]))
    intersections = compute_aligned_intersection(boxes[first], boxes[second])
    is_nested = (first < second) & (intersections > NESTED_CONTAINMENT * min_areas)
    if not is_nested.any():
        return detections
    if detections.positions is not None:
        truss_indices = assign_trusses(detections)
        assigned = truss_indices != NO_TRUSS
        z = detections.positions[assigned, 2]
        truss_z = _compute_group_medians(z, truss_indices[assigned], len(detections))[indices]
        is_nested &= ~(np.abs(truss_z[first] - truss_z[second]) > SAME_TRUSS_DEPTH_GAP)
    keep = np.ones(len(detections), bool)
    for higher, lower in sorted(zip(first[is_nested].tolist(), second[is_nested].tolist(), strict=True)):
        keep[indices[lower]] &= not keep[indices[higher]]
    return detections[keep]


def assign_trusses(detections: Detections) -> np.ndarray:
    """Assign each fruit to at most one cluster box, using depth if the detections have positions.

    Returns:
        (N,) the index of each detection's truss; `NO_TRUSS` for a loose fruit and for any other role.
    """
    fruit, trusses = (np.flatnonzero(detections.has_role(role)) for role in (FRUIT, CLUSTER))
    pairs = find_overlapping_pairs(detections.boxes[fruit], detections.boxes[trusses])
    fruit, trusses = fruit[pairs[0]], trusses[pairs[1]]
    fruit_boxes, truss_boxes = detections.boxes[fruit], detections.boxes[trusses]
    containment = compute_aligned_intersection(fruit_boxes, truss_boxes) / np.maximum(
        compute_areas(fruit_boxes), 1e-9
    )

    # At equal containment, prefer the box with the nearer center, then the smaller box.
    sizes = np.maximum(truss_boxes[:, 2:] - truss_boxes[:, :2], 1e-3)
    offsets = (fruit_boxes[:, :2] + fruit_boxes[:, 2:] - truss_boxes[:, :2] - truss_boxes[:, 2:]) / sizes
    costs = 3 * (1 - containment) + 0.5 * np.hypot(*offsets.T) + 0.3 * np.log(sizes.prod(1))
    fruit, trusses, costs = (column[containment >= MIN_CONTAINMENT] for column in (fruit, trusses, costs))

    if detections.positions is not None:
        z = detections.positions[fruit, 2]
        unambiguous = np.bincount(fruit)[fruit] == 1
        truss_z = _compute_group_medians(z[unambiguous], trusses[unambiguous], len(detections))
        truss_z = np.where(np.isnan(truss_z), _compute_group_medians(z, trusses, len(detections)), truss_z)
        gaps = np.nan_to_num(np.abs(z - truss_z[trusses]))
        costs = costs + gaps / SAME_TRUSS_DEPTH_GAP
        fruit, trusses, costs = (column[gaps <= MAX_DEPTH_GAP] for column in (fruit, trusses, costs))

    order = np.argsort(costs, kind="stable")
    assigned_fruit, best_pairs = np.unique(fruit[order], return_index=True)
    truss_indices = np.full(len(detections), NO_TRUSS)
    truss_indices[assigned_fruit] = trusses[order[best_pairs]]
    return truss_indices


def _compute_group_medians(values: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
    """Return the (group_count,) lower medians of the finite values; NaN for a group without any."""
    is_finite = np.isfinite(values)
    values, groups = values[is_finite], groups[is_finite]
    sizes = np.bincount(groups, minlength=group_count)
    median_indices = np.where(sizes, np.cumsum(sizes) - sizes + (sizes - 1) // 2, -1)
    return np.append(values[np.lexsort((values, groups))], np.nan)[median_indices]


def find_complete_trusses(detections: Detections, truss_indices: np.ndarray) -> np.ndarray:
    """Find the trusses that their detected fruit account for.

    Such a truss is clear of the image border, its fruit reach every edge of its box, and they leave no gap
    along either axis. A missed fruit usually breaks one of these conditions. Nor does a loose fruit of their
    size and depth adjoin one of them, which would mean that the box is too small.

    Args:
        detections: N detections.
        truss_indices: (N,) the result of `assign_trusses`.

    Returns:
        (N,) mask, true only for such trusses.
    """
    count, assigned = len(detections), truss_indices != NO_TRUSS
    boxes, groups = detections.boxes[assigned].astype(np.float64), truss_indices[assigned]
    fruit_sizes = _compute_group_medians(np.sqrt(compute_areas(boxes)), groups, count)

    # Negating x1 and y1 makes "outward" positive for all four edges.
    outward = np.array([-1, -1, 1, 1])
    fruit_extents = np.full((count, 4), -np.inf)
    np.maximum.at(fruit_extents, groups, boxes * outward)
    margins = detections.boxes * outward - fruit_extents
    is_complete = (margins <= fruit_sizes[:, None] * MAX_MARGINS).all(1)

    image_size = np.array([detections.width, detections.height])
    clearances = np.minimum(detections.boxes[:, :2], image_size - detections.boxes[:, 2:])
    is_complete &= (clearances > BORDER_MARGIN * image_size).all(1)

    for axis in (0, 1):
        # Shifting each truss to its own range lets one sweep find the gaps of all.
        intervals = boxes[:, axis::2] + 4 * image_size[axis] * groups[:, None]
        order = np.argsort(intervals[:, 0])
        (starts, ends), sorted_groups = intervals[order].T, groups[order]
        gaps = starts[1:] - np.maximum.accumulate(ends)[:-1]
        has_gap = (np.diff(sorted_groups) == 0) & (gaps > MAX_FRUIT_GAP * fruit_sizes[sorted_groups[1:]])
        is_complete[sorted_groups[1:][has_gap]] = False

    loose = np.flatnonzero(detections.has_role(FRUIT) & ~assigned)
    if len(loose) and len(boxes):
        neighborhoods = boxes + MAX_LOOSE_GAP * fruit_sizes[groups, None] * outward
        pairs = find_overlapping_pairs(detections.boxes[loose], neighborhoods)
        loose, trusses = loose[pairs[0]], groups[pairs[1]]
        may_belong = 2 * np.sqrt(compute_areas(detections.boxes[loose])) > fruit_sizes[trusses]
        if detections.positions is not None:
            z = detections.positions[:, 2]
            truss_z = _compute_group_medians(z[assigned], groups, count)
            may_belong &= ~(np.abs(z[loose] - truss_z[trusses]) > MAX_DEPTH_GAP)
        is_complete[trusses[may_belong]] = False
    return is_complete


def describe_trusses(detections: Detections, rule: ReadyRule) -> list[dict[str, Any]]:
    """Summarize each truss, and apply `rule` to it.

    Returns:
        One dict of built-in types per cluster detection. `row` and `fruit` index `detections`.
    """
    classes, labels = detections.classes, detections.labels.tolist()
    is_ripe = get_ripe_class_mask(classes, detections.roles, rule.stage).tolist()
    stage_ids = [class_id for class_id, role in enumerate(detections.roles) if role == FRUIT]
    truss_indices = assign_trusses(detections)
    is_complete = find_complete_trusses(detections, truss_indices).tolist()
    members: dict[int, list[int]] = {
        index: [] for index in np.flatnonzero(detections.has_role(CLUSTER)).tolist()
    }
    for index, truss_index in enumerate(truss_indices.tolist()):
        if truss_index != NO_TRUSS:
            members[truss_index].append(index)
    positions = [] if detections.positions is None else detections.positions.tolist()
    boxes = detections.boxes[list(members)].astype(np.float64).round(2).tolist()

    trusses = []
    for (index, fruit), box in zip(members.items(), boxes, strict=True):
        stages = [labels[member] for member in fruit]
        ripe_count = sum(is_ripe[stage] for stage in stages)
        truss = {
            "row": index,
            "box": box,
            "fruit": fruit,
            "stages": {classes[class_id]: stages.count(class_id) for class_id in stage_ids},
            "ripe_share": round(ripe_count / len(fruit), 4) if fruit and any(is_ripe) else None,
            "complete": is_complete[index],
            "ready": is_complete[index] and rule.is_satisfied(ripe_count, len(fruit)),
        }
        if positions:
            located = [positions[member] for member in fruit if positions[member][2] > 0]
            mean_position = [round(sum(axis) / len(located), 5) for axis in zip(*located, strict=True)]
            truss["position"] = mean_position or None
        trusses.append(truss)
    return trusses
