"""The detector class of the project's models: `YOLODetector` with CUDA graphs and distillation."""

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmyolo.models import YOLODetector
from mmyolo.registry import MODELS
from torch import Tensor, nn

from tomatodet.models.distillation import Teacher
from tomatodet.models.graphed_network import GraphedNetwork
from tomatodet.models.ground_truth import BatchAnnotations
from tomatodet.models.head import AnchorOutputs, TaskAlignedHead
from tomatodet.models.sync_free import AsyncDetDataPreprocessor


@MODELS.register_module()
class TaskAlignedDetector(YOLODetector):
    """A `YOLODetector`, with the same state dict, that trains through CUDA graphs and from a teacher.

    Neither the graphs nor the teacher are part of `state_dict()`, `parameters()` or a copy. With a head
    other than `TaskAlignedHead` it is a plain `YOLODetector`.

    Args:
        cuda_graphs: When training on one GPU, capture the network's forward and backward passes and replay
            them. Each graph is verified against an eager step; on failure, training continues eagerly with
            a warning. A replay runs no module hooks.
        distill_weight: Weight of `loss_distill`, which `set_teacher` adds.
        **kwargs: Arguments of `YOLODetector`.
    """

    def __init__(self, cuda_graphs: bool = True, distill_weight: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cuda_graphs, self.distill_weight = cuda_graphs, distill_weight
        self.teacher: Teacher | None = None
        self.graphs, self.teacher_graphs = GraphedNetwork(), GraphedNetwork()
        if isinstance(self.data_preprocessor, AsyncDetDataPreprocessor):
            self.data_preprocessor.keep_annotations_on_host = isinstance(self.bbox_head, TaskAlignedHead)

    def __getstate__(self) -> dict[str, Any]:
        excluded = {"teacher": None, "graphs": GraphedNetwork(), "teacher_graphs": GraphedNetwork()}
        return {**super().__getstate__(), **excluded}

    def set_teacher(self, teacher: nn.Module | None, class_map: Mapping[int, int] | None = None) -> None:
        """Distill from a frozen copy of `teacher` in addition to learning the annotations.

        Args:
            teacher: A trained detector with this one's box type, strides and preprocessing, or None.
            class_map: {class index here: class index of the teacher}, to distill only these classes, and
                boxes only where the teacher detects them. By default all classes, in the same order.

        Raises:
            ValueError: If the teacher's outputs or inputs do not match this detector's.
        """
        if not isinstance(self.bbox_head, TaskAlignedHead):
            raise ValueError("distillation needs a TaskAlignedHead or a subclass as `model.bbox_head`")
        self.teacher = None if teacher is None else Teacher(teacher, self, class_map)
        self.teacher_graphs = GraphedNetwork()

    def loss(self, batch_inputs: Tensor, batch_data_samples: BatchAnnotations) -> dict[str, Tensor]:
        """Return the head's losses for (B, 3, H, W) inputs and, with a teacher, `loss_distill`."""
        if not isinstance(self.bbox_head, TaskAlignedHead):
            return super().loss(batch_inputs, batch_data_samples)
        outputs = self._run_network(self, self.graphs, batch_inputs)
        losses = self.bbox_head.loss_by_outputs(outputs, batch_data_samples)
        if self.teacher is not None:
            model = self.teacher.model
            if next(model.parameters()).device != batch_inputs.device:
                model.to(batch_inputs.device)
            images = batch_inputs.detach().contiguous(memory_format=torch.channels_last)
            teacher_outputs = self._run_network(model, self.teacher_graphs, images)
            scale = self.distill_weight * len(batch_inputs) * get_world_size()
            losses["loss_distill"] = scale * self.teacher.compute_loss(outputs, teacher_outputs)
        return losses

    def _run_network(self, model: nn.Module, graphs: GraphedNetwork, images: Tensor) -> AnchorOutputs:
        is_training = self.training and torch.is_grad_enabled()
        if self.cuda_graphs and images.is_cuda and is_training and get_world_size() == 1:
            return graphs(model, images)
        return model(images, mode="tensor")
