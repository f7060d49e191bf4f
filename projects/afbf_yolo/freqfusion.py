"""FreqFusion: the sum of a low-pass upsampled coarse map and a high-pass sharpened fine map."""

import torch
from mmyolo.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from .offset_generator import OffsetGenerator
from .ops import dynamic_filter


def create_log_hamming(size: int) -> Tensor:
    """Return the (size * size,) logit bias that weights a softmax by a 2D Hamming window."""
    window = torch.hamming_window(size, periodic=False)
    return torch.outer(window, window).log().flatten()


def _predict_logits(conv: nn.Conv2d, guide: Tensor, window: Tensor) -> Tensor:
    return F.conv2d(guide, conv.weight, window + conv.bias, padding=1)  # type: ignore[operator]


def _sharpen(x: Tensor, logits: Tensor) -> Tensor:
    """Add to `x` the high frequencies that the low-pass filter of `logits` removes."""
    return 2 * x - dynamic_filter(x, logits)


@MODELS.register_module()
class FreqFusion(nn.Module):
    """Fuses a (B, C, 2H, 2W) fine map and a (B, C, H, W) coarse map with per-pixel filters.

    Args:
        channels: Channels of both inputs and of the output, which has the fine map's shape.
        compressed_channels: Channels of the guidance maps, from which the filters are predicted.
        offset_generator: Resample the upsampled map at predicted offsets.
    """

    low_pass_window: Tensor
    high_pass_window: Tensor

    def __init__(self, channels: int, compressed_channels: int = 64, offset_generator: bool = False) -> None:
        super().__init__()
        self.compress_fine = nn.Conv2d(channels, compressed_channels, 1)
        self.compress_coarse = nn.Conv2d(channels, compressed_channels, 1)
        self.low_pass = nn.Conv2d(compressed_channels, 25, 3, padding=1)
        self.high_pass = nn.Conv2d(compressed_channels, 9, 3, padding=1)
        for conv in (self.compress_fine, self.compress_coarse):
            nn.init.xavier_uniform_(conv.weight)
        for conv in (self.low_pass, self.high_pass):
            nn.init.normal_(conv.weight, std=0.001)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
        self.offset_generator = OffsetGenerator(compressed_channels) if offset_generator else None
        self.register_buffer("low_pass_window", create_log_hamming(5), persistent=False)
        self.register_buffer("high_pass_window", create_log_hamming(3), persistent=False)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        fine_guide, coarse_guide = self.compress_fine(fine), self.compress_coarse(coarse)
        high_logits = _predict_logits(self.high_pass, fine_guide, self.high_pass_window)
        fine_guide = _sharpen(fine_guide, high_logits)
        low_logits = _predict_logits(self.low_pass, fine_guide, self.low_pass_window)
        low_logits = low_logits + dynamic_filter(self.low_pass(coarse_guide), low_logits, scale=2)
        high_logits = high_logits + dynamic_filter(self.high_pass(coarse_guide), low_logits, scale=2)
        upsampled = dynamic_filter(coarse, low_logits, scale=2)
        if self.offset_generator is not None:
            upsampled = self.offset_generator(upsampled, fine_guide, coarse_guide)
        return _sharpen(fine, high_logits) + upsampled
