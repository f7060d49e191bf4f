"""The geometry of oriented boxes, for the shared assigner, loss and decoding."""

import math

import torch
from mmcv.ops import batched_nms, box_iou_rotated
from mmrotate.structures.bbox import RotatedBoxes
from torch import Tensor

from sn_yolo.mmcv_ops import has_cuda_ops
from sn_yolo.polygon_iou import polygon_iou
from sn_yolo.probiou import probiou
from sn_yolo.rotation import rotate_vectors
from tomatodet.models.box_coders import HorizontalBoxCoder
from tomatodet.structures.bbox import to_le90
from tomatodet.structures.nms import nms

RIGHT_ANGLE = math.pi / 2


def rotated_iou(bboxes1: Tensor, bboxes2: Tensor) -> Tensor:
    """Return the (N,) IoU of aligned (N, 5) boxes: mmcv's op where it has a kernel, else `polygon_iou`."""
    if bboxes1.is_cpu or has_cuda_ops(bboxes1):
        # The op behind mmrotate's `rbbox_overlaps`, which stays broken if imported before the ops are built.
        return box_iou_rotated(bboxes1, bboxes2, aligned=True)
    return polygon_iou(bboxes1, bboxes2)


OVERLAP_FUNCTIONS = {"probiou": probiou, "rotated_iou": rotated_iou, "polygon_iou": polygon_iou}


class OrientedBoxCoder(HorizontalBoxCoder):
    """Geometry of (cx, cy, w, h, angle) boxes, with the angle in radians, clockwise in the image.

    Args:
        assigner_overlap: `probiou`, mmcv's compiled `rotated_iou`, or `polygon_iou`, its equal in torch.
        rotated_targets: Measure the target distances along the predicted box's axes, where decoding applies
            them. YOLOv8-OBB measures them as if the ground truth were horizontal.
    """

    box_size = 5
    box_type = "rbox"
    nms_type = "nms_rotated"
    max_extent_ratio = math.sqrt(2)

    def __init__(self, assigner_overlap: str = "probiou", rotated_targets: bool = False) -> None:
        if assigner_overlap not in OVERLAP_FUNCTIONS:
            raise ValueError(
                f"`assigner_overlap` must be one of {', '.join(OVERLAP_FUNCTIONS)}, got {assigner_overlap!r}"
            )
        self.assigner_overlap = assigner_overlap
        self.rotated_targets = rotated_targets

    def decode(self, points: Tensor, distances: Tensor, angle_logits: Tensor | None = None) -> Tensor:
        assert angle_logits is not None, "oriented boxes need a head module with `angle_preds`"
        angles = (angle_logits.sigmoid() - 0.25) * math.pi
        top_left, bottom_right = distances[..., :2], distances[..., 2:]
        centers = points + rotate_vectors((bottom_right - top_left) / 2, angles[..., 0])
        return torch.cat([centers, top_left + bottom_right, angles], -1)

    def encode(self, points: Tensor, gt_bboxes: Tensor, pred_bboxes: Tensor) -> Tensor:
        # A rotation by a right angle with swapped sides gives the same rectangle: select the form to learn.
        offsets, sizes, angles = gt_bboxes[:, :2] - points, gt_bboxes[:, 2:4], gt_bboxes[:, 4]
        if self.rotated_targets:
            offsets = rotate_vectors(offsets, -pred_bboxes[:, 4])
            right_angles = ((angles - pred_bboxes[:, 4]) / RIGHT_ANGLE).round()
        else:
            right_angles = (angles / RIGHT_ANGLE - 1e-6).floor()  # to (0, pi/2], despite rounding errors
        half_extents = torch.where(right_angles[:, None] % 2 == 0, sizes, sizes.flip(1)) / 2
        return torch.cat([half_extents - offsets, half_extents + offsets], 1)

    def get_centers(self, bboxes: Tensor) -> Tensor:
        return bboxes[:, :2]

    def locate_points(
        self, bboxes: Tensor, x: Tensor, y: Tensor, min_side: float = 0
    ) -> tuple[Tensor, Tensor]:
        dx, dy = x - bboxes[:, :1], y - bboxes[:, 1:2]
        cos, sin = bboxes[:, 4:].cos(), bboxes[:, 4:].sin()
        du, dv = (dx * cos + dy * sin).abs(), (dy * cos - dx * sin).abs()
        limits, half_extents = bboxes[:, 2:4].clamp(min=min_side) / 2, bboxes[:, 2:4] / 2
        is_inside = (du <= limits[:, :1]) & (dv <= limits[:, 1:])
        return is_inside, torch.maximum(du + half_extents[:, :1], dv + half_extents[:, 1:])

    def compute_overlaps(self, pred_bboxes: Tensor, gt_bboxes: Tensor) -> Tensor:
        return OVERLAP_FUNCTIONS[self.assigner_overlap](pred_bboxes, gt_bboxes).clamp(0, 1)

    def scale_boxes(self, bboxes: Tensor, factor: Tensor | float) -> Tensor:
        return torch.cat([bboxes[..., :4] * factor, bboxes[..., 4:]], -1)

    def rescale_boxes(self, bboxes: Tensor, offset: Tensor, factor: Tensor, image_size: Tensor) -> Tensor:
        """Undo a letterbox. Boxes are not clipped to the image, since the result would be no rectangle."""
        width_axis, height_axis = (
            rotate_vectors(axis, bboxes[:, 4]) / factor for axis in torch.eye(2, device=bboxes.device)
        )
        sizes = bboxes[:, 2:4] * torch.stack([width_axis.norm(dim=1), height_axis.norm(dim=1)], 1)
        angles = width_axis[:, 1:].atan2(width_axis[:, :1])
        return torch.cat([(bboxes[:, :2] - offset) / factor, sizes, angles], 1)

    def apply_nms(self, bboxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
        if len(bboxes) == 0:
            return torch.zeros(0, dtype=torch.int64, device=bboxes.device)
        if has_cuda_ops(bboxes):
            # One call for each class: offsetting the classes' coordinates instead would lose precision.
            nms_cfg = dict(type=self.nms_type, iou_threshold=iou_threshold, split_thr=1, class_agnostic=True)
            return batched_nms(bboxes.float(), scores.float(), labels, nms_cfg)[1]
        # mmcv's CPU kernel tests every pair: an early epoch's validation would outlast its training.
        kept = nms(
            bboxes.numpy(force=True), scores.numpy(force=True), labels.numpy(force=True), iou_threshold
        )
        return torch.from_numpy(kept).to(bboxes.device)

    def wrap_boxes(self, bboxes: Tensor) -> RotatedBoxes:
        """Return `RotatedBoxes` in the `le90` convention."""
        return RotatedBoxes(bboxes.new_tensor(to_le90(bboxes.numpy(force=True))))
