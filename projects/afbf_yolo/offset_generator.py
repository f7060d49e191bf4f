"""FreqFusion's offset generator: resampling guided by the similarity of neighboring features."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

GROUPS = 4
NEIGHBORS = [(row, column) for row in (0, 2, 4) for column in (0, 2, 4) if (row, column) != (2, 2)]


def append_neighbor_similarity(x: Tensor) -> Tensor:
    """Append each pixel's cosine similarity to its eight neighbors at dilation 2 (0 outside)."""
    height, width = x.shape[2:]
    normalized = F.normalize(x, dim=1, eps=1e-8)
    padded = F.pad(normalized, (2, 2, 2, 2))
    similarities = [
        (normalized * padded[:, :, row : row + height, column : column + width]).sum(1, keepdim=True)
        for row, column in NEIGHBORS
    ]
    return torch.cat([x, *similarities], 1)


class OffsetGenerator(nn.Module):
    """Resamples each of four channel groups of an upsampled map at a gated, predicted offset."""

    def __init__(self, guide_channels: int) -> None:
        super().__init__()
        self.fine_norm = nn.GroupNorm(8, guide_channels)
        self.coarse_norm = nn.GroupNorm(8, guide_channels)
        in_channels = guide_channels + len(NEIGHBORS)
        # Output channels: (offset or gate, x or y, group), and for the coarse map then the four sub-pixels.
        self.fine_conv = nn.Conv2d(in_channels, 2 * 2 * GROUPS, 3, padding=1)
        self.coarse_conv = nn.Conv2d(in_channels, 2 * 2 * GROUPS * 4, 3, padding=1)
        for conv in (self.fine_conv, self.coarse_conv):
            for half in conv.weight.data.chunk(2):
                nn.init.xavier_uniform_(half)
            nn.init.zeros_(conv.bias)  # type: ignore[arg-type]

    def forward(self, upsampled: Tensor, fine_guide: Tensor, coarse_guide: Tensor) -> Tensor:
        batch, channels, height, width = upsampled.shape
        from_fine = self.fine_conv(append_neighbor_similarity(self.fine_norm(fine_guide)))
        from_coarse = self.coarse_conv(append_neighbor_similarity(self.coarse_norm(coarse_guide)))
        # Half precision cannot address single pixels of a large map.
        dtype = torch.promote_types(upsampled.dtype, torch.float32)
        offset, gate = (from_fine + F.pixel_shuffle(from_coarse, 2)).to(dtype).chunk(2, 1)
        shift_x, shift_y = (2 * offset * gate.sigmoid()).chunk(2, 1)  # in fine pixels
        x = torch.arange(width, device=upsampled.device) + 0.5 + shift_x
        y = torch.arange(height, device=upsampled.device)[:, None] + 0.5 + shift_y
        grid = torch.stack([2 * x / width - 1, 2 * y / height - 1], -1).flatten(0, 1)
        groups = upsampled.reshape(batch * GROUPS, channels // GROUPS, height, width).to(dtype)
        resampled = F.grid_sample(groups, grid, padding_mode="border", align_corners=False)
        return resampled.reshape(upsampled.shape).to(upsampled.dtype)
