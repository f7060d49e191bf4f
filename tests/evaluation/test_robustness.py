from dataclasses import replace

import cv2
import numpy as np
import pytest

from tomatodet.data.image_io import read_image, write_image
from tomatodet.evaluation.class_mapping import build_class_mapping
from tomatodet.evaluation.corruptions import CORRUPTIONS, SEVERITIES, corrupt_image
from tomatodet.evaluation.robustness import RECALL_CONDITIONS, measure_recalls, simulate_magenta_leds
from tomatodet.structures.detections import Detections
from tomatodet.structures.sample import Sample

CLASSES = ("green", "ripe", "cluster")


@pytest.fixture
def sample(tmp_path):
    """A 60x48 green fruit on black, and larger annotations of a truncated fruit and a cluster."""
    image = np.zeros((240, 300, 3), np.uint8)
    image[30:78, 210:270, 1] = 255
    write_image(tmp_path / "image.png", image)
    boxes = np.array([[210, 30, 270, 78], [0, 100, 90, 190], [100, 100, 200, 200]], np.float32)
    return Sample(tmp_path / "image.png", 300, 240, np.array([0, 0, 2]), boxes, np.zeros(3, bool))


def find_green_box(image):
    x, y, width, height = cv2.boundingRect(
        (cv2.subtract(image[..., 1], image[..., 2]) > 125).astype(np.uint8)
    )
    return np.array([x, y, x + width, y + height])


@pytest.mark.parametrize(
    ("condition", "expected_width"),
    [("original", 60), ("third_size", 20), ("close_up_30", 90), ("close_up_55", 165), ("close_up_80", 240)],
)
def test_transformed_annotation_stays_on_the_fruit(sample, condition, expected_width):
    image, transformed = RECALL_CONDITIONS[condition][1](read_image(sample.path), sample, [0, 1])
    box = transformed.boxes[0]
    assert image.shape == (transformed.height, transformed.width, 3)
    assert box[2] - box[0] == pytest.approx(expected_width)
    assert find_green_box(image) == pytest.approx(box, abs=0.75)
    assert transformed.get_rboxes()[0, :2] == pytest.approx((box[:2] + box[2:]) / 2, abs=0.01)


def test_magenta_leds_scale_linear_light(sample):
    image, _ = simulate_magenta_leds(np.full((2, 2, 3), 160, np.uint8), sample, [0])
    assert (image[0, 0] / 160) ** 2.2 == pytest.approx([1.3, 0.25, 1.3], rel=0.02)


def test_recall_follows_the_detectors_size_range_and_ignores_the_stage(sample):
    def detect(image):
        box = find_green_box(image)
        detections = Detections(CLASSES, 300, 240, [1], [0.9], [box])
        return detections if 30 < box[2] - box[0] < 200 else detections[:0]

    mapping = build_class_mapping(CLASSES, CLASSES)
    assert measure_recalls(detect, [sample], mapping) == {
        "original": 0.5,
        "magenta_leds": 0.5,
        "third_size": 0,
        "close_up_30": 1,
        "close_up_55": 1,
        "close_up_80": 0,
    }
    only_truncated_fruit = replace(sample, labels=np.array([2, 0, 2]))
    assert measure_recalls(detect, [only_truncated_fruit], mapping, ["close_up_30"]) == {"close_up_30": None}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corruptions_are_deterministic_and_grow_with_severity(dataset, corruption):
    image = cv2.resize(read_image(dataset.splits["val"][0].path), (640, 480))
    corrupted = [corrupt_image(image, corruption, severity, "a") for severity in SEVERITIES]
    differences = [cv2.absdiff(result, image).mean() for result in corrupted]
    assert 0 < differences[0] < differences[1] < differences[2]
    assert np.array_equal(corrupted[1], corrupt_image(image, corruption, 2, "a"))
