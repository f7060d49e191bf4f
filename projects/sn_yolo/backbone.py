"""SN-YOLO's backbone wrapper: CPSCA, SPPF and the downsampled image for the neck, on any body."""

from collections.abc import Sequence

import torch.nn.functional as F
from mmengine.model import BaseModule
from mmyolo.models import SPPFBottleneck, YOLOv8CSPDarknet
from torch import Tensor, nn

from sn_yolo.registry import MODELS, register_module
from tomatodet.models.conv import SILU_CFG, build_conv, reset_conv_weights

COLOR_STRIDE = 16


@register_module
class C2fDarknet(YOLOv8CSPDarknet):
    """YOLOv8's backbone without its SPPF, as a body for `SNBackbone`. Takes its base class's arguments."""

    def build_stage_layer(self, stage_idx: int, setting: list) -> list:
        return super().build_stage_layer(stage_idx, [*setting[:-1], False])


@register_module
class SNBackbone(BaseModule):
    """Returns a body's feature maps at strides 8, 16 and 32, with attention and SPPF on the last.

    Args:
        body: Config of a backbone, or a list of configs to chain. Its last three outputs are used.
        out_channels: Channels of the three outputs.
        body_channels: Channels of the body's outputs, if 1x1 convolutions must map them to `out_channels`.
        attention: Config of the CPSCA before the SPPF, or None.
        pass_colours: Append the input image, average-pooled to stride 16, for `SNNeck`'s CPSCA.
        act_cfg: Activation of the 1x1 convolutions and the SPPF. The body has its own `act_cfg`.
        init_cfg: mmengine initialization config.
    """

    def __init__(
        self,
        body: dict | list[dict],
        out_channels: Sequence[int] = (64, 128, 256),
        body_channels: Sequence[int] | None = None,
        attention: dict | None = None,
        pass_colours: bool = False,
        act_cfg: dict = SILU_CFG,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.body = MODELS.build(body)
        self.projections = nn.ModuleList(
            build_conv(body_channels[level], channels, act_cfg=act_cfg) if body_channels else nn.Identity()
            for level, channels in enumerate(out_channels)
        )
        last_channels = out_channels[-1]
        self.attention = None
        if attention:
            self.attention = MODELS.build(
                dict(attention, in_channels=last_channels, stride=32 // COLOR_STRIDE)
            )
        self.sppf = SPPFBottleneck(last_channels, last_channels, act_cfg=act_cfg)
        self.pass_colours = pass_colours

    def init_weights(self) -> None:
        super().init_weights()
        if self.init_cfg is None:
            reset_conv_weights(self.projections)
            reset_conv_weights(self.sppf)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = [project(x) for project, x in zip(self.projections, self.body(images)[-3:], strict=True)]
        colors = F.avg_pool2d(images, COLOR_STRIDE)
        if self.attention is not None:
            features[-1] = self.attention(features[-1], colors)
        features[-1] = self.sppf(features[-1])
        return (*features, colors) if self.pass_colours else tuple(features)
