"""C3k2, YOLO11's cross-stage block."""

import torch
from torch import Tensor, nn

from tomatodet.models.conv import build_conv


class Bottleneck(nn.Module):
    """Two 3x3 convolutions with a residual connection."""

    def __init__(self, channels: int, hidden_channels: int) -> None:
        super().__init__()
        self.conv1 = build_conv(channels, hidden_channels, 3)
        self.conv2 = build_conv(hidden_channels, channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv2(self.conv1(x))


class C3k(nn.Module):
    """Two half-width branches, one of them through two bottlenecks."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = channels // 2
        self.main_conv = build_conv(channels, hidden_channels)
        self.short_conv = build_conv(channels, hidden_channels)
        self.blocks = nn.Sequential(
            Bottleneck(hidden_channels, hidden_channels), Bottleneck(hidden_channels, hidden_channels)
        )
        self.final_conv = build_conv(2 * hidden_channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.final_conv(torch.cat([self.blocks(self.main_conv(x)), self.short_conv(x)], 1))


class C3k2(nn.Module):
    """A C2f block whose inner blocks are residual bottlenecks or C3k blocks.

    Args:
        in_channels: Input channels.
        out_channels: Output channels.
        num_blocks: The number of inner blocks.
        nested: Use C3k inner blocks.
        expand_ratio: Ratio of the inner blocks' channels to `out_channels`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_blocks: int = 1,
        nested: bool = False,
        expand_ratio: float = 0.5,
    ) -> None:
        super().__init__()
        hidden_channels = int(out_channels * expand_ratio)
        self.main_conv = build_conv(in_channels, 2 * hidden_channels)
        self.blocks = nn.ModuleList(
            C3k(hidden_channels) if nested else Bottleneck(hidden_channels, hidden_channels // 2)
            for _ in range(num_blocks)
        )
        self.final_conv = build_conv((2 + num_blocks) * hidden_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        outputs = [self.main_conv(x)]
        x = outputs[0].chunk(2, 1)[1]
        if self.training:
            x = x.clone()  # torch adds a channel slice several times slower than a contiguous map
        for block in self.blocks:
            x = block(x)
            outputs.append(x)
        return self.final_conv(torch.cat(outputs, 1))
