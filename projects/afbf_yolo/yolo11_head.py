"""YOLO11's head: YOLOv8's, with a depthwise-separable class branch."""

from mmcv.cnn import ConvModule
from mmyolo.models.dense_heads import YOLOv8HeadModule
from mmyolo.registry import MODELS
from torch import nn

from tomatodet.models.conv import reset_conv_weights


@MODELS.register_module()
class YOLO11HeadModule(YOLOv8HeadModule):
    """Takes the arguments of mmyolo's `YOLOv8HeadModule` and gives the same outputs."""

    def _init_layers(self) -> None:
        super()._init_layers()
        hidden_channels = max(self.in_channels[0], min(self.num_classes, 100))
        self.cls_preds = nn.ModuleList(
            nn.Sequential(
                *self._build_separable_conv(channels, hidden_channels),
                *self._build_separable_conv(hidden_channels, hidden_channels),
                nn.Conv2d(hidden_channels, self.num_classes, 1),
            )
            for channels in self.in_channels
        )

    def _build_separable_conv(self, in_channels: int, out_channels: int) -> list[ConvModule]:
        layer_cfgs = dict(norm_cfg=self.norm_cfg, act_cfg=self.act_cfg)
        return [
            ConvModule(in_channels, in_channels, 3, padding=1, groups=in_channels, **layer_cfgs),
            ConvModule(in_channels, out_channels, 1, **layer_cfgs),
        ]

    def init_weights(self) -> None:
        reset_conv_weights(self)
        super().init_weights()
