"""Reading and writing the standard keys of a pipeline's `results`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.structures.bbox import HorizontalBoxes, get_box_tensor
from mmdet.structures.mask import PolygonMasks

from tomatodet.structures.bbox import boxes_to_corners, rboxes_to_corners
from tomatodet.structures.class_names import get_class_roles
from tomatodet.training.datasets.image_store import ImageStore, Instances
from tomatodet.utils.errors import TomatodetError

Results = dict[str, Any]

_MASK_TOLERANCE = 0.1  # fraction of its box by which a polygon may protrude, beyond 2 pixels


def get_image_store(results: Results, transform: object) -> ImageStore:
    """The image store of the dataset that `results` came from. `transform` is named in the error."""
    store = getattr(results.get("dataset"), "image_store", None)
    if store is None:
        raise TomatodetError(f"{type(transform).__name__} needs a dataset of type mmyolo.TomatoDataset")
    return store


def get_labels_with_role(results: Results, role: str) -> list[int]:
    """The labels whose class has `role`, class unions included."""
    metainfo = results["dataset"]._metainfo  # the public property makes a deep copy
    roles = list(metainfo.get("class_roles") or get_class_roles(metainfo["classes"]))
    roles += [roles[union[0]] for union in metainfo.get("class_unions", ())]
    return [label for label, each in enumerate(roles) if each == role]


def compute_bounds(polygons: Sequence[np.ndarray]) -> np.ndarray:
    """The (N, 4) float32 horizontal boxes around (K, 2) polygons."""
    if not len(polygons):
        return np.zeros((0, 4), np.float32)
    points, starts = np.concatenate(polygons), np.cumsum([0, *map(len, polygons[:-1])])
    return np.hstack(
        [np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)], dtype=np.float32
    )


def get_gt_boxes(results: Results) -> np.ndarray:
    """`gt_bboxes` as an (N, 4), (N, 5) or (N, 8) array."""
    boxes = results["gt_bboxes"]
    return boxes if isinstance(boxes, np.ndarray) else get_box_tensor(boxes).numpy()


def get_instances(results: Results) -> Instances:
    """The annotations as polygons: from `gt_masks` if those are polygons, otherwise the boxes' corners."""
    boxes, masks = get_gt_boxes(results), results.get("gt_masks")
    if boxes.shape[1] == 4:
        polygons = list(boxes_to_corners(boxes))
    else:
        polygons = list(rboxes_to_corners(boxes) if boxes.shape[1] == 5 else boxes.reshape(-1, 4, 2))
    if isinstance(masks, PolygonMasks):
        corners, polygons = polygons, [np.concatenate(parts).reshape(-1, 2) for parts in masks.masks]
        _check_masks_follow_boxes(polygons, corners, results["img"].shape[1::-1])
    return Instances(polygons, results["gt_bboxes_labels"], results["gt_ignore_flags"].astype(bool))


def _check_masks_follow_boxes(
    polygons: list[np.ndarray], corners: list[np.ndarray], size: tuple[int, ...]
) -> None:
    if len(polygons) == len(corners):
        inner, outer = (compute_bounds(each).clip(0, size * 2) for each in (polygons, corners))
        protrusion = np.maximum(outer[:, :2] - inner[:, :2], inner[:, 2:] - outer[:, 2:])
        if (protrusion <= 2 + _MASK_TOLERANCE * (outer[:, 2:] - outer[:, :2])).all():
            return
    raise TomatodetError(
        "gt_masks do not match gt_bboxes: an earlier transform in the pipeline moves only the boxes; "
        "replace it with one that supports masks"
    )


def set_instances(results: Results, instances: Instances) -> Results:
    """Write `gt_masks`, the horizontal `gt_bboxes` around them, `gt_bboxes_labels` and `gt_ignore_flags`."""
    height, width = results["img"].shape[:2]
    results.update(
        img_shape=(height, width),
        gt_bboxes=HorizontalBoxes(torch.from_numpy(compute_bounds(instances.polygons)), clone=False),
        gt_masks=PolygonMasks([[polygon.ravel()] for polygon in instances.polygons], height, width),
        gt_bboxes_labels=np.asarray(instances.labels, np.int64),
        gt_ignore_flags=np.asarray(instances.ignore_flags, bool),
    )
    return results


def concatenate_instances(parts: Sequence[Instances]) -> Instances:
    """All annotations of `parts`, in order."""
    return Instances(
        [polygon for part in parts for polygon in part.polygons],
        np.concatenate([np.zeros(0, np.int64), *(part.labels for part in parts)]),
        np.concatenate([np.zeros(0, bool), *(part.ignore_flags for part in parts)]),
    )
