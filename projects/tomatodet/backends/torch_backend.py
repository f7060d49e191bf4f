"""torch: on a CPU the model as trained, in float32; on CUDA its deploy form, in float16 and in batches."""

import copy
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tomatodet.backends.onnx_backend import Anchors
from tomatodet.models.cuda_graph import can_capture_cuda_graph, capture_cuda_graph
from tomatodet.models.deploy_form import ImagePreprocessor, convert_to_deploy
from tomatodet.models.head import TaskAlignedHead
from tomatodet.structures import nms as cpu_nms
from tomatodet.structures.model_card import ModelCard

CUDA_BATCH_SIZE = 16
MAX_BATCH_PIXELS = CUDA_BATCH_SIZE * 640 * 640
# Each graph keeps its own activations, so further input shapes run eagerly.
MAX_CUDA_GRAPHS = 12
# Fewer horizontal boxes than this are not worth the transfers: OpenCV suppresses them in microseconds.
MIN_CUDA_NMS_BOXES = 256


def create_torch_backend(model: nn.Module, card: ModelCard, device: str = "cpu") -> "BaseTorchBackend":
    """Return the back end for any mmdet, mmyolo or mmrotate detector in eval mode."""
    return (TorchBackend if has_task_aligned_head(model) else ThirdPartyBackend)(model, card, device)


def has_task_aligned_head(model: nn.Module) -> bool:
    """Return whether the model has our head, whose anchors can be decoded and exported."""
    return isinstance(getattr(model, "bbox_head", None), TaskAlignedHead)


class BaseTorchBackend(ABC):
    """A `Backend` that batches images of equal shape.

    Args:
        model: The detector, on the CPU in eval mode. It is not modified.
        card: Its card.
        device: `cpu` or `cuda`.
    """

    name = "torch"

    def __init__(self, model: nn.Module, card: ModelCard, device: str = "cpu") -> None:
        self.card = card
        self.device = torch.device(device)
        self.batch_size = CUDA_BATCH_SIZE if self.device.type == "cuda" else 1
        self.nms: Callable[..., np.ndarray] | None = None
        self._source_model = model
        self._lock = threading.Lock()  # a CUDA graph has one set of buffers

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source_model, self.card, str(self.device))

    def __call__(self, image: np.ndarray, min_score: float) -> Anchors:
        return self.run_batch([image], min_score)[0]

    def run_batch(self, images: Sequence[np.ndarray], min_score: float) -> list[Anchors]:
        indices_by_shape = defaultdict(list)
        for index, image in enumerate(images):
            indices_by_shape[image.shape].append(index)
        results: dict[int, Anchors] = {}
        for (height, width, _), indices in indices_by_shape.items():
            batch_size = min(self.batch_size, max(MAX_BATCH_PIXELS // (height * width), 1))
            for start in range(0, len(indices), batch_size):
                batch = indices[start : start + batch_size]
                with self._lock, torch.no_grad():
                    outputs = self._run_equal_shapes([images[index] for index in batch], min_score)
                results.update(zip(batch, outputs, strict=True))
        return [results[index] for index in range(len(images))]

    @abstractmethod
    def _run_equal_shapes(self, images: Sequence[np.ndarray], min_score: float) -> list[Anchors]:
        """Run one batch."""


class TorchBackend(BaseTorchBackend):
    """Runs a detector with a `TaskAlignedHead`, and returns its anchors before NMS."""

    def __init__(self, model: nn.Module, card: ModelCard, device: str = "cpu") -> None:
        super().__init__(model, card, device)
        self._on_cuda = self.device.type == "cuda"
        self._model: Any = model
        self._preprocessor = ImagePreprocessor(model.get_submodule("data_preprocessor")).to(self.device)
        self._cuda_graphs: dict[torch.Size, Callable[[Tensor], Sequence[Tensor]] | None] = {}
        if self._on_cuda:
            self._model = convert_to_deploy(model).to(self.device)
            # Other layers keep float32 weights, and autocast keeps their reductions in float32.
            for conv in (module for module in self._model.modules() if isinstance(module, nn.Conv2d)):
                conv.to(dtype=torch.float16, memory_format=torch.channels_last)  # type: ignore[call-overload]
            self.nms = self._apply_nms

    def _run_equal_shapes(self, images: Sequence[np.ndarray], min_score: float) -> list[Anchors]:
        # Rounding the batch size up to a power of two limits the number of CUDA graphs. No layer mixes
        # images in eval mode, so the unused rows may stay uninitialized.
        padded_size = 1 << (len(images) - 1).bit_length()
        batch = torch.empty((padded_size, *images[0].shape), dtype=torch.uint8, pin_memory=self._on_cuda)
        np.stack(images, out=batch.numpy()[: len(images)])
        batch = batch.to(self.device, non_blocking=True)

        boxes, scores = (output[: len(images)] for output in self._get_network(batch)(batch))
        passing = scores.sum(2) > min_score
        rows = torch.cat([boxes, scores], 2)[passing].numpy(force=True)
        box_size, ends = boxes.shape[2], passing.sum(1).numpy(force=True).cumsum()
        return [(chunk[:, :box_size], chunk[:, box_size:]) for chunk in np.split(rows, ends[:-1])]

    def _decode_all_anchors(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, H, W, 3) BGR uint8 to float32 (B, A, 4 or 5) boxes and (B, A, classes) scores."""
        head = self._model.bbox_head
        with torch.autocast(self.device.type, torch.float16, enabled=self._on_cuda, cache_enabled=False):
            outputs = head(self._model.extract_feat(self._preprocessor(batch)))
        image_indices = torch.arange(len(batch), device=self.device)[:, None]
        anchor_indices = torch.arange(len(outputs.points), device=self.device)
        return head.decode(outputs, image_indices, anchor_indices), outputs.class_logits.sigmoid()

    def _get_network(self, batch: Tensor) -> Callable[[Tensor], Sequence[Tensor]]:
        """On CUDA, capture a graph per input shape: launching the kernels costs more than running them."""
        if (
            self._on_cuda
            and batch.shape not in self._cuda_graphs
            and len(self._cuda_graphs) < MAX_CUDA_GRAPHS
        ):
            can_capture = can_capture_cuda_graph(self._decode_all_anchors, batch)
            graph = capture_cuda_graph(self._decode_all_anchors, batch) if can_capture else None
            self._cuda_graphs[batch.shape] = graph
        return self._cuda_graphs.get(batch.shape) or self._decode_all_anchors

    def _apply_nms(
        self, boxes: np.ndarray, scores: np.ndarray, groups: np.ndarray, iou: float | None = None
    ) -> np.ndarray:
        """`structures.nms.nms` by the box coder: torchvision's NMS or mmcv's `nms_rotated`."""
        oriented = boxes.shape[1] == 5
        if len(boxes) < (2 if oriented else MIN_CUDA_NMS_BOXES):
            return cpu_nms.nms(boxes, scores, groups, iou)
        if iou is None:
            iou = cpu_nms.get_nms_iou(oriented)
        # Distinct ranks in place of the scores break ties as the CPU form does.
        order = np.argsort(-scores, kind="stable")
        columns = np.column_stack([boxes[order], np.arange(len(order), 0, -1), groups[order]])
        with self._lock:  # no other thread may synchronize while a graph is captured
            table = torch.from_numpy(columns.astype(np.float32)).to(self.device)
            kept = self._model.bbox_head.box_coder.apply_nms(
                table[:, :-2].contiguous(), table[:, -2].contiguous(), table[:, -1].long(), iou
            )
            return order[np.sort(kept.numpy(force=True))]


class ThirdPartyBackend(BaseTorchBackend):
    """Runs any other detector through its own `test_step`, in float32 and with its own `test_cfg`.

    Each detection becomes one anchor, whose only non-zero score is its label's.
    """

    def __init__(self, model: nn.Module, card: ModelCard, device: str = "cpu") -> None:
        from mmcv.ops import get_compiling_cuda_version

        # These models call mmcv's ops, which have no CUDA kernels if they were built without a toolkit.
        has_cuda_ops = get_compiling_cuda_version() != "not available"
        super().__init__(model, card, device if has_cuda_ops else "cpu")
        self._model: Any = model if self.device.type == "cpu" else copy.deepcopy(model).to(self.device)

    def _run_equal_shapes(self, images: Sequence[np.ndarray], min_score: float) -> list[Anchors]:
        from mmdet.structures import DetDataSample

        shape = images[0].shape[:2]
        metainfo = {"img_shape": shape, "ori_shape": shape, "scale_factor": (1.0, 1.0)}
        batch = {
            "inputs": [torch.tensor(image).permute(2, 0, 1) for image in images],
            "data_samples": [DetDataSample(metainfo=metainfo) for _ in images],
        }
        return [self._to_anchors(sample.pred_instances, min_score) for sample in self._model.test_step(batch)]

    def _to_anchors(self, instances: Any, min_score: float) -> Anchors:
        from mmrotate.structures.bbox import QuadriBoxes

        instances = instances[instances.scores > min_score]
        boxes = getattr(instances.bboxes, "tensor", instances.bboxes)
        if len(boxes) == 0:
            boxes = boxes.reshape(0, 5 if self.card.oriented else 4)
        elif boxes.shape[1] == 8:
            boxes = QuadriBoxes(boxes).convert_to("rbox").tensor
        scores = np.zeros((len(boxes), len(self.card.classes)), np.float32)
        scores[np.arange(len(boxes)), instances.labels.numpy(force=True)] = instances.scores.numpy(force=True)
        return boxes.float().numpy(force=True), scores
