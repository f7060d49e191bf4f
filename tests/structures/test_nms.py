import numpy as np
import pytest
import shapely

from tomatodet import Detections
from tomatodet.stack import prepare
from tomatodet.structures.bbox import rboxes_to_corners
from tomatodet.structures.iou import box_iou
from tomatodet.structures.nms import get_suppression_groups, keep_best_stage, nms, select_detections

CLASSES = ("green", "bunch", "ripe", "leaf")


def generate_anchors(seed, count, oriented=False):
    """Return boxes, about ten per object, distinct scores, and two groups."""
    rng = np.random.default_rng(seed)
    objects = rng.uniform([0, 0, 20, 10, -1.5], [300, 300, 60, 40, 1.5], (count // 10 + 1, 5))
    rboxes = objects[rng.integers(len(objects), size=count)] + rng.normal(0, [2, 2, 1, 1, 0.2], (count, 5))
    boxes = rboxes if oriented else np.hstack([rboxes[:, :2], rboxes[:, :2] + rboxes[:, 2:4]])
    return (
        boxes.astype(np.float32),
        rng.permutation(count).astype(np.float32) / count,
        rng.integers(2, size=count),
    )


@pytest.mark.parametrize("oriented", [False, True])
@pytest.mark.parametrize("count", [1, 40, 700, 2000])
def test_nms_equals_mmcv(oriented, count):
    prepare()
    import torch
    from mmcv.ops import batched_nms

    arrays = generate_anchors(count, count, oriented)
    config = dict(
        type="nms_rotated" if oriented else "nms", iou_threshold=0.6, split_thr=1, class_agnostic=True
    )
    assert nms(*arrays, 0.6).tolist() == batched_nms(*map(torch.tensor, arrays), config)[1].tolist()


def test_nms_of_collinear_and_nested_rboxes_equals_shapely():
    rng = np.random.default_rng(0)
    centers = rng.integers(0, 60, 300)[:, None] * 3.0 * [np.cos(0.4), np.sin(0.4)]
    rboxes = np.hstack([centers, rng.choice([11, 23, 47], (300, 1)), np.full((300, 2), [10, 0.4])])
    polygons, expected = shapely.set_precision(shapely.polygons(rboxes_to_corners(rboxes)), 1e-7), []
    for index, polygon in enumerate(polygons):
        intersections = shapely.area(shapely.intersection(polygon, polygons[expected]))
        if (intersections / (polygon.area + shapely.area(polygons[expected]) - intersections) <= 0.503).all():
            expected.append(index)
    assert nms(rboxes, -np.arange(300.0), np.zeros(300, int), 0.503).tolist() == expected


@pytest.mark.parametrize("seed", range(3))
def test_selection_equals_a_greedy_loop(seed):
    boxes = generate_anchors(seed, 120)[0]
    scores, ious, expected = np.random.default_rng(seed).uniform(0, 0.5, (120, 4)), box_iou(boxes, boxes), []
    for labels in ([0, 2], [1], [3]):
        kept = []
        for anchor in sorted(range(120), key=lambda anchor: -scores[anchor, labels].max()):
            if (total := scores[anchor, labels].sum()) > 0.4 and (ious[anchor, kept] <= 0.7).all():
                kept.append(anchor)
                expected.append((total, anchor, labels[scores[anchor, labels].argmax()]))
    totals, anchors, labels = zip(*sorted(expected, reverse=True), strict=True)
    selection = select_detections(boxes, scores, get_suppression_groups(CLASSES), 0.4)
    assert (tuple(selection.anchor_indices), tuple(selection.labels)) == (anchors, labels)
    np.testing.assert_allclose(selection.scores, totals)
    np.testing.assert_allclose(selection.class_probs.sum(1), 1)


@pytest.mark.parametrize(("with_probs", "expected_total"), [(True, 0.7), (False, 0.8)])
def test_keep_best_stage_totals_the_stages(with_probs, expected_total):
    boxes = np.array([[0, 0, 50, 50], [1, 0, 51, 50]], np.float32)
    scores = np.array([[0.2, 0.6, 0.5, 0], [0.3, 0, 0.1, 0]], np.float32)
    anchors, labels, scores, probs = select_detections(
        boxes, scores, get_suppression_groups(CLASSES), 0.01, all_classes=True
    )
    class_wise = Detections(
        CLASSES, 99, 99, labels, scores, boxes[anchors], class_probs=probs if with_probs else None
    )
    best = keep_best_stage(class_wise)
    assert best.names == ["ripe", "bunch"] and best.scores == pytest.approx([expected_total, 0.6])
    assert best.label_scores == pytest.approx([0.5, 0.6]) and len(keep_best_stage(class_wise[:0])) == 0
