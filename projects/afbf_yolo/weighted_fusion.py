"""BiFPN's learned sum of equally shaped maps."""

from collections.abc import Sequence

import torch
from mmyolo.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F


@MODELS.register_module()
class WeightedFusion(nn.Module):
    """sum(w * x) / (sum(SiLU(w)) + 1e-4). The coefficients do not sum to one.

    Args:
        num_inputs: The number of feature maps, all of one shape.
    """

    def __init__(self, num_inputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(num_inputs))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        coefficients = (self.weight / (F.silu(self.weight).sum() + 1e-4)).unbind()
        first, *rest = (c * x for c, x in zip(coefficients, maps, strict=True))
        return sum(rest, first)
