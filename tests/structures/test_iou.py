import numpy as np
import pytest
import shapely

from tomatodet.structures.bbox import boxes_to_corners, points_to_boxes, rboxes_to_corners
from tomatodet.structures.iou import (
    box_iou,
    compute_aligned_iou,
    compute_aligned_prob_iou,
    find_overlapping_pairs,
    prob_iou,
    rbox_iou,
    to_horizontal_boxes,
)


def generate_rboxes(rng, count, extent=100):
    return rng.uniform([0, 0, 1, 1, -4], [extent, extent, 60, 60, 4], (count, 5))


def compute_shapely_iou(a, b):
    a, b = shapely.polygons(a), shapely.polygons(b)
    intersection = shapely.area(shapely.intersection(a, b))
    return intersection / (shapely.area(a) + shapely.area(b) - intersection)


def test_rbox_iou_equals_shapely():
    rng = np.random.default_rng(0)
    a, b = generate_rboxes(rng, 70), generate_rboxes(rng, 60)
    expected = compute_shapely_iou(rboxes_to_corners(a)[:, None], rboxes_to_corners(b)[None])
    assert 0.1 < (expected > 0).mean() < 0.9
    np.testing.assert_allclose(rbox_iou(a, b), expected, atol=1e-9)


def test_box_iou_equals_shapely():
    a, b = (to_horizontal_boxes(generate_rboxes(np.random.default_rng(seed), 30)) for seed in (1, 2))
    np.testing.assert_allclose(
        box_iou(a, b), compute_shapely_iou(boxes_to_corners(a)[:, None], boxes_to_corners(b)[None]), atol=1e-9
    )


@pytest.mark.parametrize("angle_noise", [0, 1e-15, 1e-12, 1e-9, 1e-7])
@pytest.mark.parametrize("right_angles", [0, 1, 2])
def test_collinear_edges_are_exact(angle_noise, right_angles):
    rng = np.random.default_rng(3)
    a = generate_rboxes(rng, 500, extent=4000)
    shift = rng.choice([0, 0.25, 0.5, 1], len(a))
    b = a.copy()
    b[:, :2] += (shift * a[:, 2])[:, None] * np.stack([np.cos(a[:, 4]), np.sin(a[:, 4])], 1)
    b[:, 4] += right_angles * np.pi / 2 + angle_noise * rng.normal(size=len(a))
    if right_angles == 1:
        b[:, 2:4] = a[:, [3, 2]]
    np.testing.assert_allclose(
        compute_aligned_iou(a, b), (1 - shift) / (1 + shift), atol=1e-9 + 100 * angle_noise
    )


@pytest.mark.parametrize(
    ("a", "b", "expected_prob_iou", "expected_iou"),
    [
        ((10, 10, 4, 8, np.pi / 2), (10, 10, 8, 4, 0), 0.999553, 1),
        ((12, 11, 8, 4, 0), (10, 10, 8, 4, 0), 0.586514, 0.3913),
        ((10, 10, 8, 4, np.pi / 2), (10, 10, 8, 4, 0), 0.552786, 0.3333),
        ((11, 9, 6, 5, 0.3), (10, 10, 8, 4, 0.8), 0.587962, 0.4402),
        ((10, 10, 6, 6, np.pi / 4), (10, 10, 6, 6, 0), 0.999553, 0.7071),
        ((18, 10, 8, 4, 0), (10, 10, 8, 4, 0), 0.118598, 0),
    ],
)
def test_known_values(a, b, expected_prob_iou, expected_iou):
    a, b = np.array([a]), np.array([b])
    assert prob_iou(a, b).item() == pytest.approx(expected_prob_iou, abs=1e-6)
    assert rbox_iou(a, b).item() == pytest.approx(expected_iou, abs=1e-4)


def test_empty_and_degenerate_boxes_overlap_nothing():
    rboxes = generate_rboxes(np.random.default_rng(4), 3)
    degenerate = rboxes * [1, 1, 1, 0, 1]
    for iou_function in (rbox_iou, prob_iou):
        assert iou_function(rboxes[:0], rboxes).shape == (0, 3)
        assert iou_function(rboxes, rboxes[:0]).shape == (3, 0)
    for iou_function in (compute_aligned_iou, compute_aligned_prob_iou):
        np.testing.assert_allclose(iou_function(degenerate, rboxes), 0, atol=1e-4)
    assert box_iou(np.zeros((1, 4)), np.zeros((1, 4))).item() == 0


def test_overlapping_pairs_equal_the_full_matrix():
    rng = np.random.default_rng(5)
    a, b = generate_rboxes(rng, 200, 600), generate_rboxes(rng, 150, 600)
    b[0, 2:4] = 700
    bounds = [points_to_boxes(rboxes_to_corners(rboxes)) for rboxes in (a, b)]
    assert sorted(zip(*find_overlapping_pairs(a, b), strict=True)) == list(
        map(tuple, np.argwhere(box_iou(*bounds) > 0))
    )
