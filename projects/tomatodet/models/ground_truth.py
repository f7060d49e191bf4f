"""A batch's annotations as flat tensors, from any of the forms that OpenMMLab's data loaders produce."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import BaseBoxes, get_box_type
from torch import Tensor

from tomatodet.models.box_coders import HorizontalBoxCoder
from tomatodet.models.sync_free import copy_to_device

# Data samples, or the dict of mmyolo's `yolov5_collate`.
BatchAnnotations = Sequence[DetDataSample] | dict[str, Any]


class GroundTruth(NamedTuple):
    """The N instances of a batch, concatenated."""

    image_indices: Tensor  # (N,) int64
    bboxes: Tensor  # (N, 4 or 5) float32, in pixels
    labels: Tensor  # (N,) int64

    def to(self, device: torch.device) -> "GroundTruth":
        return GroundTruth(*(copy_to_device(tensor, device) for tensor in self))


def concatenate_instances(
    batch: BatchAnnotations, box_coder: HorizontalBoxCoder, field: str = "gt_instances"
) -> GroundTruth:
    """Concatenate a batch's instances, without moving them between devices.

    Args:
        batch: Data samples whose boxes are arrays, tensors or any box type, or `yolov5_collate`'s dict.
        box_coder: Determines the box format. Other box types are converted to it.
        field: `gt_instances` or `ignored_instances`. A sample without the field has no instances.
    """
    if isinstance(batch, dict):
        rows = batch["bboxes_labels"]
        if field != "gt_instances":
            rows = rows[:0]
        return GroundTruth(rows[:, 0].long(), _convert_boxes(rows[:, 2:], box_coder), rows[:, 1].long())
    image_indices, bboxes, labels = [], [], []
    for image_index, sample in enumerate(batch):
        instances = sample.get(field)
        if instances is not None and len(instances):
            image_indices += [image_index] * len(instances)
            bboxes.append(_convert_boxes(instances.bboxes, box_coder))
            labels.append(torch.as_tensor(instances.labels))
    indices = torch.tensor(image_indices, dtype=torch.int64)
    if not bboxes:
        return GroundTruth(indices, torch.zeros(0, box_coder.box_size), indices)
    return GroundTruth(indices, torch.cat(bboxes), torch.cat(labels).long())


def _convert_boxes(bboxes: Any, box_coder: HorizontalBoxCoder) -> Tensor:
    if isinstance(bboxes, BaseBoxes):
        if not isinstance(bboxes, get_box_type(box_coder.box_type)[1]):
            bboxes = bboxes.convert_to(box_coder.box_type)
        bboxes = bboxes.tensor
    bboxes = torch.as_tensor(bboxes).float()
    if bboxes.numel() and bboxes.shape[1:] != (box_coder.box_size,):
        raise ValueError(
            f"the head needs ground-truth boxes of shape (N, {box_coder.box_size}), got "
            f"{tuple(bboxes.shape)}; add ConvertBoxType(box_type_mapping=dict(gt_bboxes="
            f"{box_coder.box_type!r})) to the pipeline, or set `data_preprocessor.boxtype2tensor=False`"
        )
    return bboxes.reshape(-1, box_coder.box_size)
