"""YOLOv8's head with an angle branch."""

from collections.abc import Sequence
from typing import Any

from mmyolo.models import YOLOv8HeadModule
from torch import Tensor, nn

from sn_yolo.oriented_box_coder import OrientedBoxCoder
from sn_yolo.registry import MODELS, register_module
from tomatodet.models.conv import build_conv, reset_conv_weights
from tomatodet.models.head import TaskAlignedHead


@register_module
class OrientedHeadModule(YOLOv8HeadModule):
    """`YOLOv8HeadModule` with `angle_preds`, which predicts one angle logit for each anchor.

    Args:
        class_branches_from: Config of another head module, such as YOLO11's, whose class branches to use.
        **kwargs: Arguments of `YOLOv8HeadModule`. Its `act_cfg` applies to the angle branches too.
    """

    def __init__(self, class_branches_from: dict | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if class_branches_from:
            self.cls_preds = MODELS.build(dict(kwargs, **class_branches_from)).cls_preds
        hidden_channels = max(self.in_channels[0] // 4, 1)
        self.angle_preds = nn.ModuleList(
            nn.Sequential(
                build_conv(channels, hidden_channels, 3, act_cfg=self.act_cfg),
                build_conv(hidden_channels, hidden_channels, 3, act_cfg=self.act_cfg),
                nn.Conv2d(hidden_channels, 1, 1),
            )
            for channels in self.in_channels
        )

    def init_weights(self) -> None:
        super().init_weights()
        if self.init_cfg is None:
            reset_conv_weights(self)  # the output layers are plain convolutions and keep mmyolo's biases

    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor], ...]:
        """Return the outputs of `YOLOv8HeadModule`, then each level's (B, 1, H, W) angle logits."""
        return *super().forward(x), [branch(level) for branch, level in zip(self.angle_preds, x, strict=True)]


@register_module
class OrientedHead(TaskAlignedHead):
    """`TaskAlignedHead` for oriented boxes. It predicts mmrotate's `RotatedBoxes`, in `le90`.

    Args:
        assigner_overlap: See `OrientedBoxCoder`.
        rotated_targets: See `OrientedBoxCoder`.
        **kwargs: Arguments of `TaskAlignedHead`.
    """

    def __init__(
        self, assigner_overlap: str = "probiou", rotated_targets: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(box_coder=OrientedBoxCoder(assigner_overlap, rotated_targets), **kwargs)
