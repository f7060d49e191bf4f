"""Batching and NMS of the torch back end on a GPU, against single images and the CPU."""

import pickle

import numpy as np
import pytest
from tests.backends.test_backends import create_boxes

from tomatodet import Detector
from tomatodet.backends import torch_backend
from tomatodet.backends.torch_backend import TorchBackend
from tomatodet.checkpoint import zoo
from tomatodet.checkpoint.io import load_model
from tomatodet.data.synthetic import render_scene
from tomatodet.structures.nms import nms

MODELS = ["afbf-yolo", "sn-yolo"]


def open_cuda_backend(name):
    return TorchBackend(*load_model(zoo.resolve_checkpoint(name)), "cuda")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("max_graphs", [12, 0])
def test_batches_of_mixed_shapes_match_the_cpu(name, max_graphs, monkeypatch):
    monkeypatch.setattr(torch_backend, "MAX_CUDA_GRAPHS", max_graphs)
    backend, reference = open_cuda_backend(name), TorchBackend(*load_model(zoo.resolve_checkpoint(name)))
    # Batches of 16, 3 and 1 images.
    images = [render_scene(seed, *((256, 160) if seed == 4 else (192, 160))).image for seed in range(20)]
    backend.run_batch(images[::-1], -1)  # later batches must overwrite these inputs in the graphs' buffers
    for (boxes, scores), image in zip(backend.run_batch(images, -1), images, strict=True):
        expected_boxes, expected_scores = reference(image, -1)
        assert scores.dtype == boxes.dtype == np.float32
        assert np.abs(scores - expected_scores).max() < 0.1
        assert np.median(np.abs(boxes - expected_boxes)[:, :4]) < 0.2
    assert [graph is not None for graph in backend._cuda_graphs.values()] == [True] * min(max_graphs, 3)


@pytest.mark.parametrize("name", MODELS)
def test_cuda_nms_keeps_the_boxes_that_the_numpy_form_keeps(name):
    backend = open_cuda_backend(name)
    arguments = create_boxes(600, backend.card.oriented)
    actual, expected = backend.nms(*arguments), nms(*arguments)
    # A pair at the IoU threshold may round either way.
    assert len(set(actual) ^ set(expected)) <= 4 and len(expected) < 550
    assert (np.diff(arguments[1][actual]) <= 0).all()
    assert len(backend.nms(*(array[:0] for array in arguments))) == 0


def test_default_detector_batches_on_cuda_and_pickles():
    detector = Detector("afbf-yolo", 0.1)
    assert detector.backend.name == "torch" and detector.backend.batch_size > 1
    images = [render_scene(seed).image for seed in range(3)]
    expected = detector(images)
    for actual, detections in zip(pickle.loads(pickle.dumps(detector))(images), expected, strict=True):
        assert len(detections)
        np.testing.assert_allclose(actual.scores[:3], detections.scores[:3], atol=0.02)
