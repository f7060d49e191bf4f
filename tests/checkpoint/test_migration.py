"""The files in format_1/ were written by release 02c4853: a small random network, its ONNX export, its
outputs on `IMAGE`, and the architectures of that release's zoo."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from tomatodet.checkpoint.io import read_checkpoint
from tomatodet.checkpoint.migration import FORMAT_1_ZOO_HASHES, read_card
from tomatodet.checkpoint.model_builder import build_model, check_architecture
from tomatodet.inference.backend_selection import open_backend

FIXTURES = Path(__file__).parent / "format_1"
ZOO_ARCHITECTURES = json.loads((FIXTURES / "zoo_architectures.json").read_bytes())
IMAGE = (np.indices((128, 128, 3)) * np.array([7, 3, 90])[:, None, None, None]).sum(0).astype(np.uint8)


def make_format_1_card(**fields):
    required = {"name": "a", "classes": ["b"], "imgsz": 64, "oriented": False, "architecture": {}}
    return {**required, "format_version": 1, **fields}


@pytest.mark.parametrize(("name", "backend_name"), [("tiny.pth", "torch"), ("tiny.onnx", "onnxruntime")])
def test_format_1_file_gives_the_same_outputs(name, backend_name):
    backend = open_backend(FIXTURES / name, backend_name)
    card = backend.card
    assert (card.classes, card.conf, card.split) == (("green", "fully_ripe"), 0.4, {"val": ["a.jpg"]})
    assert card.licenses == []
    expected = np.load(FIXTURES / "tiny_outputs.npy")
    boxes, scores = backend(IMAGE, -1)
    np.testing.assert_allclose(boxes, expected[:, :4], atol=0.2)
    np.testing.assert_allclose(scores, expected[:, 4:], atol=2e-3)

    # An anchor passes by the sum of its scores, although the format 1 graph compares the best one.
    totals = scores.sum(1)
    threshold = float(np.median(totals))
    assert (scores.max(1) > threshold).sum() < (totals > threshold).sum()
    assert (backend(IMAGE, threshold)[1].sum(1) > threshold).sum() == (totals > threshold).sum()


def test_format_1_checkpoint_without_training_state_has_none():
    assert read_checkpoint(FIXTURES / "tiny.pth").training is None


@pytest.mark.parametrize("name", ZOO_ARCHITECTURES)
def test_format_1_architecture_builds_the_same_tensors(name):
    stored = ZOO_ARCHITECTURES[name]
    architecture = read_card(make_format_1_card(architecture=stored["architecture"]), name).architecture
    check_architecture(architecture, name)
    state_dict = build_model(architecture, stored["class_count"]).state_dict()
    shapes = sorted((key, tuple(tensor.shape)) for key, tensor in state_dict.items())
    assert hashlib.sha256(repr(shapes).encode()).hexdigest() == stored["state_dict_sha256"]


def test_format_1_descendant_of_the_zoo_inherits_its_license():
    descendant = make_format_1_card(trained_on=["0" * 64, *FORMAT_1_ZOO_HASHES])
    assert read_card(descendant, "a").licenses == ["CC BY-NC-SA 4.0"]
    assert read_card(make_format_1_card(trained_on=["0" * 64]), "a").licenses == []
