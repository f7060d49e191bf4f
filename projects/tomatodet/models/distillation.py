"""Distillation: a loss between a student's and a teacher's outputs at every anchor."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tomatodet.models.deploy_form import ImagePreprocessor, convert_to_deploy
from tomatodet.models.head import AnchorOutputs, TaskAlignedHead
from tomatodet.models.sync_free import select_indices

MIN_TEACHER_SCORE = 0.05  # below this score the teacher's box branch was not trained
CLASS_WEIGHT, BOX_WEIGHT = 0.5, 3.0


def distillation_loss(student: AnchorOutputs, teacher: AnchorOutputs) -> Tensor:
    """Compute the distillation loss for outputs with the same anchors and classes.

    It sums the cross-entropy to the teacher's scores and, where the teacher detects an object, the KL
    divergence of the distance distributions and the squared angle difference in radians.

    Returns:
        A scalar, normalized by the sum of the teacher's scores at those anchors.
    """
    scores = teacher.class_logits.sigmoid()
    class_loss = F.binary_cross_entropy_with_logits(student.class_logits, scores, reduction="sum")
    max_scores = scores.amax(-1).flatten()
    is_foreground = max_scores > MIN_TEACHER_SCORE
    indices = select_indices(is_foreground)

    def select_anchors(logits: Tensor) -> Tensor:
        return logits.flatten(0, 1).index_select(0, indices).float()

    student_log_probs, teacher_log_probs = (
        select_anchors(logits).unflatten(1, (4, logits.shape[2] // 4)).log_softmax(-1)
        for logits in (student.bbox_dist_logits, teacher.bbox_dist_logits)
    )
    divergences = F.kl_div(student_log_probs, teacher_log_probs, log_target=True, reduction="none")
    box_losses = divergences.sum(-1).mean(-1)
    if student.angle_logits is not None and teacher.angle_logits is not None:
        # Not periodic: the distances are measured along the axes of this angle.
        errors = select_anchors(student.angle_logits.sigmoid() - teacher.angle_logits.sigmoid()) * math.pi
        box_losses = box_losses + errors[:, 0].square()
    weights = (max_scores * is_foreground).index_select(0, indices)
    total = CLASS_WEIGHT * class_loss + BOX_WEIGHT * (box_losses * weights).sum()
    return total / weights.sum().clamp(min=1)


class Teacher:
    """A frozen copy of a detector, and the classes that a student learns from it.

    Args:
        model: The trained detector.
        student: The detector to train. Its box type, strides, bins and preprocessing must be the teacher's.
        class_map: {student class index: teacher class index}. By default all classes, in the same order.
    """

    def __init__(self, model: Any, student: Any, class_map: Mapping[int, int] | None = None) -> None:
        if not isinstance(getattr(model, "bbox_head", None), TaskAlignedHead):
            raise ValueError("the teacher's `bbox_head` must be a TaskAlignedHead or a subclass")
        expected = _describe_interface(student)
        for name, value in _describe_interface(model).items():
            if value != expected[name]:
                raise ValueError(f"the teacher's {name} is {value}, but the student's is {expected[name]}")
        student_count, teacher_count = student.bbox_head.num_classes, model.bbox_head.num_classes
        if class_map is None and student_count != teacher_count:
            raise ValueError(
                f"the teacher has {teacher_count} classes and the student {student_count}; pass `class_map`"
            )
        self.class_map = None if class_map is None else dict(class_map)
        if self.class_map is not None and not (
            self.class_map
            and set(self.class_map) <= set(range(student_count))
            and set(self.class_map.values()) <= set(range(teacher_count))
        ):
            raise ValueError(
                f"`class_map` must map student indices below {student_count} to teacher indices below "
                f"{teacher_count}, got {self.class_map}"
            )
        self.model = convert_to_deploy(model).to(memory_format=torch.channels_last)

    def compute_loss(self, student: AnchorOutputs, teacher: AnchorOutputs) -> Tensor:
        """Return `distillation_loss` over the classes of `class_map`, in float32."""
        with torch.autocast(student.points.device.type, enabled=False):
            if self.class_map is not None:
                student = _select_classes(student, list(self.class_map))
                teacher = _select_classes(teacher, list(self.class_map.values()))
            return distillation_loss(student, teacher)


def _select_classes(outputs: AnchorOutputs, class_ids: list[int]) -> AnchorOutputs:
    # Indexing with a list would copy the list to the GPU synchronously.
    columns = outputs.class_logits.unbind(-1)
    return outputs._replace(class_logits=torch.stack([columns[class_id] for class_id in class_ids], -1))


def _describe_interface(detector: Any) -> dict[str, Any]:
    head, preprocessor = detector.bbox_head, ImagePreprocessor(detector.data_preprocessor)
    return {
        "box type": head.box_coder.box_type,
        "`featmap_strides`": list(head.head_module.featmap_strides),
        "`reg_max`": head.head_module.reg_max,
        "channel order": "RGB" if preprocessor.swap_channels else "BGR",
        "normalization (scale, offset)": (preprocessor.scale.tolist(), preprocessor.offset.tolist()),
    }
