"""ACmix: window attention and convolution on shared projections."""

import math

import torch
from mmyolo.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from .ops import window_attention
from .ops.windows import HEADS, get_last_index


@MODELS.register_module()
class ACmix(nn.Module):
    """Four-head attention over 7x7 windows plus a 3x3 convolution. Keeps the (B, C, H, W) input shape.

    Args:
        in_channels: Input and output channels, a multiple of 4.
    """

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        if in_channels % HEADS:
            raise ValueError(f"ACmix's `in_channels` must be a multiple of {HEADS}, got {in_channels}")
        self.head_dim = in_channels // HEADS
        self.merged_groups = math.gcd(self.head_dim, 4)
        self.qkv = nn.Conv2d(in_channels, 3 * in_channels, 1)
        self.position = nn.Conv2d(2, self.head_dim, 1)
        # Only position differences matter, so this bias cancels. The paper's parameter count includes it.
        self.position.bias.requires_grad_(False)  # type: ignore[union-attr]
        self.mix = nn.Linear(3 * HEADS, 9, bias=False)
        self.shift = nn.Parameter(torch.eye(9).reshape(9, 3, 3).repeat(in_channels, 1, 1, 1))
        self.attention_rate = nn.Parameter(torch.tensor([0.5]))
        self.conv_rate = nn.Parameter(torch.tensor([0.5]))
        self.folded: nn.ParameterList | None = None

    def forward(self, x: Tensor) -> Tensor:
        folded = list(self.folded or self._fold_weights())
        weights, biases, kernels = folded[:3], folded[3:6], folded[6:]
        query, key, value = (F.conv2d(x, *projection) for projection in zip(weights, biases, strict=True))
        attended = window_attention(query, self._add_positions(key), value)
        out = attended * self.attention_rate.to(attended.dtype)
        for projected, kernel in zip((query, key, value), kernels, strict=True):
            out = out + F.conv2d(projected, kernel, padding=1, groups=self.head_dim // self.merged_groups)
        return out

    def switch_to_deploy(self) -> None:
        """Precompute the convolutions' weights. For inference only."""
        self.merged_groups = math.gcd(self.head_dim, 2)  # 8 channels fill an AVX2 kernel's accumulators
        self.folded = nn.ParameterList(
            nn.Parameter(p.detach().contiguous(), False) for p in self._fold_weights()
        )

    def switch_to_counting(self) -> None:
        """Omit the zero padding of merged groups, so that a FLOP count does not include it."""
        self.merged_groups, self.folded = 1, None

    def _fold_weights(self) -> list[Tensor]:
        """Return the 1x1 weights, biases and 3x3 kernels of the scaled query, the key and the value.

        The projections interleave their heads. That makes the mix and the shifts one convolution in groups of
        four channels, which are merged, with zero padding, into groups that fill a CPU's vectors.
        """
        weights, biases = (
            p.unflatten(0, (3, HEADS, self.head_dim)).transpose(1, 2).flatten(1, 2)
            for p in self.qkv.parameters()
        )
        with torch.autocast(self.shift.device.type, enabled=False):
            merged = (self.conv_rate * self.mix.weight.T) @ self.shift.flatten(2)
        groups = merged.reshape(-1, self.merged_groups, HEADS, 3, HEADS, 3, 3).movedim(3, 0)
        identity = torch.eye(self.merged_groups, device=merged.device, dtype=merged.dtype)[
            :, None, :, None, None, None
        ]
        kernels = (groups.unsqueeze(4) * identity).flatten(4, 5).flatten(1, 3)
        (weight, *weight_kv), (bias, *bias_kv), (kernel, *kernel_kv) = weights, biases, kernels
        scale = self.head_dim**-0.5
        return [weight * scale, *weight_kv, bias * scale, *bias_kv, kernel / scale, *kernel_kv]

    def _add_positions(self, key: Tensor) -> Tensor:
        """In q.(k + p_query - p_key), only p_key varies within a window, so subtract it from the keys."""
        x_weight, y_weight = self.position.weight.expand(-1, -1, HEADS, 1).transpose(0, 1).flatten(1).unbind()
        rows, columns = (
            2
            * torch.arange(n, device=key.device).to(x_weight.dtype)
            / get_last_index(n, key.device).clamp(min=1)
            - 1
            for n in key.shape[2:]
        )
        position = (columns[:, None] * x_weight + rows[:, None, None] * y_weight).to(key.dtype)
        return key - position.permute(2, 0, 1)
