import numpy as np
import pytest

from tomatodet.structures.letterbox import get_input_shape, letterbox


@pytest.mark.parametrize("size", [(480, 640), (720, 1280), (641, 481), (3024, 4032), (90, 50), (300, 3001)])
def test_letterbox_maps_a_point_by_its_scale(size):
    image = np.zeros((*size, 3), np.uint8)
    top, left = size[0] * 6 // 10, size[1] * 7 // 10
    image[top : top + size[0] // 5, left : left + size[1] // 5, 2] = 255
    network_input, scale = letterbox(image, 640)
    assert network_input.shape[:2] == get_input_shape(*size, 640) and max(network_input.shape) == 640
    assert min(network_input.shape[:2]) < max(min(size) * scale + 32, 129)
    red = network_input[..., 2].astype(float) - network_input[..., 0]
    centroid = [(red * (axis + 0.5)).sum() / red.sum() for axis in np.indices(red.shape)]
    expected = scale * np.array([top + size[0] // 5 / 2, left + size[1] // 5 / 2])
    assert centroid == pytest.approx(expected, abs=0.3)
