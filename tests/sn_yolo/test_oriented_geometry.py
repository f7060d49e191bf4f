import math

import numpy as np
import pytest
import shapely
import torch

from sn_yolo.oriented_box_coder import OrientedBoxCoder
from sn_yolo.polygon_iou import polygon_iou
from tomatodet.structures.bbox import rboxes_to_corners

CODER = OrientedBoxCoder()


def sample_rboxes(count, spread=60, seed=0):
    unit = torch.rand(count, 5, generator=torch.Generator().manual_seed(seed))
    return unit * torch.tensor([spread, spread, 20, 20, 8]) + torch.tensor([0, 0, 10, 10, -4])


def encode_angles(angles):
    return (angles / math.pi + 0.25).logit()


def test_known_decoding():
    points, distances = torch.tensor([[2.5, 3.5]]) * 8, torch.tensor([[1.0, 2, 3, 4]]) * 8
    box = CODER.decode(points, distances, encode_angles(torch.tensor([[math.pi / 6]])))
    assert box[0].tolist() == pytest.approx([22.9282, 38.9282, 32, 48, math.pi / 6], abs=1e-4)


@pytest.mark.parametrize(
    ("angle", "sides"),
    [
        (0.3, [3, 2, 5, 2]),
        (math.pi / 2, [3, 2, 5, 2]),
        (-math.pi / 2, [3, 2, 5, 2]),
        (0, [1, 4, 3, 4]),
        (-0.3, [1, 4, 3, 4]),
    ],
)
def test_default_targets_ignore_the_angle_modulo_a_right_angle(angle, sides):
    gt_bbox = torch.tensor([[11, 10, 8, 4, angle]], dtype=torch.float32)
    assert CODER.encode(torch.tensor([[10.0, 10]]), gt_bbox, gt_bbox)[0].tolist() == sides


def test_rotated_targets_decode_to_the_ground_truth():
    labels = sample_rboxes(200)
    points, predicted = labels[:, :2] + 3, labels.clone()
    predicted[:, 4] = (labels[:, 4] + math.pi / 4 + torch.arange(200) * math.pi / 2) % math.pi - math.pi / 4
    sides = OrientedBoxCoder(rotated_targets=True).encode(points, labels, predicted)
    decoded = CODER.decode(points, sides, encode_angles(predicted[:, 4:]))
    assert polygon_iou(decoded, labels).min() > 0.9999


def test_containment_matches_shapely():
    boxes, points = sample_rboxes(30), sample_rboxes(300, seed=1)[:, :2]
    polygons = shapely.polygons(rboxes_to_corners(boxes.numpy()))[:, None]
    expected = shapely.covers(polygons, shapely.points(points.numpy()))
    np.testing.assert_array_equal(CODER.locate_points(boxes, *points.T)[0], expected)


def test_mmcv_overlap_equals_polygon_iou():
    first, second = sample_rboxes(100, 20), sample_rboxes(100, 20, seed=1)
    overlap = OrientedBoxCoder("rotated_iou").compute_overlaps(first, second)
    torch.testing.assert_close(overlap, polygon_iou(first, second), atol=1e-4, rtol=0)


def test_anisotropic_rescaling_changes_the_angle():
    box, offset, factor = (
        torch.tensor([[30, 40, 60, 20, math.pi / 6]]),
        torch.tensor([10, 0]),
        torch.tensor([0.5, 1]),
    )
    x, y, _, _, angle = CODER.rescale_boxes(box, offset, factor, torch.tensor([200, 100]))[0].tolist()
    assert (x, y, math.degrees(angle)) == pytest.approx((40, 40, 16.1), abs=0.01)


def test_results_are_the_same_rectangles_in_le90():
    boxes = sample_rboxes(200)
    result = CODER.wrap_boxes(boxes).tensor
    assert (result[:, 2] >= result[:, 3]).all() and (result[:, 4].abs() < math.pi / 2).all()
    assert polygon_iou(result, boxes).min() > 0.9999


@pytest.mark.parametrize(
    ("count", "spread", "threshold"), [(1, 1, 0.7), (300, 20, 0.7), (400, 300, 0.3), (5, 5000, 0.5)]
)
@pytest.mark.parametrize("use_mmcv", [False, True])
def test_nms_matches_greedy_reference(count, spread, threshold, use_mmcv, monkeypatch):
    # The path of a GPU, on the CPU kernel of the same op.
    monkeypatch.setattr("sn_yolo.oriented_box_coder.has_cuda_ops", lambda _: use_mmcv)
    boxes, labels = sample_rboxes(count, spread), torch.arange(count) % 2
    scores = torch.rand(count, generator=torch.Generator().manual_seed(9))
    is_suppressed = (polygon_iou(boxes[:, None], boxes) > threshold) & (labels[:, None] == labels)
    kept = []
    for index in scores.argsort(descending=True).tolist():
        if not is_suppressed[index, kept].any():
            kept.append(index)
    assert CODER.apply_nms(boxes, scores, labels, threshold).tolist() == kept
