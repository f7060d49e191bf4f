"""From a back end's anchors to an image's detections."""

import numpy as np

from tomatodet.structures.bbox import to_le90
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import to_horizontal_boxes
from tomatodet.structures.nms import NmsFunction, get_suppression_groups, nms, select_detections


def postprocess_anchors(
    boxes: np.ndarray,
    scores: np.ndarray,
    *,
    classes: tuple[str, ...],
    roles: tuple[str, ...],
    image_size: tuple[int, int],
    scale: float,
    conf: float,
    all_classes: bool = False,
    nms_function: NmsFunction = nms,
) -> Detections:
    """Select detections with `select_detections`, and rescale them to the image.

    Args:
        boxes: (A, 4) horizontal or (A, 5) oriented boxes, in pixels of the network's input.
        scores: (A, C) class scores.
        classes: The C class names.
        roles: The C class roles.
        image_size: The image's (width, height).
        scale: The scale that `letterbox` returned.
        conf, all_classes, nms_function: As for `select_detections`.
    """
    groups = get_suppression_groups(classes, roles)
    selection = select_detections(
        boxes, scores, groups, conf, all_classes=all_classes, nms_function=nms_function
    )
    boxes = boxes[selection.anchor_indices]
    boxes[:, :4] /= scale
    horizontal_boxes = to_horizontal_boxes(boxes).clip(0, image_size * 2)
    detections = Detections(
        classes,
        *image_size,
        labels=selection.labels,
        scores=selection.scores,
        boxes=horizontal_boxes,
        rboxes=to_le90(boxes) if boxes.shape[1] == 5 else None,
        class_probs=selection.class_probs,
        roles=roles,
    )
    # A box that lies entirely in the padding has no area after clipping.
    has_area = np.all(horizontal_boxes[:, 2:] > horizontal_boxes[:, :2], axis=1)
    return detections if has_area.all() else detections[has_area]
