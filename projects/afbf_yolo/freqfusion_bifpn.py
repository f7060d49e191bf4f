"""AFBF-YOLO's neck: FreqFusion on the top-down path, weighted fusion on the bottom-up path."""

from collections.abc import Sequence

from mmyolo.models.utils import make_divisible, make_round
from mmyolo.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from tomatodet.models.conv import SILU_CFG, TorchInitModule, build_conv, set_activation

from .acmix import ACmix
from .c3k2 import C3k2
from .freqfusion import FreqFusion
from .weighted_fusion import WeightedFusion


class NearestFusion(nn.Module):
    """Nearest-neighbor upsampling and a sum: FreqFusion with filters that keep only the center tap."""

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return fine + F.interpolate(coarse, scale_factor=2)


@MODELS.register_module()
class FreqFusionBiFPN(TorchInitModule):
    """Takes feature maps at strides 4, 8, 16 and 32, and returns maps at strides 8, 16 and 32.

    Args:
        in_channels: Channels of the inputs, before `widen_factor`.
        out_channels: Channels of the outputs, before `widen_factor`.
        fusion_channels: Channels of every fusion, before `widen_factor`.
        deepen_factor: Multiplies the two inner blocks of each C3k2.
        widen_factor: Multiplies all channel counts.
        acmix: Pass each output through ACmix before it feeds the head and the next level.
        freqfusion: Use FreqFusion. Otherwise the top-down path upsamples and adds, which quantizes well.
        offset_generator: Enable FreqFusion's resampling.
        act_cfg: Config of the activation.
        all_nested: Use C3k inner blocks in every C3k2, as the m and larger scales do, not only at stride 32.
        init_cfg: mmengine initialization config.
    """

    def __init__(
        self,
        in_channels: Sequence[int] = (128, 512, 512, 1024),
        out_channels: Sequence[int] = (256, 512, 1024),
        fusion_channels: int = 256,
        deepen_factor: float = 1.0,
        widen_factor: float = 1.0,
        acmix: bool = False,
        freqfusion: bool = True,
        offset_generator: bool = False,
        act_cfg: dict = SILU_CFG,
        all_nested: bool = False,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        in2, *level_channels = (make_divisible(c, widen_factor) for c in in_channels)
        out_channels = [make_divisible(c, widen_factor) for c in out_channels]
        channels = make_divisible(fusion_channels, widen_factor)
        num_blocks = make_round(2, deepen_factor)
        self.lateral = nn.ModuleList(build_conv(c, channels) for c in level_channels)
        self.freqfusion = nn.ModuleList(
            FreqFusion(channels, min(channels, 64), offset_generator) if freqfusion else NearestFusion()
            for _ in range(2)
        )
        self.top_down = nn.ModuleList(C3k2(channels, channels, num_blocks, all_nested) for _ in range(2))
        self.downsample = nn.ModuleList(
            build_conv(c, channels, 3, stride=2) for c in (in2, *out_channels[:2])
        )
        self.fusion = nn.ModuleList(WeightedFusion(num_inputs) for num_inputs in (3, 3, 2))
        self.bottom_up = nn.ModuleList(
            C3k2(channels, c, num_blocks, nested=all_nested or level == 2)
            for level, c in enumerate(out_channels)
        )
        self.acmix = nn.ModuleList(ACmix(c) if acmix else nn.Identity() for c in out_channels)
        set_activation(self, act_cfg)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        previous, *levels = inputs
        in3, in4, in5 = (conv(x) for conv, x in zip(self.lateral, levels, strict=True))
        inner4 = self.top_down[0](self.freqfusion[0](in4, in5))
        inner3 = self.top_down[1](self.freqfusion[1](in3, inner4))
        outputs = []
        for level, laterals in enumerate([(in3, inner3), (in4, inner4), (in5,)]):
            fused = self.fusion[level]([self.downsample[level](previous), *laterals])
            previous = self.acmix[level](self.bottom_up[level](fused))
            outputs.append(previous)
        return tuple(outputs)
