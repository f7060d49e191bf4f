"""The box loss for oriented boxes."""

import torch
from mmcv.ops import diff_iou_rotated_2d
from mmdet.models.losses import weight_reduce_loss
from torch import Tensor, nn

from sn_yolo.mmcv_ops import has_cuda_ops
from sn_yolo.polygon_iou import polygon_iou
from sn_yolo.probiou import probiou
from sn_yolo.registry import register_module

MIN_SIDE = 1e-3  # mmcv's op divides by the squared side lengths
LOSS_MODES = {
    "linear": lambda overlaps: 1 - overlaps,
    "square": lambda overlaps: 1 - overlaps.square(),
    "log": lambda overlaps: -overlaps.clamp(min=1e-6).log(),
}


def compute_differentiable_iou(pred: Tensor, target: Tensor) -> Tensor:
    """Return the (N,) IoU of aligned (N, 5) boxes: mmcv's op where it has a kernel, else `polygon_iou`."""
    if not (has_cuda_ops(pred) and len(pred)):
        return polygon_iou(pred, target)
    # The op's shoelace formula loses float32 precision far from the origin.
    origin = target[:, :2].detach()
    pred, target = (
        torch.cat([bboxes[:, :2] - origin, bboxes[:, 2:4].clamp(min=MIN_SIDE), bboxes[:, 4:]], 1)
        for bboxes in (pred, target)
    )
    return diff_iou_rotated_2d(pred[None], target[None])[0].clamp(0, 1)


@register_module
class ProbIoULoss(nn.Module):
    """1 - ProbIoU of oriented boxes, with the call signature of mmrotate's `RotatedIoULoss`.

    Args:
        polygon_share: The fraction of the loss, from 0 to 1, that is 1 - polygon IoU instead. That term
            rotates a near-square box towards its target; ProbIoU has no such gradient.
        reduction: `none`, `mean` or `sum`.
        loss_weight: Factor of the loss.
        mode: The loss of an overlap x: `linear` is 1 - x, `square` 1 - x^2, and `log` -ln x.
    """

    def __init__(
        self,
        polygon_share: float = 0.0,
        reduction: str = "sum",
        loss_weight: float = 1.0,
        mode: str = "linear",
    ) -> None:
        super().__init__()
        if mode not in LOSS_MODES:
            raise ValueError(f"ProbIoULoss's `mode` must be one of {', '.join(LOSS_MODES)}, got {mode!r}")
        if not 0 <= polygon_share <= 1:
            raise ValueError(f"ProbIoULoss's `polygon_share` must be between 0 and 1, got {polygon_share}")
        self.polygon_share = polygon_share
        self.reduction = reduction
        self.loss_weight = loss_weight
        self.mode = mode

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: float | None = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """`pred` and `target` are (N, 5); `weight` is (N,), or (N, k) to be averaged over k."""
        pred, target = pred.float(), target.float()
        # Heads that regress distances directly, such as rotated RTMDet's, can predict negative sides.
        pred = torch.cat([pred[..., :2], pred[..., 2:4].clamp(min=MIN_SIDE), pred[..., 4:]], -1)
        overlaps = probiou(pred, target)
        if self.polygon_share:
            overlaps = overlaps.lerp(compute_differentiable_iou(pred, target), self.polygon_share)
        if weight is not None and weight.dim() > 1:
            weight = weight.mean(-1)
        reduction = reduction_override or self.reduction
        return self.loss_weight * weight_reduce_loss(
            LOSS_MODES[self.mode](overlaps), weight, reduction, avg_factor
        )
