"""Metric computation against pycocotools (horizontal boxes) and mmrotate's evaluator (oriented boxes).

    python benchmarks/scoring.py [IMAGE_COUNT]

Each side starts from its own structures in memory and uses one process. An image has 100 fruit of three
stages and 100 detections, the most that pycocotools keeps. pycocotools computes one area range, as
`compute_metrics` does; mmrotate computes one IoU threshold of the ten.
"""

import contextlib
import io
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from timing import compare_timers, create_timer, format_duration, print_table

from tomatodet.data.image_io import write_image
from tomatodet.evaluation.metrics import compute_metrics
from tomatodet.reports.evaluation_report import write_report
from tomatodet.stack import prepare
from tomatodet.structures.bbox import rboxes_to_corners
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import to_horizontal_boxes
from tomatodet.structures.sample import Sample

CLASSES = ("green", "half_ripened", "fully_ripened")
FRUIT_COUNT, IMAGE_SIZE = 100, 640


def generate_split(
    image_count: int, oriented: bool, image_path: Path
) -> tuple[list[Sample], list[Detections]]:
    """Return random annotations, and noisy detections of a random selection of them."""
    rng = np.random.default_rng(0)
    samples, detections = [], []
    for _ in range(image_count):
        limits = [0, 0, 25, 20, -1.5], [IMAGE_SIZE, IMAGE_SIZE, 60, 50, 1.5]
        gt_rboxes = rng.uniform(*limits, (FRUIT_COUNT, 5)).astype(np.float32)
        labels = rng.integers(0, len(CLASSES), FRUIT_COUNT)
        sources = rng.integers(0, FRUIT_COUNT, FRUIT_COUNT)
        rboxes = gt_rboxes[sources] + rng.normal(0, [3, 3, 3, 3, 0.2], (FRUIT_COUNT, 5))
        scores = np.sort(rng.random(FRUIT_COUNT))[::-1]
        polygons = list(rboxes_to_corners(gt_rboxes)) if oriented else None
        gt_boxes, boxes = to_horizontal_boxes(gt_rboxes), to_horizontal_boxes(rboxes)
        crowd = np.zeros(FRUIT_COUNT, bool)
        samples.append(Sample(image_path, IMAGE_SIZE, IMAGE_SIZE, labels, gt_boxes, crowd, polygons))
        detections.append(
            Detections(
                CLASSES, IMAGE_SIZE, IMAGE_SIZE, labels[sources], scores, boxes, rboxes if oriented else None
            )
        )
    return samples, detections


def create_coco(images: list[Sample] | list[Detections]) -> COCO:
    annotations = []
    for image_id, image in enumerate(images):
        scores = image.scores.tolist() if isinstance(image, Detections) else [1] * FRUIT_COUNT
        for label, (x1, y1, x2, y2), score in zip(
            image.labels.tolist(), image.boxes.tolist(), scores, strict=True
        ):
            identifiers = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label}
            annotations.append(
                {**identifiers, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score, "area": 1, "iscrowd": 0}
            )
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(len(images))],
        "categories": [{"id": label} for label in range(len(CLASSES))],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def prepare_pycocotools(samples: list[Sample], detections: list[Detections]) -> Callable[[], float]:
    """Return a function that evaluates with pycocotools and returns mAP50."""
    annotations, results = create_coco(samples), create_coco(detections)

    def compute_map50() -> float:
        evaluator = COCOeval(annotations, results, "bbox")
        evaluator.params.maxDets, evaluator.params.areaRng = [FRUIT_COUNT], [[0, 1e10]]
        evaluator.evaluate()
        evaluator.accumulate()
        return float(evaluator.eval["precision"][0].mean())

    return compute_map50


def prepare_mmrotate(samples: list[Sample], detections: list[Detections]) -> Callable[[], float]:
    """Return a function that evaluates with mmrotate and returns mAP50."""
    prepare()
    from mmrotate.evaluation.functional import mean_ap

    no_ignored = {"bboxes_ignore": np.zeros((0, 5), np.float32), "labels_ignore": np.zeros(0, int)}
    annotations = [
        {"bboxes": sample.get_rboxes(), "labels": sample.labels, **no_ignored} for sample in samples
    ]
    results = [
        [
            np.column_stack([result.rboxes, result.scores])[result.labels == label]
            for label in range(len(CLASSES))
        ]
        for result in detections
    ]

    def compute_map50() -> float:
        # Its worker processes would each spend seconds on imports, which is not evaluation.
        with patch.object(mean_ap, "get_context", lambda _: SimpleNamespace(Pool=ThreadPool)):
            return mean_ap.eval_rbbox_map(
                results, annotations, use_07_metric=False, logger="silent", nproc=1
            )[0]

    return compute_map50


def measure_speed(image_count: int, oriented: bool, directory: Path) -> list[object]:
    """Return one row of the table."""
    samples, detections = generate_split(image_count, oriented, directory / "image.jpg")
    map50 = {}
    with contextlib.redirect_stdout(io.StringIO()):
        compute_peer_map50 = (prepare_mmrotate if oriented else prepare_pycocotools)(samples, detections)
        comparison = compare_timers(
            create_timer(lambda: map50.update(tomatodet=compute_metrics(samples, CLASSES, detections).map50)),
            create_timer(lambda: map50.update(peer=compute_peer_map50())),
            rounds=3 if image_count < 1000 else 1,
            warm_up=False,
        )
    report_seconds = create_timer(lambda: write_report(directory, samples, CLASSES, detections))()
    return [
        "oriented, mmrotate" if oriented else "horizontal, pycocotools",
        image_count,
        *comparison.format_cells(),
        f"{map50['tomatodet']:.4f}, {map50['peer']:.4f}",
        format_duration(report_seconds),
    ]


def main() -> None:
    max_image_count = int(sys.argv[1]) if len(sys.argv) > 1 else 5000
    with tempfile.TemporaryDirectory() as directory:
        write_image(Path(directory, "image.jpg"), np.full((IMAGE_SIZE, IMAGE_SIZE, 3), 128, np.uint8))
        print_table(
            ["Boxes, peer", "Images", "Time", "Peer's time", "Speed-up", "mAP50, the peer's", "Whole report"],
            (
                measure_speed(image_count, oriented, Path(directory))
                for oriented in (False, True)
                for image_count in (max_image_count // 10, max_image_count)
            ),
        )


if __name__ == "__main__":
    main()
