"""The torch backend on a GPU, against eager execution or the CPU."""

import copy

import numpy as np
import pytest

from tomatodet import Detector
from tomatodet.backends.torch_backend import TorchBackend
from tomatodet.checkpoint import zoo
from tomatodet.checkpoint.io import load_model
from tomatodet.data.synthetic import render_scene
from tomatodet.structures.iou import box_iou


def test_host_sync_disables_inference_graph():
    image = render_scene(0, 320, 256).image
    model, card = load_model(zoo.resolve_checkpoint("sn-yolo"))
    graphed = Detector(TorchBackend(copy.deepcopy(model), card, "cuda"), 0.1)
    synced_values = []
    model.backbone.register_forward_pre_hook(lambda _, inputs: synced_values.append(inputs[0].max().item()))
    eager = Detector(TorchBackend(model, card, "cuda"), 0.3)
    eager(image)
    synced_values.clear()
    expected = eager(image).boxes
    assert len(synced_values) == 1
    assert len(expected) and box_iou(expected, graphed(image).boxes).max(1).min() > 0.7


@pytest.mark.parametrize("name", ["afbf-yolo", "sn-yolo"])
def test_half_precision_matches_float32_on_images_of_changing_shape(name):
    model, card = load_model(zoo.resolve_checkpoint(name))
    reference = Detector(TorchBackend(copy.deepcopy(model), card), 0.3)
    detector = Detector(TorchBackend(model, card, "cuda"), 0.2)
    images = [render_scene(seed, *size).image for seed, size in enumerate([(640, 480), (360, 640)] * 2)]
    ious, score_errors = [], []
    for actual, expected in zip(detector.stream(images), map(reference, images), strict=True):
        overlaps = box_iou(expected.boxes, actual.boxes)
        for index in range(len(expected)):
            ious.append(overlaps[index].max())
            score_errors.append(abs(actual.scores[overlaps[index].argmax()] - expected.scores[index]))
    assert ious and np.median(ious) > 0.99 and np.quantile(ious, 0.05) > 0.7
    assert np.median(score_errors) < 0.01
