import numpy as np

from tomatodet.structures.bbox import polygons_to_rboxes, rboxes_to_corners, to_le90
from tomatodet.structures.iou import compute_aligned_iou


def test_le90_keeps_the_rectangle_and_bounds_the_angle():
    rboxes = (
        np.random.default_rng(0).uniform([0, 0, 1, 1, -9], [99, 99, 50, 50, 9], (500, 5)).astype(np.float32)
    )
    rboxes[:4, 4] = np.pi / 2 * np.array([-1, 0, 1, 2])
    normalized = to_le90(rboxes)
    assert (normalized[:, 2] >= normalized[:, 3]).all()
    assert (np.abs(normalized[:, 4].astype(np.float64)) < np.pi / 2).all()
    np.testing.assert_allclose(compute_aligned_iou(rboxes, normalized), 1, atol=1e-4)


def test_positive_angle_rotates_clockwise_on_screen():
    corners = rboxes_to_corners(np.array([[0, 0, 20, 0, np.pi / 6]]))
    np.testing.assert_allclose(corners[0, 1], [10 * np.sqrt(3) / 2, 5])


def test_minimum_area_rectangle_of_corners_is_their_rbox():
    rboxes = np.random.default_rng(1).uniform([0, 0, 30, 5, -1.5], [99, 99, 60, 25, 1.5], (200, 5))
    np.testing.assert_allclose(polygons_to_rboxes(rboxes_to_corners(rboxes)), rboxes, atol=1e-3)
    assert polygons_to_rboxes([]).shape == (0, 5)
