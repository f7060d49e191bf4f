"""ProbIoU: the similarity of two oriented boxes, each modeled as a Gaussian."""

import torch
from torch import Tensor

EPS = 1e-7


def _compute_covariance(bboxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the xx, yy and xy entries of the covariance of a uniform density on each box."""
    var_w, var_h = bboxes[..., 2].square() / 12, bboxes[..., 3].square() / 12
    cos, sin = bboxes[..., 4].cos(), bboxes[..., 4].sin()
    return var_w * cos**2 + var_h * sin**2, var_w * sin**2 + var_h * cos**2, (var_w - var_h) * cos * sin


def probiou(bboxes1: Tensor, bboxes2: Tensor) -> Tensor:
    """Compute one minus the Hellinger distance of the boxes' Gaussians.

    Args:
        bboxes1: (..., 5) boxes as (cx, cy, w, h, angle in radians).
        bboxes2: (..., 5) boxes that broadcast against `bboxes1`.

    Returns:
        The (...) similarity, in [0, 1].
    """
    covariances = zip(_compute_covariance(bboxes1), _compute_covariance(bboxes2), strict=True)
    xx, yy, xy = ((first + second) / 2 for first, second in covariances)
    # sqrt(det1 * det2) from the sides: it is exact for thin boxes and has a gradient at zero size.
    mean_determinant = bboxes1[..., 2] * bboxes1[..., 3] * bboxes2[..., 2] * bboxes2[..., 3] / 144
    determinant = torch.maximum(xx * yy - xy**2, mean_determinant) + EPS
    dx, dy = (bboxes1[..., :2] - bboxes2[..., :2]).unbind(-1)
    offset_term = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / determinant / 8
    shape_term = (determinant / (mean_determinant + EPS)).log() / 2
    bhattacharyya = (offset_term + shape_term).clamp(EPS, 100)
    return 1 - (EPS - torch.expm1(-bhattacharyya)).sqrt()
