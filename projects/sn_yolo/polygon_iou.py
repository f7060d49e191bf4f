"""The exact, differentiable IoU of oriented boxes. Unlike ProbIoU, it depends on a square's angle."""

import torch
from torch import Tensor

from sn_yolo.rotation import rotate_vectors

MIN_EDGE_COMPONENT = 1e-5  # an edge with a smaller x or y component is parallel to the other axis


def polygon_iou(bboxes1: Tensor, bboxes2: Tensor) -> Tensor:
    """Compute the IoU of oriented boxes in plain torch, on any device.

    In the frame of the second box, clamping the first's perimeter into it leaves a path that encloses exactly
    the intersection. The path's vertices are the corners and the edges' crossings of the four clamping
    lines, so the shoelace formula gives its area, with no special case for collinear edges.

    Args:
        bboxes1: (..., 5) boxes as (cx, cy, w, h, angle in radians).
        bboxes2: (..., 5) boxes that broadcast against `bboxes1`.

    Returns:
        The (...) IoU.
    """
    bboxes1, bboxes2 = (bboxes[..., None, :] for bboxes in torch.broadcast_tensors(bboxes1, bboxes2))
    center = rotate_vectors(bboxes1[..., :2] - bboxes2[..., :2], -bboxes2[..., 4])
    # The unit square's corners, computed on the device: copying a constant to a GPU synchronizes.
    corner_y = (torch.arange(4, device=bboxes1.device) // 2).to(bboxes1.dtype) - 0.5
    unit_corners = torch.stack([corner_y.roll(-1), corner_y], 1)
    corners = center + rotate_vectors(unit_corners * bboxes1[..., 2:4], bboxes1[..., 4] - bboxes2[..., 4])
    edges = corners.roll(-1, -2) - corners
    half_extents = bboxes2[..., 2:4] / 2

    steps = edges.masked_fill(edges.abs() < MIN_EDGE_COMPONENT, MIN_EDGE_COMPONENT)
    crossings = [(-half_extents - corners) / steps, (half_extents - corners) / steps]
    fractions = torch.cat([torch.zeros_like(edges[..., :1]), *crossings], -1).clamp(0, 1).sort().values
    path = (corners[..., None, :] + fractions[..., None] * edges[..., None, :]).flatten(-3, -2)
    x, y = torch.where(path.abs() > half_extents, path.sign() * half_extents, path).unbind(-1)
    intersection = ((x * y.roll(-1, -1) - y * x.roll(-1, -1)).sum(-1) / 2).clamp(min=0)

    areas = bboxes1[..., 0, 2] * bboxes1[..., 0, 3] + bboxes2[..., 0, 2] * bboxes2[..., 0, 3]
    return intersection / (areas - intersection).clamp(min=1e-7)
