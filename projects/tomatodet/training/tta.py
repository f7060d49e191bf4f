"""Test-time augmentation for `TaskAlignedHead`."""

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import HorizontalBoxes, get_box_tensor
from mmengine.model import BaseTTAModel
from mmengine.structures import InstanceData
from mmrotate.structures import RotatedBoxes
from mmyolo.registry import MODELS


@MODELS.register_module()
class FlipTTAModel(BaseTTAModel):
    """Merges the detections in flipped copies of an image by NMS. `DetTTAModel` cannot merge rotated boxes.

    Args:
        module: The detector's config.
        iou_threshold: The NMS threshold between the copies' detections.
    """

    def __init__(self, module: dict, iou_threshold: float = 0.6) -> None:
        super().__init__(module)
        self.iou_threshold = iou_threshold

    def merge_preds(self, data_samples_list: list[list[DetDataSample]]) -> list[DetDataSample]:
        return [self._merge_copies(copies) for copies in data_samples_list]

    def _merge_copies(self, copies: list[DetDataSample]) -> DetDataSample:
        for copy in copies:
            if copy.flip:
                boxes = get_box_tensor(copy.pred_instances.bboxes)
                box_class = RotatedBoxes if boxes.shape[1] == 5 else HorizontalBoxes
                box_class(boxes, clone=False).flip_(copy.ori_shape, copy.flip_direction)
        merged = InstanceData.cat([copy.pred_instances for copy in copies])
        merged = merged[torch.argsort(merged.scores, descending=True)]
        kept = self.module.bbox_head.box_coder.apply_nms(
            get_box_tensor(merged.bboxes), merged.scores, merged.labels, self.iou_threshold
        )
        copies[0].pred_instances = merged[kept]
        return copies[0]
