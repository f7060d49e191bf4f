from pathlib import Path

import numpy as np
import pytest

from tomatodet import Detections, TomatodetError
from tomatodet.deploy.threshold import choose_threshold
from tomatodet.deploy.validation_set import ValidationSet
from tomatodet.evaluation.class_mapping import build_class_mapping
from tomatodet.structures.sample import Sample

CLASSES = ("cluster", "green", "fully_ripe")


def make_boxes(count):
    return np.float32([[20 * index, 0, 20 * index + 10, 10] for index in range(count)]).reshape(-1, 4)


def make_set(data_classes, images):
    """`images` holds each image's annotation count and its detections' (label, score), box by box."""
    samples, detections = [], []
    for gt_count, predictions in images:
        labels, scores = np.reshape(predictions, (-1, 2)).T
        gt_labels, crowd = np.zeros(gt_count, int), np.zeros(gt_count, bool)
        samples.append(Sample(Path("a.jpg"), 999, 99, gt_labels, make_boxes(gt_count), crowd))
        detections.append(Detections(CLASSES, 999, 99, labels, scores, make_boxes(len(labels))))
    return ValidationSet("a", [], samples, build_class_mapping(CLASSES, data_classes)), detections


def choose(*sets, **options):
    return choose_threshold(*zip(*sets, strict=True), **options)


# Four fruit, all annotated as green. The wrong stage is still a true positive, and the cluster is not scored.
STAGED = make_set(
    ("green", "fully_ripe"), [(4, [(1, 0.9), (2, 0.9), (2, 0.9), (1, 0.4), (1, 0.2), (0, 0.99)])]
)
ONE_CLASS = make_set(("tomato",), [(2, [(1, 0.9), (2, 0.9)])])
NEGATIVES = make_set((), [(0, [(1, 0.6), (1, 0.6)]), (0, [(0, 0.85)]), (0, []), (0, [])])


def test_threshold_maximizes_class_agnostic_f1():
    point = choose(STAGED, ONE_CLASS)
    assert 0.2 <= point.conf < 0.4 and point[1:] == (1, 1, 1, None)


def test_negatives_count_as_false_positives():
    point = choose(STAGED, ONE_CLASS, NEGATIVES)
    assert 0.6 < point.conf < 0.85
    assert point[1:] == pytest.approx((1, 5 / 6, 10 / 11, 0.25))


def test_cap_on_negative_images_raises_the_threshold():
    point = choose(STAGED, NEGATIVES, max_negative_fraction=0.1)
    assert 0.85 <= point.conf < 0.9 and point.negative_fraction == 0


def test_unattainable_cap_is_refused():
    with pytest.raises(TomatodetError, match="needs val images without annotations"):
        choose(STAGED, max_negative_fraction=0.1)
    with pytest.raises(TomatodetError, match=r"100\.0% of the negative images"):
        choose(STAGED, make_set((), [(0, [(1, 0.99)])]), max_negative_fraction=0.1)
