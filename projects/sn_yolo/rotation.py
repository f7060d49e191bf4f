"""Rotation of vectors between the image's coordinate frame and a box's."""

import torch
from torch import Tensor


def rotate_vectors(vectors: Tensor, angles: Tensor) -> Tensor:
    """Rotate (..., 2) vectors by (...) angles in radians: clockwise in an image, where y points down."""
    x, y = vectors.unbind(-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1)
