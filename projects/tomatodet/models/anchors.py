"""The anchor grid, and the distance distributions that each anchor predicts for its box's four sides."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def flatten_levels(maps: Sequence[Tensor]) -> Tensor:
    """Concatenate (B, C, H, W) maps to (B, A, C), level by level in row-major order."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], 1)


def generate_anchors(maps: Sequence[Tensor], strides: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Generate one anchor for each cell, in the order of `flatten_levels`.

    Args:
        maps: Each level's (B, C, H, W) feature map.
        strides: Each level's stride in pixels.

    Returns:
        The (A, 2) cell centers as (x, y) pixels, and their (A, 1) strides.
    """
    points, anchor_strides = [], []
    for level, stride in zip(maps, strides, strict=True):
        rows, columns = (torch.arange(size, device=level.device) for size in level.shape[2:])
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        centers = (torch.stack([x, y], -1).reshape(-1, 2).float() + 0.5) * stride
        points.append(centers)
        anchor_strides.append(torch.full_like(centers[:, :1], stride))
    return torch.cat(points), torch.cat(anchor_strides)


def decode_distances(logits: Tensor) -> Tensor:
    """Convert (..., 4 * bins) logits to (..., 4) expected distances in cells: left, top, right, bottom."""
    bin_count = logits.shape[-1] // 4
    probs = logits.unflatten(-1, (4, bin_count)).float().softmax(-1)
    return (probs * torch.arange(bin_count, device=logits.device, dtype=torch.float32)).sum(-1)


def distribution_focal_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Compute the cross-entropy against the two bins that enclose each target distance.

    Args:
        logits: (N, 4 * bins) distance logits.
        distances: (N, 4) target distances in cells. They are clamped to the bins' range.

    Returns:
        The (N,) mean over the four sides.
    """
    bin_count = logits.shape[-1] // 4
    log_probs = F.log_softmax(logits.unflatten(-1, (4, bin_count)).float(), -1)
    distances = distances.clamp(0, bin_count - 1.01).unsqueeze(-1)
    weights = (1 - (distances - torch.arange(bin_count, device=logits.device)).abs()).clamp(min=0)
    return -(weights * log_probs).sum(-1).mean(-1)
