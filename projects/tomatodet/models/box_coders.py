"""The box geometry that the assigner, the loss and decoding depend on."""

import torch
from mmdet.structures.bbox import BaseBoxes
from mmyolo.models.losses.iou_loss import bbox_overlaps
from torch import Tensor
from torchvision.ops import batched_nms


class HorizontalBoxCoder:
    """Geometry of float32 (x1, y1, x2, y2) boxes. The coder of oriented boxes overrides each method."""

    box_size = 4
    box_type = "hbox"  # the name in mmdet's registry of box types
    nms_type = "nms"
    # Largest ratio of the side of a square's horizontal bounding box to the square's own side.
    max_extent_ratio = 1.0

    def decode(self, points: Tensor, distances: Tensor, angle_logits: Tensor | None = None) -> Tensor:
        """Return boxes from (..., 2) anchors and (..., 4) distances in the same unit. Exports to ONNX."""
        return torch.cat([points - distances[..., :2], points + distances[..., 2:]], -1)

    def encode(self, points: Tensor, gt_bboxes: Tensor, pred_bboxes: Tensor) -> Tensor:
        """Return the (N, 4) target distances of N anchors, given their ground truth and predictions."""
        return torch.cat([points - gt_bboxes[:, :2], gt_bboxes[:, 2:] - points], 1)

    def get_centers(self, bboxes: Tensor) -> Tensor:
        """Return the (N, 2) centers of N boxes."""
        return (bboxes[:, :2] + bboxes[:, 2:]) / 2

    def locate_points(
        self, bboxes: Tensor, x: Tensor, y: Tensor, min_side: float = 0
    ) -> tuple[Tensor, Tensor]:
        """Locate points relative to boxes.

        Args:
            bboxes: N boxes.
            x: The points' x coordinates: (K,), or (N, K) for separate points for each box.
            y: The points' y coordinates, of the same shape.
            min_side: Shorter sides are extended to this length for the containment test.

        Returns:
            (N, K) whether the box contains the point, and the (N, K) distance to the box's farthest side.
        """
        centers, sizes = self.get_centers(bboxes), bboxes[:, 2:] - bboxes[:, :2]
        dx, dy = (x - centers[:, :1]).abs(), (y - centers[:, 1:]).abs()
        limits, half_extents = sizes.clamp(min=min_side) / 2, sizes / 2
        is_inside = (dx < limits[:, :1]) & (dy < limits[:, 1:])
        return is_inside, torch.maximum(dx + half_extents[:, :1], dy + half_extents[:, 1:])

    def compute_overlaps(self, pred_bboxes: Tensor, gt_bboxes: Tensor) -> Tensor:
        """Return the (N,) overlaps, in [0, 1], of N aligned pairs: the assigner's measure."""
        return bbox_overlaps(pred_bboxes, gt_bboxes, iou_mode="ciou", bbox_format="xyxy").clamp(min=0)

    def scale_boxes(self, bboxes: Tensor, factor: Tensor | float) -> Tensor:
        """Multiply every length by a number or an (N, 1) tensor."""
        return bboxes * factor

    def rescale_boxes(self, bboxes: Tensor, offset: Tensor, factor: Tensor, image_size: Tensor) -> Tensor:
        """Undo a letterbox's (x, y) `offset` and (x, y) scale `factor`, and clip to (width, height)."""
        return ((bboxes - offset.repeat(2)) / factor.repeat(2)).clamp(min=0).minimum(image_size.repeat(2))

    def apply_nms(self, bboxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
        """Return the indices that greedy NMS within each label keeps, by descending score."""
        return batched_nms(bboxes, scores, labels, iou_threshold)

    def wrap_boxes(self, bboxes: Tensor) -> Tensor | BaseBoxes:
        """Return boxes in the form that OpenMMLab expects in `pred_instances`."""
        return bboxes
