"""The anchor-free head and loss that horizontal and oriented detectors share."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from mmdet.structures import DetDataSample
from mmengine.dist import get_world_size
from mmengine.model import BaseModule
from mmengine.structures import InstanceData
from mmyolo.registry import MODELS, TASK_UTILS
from torch import Tensor, nn
from torch.nn import functional as F

from tomatodet.models.anchors import (
    decode_distances,
    distribution_focal_loss,
    flatten_levels,
    generate_anchors,
)
from tomatodet.models.assigner import Positives, TaskAlignedAssigner
from tomatodet.models.box_coders import HorizontalBoxCoder
from tomatodet.models.conv import reset_conv_weights
from tomatodet.models.ground_truth import BatchAnnotations, GroundTruth, concatenate_instances
from tomatodet.models.sync_free import copy_to_device
from tomatodet.structures.nms import MAX_CANDIDATES, get_nms_iou

TRAIN_CFG_KEYS = (
    "assigner",
    "class_weight",
    "dfl_weight",
    "negative_weight",
    "initial_distance",
    "class_unions",
    "unlabeled_classes",
)
TEST_CFG_KEYS = ("score_thr", "nms_pre", "nms", "max_per_img", "multi_label")
IGNORED_REGIONS_PER_CHUNK = 256


class AnchorOutputs(NamedTuple):
    """The head's raw predictions for A anchors."""

    class_logits: Tensor  # (B, A, classes) float32
    bbox_dist_logits: Tensor  # (B, A, 4 * bins), in the network's precision
    angle_logits: Tensor | None  # (B, A, 1) float32
    points: Tensor  # (A, 2) anchor centers in pixels
    strides: Tensor  # (A, 1) pixels
    grid_sizes: tuple[tuple[int, int], ...] = ()  # each level's (height, width) in cells


def _check_keys(cfg: dict, known_keys: Sequence[str], name: str) -> None:
    # mmengine adds `_scope_` to the dicts of a config that inherits from another package.
    if unknown_keys := sorted(set(cfg) - {*known_keys, "_scope_"}):
        raise ValueError(f"`{name}` has no key {unknown_keys[0]!r}; its keys are {', '.join(known_keys)}")


@lru_cache(maxsize=16)
def _build_class_masks(
    class_groups: tuple[tuple[int, ...], ...], num_classes: int, device: torch.device
) -> Tensor:
    """Return (groups, num_classes) booleans: whether each group contains each class."""
    masks = [[class_id in group for class_id in range(num_classes)] for group in class_groups]
    return copy_to_device(torch.tensor(masks), device)


@MODELS.register_module()
class TaskAlignedHead(BaseModule):
    """Computes the YOLOv8 loss and the predictions of a `YOLOv8HeadModule` or a subclass of it.

    Args:
        head_module: Config of the module with the `cls_preds` and `reg_preds` branches.
        loss_bbox: Config of the box loss, with `reduction="sum"`.
        train_cfg: The detector's `train_cfg`, with any of these keys.

            - `assigner`: config of `TaskAlignedAssigner`; `type` is optional.
            - `class_weight` (0.5) and `dfl_weight` (1.5): weights of `loss_cls` and `loss_dfl`.
            - `negative_weight` (1): factor on the class loss of images without ground truth.
            - `initial_distance`: cells from an untrained anchor to its box's sides (default: 7.5).
            - `class_unions`: for each label from `num_classes` on, the class indices that it may stand
              for. The class with the highest score is trained, and the union's others get no loss.
            - `unlabeled_classes`: class indices whose scores get no loss, since the data does not label them.
        test_cfg: The detector's `test_cfg`, with any of these keys.

            - `score_thr` (0.001): minimum score.
            - `multi_label` (True): whether an anchor may yield several classes.
            - `nms_pre` (30000) and `max_per_img` (3000): maximum detections before and after NMS.
            - `nms`: `iou_threshold` of the class-wise NMS and, optionally, its `type`.
        box_coder: The box geometry. Set by subclasses; horizontal by default.
    """

    def __init__(
        self,
        head_module: dict,
        loss_bbox: dict,
        train_cfg: dict | None = None,
        test_cfg: dict | None = None,
        box_coder: HorizontalBoxCoder | None = None,
    ) -> None:
        super().__init__()
        self.box_coder = box_coder or HorizontalBoxCoder()
        self.train_cfg, self.test_cfg = train_cfg or {}, test_cfg or {}
        _check_keys(self.train_cfg, TRAIN_CFG_KEYS, "model.train_cfg")
        _check_keys(self.test_cfg, TEST_CFG_KEYS, "model.test_cfg")
        nms_cfg = self.test_cfg.get("nms", {})
        _check_keys(nms_cfg, ("type", "iou_threshold"), "model.test_cfg.nms")
        if nms_cfg.get("type", self.box_coder.nms_type) != self.box_coder.nms_type:
            raise ValueError(
                f"`model.test_cfg.nms.type` must be {self.box_coder.nms_type!r}, got {nms_cfg['type']!r}"
            )
        self.head_module_cfg = dict(head_module)
        self.head_module = MODELS.build(head_module)
        if hasattr(self.head_module, "angle_preds") != (self.box_coder.box_size == 5):
            raise ValueError(
                f"{type(self).__name__} cannot use {type(self.head_module).__name__}: a `head_module` with "
                "an angle branch needs OrientedHead, and any other needs TaskAlignedHead"
            )
        self.loss_bbox = MODELS.build(loss_bbox)
        self.class_unions = self.train_cfg.get("class_unions", [])
        self.unlabeled_classes = self.train_cfg.get("unlabeled_classes", [])
        self.assigner = self._build_assigner()

    @property
    def num_classes(self) -> int:
        return self.head_module.num_classes

    def _build_assigner(self) -> TaskAlignedAssigner:
        assigner_cfg = {"type": "mmyolo.TaskAlignedAssigner", **self.train_cfg.get("assigner", {})}
        assigner_class = TASK_UTILS.get(assigner_type := assigner_cfg.pop("type"))
        if not (assigner_class and issubclass(assigner_class, TaskAlignedAssigner)):
            raise ValueError(
                "`model.train_cfg.assigner.type` must be mmyolo.TaskAlignedAssigner or a subclass, "
                f"got {assigner_type!r}"
            )
        assigner_cfg.pop("_scope_", None)
        module = self.head_module
        return assigner_class(self.box_coder, module.featmap_strides, module.reg_max - 1, **assigner_cfg)

    def init_weights(self) -> None:
        super().init_weights()
        if distance := self.train_cfg.get("initial_distance"):
            # A geometric distribution with that mean. A uniform one gives boxes 15 cells wide, whose overlap
            # with small fruit is too low to learn from.
            logits = -torch.arange(self.head_module.reg_max) * torch.tensor(1 + 1 / distance).log()
            for branch in self.head_module.reg_preds:
                branch[-1].bias.data.copy_(logits.repeat(4))

    def set_num_classes(self, num_classes: int) -> None:
        """Resize the class branches in place, reinitializing the tensors whose shape changes.

        The `Parameter` objects are kept, so an optimizer that has not taken a step stays valid.
        """
        if num_classes == self.num_classes:
            return
        self.head_module_cfg["num_classes"] = self.head_module.num_classes = num_classes
        resized = MODELS.build(dict(self.head_module_cfg)).cls_preds
        reset_conv_weights(resized)
        for branch, stride in zip(resized, self.head_module.featmap_strides, strict=True):
            nn.init.constant_(branch[-1].bias, math.log(5 / num_classes / (640 / stride) ** 2))  # as YOLOv8
        for layer, source in zip(self.head_module.cls_preds.modules(), resized.modules(), strict=True):
            for name in {"in_channels", "out_channels", "groups", "num_features"} & vars(source).keys():
                setattr(layer, name, getattr(source, name))
        source_tensors = resized.state_dict()
        for name, tensor in self.head_module.cls_preds.state_dict(keep_vars=True).items():
            if tensor.shape != source_tensors[name].shape:
                tensor.data, tensor.grad = source_tensors[name].to(tensor), None

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any) -> None:
        # Only training calls `init_weights`, and there the config's class count must hold. For inference
        # mmengine would skip the mismatched layers and leave them random.
        output_index = len(self.head_module.cls_preds[0]) - 1
        bias = state_dict.get(f"{prefix}head_module.cls_preds.0.{output_index}.bias")
        if bias is not None and not self.is_init:
            self.set_num_classes(len(bias))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward(self, features: Sequence[Tensor]) -> AnchorOutputs:
        """Run the branches on each level's (B, C, H, W) features."""

        def run_branches(branches: Sequence[nn.Module]) -> Tensor:
            return flatten_levels([branch(level) for branch, level in zip(branches, features, strict=True)])

        module = self.head_module
        points, strides = generate_anchors(features, module.featmap_strides)
        return AnchorOutputs(
            run_branches(module.cls_preds).float(),
            run_branches(module.reg_preds),
            run_branches(module.angle_preds).float() if hasattr(module, "angle_preds") else None,
            points,
            strides,
            tuple((level.shape[2], level.shape[3]) for level in features),
        )

    def decode(self, outputs: AnchorOutputs, image_indices: Tensor | int, anchor_indices: Tensor) -> Tensor:
        """Return the (N, 4 or 5) boxes, in pixels, of N anchors of one image or of N images."""
        distances = decode_distances(outputs.bbox_dist_logits[image_indices, anchor_indices])
        angle_logits = outputs.angle_logits
        if angle_logits is not None:
            angle_logits = angle_logits[image_indices, anchor_indices]
        points, strides = outputs.points[anchor_indices], outputs.strides[anchor_indices]
        return self.box_coder.decode(points, distances * strides, angle_logits)

    def loss(self, features: Sequence[Tensor], batch_data_samples: BatchAnnotations) -> dict[str, Tensor]:
        """Compute the losses from the neck's features."""
        return self.loss_by_outputs(self(features), batch_data_samples)

    def loss_by_outputs(self, outputs: AnchorOutputs, batch: BatchAnnotations) -> dict[str, Tensor]:
        """Compute `loss_cls`, `loss_bbox` and `loss_dfl` in float32, without synchronizing with a GPU.

        As in mmyolo, each loss is multiplied by the batch size of all processes.
        """
        device = outputs.points.device
        with torch.autocast(device.type, enabled=False):
            ground_truth = concatenate_instances(batch, self.box_coder)
            self._check_loss_settings(ground_truth.labels)
            ground_truth = ground_truth.to(device)
            # One row for each label, then one for the unlabeled classes.
            groups = [*([class_id] for class_id in range(self.num_classes)), *self.class_unions]
            class_masks = _build_class_masks(
                tuple(map(tuple, [*groups, self.unlabeled_classes])), self.num_classes, device
            )
            label_masks, is_unlabeled = class_masks[:-1], class_masks[-1]

            with torch.no_grad():
                distances = decode_distances(outputs.bbox_dist_logits) * outputs.strides
                pred_bboxes = self.box_coder.decode(outputs.points, distances, outputs.angle_logits)
                scores = outputs.class_logits.sigmoid()
                union_scores = [(scores * mask).amax(-1, True) for mask in label_masks[self.num_classes :]]
                label_scores = torch.cat([scores, *union_scores], -1)
            positives = self.assigner.assign(
                label_scores, pred_bboxes, outputs.points, outputs.grid_sizes, ground_truth
            )
            targets, weights = self._build_class_targets(
                scores,
                positives,
                label_masks[ground_truth.labels[positives.gt_indices]],
                self._find_ignored_anchors(outputs, batch),
            )
            image_weights = scores.new_full((len(scores), 1, 1), self.train_cfg.get("negative_weight", 1))
            weights *= image_weights.index_fill_(0, ground_truth.image_indices, 1)
            loss_cls = F.binary_cross_entropy_with_logits(
                outputs.class_logits, targets, weights * ~is_unlabeled, reduction="sum"
            )
            loss_bbox, loss_dfl = self._compute_box_losses(outputs, positives, ground_truth)

            scale = len(scores) * get_world_size() / positives.target_scores.sum().clamp(min=1)
            return {
                "loss_cls": loss_cls * scale * self.train_cfg.get("class_weight", 0.5),
                "loss_bbox": loss_bbox * scale,
                "loss_dfl": loss_dfl * scale * self.train_cfg.get("dfl_weight", 1.5),
            }

    def _check_loss_settings(self, labels: Tensor) -> None:
        if (reduction := getattr(self.loss_bbox, "reduction", "sum")) != "sum":
            raise ValueError(f"`loss_bbox.reduction` must be 'sum', got {reduction!r}")
        for name, groups in (
            ("class_unions", self.class_unions),
            ("unlabeled_classes", [self.unlabeled_classes]),
        ):
            if any(class_id not in range(self.num_classes) for group in groups for class_id in group):
                raise ValueError(
                    f"`model.train_cfg.{name}` must hold class indices below {self.num_classes}, "
                    f"got {getattr(self, name)}"
                )
        label_count = self.num_classes + len(self.class_unions)
        if labels.is_cpu and len(labels) and not 0 <= labels.min() <= labels.max() < label_count:
            raise ValueError(
                f"the batch has labels from {labels.min()} to {labels.max()}, but "
                f"`head_module.num_classes` is {self.num_classes}"
            )

    def _find_ignored_anchors(self, outputs: AnchorOutputs, batch: BatchAnnotations) -> Tensor:
        """Return (B, A) booleans: whether an anchor lies inside one of its image's `ignored_instances`."""
        region_counts = outputs.points.new_zeros(outputs.class_logits.shape[:2])
        regions = concatenate_instances(batch, self.box_coder, "ignored_instances")
        if len(regions.bboxes):
            regions = regions.to(region_counts.device)
            for start in range(0, len(regions.bboxes), IGNORED_REGIONS_PER_CHUNK):
                chunk = slice(start, start + IGNORED_REGIONS_PER_CHUNK)
                is_inside, _ = self.box_coder.locate_points(regions.bboxes[chunk], *outputs.points.T)
                region_counts.index_add_(0, regions.image_indices[chunk], is_inside.float())
        return region_counts > 0

    def _build_class_targets(
        self, scores: Tensor, positives: Positives, is_allowed: Tensor, is_ignored: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (B, A, classes) targets and weights, given each positive's (P, classes) label mask."""
        flat_scores = scores.flatten(0, 1)
        class_ids = flat_scores[positives.anchor_indices].masked_fill(~is_allowed, -1).argmax(1, keepdim=True)
        is_target = class_ids == torch.arange(self.num_classes, device=scores.device)
        # Padding entries write to an additional last row, which is dropped.
        rows = positives.anchor_indices.masked_fill(~positives.is_valid, len(flat_scores))
        targets = scores.new_zeros(len(flat_scores) + 1, self.num_classes)
        weights = torch.ones_like(targets)
        weights[:-1].masked_fill_(is_ignored.view(-1, 1), 0)
        targets.index_copy_(0, rows, is_target * positives.target_scores[:, None])
        weights.index_copy_(0, rows, (is_target | ~is_allowed).float())
        return targets[:-1].view(scores.shape), weights[:-1].view(scores.shape)

    def _compute_box_losses(
        self, outputs: AnchorOutputs, positives: Positives, ground_truth: GroundTruth
    ) -> tuple[Tensor, Tensor]:
        """Return the box loss and the distribution focal loss, summed with the target scores as weights."""
        gt_bboxes, weights = ground_truth.bboxes[positives.gt_indices], positives.target_scores
        dist_logits = outputs.bbox_dist_logits.flatten(0, 1).index_select(0, positives.anchor_indices)
        angle_logits = outputs.angle_logits
        if angle_logits is not None:
            angle_logits = angle_logits.flatten(0, 1).index_select(0, positives.anchor_indices)
        anchor_indices = positives.anchor_indices % len(outputs.points)
        points, strides = outputs.points[anchor_indices], outputs.strides[anchor_indices]
        pred_bboxes = self.box_coder.decode(points, decode_distances(dist_logits) * strides, angle_logits)
        if len(weights) == 0:
            # The empty sum keeps every branch in the autograd graph, as distributed training requires.
            return pred_bboxes.sum(), pred_bboxes.sum()
        target_distances = self.box_coder.encode(points, gt_bboxes, pred_bboxes.detach()) / strides
        dfl_losses = distribution_focal_loss(dist_logits, target_distances)
        in_cells = [self.box_coder.scale_boxes(bboxes, 1 / strides) for bboxes in (pred_bboxes, gt_bboxes)]
        # Given `weight`, OpenMMLab's losses test it with `torch.any`, which synchronizes.
        bbox_losses = self.loss_bbox(*in_cells, reduction_override="none")
        if isinstance(bbox_losses, tuple):  # `return_iou=True`
            bbox_losses = bbox_losses[0]
        return (bbox_losses.view(len(weights), -1).sum(1) * weights).sum(), (dfl_losses * weights).sum()

    def predict(
        self, features: Sequence[Tensor], batch_data_samples: list[DetDataSample], rescale: bool = False
    ) -> list[InstanceData]:
        """Return each image's `bboxes`, `scores` and `labels` after class-wise NMS.

        Args:
            features: Each level's (B, C, H, W) features.
            batch_data_samples: With `rescale`, each needs `ori_shape`, `scale_factor` and any `pad_param`.
            rescale: Return boxes in the original images' pixels instead of the network input's.
        """
        outputs = self(features)
        with torch.autocast(outputs.points.device.type, enabled=False):
            return [
                self._predict_image(outputs, image_index, sample.metainfo if rescale else None)
                for image_index, sample in enumerate(batch_data_samples)
            ]

    def _predict_image(
        self, outputs: AnchorOutputs, image_index: int, metainfo: dict[str, Any] | None
    ) -> InstanceData:
        scores = outputs.class_logits[image_index].sigmoid()
        if not self.test_cfg.get("multi_label", True):
            scores = torch.full_like(scores, -1).scatter(1, *reversed(scores.max(1, keepdim=True)))
        max_candidates = self.test_cfg.get("nms_pre", MAX_CANDIDATES)
        scores, indices = scores.flatten().topk(min(max_candidates, scores.numel()))
        count = int((scores > self.test_cfg.get("score_thr", 0.001)).sum())
        scores, indices = scores[:count], indices[:count]
        bboxes = self.decode(outputs, image_index, indices // self.num_classes)
        labels = indices % self.num_classes
        default_iou = get_nms_iou(outputs.angle_logits is not None)
        iou_threshold = self.test_cfg.get("nms", {}).get("iou_threshold", default_iou)
        kept = self.box_coder.apply_nms(bboxes, scores, labels, iou_threshold)
        kept = kept[: self.test_cfg.get("max_per_img", 3000)]
        bboxes, scores, labels = bboxes[kept], scores[kept], labels[kept]
        if metainfo is not None:
            top, _, left, _ = metainfo.get("pad_param", (0, 0, 0, 0))
            letterbox = [(left, top), metainfo["scale_factor"], metainfo["ori_shape"][1::-1]]
            bboxes = self.box_coder.rescale_boxes(bboxes, *(bboxes.new_tensor(pair) for pair in letterbox))
        return InstanceData(bboxes=self.box_coder.wrap_boxes(bboxes), scores=scores, labels=labels)
