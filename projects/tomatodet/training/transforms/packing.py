"""The last step of a training pipeline."""

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from mmyolo.registry import TRANSFORMS

from tomatodet.structures.bbox import polygons_to_rboxes
from tomatodet.training.transforms.results import Results, get_gt_boxes, get_instances

MIN_BOX_SIZE = 2  # pixels


@TRANSFORMS.register_module()
class PackHulls(BaseTransform):
    """`PackDetInputs` without the masks. Rotated boxes are derived last, from the polygons, to stay tight.

    Boxes are rotated if the dataset is `oriented` or `gt_bboxes` are not horizontal. Boxes with a side of
    2 pixels or less are dropped.

    Args:
        meta_keys: The keys of `results` to store in the data sample.
    """

    def __init__(self, meta_keys: tuple[str, ...] = ("img_id", "img_path", "ori_shape", "img_shape")) -> None:
        self.meta_keys = meta_keys

    def transform(self, results: Results) -> Results:
        boxes = get_gt_boxes(results)
        if boxes.shape[1] != 4 or getattr(results.get("dataset"), "oriented", False):
            boxes = polygons_to_rboxes(get_instances(results).polygons)
            sizes = boxes[:, 2:4]
        else:
            sizes = boxes[:, 2:] - boxes[:, :2]
        valid, ignored = (sizes > MIN_BOX_SIZE).all(1), results["gt_ignore_flags"].astype(bool)

        def pack_instances(mask: np.ndarray) -> InstanceData:
            # Arrays, since each tensor would cost a shared-memory file and a copy to the GPU of its own.
            return InstanceData(bboxes=boxes[mask], labels=results["gt_bboxes_labels"][mask])

        sample = DetDataSample(
            metainfo={key: results[key] for key in self.meta_keys if key in results},
            gt_instances=pack_instances(valid & ~ignored),
            ignored_instances=pack_instances(valid & ignored),
        )
        image = torch.from_numpy(np.ascontiguousarray(results["img"]))
        return {"inputs": image.permute(2, 0, 1), "data_samples": sample}
