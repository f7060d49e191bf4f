"""A head's box and angle branches, evaluated only at selected anchors.

Each 3x3 convolution becomes a matrix product on gathered patches. The first runs once for each cell next to
a selected anchor, so a crowded image costs no more arithmetic than the dense branches.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn
from torch.nn import functional as F

# Row counts are rounded up to a multiple of this, so that a runtime prepares few kernels and no empty one.
ROW_MULTIPLE = 32
_ELEMENTWISE_ACTIVATIONS = (nn.SiLU, nn.ReLU, nn.ReLU6, nn.Hardswish, nn.LeakyReLU)


def _is_plain_conv(conv: object, kernel_size: int) -> bool:
    if not isinstance(conv, nn.Conv2d) or conv.bias is None:
        return False
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    return geometry == ((kernel_size,) * 2, (1, 1), (kernel_size // 2,) * 2, (1, 1), 1, "zeros")


def _is_hidden_layer(layer: nn.Module) -> bool:
    return (
        isinstance(layer, ConvModule)
        and isinstance(getattr(layer, "activate", None), _ELEMENTWISE_ACTIVATIONS)
        and not layer.with_norm
        and _is_plain_conv(layer.conv, 3)
    )


def can_be_sparse(branches: Sequence[Any]) -> bool:
    """Return whether each branch, its norms folded, is YOLOv8's: two activated 3x3 convolutions and a 1x1."""
    for branch in branches:
        if not isinstance(branch, nn.Sequential) or len(branch) != 3:
            return False
        if not (_is_hidden_layer(branch[0]) and _is_hidden_layer(branch[1]) and _is_plain_conv(branch[2], 1)):
            return False
    return len({repr(layer.activate) for branch in branches for layer in branch[:2]}) == 1


def _merge_convs(convs: Sequence[Any], shared_input: bool) -> nn.Linear:
    """Build one linear layer for all outputs of `convs`, from a flattened (row, column, channel) patch."""
    tap_weights = zip(*(conv.weight.flatten(2).unbind(2) for conv in convs), strict=True)
    weight = torch.cat([torch.cat(tap) if shared_input else torch.block_diag(*tap) for tap in tap_weights], 1)
    merged = nn.Linear(weight.shape[1], weight.shape[0])
    merged.weight = nn.Parameter(weight, requires_grad=False)
    merged.bias = nn.Parameter(torch.cat([conv.bias for conv in convs]), requires_grad=False)
    return merged


def _pad_indices(indices: Tensor) -> Tensor:
    return torch.cat([indices, indices.new_zeros(ROW_MULTIPLE - indices.shape[0] % ROW_MULTIPLE)])


def _gather_patches(cells: Tensor, patch_indices: Tensor) -> Tensor:
    """Map (M, C) cells and (N, 9) indices, from 1 and with 0 for padding, to (N, 9 * C) patches."""
    return F.pad(cells, (0, 0, 1, 0))[patch_indices].reshape(-1, 9 * int(cells.shape[1]))


class SparseBranches(nn.Module):
    """One level's branches, merged. `can_be_sparse` says which branches qualify."""

    def __init__(self, branches: Sequence[nn.Sequential]) -> None:
        super().__init__()
        self.activate = branches[0].get_submodule("0.activate")
        self.first = _merge_convs([branch[0].conv for branch in branches], shared_input=True)
        self.second = _merge_convs([branch[1].conv for branch in branches], shared_input=False)
        self.output = _merge_convs([branch[2] for branch in branches], shared_input=False)

    def forward(self, feature: Tensor, mask: Tensor, indices: Tensor) -> Tensor:
        """Return (N, outputs) from (1, C, H, W) features, an (H * W,) mask of anchors and its N indices."""
        _, channels, height, width = feature.shape
        cell_indices = F.pad(torch.arange(1, height * width + 1).reshape(height, width), (1, 1, 1, 1))
        shifted = [cell_indices[y : y + height, x : x + width] for y in range(3) for x in range(3)]
        neighbors = torch.stack(shifted, -1).reshape(-1, 9)

        is_needed = F.max_pool2d(mask.reshape(1, 1, height, width).float(), 3, 1, 1).flatten().int()
        patch_indices = neighbors[_pad_indices(is_needed.nonzero().flatten())]
        cells = feature.permute(0, 2, 3, 1).reshape(-1, int(channels))
        hidden = self.activate(self.first(_gather_patches(cells, patch_indices)))

        hidden_indices = F.pad(is_needed.cumsum(0), (1, 0))
        patch_indices = hidden_indices[neighbors[_pad_indices(indices)]]
        hidden = self.activate(self.second(_gather_patches(hidden, patch_indices)))
        return self.output(hidden)[: indices.shape[0]]


class DenseBranches(nn.Module):
    """The interface of `SparseBranches` for any other branches."""

    def __init__(self, branches: Sequence[nn.Module]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, feature: Tensor, mask: Tensor, indices: Tensor) -> Tensor:
        return torch.cat([branch(feature) for branch in self.branches], 1).flatten(2)[0].T[indices]
