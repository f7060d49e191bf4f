"""C2PSA, YOLO11's global self-attention on half of the last stage's channels."""

import torch
from torch import Tensor, nn

from tomatodet.models.conv import build_conv


class Attention(nn.Module):
    """Self-attention with heads of about 64 channels, half as wide keys and a depthwise position term."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.heads = max(n for n in range(1, max(channels // 64, 1) + 1) if channels % n == 0)
        self.value_dim = channels // self.heads
        self.key_dim = self.value_dim // 2
        self.qkv = build_conv(channels, channels + 2 * self.heads * self.key_dim, act_cfg=None)
        self.position = build_conv(channels, channels, 3, groups=channels, act_cfg=None)
        self.project = build_conv(channels, channels, act_cfg=None)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        tokens = self.qkv(x).permute(0, 2, 3, 1).reshape(batch, height * width, self.heads, -1)
        query, key, value = tokens.transpose(1, 2).split([self.key_dim, self.key_dim, self.value_dim], -1)
        attended = (query @ key.transpose(2, 3) * self.key_dim**-0.5).softmax(-1) @ value

        def merge_heads(heads: Tensor) -> Tensor:
            return heads.transpose(1, 2).reshape(batch, height, width, channels).permute(0, 3, 1, 2)

        return self.project(merge_heads(attended) + self.position(merge_heads(value)))


class PSABlock(nn.Module):
    """Residual attention, then a residual feed-forward network."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.attention = Attention(channels)
        self.feed_forward = nn.Sequential(
            build_conv(channels, 2 * channels), build_conv(2 * channels, channels, act_cfg=None)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.feed_forward(x)


class C2PSA(nn.Module):
    """Passes half of the `channels` through `num_blocks` `PSABlock`s. Keeps the input shape."""

    def __init__(self, channels: int, num_blocks: int = 1) -> None:
        super().__init__()
        self.main_conv = build_conv(channels, channels)
        self.blocks = nn.Sequential(*(PSABlock(channels // 2) for _ in range(num_blocks)))
        self.final_conv = build_conv(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        shortcut, attended = self.main_conv(x).chunk(2, 1)
        return self.final_conv(torch.cat([shortcut, self.blocks(attended)], 1))
