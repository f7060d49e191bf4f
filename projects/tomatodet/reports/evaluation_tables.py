"""The content of metrics.json as tables and sentences, for the terminal and the report page."""

from collections.abc import Mapping
from typing import Any

from tomatodet.evaluation.corruptions import SEVERITIES
from tomatodet.evaluation.metrics import AREA_RANGES, METRICS
from tomatodet.evaluation.robustness import RECALL_CONDITIONS

Table = tuple[list[str], list[list[Any]]]  # the header, and the rows

_COLUMNS = METRICS | {"map75": "mAP75"}


def _format_metric(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def build_metrics_table(metrics: Mapping[str, Any]) -> Table:
    """Return the mean, each class and the alternative mAPs; no rows without annotations."""
    header = ["Class", "Instances", *_COLUMNS.values()]
    if not metrics["per_class"]:
        return header, []
    gt_count = sum(entry["labels"] for entry in metrics["per_class"].values())
    entries = [("all", {**metrics, "labels": gt_count}), *metrics["per_class"].items()]
    entries.append(("all, one stage per fruit", metrics["one_stage_per_fruit"]))
    if "by_label_score" in metrics:
        entries.append(("the same, ranked by label score", metrics["by_label_score"]))
    if "prob_iou" in metrics:
        entries.append(("all, by ProbIoU", metrics["prob_iou"]))
    return header, [
        [name, entry.get("labels", ""), *(f"{entry[key]:.3f}" if key in entry else "" for key in _COLUMNS)]
        for name, entry in entries
    ]


def build_corruptions_table(metrics: Mapping[str, Any]) -> Table:
    """Return mAP by corruption and severity; no rows unless corruptions were tested."""
    header = ["mAP50 / mAP50-95", "Clean", *(f"Severity {severity}" for severity in SEVERITIES)]
    return header, [
        [corruption, *(f"{entry['map50']:.3f} / {entry['map50_95']:.3f}" for entry in (metrics, *entries))]
        for corruption, entries in metrics.get("corruptions", {}).items()
    ]


def build_recall_table(metrics: Mapping[str, Any]) -> Table:
    """Return fruit recall by condition; no rows unless corruptions were tested."""
    return ["Images", "Fruit recall"], [
        [RECALL_CONDITIONS[condition][0], _format_metric(recall)]
        for condition, recall in metrics.get("recall_by_condition", {}).items()
    ]


def describe_metrics(metrics: Mapping[str, Any]) -> list[str]:
    """Return one sentence each on object sizes, class-agnostic fruit and negative images, where defined."""
    sentences = []
    if metrics["per_class"]:
        sizes = (f"{key.removeprefix('map_')} {_format_metric(metrics.get(key))}" for key in AREA_RANGES)
        sentences.append(f"mAP50-95 by COCO's object sizes: {', '.join(sizes)}.")
    if (fruit := metrics.get("fruit")) and fruit["labels"]:
        sentences.append(
            f"Fruit of any stage: AP50 {fruit['ap50']:.3f}; at threshold {fruit['conf']:.2f}, "
            f"precision {_format_metric(fruit['precision'])} and recall {fruit['recall']:.3f}."
        )
    if (negatives := metrics.get("negatives")) and negatives["images"]:
        sentences.append(
            f"Images without annotations that have a detection at threshold {negatives['conf']:.2f}: "
            f"{negatives['with_detections']} of {negatives['images']} ({negatives['fraction']:.1%})."
        )
    return sentences
