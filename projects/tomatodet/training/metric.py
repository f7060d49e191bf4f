"""tomatodet's evaluation as an mmengine metric."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.structures.bbox import get_box_tensor
from mmengine.dist import all_gather_object
from mmengine.evaluator import BaseMetric
from mmyolo.registry import METRICS as METRIC_REGISTRY

from tomatodet.evaluation.class_mapping import build_class_mapping
from tomatodet.evaluation.evaluation_set import EvaluationSet, select_evaluation_set
from tomatodet.evaluation.fruit_metrics import keep_one_stage_per_fruit
from tomatodet.evaluation.leakage import exclude_training_images
from tomatodet.evaluation.metrics import METRICS, compute_metrics
from tomatodet.structures.bbox import points_to_boxes, polygons_to_rboxes, rboxes_to_corners, to_le90
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import to_horizontal_boxes
from tomatodet.structures.model_card import ModelCard
from tomatodet.structures.sample import Sample
from tomatodet.training.datasets import TomatoDataset

# Lower scores hardly move the best threshold, and are most of the cost of finding it.
MIN_THRESHOLD_SCORE = 0.01


@METRIC_REGISTRY.register_module()
class TomatoMetric(BaseMetric):
    """The scores of `tomatodet test`, for horizontal or oriented boxes, on any dataset.

    Its keys are `map50_95`, `map50`, `map75`, `map_small`, `map_medium`, `map_large`, `precision`, `recall`,
    `f1` and `best_conf`, the threshold on a fruit's total score with the best F1. After
    `evaluate`, `evaluation_set` and `detections` hold what was scored.

    Args:
        prefix: A prefix for the keys, as in `prefix/map50`. By default there is none.
    """

    default_prefix = ""

    def __init__(self, prefix: str | None = None) -> None:
        super().__init__(prefix=prefix)
        self.card: ModelCard | None = None
        self.bound_set: EvaluationSet | None = None
        self.detections: list[Detections] = []

    def bind_dataset(self, dataset: Any, card: ModelCard, training: bool) -> None:
        """Score a `TomatoDataset` by its polygons and own classes, without the model's training images.

        Args:
            dataset: The loop's dataset. Any other type is scored by the annotations in the data samples.
            card: The model's card.
            training: Whether the model's classes were derived from this data, and so need no checking.
        """
        self.card = card
        if not isinstance(dataset, TomatoDataset):
            return
        split, samples = dataset.split, dataset.samples
        if not training and len(dataset.data_roots) == 1:
            source = replace(dataset.source, splits={split: samples})
            self.bound_set = select_evaluation_set(source, card, split, class_roles=dataset.class_roles)
            return
        if split != "train":
            samples = exclude_training_images(samples, card.trained_on)
        metadata = {"data": str(dataset.source.root.resolve()), "split": split}
        self.bound_set = EvaluationSet(split, samples, dataset.class_mapping, metadata)

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        classes = tuple(self.card.classes if self.card else self.dataset_meta["classes"])
        for data_sample in data_samples:
            predictions, (height, width) = data_sample["pred_instances"], data_sample["ori_shape"][:2]
            order = predictions["scores"].argsort(descending=True, stable=True)
            boxes, labels, scores = (
                _to_numpy(predictions[key][order]) for key in ("bboxes", "labels", "scores")
            )
            if boxes.shape[1] == 8:
                boxes = polygons_to_rboxes(boxes.reshape(-1, 4, 2))
            rboxes = to_le90(boxes) if boxes.shape[1] == 5 else None
            boxes = to_horizontal_boxes(boxes).clip(0, (width, height) * 2)
            roles = self.card.roles if self.card else ()
            detections = Detections(classes, width, height, labels, scores, boxes, rboxes, roles=roles)
            has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)  # the other boxes lie in the padding
            detections = detections[np.flatnonzero(has_area)]
            sample = None if self.bound_set else _build_sample(data_sample)
            self.results.append((Path(data_sample["img_path"]), detections, sample))

    def compute_metrics(self, results: list) -> dict[str, float]:
        # A distributed sampler may repeat images, so the results are keyed by path.
        detections_by_path = {path: detections for path, detections, _ in results}
        self.evaluation_set = self.bound_set or self._build_evaluation_set(results)
        samples, mapping = self.evaluation_set.samples, self.evaluation_set.mapping
        self.detections = [detections_by_path[sample.path] for sample in samples]
        if not any(len(sample.labels) for sample in samples):
            return {}
        result = compute_metrics(samples, mapping.data_classes, self.detections, mapping)
        scores = {name: getattr(result, name) for name in ("map50_95", *METRICS, "map75")}
        confident = [result[result.scores >= MIN_THRESHOLD_SCORE] for result in self.detections]
        one_stage = keep_one_stage_per_fruit(confident, mapping)
        scores["best_conf"] = compute_metrics(samples, mapping.data_classes, one_stage, mapping).best_conf
        return scores | {name: value for name, value in result.get_size_maps().items() if value is not None}

    def evaluate(self, size: int) -> dict[str, float]:
        # `BaseMetric` assumes that every process got the same number of images, in the dataset's order.
        results = [
            result for process_results in all_gather_object(self.results) for result in process_results
        ]
        self.results.clear()
        prefix = f"{self.prefix}/" if self.prefix else ""
        return {prefix + name: value for name, value in self.compute_metrics(results).items()}

    def _build_evaluation_set(self, results: list) -> EvaluationSet:
        samples = sorted({path: sample for path, _, sample in results}.items())
        mapping = build_class_mapping(results[0][1].classes, tuple(self.dataset_meta["classes"]))
        return EvaluationSet("val", [sample for _, sample in samples], mapping, {})


def _to_numpy(values: Any) -> np.ndarray:
    return (
        torch.as_tensor(get_box_tensor(values) if hasattr(values, "tensor") else values).float().cpu().numpy()
    )


def _build_sample(data_sample: dict) -> Sample:
    """Read the ground truth of a stock dataset, which its test pipeline leaves in original pixels."""
    rows = [(row["bbox"], row["bbox_label"], row["ignore_flag"]) for row in data_sample.get("instances", ())]
    for key, is_ignored in () if rows else (("gt_instances", False), ("ignored_instances", True)):
        if "bboxes" in (instances := data_sample.get(key, {})):
            pairs = zip(_to_numpy(instances["bboxes"]), _to_numpy(instances["labels"]), strict=True)
            rows += [(box, label, is_ignored) for box, label in pairs]
    boxes = np.array([row[0] for row in rows], np.float32) if rows else np.zeros((0, 4), np.float32)
    labels, crowd = np.array([row[1] for row in rows], np.int64), np.array([row[2] for row in rows], bool)
    polygons = None
    if boxes.shape[1] != 4:
        corners = rboxes_to_corners(boxes) if boxes.shape[1] == 5 else boxes.reshape(-1, 4, 2)
        boxes, polygons = points_to_boxes(corners), list(corners)
    height, width = data_sample["ori_shape"][:2]
    return Sample(Path(data_sample["img_path"]), width, height, labels, boxes, crowd, polygons)
