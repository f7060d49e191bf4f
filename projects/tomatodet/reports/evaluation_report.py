"""The results of `train` and `test`: metrics.json, predictions.jsonl, report.html and plots/."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tomatodet.evaluation.breakdown import compute_brightness_breakdown, compute_size_breakdown
from tomatodet.evaluation.class_mapping import ClassMapping, build_class_mapping
from tomatodet.evaluation.error_analysis import analyze_errors
from tomatodet.evaluation.fruit_metrics import (
    compute_fruit_metrics,
    compute_negative_metrics,
    keep_one_stage_per_fruit,
)
from tomatodet.evaluation.matching import Matches, match_detections
from tomatodet.evaluation.metrics import (
    AREA_RANGES,
    DEFAULT_CONF,
    METRICS,
    EvaluationResult,
    compute_metrics,
    summarize_matches,
)
from tomatodet.evaluation.result_files import METRICS_NAME, PREDICTIONS_NAME
from tomatodet.reports import plots
from tomatodet.reports.evaluation_tables import (
    build_corruptions_table,
    build_metrics_table,
    build_recall_table,
    describe_metrics,
)
from tomatodet.reports.gallery import render_corruption_examples, render_worst_errors
from tomatodet.reports.history import History, read_history
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import compute_aligned_prob_iou
from tomatodet.structures.sample import Sample
from tomatodet.utils.fileio import atomic_path
from tomatodet.utils.tables import format_markdown_table
from tomatodet.visualization.html import write_page

FORMAT_VERSION = 1
REPORT_OUTPUTS = (METRICS_NAME, PREDICTIONS_NAME, "report.html", "plots")


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Return the content of metrics.json as Markdown tables and sentences, for a terminal."""
    tables = [build_metrics_table(metrics), build_corruptions_table(metrics), build_recall_table(metrics)]
    blocks = [format_markdown_table(header, rows) for header, rows in tables if rows]
    blocks.insert(1, "\n".join(describe_metrics(metrics)))
    return "\n\n".join(filter(None, blocks))


def _summarize_accuracy(
    result: EvaluationResult, one_stage: Matches, samples: Sequence[Sample], detections: Sequence[Detections]
) -> dict[str, Any]:
    """Return the entries of metrics.json that need annotations."""
    matches = result.matches
    one_stage_result = summarize_matches(one_stage)
    metrics = result.to_dict()
    metrics["one_stage_per_fruit"] = {**one_stage_result.get_maps(), "best_conf": one_stage_result.best_conf}
    if matches.oriented:
        mapping = matches.mapping
        prob_iou_result = compute_metrics(
            samples, mapping.data_classes, detections, mapping, compute_aligned_prob_iou
        )
        metrics["prob_iou"] = prob_iou_result.get_maps()
    metrics["by_size"] = compute_size_breakdown(matches, result.best_conf)
    metrics["by_brightness"] = compute_brightness_breakdown(matches, result.best_conf, samples)
    return metrics


def _get_undefined_accuracy(conf: float) -> dict[str, Any]:
    """Return the keys of `_summarize_accuracy` for images without any annotation."""
    return {
        **dict.fromkeys([*METRICS, "map75", *AREA_RANGES]),
        "best_conf": conf,
        "per_class": {},
        "one_stage_per_fruit": {"map50": None, "map50_95": None, "best_conf": conf},
        "by_label_score": {"map50": None, "map50_95": None},
        "by_size": [],
        "by_brightness": [],
    }


def _create_figures(
    result: EvaluationResult, metrics: Mapping[str, Any], history: History
) -> list[plots.NamedFigure]:
    figures = []
    if history:
        figures += [
            ("losses", "Losses by epoch", plots.plot_losses(history)),
            ("metrics", "Accuracy by epoch", plots.plot_metric_history(history)),
        ]
    figures += [
        (
            "precision_recall",
            "Precision and recall at IoU 0.5, with each class's AP50",
            plots.plot_pr_curves(result),
        ),
        ("f1", "F1 by score threshold", plots.plot_f1_curves(result)),
        (
            "confusion_matrix",
            "Fractions of each annotated class. The background row holds false positives, and its column "
            "false negatives",
            plots.plot_confusion_matrix(metrics["confusion"]["counts"], metrics["confusion"]["classes"]),
        ),
        (
            "by_size",
            "Accuracy by object size",
            plots.plot_breakdown(metrics["by_size"], "square root of box area, pixels"),
        ),
        (
            "by_brightness",
            "Accuracy by brightness, for each quartile of the images",
            plots.plot_breakdown(metrics["by_brightness"], "mean gray level of the image, 0 to 255"),
        ),
    ]
    if "corruptions" in metrics:
        figure = plots.plot_corruptions(result.map50, metrics["corruptions"])
        figures.append(("corruptions", "Accuracy under corruptions", figure))
    return figures


def write_report(
    output_directory: Path,
    samples: Sequence[Sample],
    data_classes: Sequence[str],
    detections: Sequence[Detections],
    *,
    title: str = "Results",
    mapping: ClassMapping | None = None,
    metadata: Mapping[str, Any] | None = None,
    history_directory: Path | None = None,
    conf: float | None = None,
    one_stage_detections: Sequence[Detections] | None = None,
    default_detections: Sequence[Detections] | None = None,
) -> dict[str, Any]:
    """Score detections and write `REPORT_OUTPUTS`.

    Args:
        output_directory: The output directory.
        samples: The images. If none has an annotation, precision, recall and AP are None.
        data_classes: The names that the samples' labels index.
        detections: One multi-label result for each sample, down to `EVALUATION_CONF`.
        title: The page's title.
        mapping: The scored classes; by default, classes match by name.
        metadata: More entries for metrics.json. `compare` reads `data`, `weights` and `imgsz`.
        history_directory: The directory of the history.csv to plot; by default `output_directory`.
        conf: The score threshold stored with the weights, for the `fruit` and `negatives` entries; by
            default the one with the best F1.
        one_stage_detections: What `predict` returns down to `EVALUATION_CONF`; by default derived from
            `detections`, which differs slightly where NMS depends on the suppressed boxes.
        default_detections: What `predict` returns at `conf`; by default derived likewise.

    Returns:
        The content of metrics.json.
    """
    mapping = mapping or build_class_mapping(detections[0].classes, data_classes)
    one_stage_detections = one_stage_detections or keep_one_stage_per_fruit(detections, mapping)
    one_stage = match_detections(samples, one_stage_detections, mapping)
    result = None
    if any(len(sample.labels) for sample in samples):
        result = compute_metrics(samples, data_classes, detections, mapping)
        metrics = _summarize_accuracy(result, one_stage, samples, detections)
        reranked = [replace(result, scores=result.label_scores) for result in one_stage_detections]
        metrics["by_label_score"] = compute_metrics(samples, data_classes, reranked, mapping).get_maps()
    else:
        metrics = _get_undefined_accuracy(DEFAULT_CONF if conf is None else conf)
    error_conf = metrics["one_stage_per_fruit"]["best_conf"]
    conf = error_conf if conf is None else conf
    default_detections = default_detections or [
        result[result.scores >= conf] for result in one_stage_detections
    ]
    errors = analyze_errors(one_stage, error_conf)
    metrics |= {
        "fruit": {
            **compute_fruit_metrics(samples, default_detections, mapping),
            "conf": conf,
            "ap50": compute_fruit_metrics(samples, one_stage_detections, mapping)["ap50"],
        },
        "negatives": {**compute_negative_metrics(samples, default_detections), "conf": conf},
        "confusion": {
            "classes": [*mapping.classes, "background"],
            "counts": errors.compute_confusion_matrix().tolist(),
        },
        "photos": len(samples),
        "oriented": one_stage.oriented,
        "model_classes": list(mapping.model_classes),
        "class_overrides": mapping.overrides,
        "class_roles": mapping.role_overrides,
        "class_mapping": mapping.describe(),
        **(metadata or {}),
        "format_version": FORMAT_VERSION,
    }

    figures = (
        _create_figures(result, metrics, read_history(history_directory or output_directory))
        if result
        else []
    )
    write_page(
        output_directory / "report.html",
        "report.html",
        title,
        metrics=metrics,
        headline=METRICS,
        table=build_metrics_table(metrics),
        sentences=describe_metrics(metrics),
        has_polygons=any(sample.polygons is not None for sample in samples),
        plots=plots.save_figures(figures, output_directory / "plots"),
        errors=render_worst_errors(errors, samples),
        corruptions_table=build_corruptions_table(metrics),
        recall_table=build_recall_table(metrics),
        examples=render_corruption_examples(samples, mapping) if "corruptions" in metrics else [],
    )
    with atomic_path(output_directory / PREDICTIONS_NAME) as temporary_path, temporary_path.open("w") as file:
        for sample, image_detections in zip(samples, detections, strict=True):
            # The class probabilities would double the file's size, and scoring does not need them.
            record = replace(image_detections, class_probs=None).to_json(sample.path)
            file.write(json.dumps(record) + "\n")
    # Written last, because metrics.json marks a run as finished.
    with atomic_path(output_directory / METRICS_NAME) as temporary_path:
        temporary_path.write_text(json.dumps(metrics, default=str, indent=2) + "\n")
    return metrics
