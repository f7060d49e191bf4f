"""One mmengine visualizer for both box types, so that the recipes suit both detectors."""

from typing import Any

import numpy as np
from mmdet.structures.bbox import get_box_tensor
from mmdet.visualization import DetLocalVisualizer
from mmengine.structures import InstanceData
from mmrotate.visualization import RotLocalVisualizer
from mmyolo.registry import VISUALIZERS
from torch import as_tensor


@VISUALIZERS.register_module()
class BoxVisualizer(RotLocalVisualizer):
    """`RotLocalVisualizer`, with its arguments, that also draws horizontal boxes and NumPy annotations."""

    def _draw_instances(self, image: np.ndarray, instances: InstanceData, *args: Any) -> np.ndarray:
        arrays = {key: as_tensor(value) for key, value in instances.items() if isinstance(value, np.ndarray)}
        instances = InstanceData(**{**dict(instances.items()), **arrays})
        is_horizontal = "bboxes" in instances and get_box_tensor(instances.bboxes).shape[-1] == 4
        visualizer_class = DetLocalVisualizer if is_horizontal else RotLocalVisualizer
        return visualizer_class._draw_instances(self, image, instances, *args)
