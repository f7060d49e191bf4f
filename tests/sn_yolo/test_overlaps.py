import math

import numpy as np
import pytest
import shapely
import torch

from sn_yolo.losses import ProbIoULoss
from sn_yolo.polygon_iou import polygon_iou
from sn_yolo.probiou import probiou
from tomatodet.structures.bbox import rboxes_to_corners

KNOWN_VALUES = [
    ((10, 10, 4, 8, math.pi / 2), (10, 10, 8, 4, 0), 0.999553, 1),
    ((12, 11, 8, 4, 0), (10, 10, 8, 4, 0), 0.586514, 0.3913),
    ((10, 10, 8, 4, math.pi / 2), (10, 10, 8, 4, 0), 0.552786, 0.3333),
    ((11, 9, 6, 5, 0.3), (10, 10, 8, 4, 0.8), 0.587962, 0.4402),
    ((10, 10, 6, 6, math.pi / 4), (10, 10, 6, 6, 0), 0.999553, 0.7071),
    ((18, 10, 8, 4, 0), (10, 10, 8, 4, 0), 0.118598, 0),
]


def sample_rboxes(count, seed):
    unit = torch.rand(count, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return unit * torch.tensor([10, 10, 15, 15, 8]) + torch.tensor([0, 0, 1, 1, -4])


def compute_shapely_iou(first, second):
    a, b = (shapely.polygons(rboxes_to_corners(boxes.double().numpy())) for boxes in (first, second))
    intersection = shapely.area(shapely.intersection(a, b, grid_size=1e-9))
    return intersection / (shapely.area(a) + shapely.area(b) - intersection)


@pytest.mark.parametrize(("first", "second", "gaussian", "polygon"), KNOWN_VALUES)
def test_known_values(first, second, gaussian, polygon):
    first, second = torch.tensor([first], dtype=torch.float32), torch.tensor([second], dtype=torch.float32)
    assert probiou(first, second).item() == pytest.approx(gaussian, abs=2e-6)
    assert polygon_iou(first, second).item() == pytest.approx(polygon, abs=5e-5)
    loss = ProbIoULoss(polygon_share=0.25, loss_weight=2)(first, second, weight=torch.tensor([3.0]))
    assert loss.item() == pytest.approx(6 * (1 - 0.75 * gaussian - 0.25 * polygon), abs=1e-4)


@pytest.mark.parametrize(("mode", "expected"), [("square", 8 / 9), ("log", math.log(3))])
def test_loss_modes(mode, expected):
    pred, target = torch.tensor([[[10, 10, 8, 4, math.pi / 2]], [[10, 10, 8, 4, 0]]])  # IoU 1/3
    assert ProbIoULoss(polygon_share=1, mode=mode)(pred, target).item() == pytest.approx(expected, abs=1e-5)


def test_probiou_matches_the_matrix_formula():
    first, second = sample_rboxes(200, 0), sample_rboxes(200, 1)
    # The corners have three times the covariance of a uniform density.
    a, b = (
        np.stack([np.cov(c.T, bias=True) / 3 for c in rboxes_to_corners(x.numpy())]) for x in (first, second)
    )
    mean, offset, det = (a + b) / 2, (first - second)[:, :2].numpy(), np.linalg.det
    distance = np.einsum("ni,nij,nj->n", offset, np.linalg.inv(mean), offset) / 8
    distance += np.log(det(mean) / np.sqrt(det(a) * det(b))) / 2
    np.testing.assert_allclose(probiou(first, second), 1 - np.sqrt(1 - np.exp(-distance)), atol=1e-5)


def test_polygon_iou_matches_shapely():
    first, second = sample_rboxes(2000, 0).float(), sample_rboxes(2000, 1).float()
    np.testing.assert_allclose(polygon_iou(first, second), compute_shapely_iou(first, second), atol=1e-5)


@pytest.mark.parametrize("rotation", [0, 1e-7, 1e-5, 1e-3])
@pytest.mark.parametrize("shift", [0, 0.3, 1])
def test_polygon_iou_is_exact_with_bounded_gradients_on_collinear_edges(rotation, shift):
    second = sample_rboxes(300, 2).float()
    first = second.clone()
    first[:, :2] += shift * second[:, 2:3] * torch.stack([second[:, 4].cos(), second[:, 4].sin()], 1)
    first[:, 4] += rotation
    overlap = polygon_iou(first.requires_grad_(), second)
    np.testing.assert_allclose(overlap.detach(), compute_shapely_iou(first.detach(), second), atol=1e-4)
    assert torch.autograd.grad(overlap.sum(), first)[0].abs().max() < 20


def test_polygon_iou_gradient_matches_finite_differences():
    second = sample_rboxes(40, 4)
    assert torch.autograd.gradcheck(lambda x: polygon_iou(x, second), sample_rboxes(40, 3).requires_grad_())


def test_only_the_polygon_term_has_an_angle_gradient_for_a_square():
    gt_bbox = torch.tensor([[0.0, 0, 6, 6, 0]])
    square = torch.tensor([[0.5, 0, 6, 6, 0.3]], requires_grad=True)
    plain, mixed = (
        torch.autograd.grad(ProbIoULoss(fraction)(square, gt_bbox), square)[0] for fraction in (0, 0.5)
    )
    assert abs(plain[0, 4]) < 1e-6 and mixed[0, 4] > 0.05


def test_loss_is_finite_at_extreme_sizes_in_half_precision():
    sides = torch.cartesian_prod(*[torch.tensor([0, 1e-3, 1, 600])] * 4)
    first, second = torch.full((2, len(sides), 5), 0.7).unbind()
    first, second = first.clone(), second.clone()
    first[:, 2:4], second[:, 2:4] = sides[:, :2], sides[:, 2:]
    first = first.bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        loss = ProbIoULoss(polygon_share=0.5)(first, second)
    assert loss.isfinite() and torch.autograd.grad(loss, first)[0].isfinite().all()
