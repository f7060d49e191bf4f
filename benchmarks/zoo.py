"""The model card's table: accuracy of what each zoo model returns, by dataset, distance and lighting."""

import argparse
import logging
import os
from dataclasses import replace
from pathlib import Path

from timing import print_table

from tomatodet import Detector, list_models, load_dataset
from tomatodet.evaluation.evaluation_set import select_evaluation_set
from tomatodet.evaluation.fruit_metrics import compute_fruit_metrics, compute_negative_metrics
from tomatodet.evaluation.metrics import EVALUATION_CONF, compute_metrics
from tomatodet.evaluation.robustness import measure_recalls
from tomatodet.inference.shared_passes import stream_detectors


def score_split(detector: Detector, data: Path, split: str) -> dict[str, str]:
    """Return the table's cells for one split, by row title."""
    dataset = load_dataset(data)
    evaluation_set = select_evaluation_set(dataset, detector.card, split)
    samples, mapping = evaluation_set.samples, evaluation_set.mapping
    detectors = [Detector(detector.backend, EVALUATION_CONF, all_classes=each) for each in (True, False)]
    class_wise, predicted = zip(
        *stream_detectors(detectors, [sample.path for sample in samples]), strict=True
    )
    result = compute_metrics(samples, dataset.classes, class_wise, mapping)
    by_label_score = [replace(each, scores=each.label_scores) for each in predicted]
    one_stage = compute_metrics(samples, dataset.classes, by_label_score, mapping)
    returned = compute_fruit_metrics(
        samples, [each[each.scores > detector.conf] for each in predicted], mapping
    )
    cells = {
        "images": str(len(samples)),
        "mAP50, mAP50-95": f"{result.map50:.3f}, {result.map50_95:.3f}",
        "with one stage per fruit": f"{one_stage.map50:.3f}, {one_stage.map50_95:.3f}",
        **{f"AP50 of {name}": f"{metrics['map50']:.3f}" for name, metrics in result.per_class.items()},
        "fruit AP50": f"{compute_fruit_metrics(samples, predicted, mapping)['ap50']:.3f}",
        "fruit precision, recall": f"{returned['precision']:.2f}, {returned['recall']:.2f}",
    }
    return {f"{data.name} {split}: {title}": cell for title, cell in cells.items()}


def score_model(weights: str, root: Path, include_test: bool) -> dict[str, str]:
    """Return one model's column. Oriented boxes are scored only on Laboro, which has polygons."""
    detector, laboro = Detector(weights), root / "laboro-full"
    cells = {"threshold": str(detector.conf)}
    splits = [(laboro, "test")] * include_test + [(laboro, "val")]
    if not detector.card.oriented:
        splits += [(root / "tomatod", "val"), (root / "makeml", "val")]
    for data, split in splits:
        cells |= score_split(detector, data, split)
    val_set = select_evaluation_set(load_dataset(laboro), detector.card, "val")
    for condition, recall in measure_recalls(detector, val_set.samples, val_set.mapping).items():
        cells[f"recall, {condition}"] = f"{recall:.2f}"
    negatives = load_dataset(root / "negatives").splits["val"]
    counts = compute_negative_metrics(negatives, list(detector.stream(each.path for each in negatives)))
    return {**cells, "negatives with a detection": f"{counts['with_detections']} of {counts['images']}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="*", default=list(list_models()), help="zoo names or files")
    parser.add_argument(
        "--data",
        type=Path,
        default=Path(os.environ.get("TOMATODET_DATA", "data")),
        help="the directory that holds laboro-full, tomatod, makeml and negatives",
    )
    parser.add_argument("--test", action="store_true", help="also score Laboro's test split")
    args = parser.parse_args()
    logging.getLogger("tomatodet").setLevel(logging.ERROR)
    columns = [score_model(weights, args.data, args.test) for weights in args.weights]
    titles = dict.fromkeys(title for column in columns for title in column)
    print_table(
        ["", *args.weights], ([title, *(each.get(title, "") for each in columns)] for title in titles)
    )


if __name__ == "__main__":
    main()
