"""A model's Grad-CAM and attention heatmaps, in the frame of the image."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tomatodet.inference.gradcam import compute_grad_cam, extract_features_and_attention
from tomatodet.models.deploy_form import ImagePreprocessor
from tomatodet.structures.class_names import FRUIT, TOMATO, normalize_class_name
from tomatodet.structures.letterbox import letterbox
from tomatodet.structures.nms import get_suppression_groups

ALL_FRUIT = "all_fruit"


def get_target_class(class_name: str) -> str:
    """Return the heatmap's name for a class. Synonyms share one, so that models can be compared."""
    name = normalize_class_name(class_name)
    return ALL_FRUIT if name == TOMATO else name


@dataclass(frozen=True)
class ExplainedModel:
    """A detector with a YOLOv8-style head, and the settings at which it is explained."""

    title: str
    network: nn.Module
    classes: tuple[str, ...]
    roles: tuple[str, ...]  # one for each class
    imgsz: int
    conf: float

    def get_target_classes(self) -> dict[str, list[int]]:
        """Return the class ids of each Grad-CAM heatmap that the model has, by name."""
        targets = {ALL_FRUIT: [class_id for class_id, role in enumerate(self.roles) if role == FRUIT]}
        for class_id, target_class in enumerate(map(get_target_class, self.classes)):
            if target_class != ALL_FRUIT:
                targets.setdefault(target_class, []).append(class_id)
        return {target_class: class_ids for target_class, class_ids in targets.items() if class_ids}

    def compute_heatmaps(
        self, image: np.ndarray, target_classes: list[str], pooled: bool = False
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Compute the heatmaps of one image, at the scale of the network's input and without its padding.

        Args:
            image: (H, W, 3) BGR uint8.
            target_classes: Names of Grad-CAM heatmaps; those that the model lacks are skipped.
            pooled: See `compute_grad_cam`.

        Returns:
            Grad-CAM by target class, and spatial attention by module name.
        """
        padded, scale = letterbox(image, self.imgsz)
        height, width = (max(1, round(length * scale)) for length in image.shape[:2])

        def crop_padding(heatmaps: dict[str, Tensor]) -> dict[str, np.ndarray]:
            return {name: heatmap[:height, :width].numpy() for name, heatmap in heatmaps.items()}

        inputs = ImagePreprocessor(self.network.get_submodule("data_preprocessor"))(
            torch.from_numpy(padded)[None]
        )
        features, attention = extract_features_and_attention(self.network, inputs)
        cls_branches = list(self.network.get_submodule("bbox_head.head_module.cls_preds").children())
        groups = get_suppression_groups(self.classes, self.roles).tolist()
        grad_cams = {
            target_class: compute_grad_cam(
                cls_branches, features, class_ids, groups, self.conf, padded.shape[:2], pooled
            )
            for target_class, class_ids in self.get_target_classes().items()
            if target_class in target_classes
        }
        return crop_padding(grad_cams), crop_padding(attention)
