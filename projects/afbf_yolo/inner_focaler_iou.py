"""Inner-Focaler-IoU: the IoU of scaled-down boxes, mapped linearly from a range to [0, 1]."""

import torch
from mmdet.models.losses.utils import weight_reduce_loss
from mmdet.structures.bbox import HorizontalBoxes
from mmyolo.models.losses import bbox_overlaps
from mmyolo.registry import MODELS
from torch import Tensor, nn


def inner_iou(pred: Tensor, target: Tensor, ratio: float) -> Tensor:
    """Return the IoU of aligned (..., 4) xyxy boxes, each scaled about its center by `ratio`."""

    def scale_boxes(boxes: Tensor) -> Tensor:
        margin = (boxes[..., 2:] - boxes[..., :2]) * (1 - ratio) / 2
        return boxes + torch.cat([margin, -margin], -1)

    return bbox_overlaps(scale_boxes(pred), scale_boxes(target), iou_mode="iou", bbox_format="xyxy")


def ciou_penalty(pred: Tensor, target: Tensor) -> Tensor:
    """Return CIoU's center-distance and aspect-ratio terms for aligned (..., 4) xyxy boxes."""
    iou, ciou = (bbox_overlaps(pred, target, iou_mode=mode, bbox_format="xyxy") for mode in ("iou", "ciou"))
    return iou - ciou


@MODELS.register_module()
class InnerFocalerIoULoss(nn.Module):
    """1 - clip((inner IoU - lower) / (upper - lower), 0, 1), with the interface of mmyolo's `IoULoss`.

    Args:
        ratio: Both boxes are scaled by this factor about their centers.
        lower: The inner IoU at and below which the loss is 1.
        upper: The inner IoU at and above which the loss is 0.
        ciou_penalty: Add CIoU's penalty. Without it, disjoint scaled boxes get no gradient.
        bbox_format: `xyxy`, or `xywh` for centers and sizes.
        reduction: `none`, `mean` or `sum`.
        loss_weight: Factor of the loss.
        return_iou: Return the inner IoU after the loss.
    """

    def __init__(
        self,
        ratio: float = 0.7,
        lower: float = 0.0,
        upper: float = 0.95,
        ciou_penalty: bool = False,
        bbox_format: str = "xyxy",
        reduction: str = "mean",
        loss_weight: float = 1.0,
        return_iou: bool = False,
    ) -> None:
        super().__init__()
        if ratio <= 0 or not 0 <= lower < upper <= 1:
            raise ValueError(
                f"expected ratio > 0 and 0 <= lower < upper <= 1, got {ratio=}, {lower=}, {upper=}"
            )
        if bbox_format not in ("xyxy", "xywh"):
            raise ValueError(f"`bbox_format` must be 'xyxy' or 'xywh', got {bbox_format!r}")
        self.ratio, self.lower, self.upper = ratio, lower, upper
        self.ciou_penalty = ciou_penalty
        self.bbox_format = bbox_format
        self.reduction = reduction
        self.loss_weight = loss_weight
        self.return_iou = return_iou

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: float | Tensor | None = None,
        reduction_override: str | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`pred` and `target` are (N, 4); `weight` is (N,), or (N, k) to be averaged over k."""
        dtype = torch.promote_types(pred.dtype, torch.float32)
        pred, target = pred.to(dtype), target.to(dtype)
        if self.bbox_format == "xywh":
            pred, target = HorizontalBoxes.cxcywh_to_xyxy(pred), HorizontalBoxes.cxcywh_to_xyxy(target)
        iou = inner_iou(pred, target, self.ratio)
        loss = 1 - ((iou - self.lower) / (self.upper - self.lower)).clamp(0, 1)
        if self.ciou_penalty:
            loss = loss + ciou_penalty(pred, target)
        if weight is not None and weight.dim() > loss.dim():
            weight = weight.mean(-1)
        reduction = reduction_override or self.reduction
        loss = self.loss_weight * weight_reduce_loss(loss, weight, reduction, avg_factor)
        return (loss, iou) if self.return_iou else loss
