import cv2
import numpy as np
import pytest
import shapely
from tools.model_zoo.derived_labels import compute_colored_fraction, derive_clusters, inscribe_ellipse

RED, UNRIPE, LEAF = (30, 40, 210), (70, 170, 180), (40, 140, 50)


def make_circle(x, y, radius):
    return inscribe_ellipse(np.array([x - radius, y - radius, x + radius, y + radius], float))


@pytest.mark.parametrize("red_columns", [0, 20, 50, 80])
def test_colored_fraction_counts_skin_and_not_leaves_or_highlights(red_columns):
    image = np.full((100, 100, 3), UNRIPE, np.uint8)
    image[:, : 10 + red_columns] = RED
    cv2.rectangle(image, (0, 20), (100, 40), LEAF, -1)
    image[60:70] = 250
    square = np.array([[10, 10], [89, 10], [89, 89], [10, 89]], np.float32)
    assert compute_colored_fraction(image, square) == pytest.approx(red_columns / 80)


def test_clusters_are_chains_of_touching_fruit_of_similar_size():
    chain = [make_circle(20, 20 + 41 * step, 20) for step in range(3)]
    apart, far_behind = make_circle(100, 20, 20), make_circle(45, 61, 5)
    (hull,) = derive_clusters([apart, *chain, far_behind])
    assert shapely.bounds(shapely.polygons(hull)) == pytest.approx([0, 0, 40, 122])
    assert derive_clusters([apart]) == []
    assert derive_clusters([]) == []
