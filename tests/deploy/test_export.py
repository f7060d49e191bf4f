import json
import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from tests.deploy.conftest import get_small_architecture, write_random_checkpoint

from tomatodet import Detector, TomatodetError, export
from tomatodet.backends import openvino_backend
from tomatodet.checkpoint.io import load_model
from tomatodet.deploy import onnx_export, onnx_graph
from tomatodet.deploy.onnx_export import NotExportable, convert_to_onnx
from tomatodet.inference.backend_selection import open_backend
from tomatodet.inference.profile import profile
from tomatodet.structures.letterbox import letterbox

MODELS = ["afbf-yolo", "sn-yolo"]


def match_boxes(actual, expected):
    """Return the index of the actual box for each expected one: rounding can reorder nearly equal scores."""
    distances = np.abs(expected[:, None] - actual).reshape(len(expected), len(actual), -1).sum(2)
    return linear_sum_assignment(distances)[1]


@pytest.mark.parametrize("name", MODELS)
def test_exported_file_has_only_standard_operators(get_onnx_file, name):
    model = onnx.load(get_onnx_file(name))
    onnx.checker.check_model(model)
    assert {item.domain for item in (*model.graph.node, *model.opset_import)} == {""}


@pytest.mark.parametrize("name", MODELS)
def test_exported_and_torch_detections_agree_on_any_shape(get_checkpoint, get_onnx_file, scene, name):
    exported = Detector(get_onnx_file(name), backend="onnxruntime")
    reference = Detector(get_checkpoint(name), backend="torch")
    for size in [(640, 480), (1280, 720), (481, 641)]:
        actual, expected = (detector(cv2.resize(scene, size)) for detector in (exported, reference))
        assert len(actual) == len(expected) > 3
        actual = actual[match_boxes(actual.get_corners(), expected.get_corners())]
        assert actual.names == expected.names
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
        np.testing.assert_allclose(actual.get_corners(), expected.get_corners(), atol=0.1)


@pytest.mark.parametrize("name", MODELS)
def test_openvino_agrees_with_torch_at_large_coordinates(get_checkpoint, get_onnx_file, scene, name):
    image = letterbox(np.tile(scene, (1, 4, 1)), 768)[0]
    backend = open_backend(get_onnx_file(name), "openvino")
    boxes, scores = backend(image, -1)
    expected_boxes, expected_scores = open_backend(get_checkpoint(name), "torch")(image, -1)
    assert np.abs(scores - expected_scores).mean() < 0.02
    # In bfloat16, coordinates this large would be multiples of four pixels.
    assert np.median(np.abs(boxes - expected_boxes)[expected_boxes[:, 0] > 512, 0]) < 0.3
    passing = scores.sum(1) > 0.5
    np.testing.assert_allclose(backend(image, 0.5)[0], boxes[passing], atol=0.5)
    assert passing.any() and len(backend(image, scores.shape[1])[0]) == 0


def test_openvino_results_do_not_depend_on_earlier_input_shapes(get_onnx_file, scene, monkeypatch):
    image = letterbox(scene, 640)[0]
    expected = open_backend(get_onnx_file("small"), "openvino")(image, -1)[1]
    monkeypatch.setattr(openvino_backend, "MAX_FIXED_SHAPES", 0)
    np.testing.assert_allclose(
        open_backend(get_onnx_file("small"), "openvino")(image, -1)[1], expected, atol=1e-4
    )


@pytest.mark.parametrize("bgr_to_rgb", [True, False])
def test_back_ends_follow_the_data_preprocessor(scene, tmp_path, bgr_to_rgb):
    architecture = get_small_architecture()
    architecture["data_preprocessor"].update(mean=[124, 116, 104], std=[70, 57, 40], bgr_to_rgb=bgr_to_rgb)
    path = write_random_checkpoint(tmp_path / "a.pth", architecture)
    image, (model, _) = letterbox(scene, 192)[0], load_model(path)
    with torch.no_grad():
        inputs = model.data_preprocessor({"inputs": [torch.tensor(image).permute(2, 0, 1)]})["inputs"]
        expected = model.bbox_head(model.extract_feat(inputs)).class_logits[0].sigmoid()
    for backend in (
        open_backend(path, "torch"),
        open_backend(export(path, tmp_path / "a.onnx").path, "onnxruntime"),
    ):
        np.testing.assert_allclose(backend(image, -1)[1], expected, atol=2e-3)


def test_graph_that_differs_from_torch_is_refused(get_checkpoint, monkeypatch):
    monkeypatch.setattr(onnx_graph, "decode_distances", lambda logits: logits[:, :4])
    with pytest.raises(NotExportable, match="differs from torch"):
        convert_to_onnx(*load_model(get_checkpoint("small")), "x")


def test_nonstandard_box_branch_is_exported_densely(get_checkpoint):
    model, card = load_model(get_checkpoint("small"))
    model.bbox_head.head_module.reg_preds[1][0].activate = torch.nn.Tanh()
    assert convert_to_onnx(model, card, "x")[1].box < 0.1


def test_code_digest_covers_every_package_that_conversion_imports():
    """`data` only supplies the verification image, and `stack` and `utils` no part of a model."""
    source_root = Path(onnx_export.__file__).parents[2]
    imported = {
        package
        for name in onnx_export.GRAPH_PACKAGES
        for path in source_root.joinpath(*name.split(".")).rglob("*.py")
        for package in re.findall(r"from (tomatodet\.\w+)", path.read_text(encoding="utf-8"))
    }
    unrelated = {f"tomatodet.{name}" for name in ("data", "evaluation", "stack", "utils")}
    assert imported - unrelated <= set(onnx_export.GRAPH_PACKAGES)


@pytest.mark.parametrize("name", MODELS)
def test_standalone_script_in_the_docs_matches_detector(get_onnx_file, scene, tmp_path, name):
    page = (Path(__file__).parents[2] / "docs" / "deploy.md").read_text(encoding="utf-8")
    script = re.search(r"## On a robot.*?```python\n(.*?)```", page, re.DOTALL)[1]
    cv2.imwrite(image_path := str(tmp_path / "a.png"), scene)
    block_imports = "import sys; sys.modules.update(tomatodet=None, torch=None, onnx=None)\n"
    command = [sys.executable, "-c", block_imports + script, get_onnx_file(name), image_path]
    rows = json.loads(subprocess.check_output(command))
    expected = Detector(get_onnx_file(name), backend="onnxruntime")(image_path)
    # `Detector` also drops the boxes that lie in the padding, below the image's 240 rows.
    rows = [row for row in rows if np.isclose(expected.scores, row[1], atol=1e-6).any() and row[2][1] != 240]
    assert len(rows) == len(expected) > 0
    rows = [rows[index] for index in match_boxes(np.array([row[2] for row in rows]), expected.native_boxes)]
    assert [row[0] for row in rows] == expected.names
    np.testing.assert_allclose([row[1] for row in rows], expected.scores, atol=1e-5)
    np.testing.assert_allclose([row[2] for row in rows], expected.native_boxes, atol=0.01)


def test_bad_weights_are_refused_with_their_cause(get_checkpoint, get_onnx_file, tmp_path):
    content = get_onnx_file("small").read_bytes()
    middle, foreign, external = (
        len(content) // 2,
        onnx.load_from_string(content),
        onnx.load_from_string(content),
    )
    del foreign.metadata_props[:]
    external.graph.initializer[0].external_data.add(key="location", value="other.bin")
    cases = {
        "truncated.onnx": (content[:middle], "damaged"),
        "corrupt.onnx": (content[:middle] + bytes(64) + content[middle + 64 :], "damaged"),
        "empty.onnx": (b"", "not a tomatodet"),
        "foreign.onnx": (foreign.SerializeToString(), "not a tomatodet"),
        "external.onnx": (external.SerializeToString(), "other files"),
        "truncated.pth": (get_checkpoint("small").read_bytes()[:9999], "damaged"),
    }
    for name, (file_content, cause) in cases.items():
        (tmp_path / name).write_bytes(file_content)
        with pytest.raises(TomatodetError, match=f"{name} .*{cause}"):
            Detector(tmp_path / name)
    for weights, options in [
        (get_checkpoint("small"), {"int8": True}),
        (get_onnx_file("small"), {}),
        ("nothing", {}),
    ]:
        with pytest.raises(TomatodetError):
            export(weights, tmp_path / "out.onnx", **options)
    assert not (tmp_path / "out.onnx").exists()


def test_profile_counts_as_the_paper_does(get_checkpoint):
    result = profile(get_checkpoint("sn-yolo"), 320, backend="torch", runs=1)
    assert result.parameters == pytest.approx(3_608_580, abs=16)
    assert result.gflops < 12.07 / 4 < result.gflops * 1.25  # a Star block's two branches run as one
    assert result.latency_ms > result.network_ms > 0
