import contextlib
import io
from pathlib import Path

import numpy as np
import pytest
import shapely
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tomatodet.evaluation.bootstrap import compute_resampled_maps
from tomatodet.evaluation.class_mapping import build_class_mapping
from tomatodet.evaluation.error_analysis import analyze_errors
from tomatodet.evaluation.fruit_metrics import compute_fruit_metrics, compute_negative_metrics
from tomatodet.evaluation.metrics import compute_metrics, compute_pr_curve
from tomatodet.structures.bbox import rboxes_to_corners
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import compute_aligned_prob_iou, to_horizontal_boxes
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError

STAGES = ("green", "half_ripened", "fully_ripened")
PAPER = ("cluster", "green", "turning", "ripe", "fully_ripe")
NO_BOXES = np.zeros((0, 4))


def create_sample(bboxes, labels=None, crowd=None):
    bboxes = np.array(bboxes, np.float32)
    labels = np.zeros(len(bboxes), int) if labels is None else np.array(labels, int)
    crowd = np.zeros(len(bboxes), bool) if crowd is None else np.array(crowd)
    polygons = list(rboxes_to_corners(bboxes)) if bboxes.shape[1] == 5 else None
    return Sample(Path("image.jpg"), 640, 640, labels, to_horizontal_boxes(bboxes), crowd, polygons)


def create_detections(bboxes, scores, labels=None, classes=("tomato",)):
    bboxes = np.array(bboxes, np.float32)
    labels = np.zeros(len(bboxes), int) if labels is None else labels
    rboxes = bboxes if bboxes.shape[1] == 5 else None
    return Detections(classes, 640, 640, labels, np.array(scores), to_horizontal_boxes(bboxes), rboxes)


def create_box_grid(count):
    top_left = 30 * np.stack(np.divmod(np.arange(count), 20), 1)
    return np.hstack([top_left, top_left + 20])


def generate_crowded_split(seed, oriented, image_count=12, tied_scores=True):
    """Overlapping annotations and crowd regions around COCO's size limits, with noisy detections."""
    rng = np.random.default_rng(seed)
    samples, detections = [], []
    for gt_count in [0, *rng.integers(1, 25, image_count - 1)]:
        gt_bboxes = rng.uniform([40, 40, 25, 25, -1.5], [110, 110, 45, 45, 1.5], (gt_count, 5))
        gt_labels = rng.integers(0, 3, gt_count)
        sources = rng.integers(0, max(gt_count, 1), rng.integers(0, 3 * gt_count + 1))
        bboxes = gt_bboxes[sources] + rng.normal(0, [2.5, 2.5, 2, 2, 0.1], (len(sources), 5))
        labels = np.where(
            rng.random(len(sources)) < 0.8, gt_labels[sources], rng.integers(0, 3, len(sources))
        )
        scale = np.array([*[rng.choice([0.8, 2.5])] * 4, 1])
        gt_bboxes, bboxes = gt_bboxes * scale, bboxes * scale
        if not oriented:
            gt_bboxes, bboxes = to_horizontal_boxes(gt_bboxes).round(), to_horizontal_boxes(bboxes).round()
        scores = np.sort(rng.random(len(sources)).round(1 if tied_scores else 9))[::-1]
        samples.append(create_sample(gt_bboxes, gt_labels, rng.random(gt_count) < 0.1))
        detections.append(create_detections(bboxes, scores, labels, STAGES))
    return samples, detections


class PolygonEval(COCOeval):
    def computeIoU(self, image_id, category_id):
        annotations = self._gts[image_id, category_id]
        results = sorted(self._dts[image_id, category_id], key=lambda result: -result["score"])
        overlaps = [
            [
                (result["polygon"] & gt["polygon"]).area
                / (result["polygon"] if gt["iscrowd"] else result["polygon"] | gt["polygon"]).area
                for gt in annotations
            ]
            for result in results
        ]
        return np.array(overlaps) if annotations and results else []


def compute_reference_ap(samples, detections):
    """Return pycocotools' (area ranges, classes, thresholds) AP, with shapely's IoU for oriented boxes."""

    def create_coco(images, key):
        """`images` holds the labels, boxes, polygons and values of `key` of each image."""
        annotations = []
        for image_id, columns in enumerate(images):
            for label, box, points, value in zip(*columns, strict=True):
                polygon, bbox = shapely.Polygon(points), [*box[:2], *(box[2:] - box[:2])]
                identifiers = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label}
                geometry = {"bbox": bbox, "polygon": polygon, "area": polygon.area}
                annotations.append({**identifiers, **geometry, "iscrowd": 0, key: value})
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image_id} for image_id in range(len(images))],
            "categories": [{"id": label} for label in range(3)],
            "annotations": annotations,
        }
        coco.createIndex()
        return coco

    annotations = [(sample.labels, sample.boxes, sample.get_polygons(), sample.crowd) for sample in samples]
    results = [(result.labels, result.boxes, result.get_corners(), result.scores) for result in detections]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator_type = PolygonEval if detections[0].oriented else COCOeval
        evaluator = evaluator_type(create_coco(annotations, "iscrowd"), create_coco(results, "score"), "bbox")
        evaluator.params.maxDets = [1000]
        evaluator.evaluate()
        evaluator.accumulate()
    return np.ma.masked_less(evaluator.eval["precision"][..., 0].mean(1).T, 0)


@pytest.mark.parametrize(("seed", "oriented"), [*((seed, False) for seed in range(6)), (0, True), (1, True)])
def test_ap_equals_pycocotools(seed, oriented):
    samples, detections = generate_crowded_split(seed, oriented)
    result = compute_metrics(samples, STAGES, detections)
    expected, *expected_by_size = compute_reference_ap(samples, detections)
    assert 0.1 < result.map50 < 0.9
    for class_id, name in enumerate(STAGES):
        actual = [result.per_class[name][key] for key in ("map50", "map75", "map50_95")]
        assert actual == pytest.approx([*expected[class_id, [0, 5]], expected[class_id].mean()], abs=1e-9)
        assert compute_pr_curve(result.matches, class_id).mean() == pytest.approx(actual[0], abs=1e-9)
    assert (result.map50_95, result.map75) == pytest.approx(
        (expected.mean(), expected[:, 5].mean()), abs=1e-9
    )
    assert list(result.get_size_maps().values()) == pytest.approx(
        [ap.mean() for ap in expected_by_size], abs=1e-9
    )


@pytest.mark.parametrize(
    ("is_tp", "gt_count", "expected"), [([1, 1], 2, 1), ([1], 2, 0.504950), ([1, 0, 1, 1, 0], 5, 0.504950)]
)
def test_ap_of_known_rankings(is_tp, gt_count, expected):
    boxes = create_box_grid(len(is_tp)) + 300 * (1 - np.array(is_tp))[:, None]
    detections = create_detections(boxes, np.linspace(0.9, 0.5, len(is_tp)))
    result = compute_metrics([create_sample(create_box_grid(gt_count))], ["tomato"], [detections])
    assert result.map50 == pytest.approx(expected, abs=1e-6)


def test_400_exact_detections_score_one():
    boxes = create_box_grid(400)
    result = compute_metrics(
        [create_sample(boxes)], ["tomato"], [create_detections(boxes, np.full(400, 0.9))]
    )
    assert (result.precision, result.recall, result.f1, result.map50, result.map50_95) == pytest.approx(
        [1] * 5
    )
    assert result.get_size_maps() == {"map_small": 1, "map_medium": None, "map_large": None}
    assert 0.1 < result.best_conf < 0.9


def test_precision_and_recall_are_taken_at_the_f1_peak():
    # Eight true positives and one false positive score high; twenty false positives score low.
    grid = create_box_grid(20)
    boxes = np.vstack([grid[:4], grid[:1] + 300, grid[4:8], grid + 400])
    detections = create_detections(boxes, [*np.linspace(0.9, 0.7, 9), *np.linspace(0.3, 0.1, 20)])
    result = compute_metrics([create_sample(grid[:10])], ["tomato"], [detections])
    assert 0.3 < result.best_conf < 0.7
    assert (result.precision, result.recall, result.f1) == pytest.approx((8 / 9, 0.8, 16 / 19), abs=0.02)


def test_default_overlap_is_polygon_iou():
    samples = [create_sample([[100, 100, 40, 40, 0]])]
    detections = [create_detections([[115, 100, 40, 40, 0]], [0.9])]  # IoU 0.455, ProbIoU 0.564
    assert compute_metrics(samples, ["tomato"], detections).map50 == 0
    result = compute_metrics(samples, ["tomato"], detections, overlap=compute_aligned_prob_iou)
    assert result.map50_95 == pytest.approx(0.2)


@pytest.mark.parametrize("data_classes", [STAGES, ("tomato",)])
def test_merged_stages_leave_no_duplicate(data_classes):
    sample = create_sample(create_box_grid(2), [len(data_classes) // 2] * 2)
    detections = create_detections(
        create_box_grid(2)[[0, 0, 0, 1]], [0.9, 0.8, 0.7, 0.6], [0, 2, 3, 3], PAPER
    )
    assert compute_metrics([sample], data_classes, [detections]).map50 == 1


def test_single_class_model_is_scored_on_all_fruit_but_not_on_clusters():
    boxes = create_box_grid(5)
    result = compute_metrics(
        [create_sample(boxes, range(5))], PAPER, [create_detections(boxes[1:], [0.9] * 4)]
    )
    assert (result.map50, result.per_class["tomato"]["labels"]) == (1, 4)


def test_no_detections_score_zero_and_no_annotations_raise():
    empty = create_detections(NO_BOXES, [])
    result = compute_metrics([create_sample(create_box_grid(3))], ["tomato"], [empty])
    assert (result.precision, result.recall, result.map50, result.best_conf) == (0, 0, 0, 0.25)
    with pytest.raises(TomatodetError, match="no annotations"):
        compute_metrics([create_sample(NO_BOXES)], ["tomato"], [empty])


def test_confusion_matrix_counts_each_type_of_error():
    detections = create_detections(
        create_box_grid(6)[[0, 1, 5, 2]], [0.9, 0.8, 0.7, 0.1], [0, 2, 1, 2], STAGES
    )
    result = compute_metrics([create_sample(create_box_grid(3), [0, 1, 2])], STAGES, [detections])
    errors = analyze_errors(result.matches, 0.5)
    assert errors.compute_confusion_matrix().tolist() == [
        [1, 0, 0, 0],
        [0, 0, 1, 0],
        [0, 0, 0, 1],
        [0, 1, 0, 0],
    ]
    assert errors.get_false_negatives().tolist() == [2]
    assert errors.get_misclassified().tolist() == [1]
    assert errors.get_false_positives().tolist() == [2]


def test_fruit_metrics_ignore_the_stage_and_other_classes():
    classes, boxes = ("green", "ripe", "leaf"), create_box_grid(5)
    sample = create_sample(boxes, [0, 0, 1, 1, 2])
    # A wrong stage, a correct one, a fruit on a leaf, a leaf on a fruit, and another correct fruit.
    detections = create_detections(
        boxes[[0, 1, 4, 2, 3]], [0.9, 0.8, 0.7, 0.6, 0.1], [1, 0, 0, 2, 1], classes
    )
    metrics = compute_fruit_metrics([sample], [detections], build_class_mapping(classes, classes))
    expected = {"ap50": (51 + 25 * 0.75) / 101, "precision": 0.75, "recall": 0.75, "labels": 4}
    assert metrics == pytest.approx(expected)


def test_negative_metrics_count_only_images_without_annotations():
    box = create_box_grid(1)
    samples = [create_sample(box), *[create_sample(NO_BOXES)] * 4]
    detections = [create_detections(box, [0.9])[:count] for count in (1, 1, 0, 0, 0)]
    expected = {"images": 4, "with_detections": 1, "fraction": 0.25}
    assert compute_negative_metrics(samples, detections) == expected


def test_resampled_map_equals_the_map_of_repeated_images():
    samples, detections = generate_crowded_split(7, oriented=False, tied_scores=False)
    draw_counts = np.random.default_rng(0).multinomial(12, np.full(12, 1 / 12), 5)
    maps = compute_resampled_maps(compute_metrics(samples, STAGES, detections).matches, draw_counts)
    for counts, actual in zip(draw_counts, maps, strict=True):
        indices = np.repeat(np.arange(12), counts)
        expected = compute_metrics(
            [samples[index] for index in indices], STAGES, [detections[index] for index in indices]
        )
        assert actual == pytest.approx((expected.map50, expected.map50_95))
