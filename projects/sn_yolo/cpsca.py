"""CPSCA: color-prior spatial and channel attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sn_yolo.registry import register_module

# The RGB channels that each prior averages.
COLOR_CHANNELS = {"red": slice(0, 1), "green": slice(1, 2), "blue": slice(2, 3), "mean": slice(0, 3)}
PRIORS = (*COLOR_CHANNELS, "feature", "none")


class ChannelGate(nn.Module):
    """Maps (B, C, H, W) features to (B, C, 1, 1) weights in (0, 1), from each channel's mean and maximum."""

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        hidden_channels = max(channels // reduction, 1)
        self.squeeze = nn.Conv2d(channels, hidden_channels, 1, bias=False)
        self.excite = nn.Conv2d(hidden_channels, channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        mean, maximum = x.mean((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
        return self.excite(self.squeeze(mean).relu() + self.squeeze(maximum).relu()).sigmoid()


class SpatialGate(nn.Module):
    """Maps (B, C, H, W) features and a (B, 1, H, W) prior to the (B, 1, H, W) attention map, in (0, 1)."""

    def __init__(self, with_prior: bool) -> None:
        super().__init__()
        self.colour = nn.Conv2d(1, 1, 1) if with_prior else None  # the spelling is a state-dict key
        self.conv = nn.Conv2d(2 + with_prior, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor, prior: Tensor | None) -> Tensor:
        planes = [x.mean(1, keepdim=True), x.amax(1, keepdim=True)]
        if self.colour is not None:
            planes.append(self.colour(prior))
        return self.conv(torch.cat(planes, 1)).sigmoid()


@register_module
class CPSCA(nn.Module):
    """Channel attention, then spatial attention with a color plane as an additional input.

    Args:
        in_channels: Channels of the features.
        prior: `red`, `green`, `blue` or `mean` read the RGB image passed to `forward`. `feature` reads the
            features' first channel and `none` omits the plane; these two need no image.
        stride: Ratio of the image's resolution to the features' resolution.
        reduction: Ratio of `in_channels` to the channel attention's hidden channels.
    """

    def __init__(self, in_channels: int, prior: str = "red", stride: int = 1, reduction: int = 16) -> None:
        super().__init__()
        if prior not in PRIORS:
            raise ValueError(f"CPSCA's `prior` must be one of {', '.join(PRIORS)}, got {prior!r}")
        self.prior = prior
        self.stride = stride
        self.channel_gate = ChannelGate(in_channels, reduction)
        self.spatial_gate = SpatialGate(with_prior=prior != "none")

    def forward(self, x: Tensor, image: Tensor | None = None) -> Tensor:
        """Reweight (B, C, H, W) features, given a (B, 3, H * stride, W * stride) RGB image."""
        x = x * self.channel_gate(x)
        return x * self.spatial_gate(x, self._compute_prior(x, image))

    def _compute_prior(self, x: Tensor, image: Tensor | None) -> Tensor | None:
        if self.prior == "none":
            return None
        if self.prior == "feature":
            return x[:, :1]
        if image is None:
            raise ValueError(
                f"CPSCA with prior={self.prior!r} needs the image: wrap the backbone in SNBackbone with "
                "pass_colours=True, or set prior='feature'"
            )
        if self.stride > 1:
            image = F.avg_pool2d(image, self.stride)
        return image[:, COLOR_CHANNELS[self.prior]].mean(1, keepdim=True)
