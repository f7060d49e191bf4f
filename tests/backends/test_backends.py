import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tomatodet.backends.fast_silu import replace_large_silus
from tomatodet.backends.runtime_imports import import_openvino
from tomatodet.inference.backend_selection import open_backend
from tomatodet.structures.nms import nms
from tomatodet.utils.errors import TomatodetError

FIXTURES = Path(__file__).parents[1] / "checkpoint" / "format_1"
FILES = {"torch": "tiny.pth", "openvino": "tiny.onnx", "onnxruntime": "tiny.onnx"}


def create_images(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]


def create_boxes(count, oriented):
    """Return overlapping boxes, scores with ties, and groups."""
    rng = np.random.default_rng(0)
    centers, sizes = rng.uniform(0, 120, (count, 2)), rng.uniform(30, 50, (count, 2))
    columns = [centers, sizes, rng.uniform(-1.5, 1.5, (count, 1))] if oriented else [centers, centers + sizes]
    return (
        np.hstack(columns).astype(np.float32),
        rng.random(count, np.float32).round(1),
        rng.integers(0, 3, count),
    )


@pytest.mark.parametrize("name", FILES)
def test_pickled_back_end_gives_equal_outputs(name):
    backend, (image,) = open_backend(FIXTURES / FILES[name], name), create_images((128, 160))
    expected = backend(image, -1)
    np.testing.assert_equal(pickle.loads(pickle.dumps(backend))(image, -1), expected)


def test_torch_batches_of_mixed_shapes_equal_single_images():
    backend = open_backend(FIXTURES / "tiny.pth", "torch")
    images = create_images(*[(128, 160), (160, 128), (128, 160)] * 3, (128, 160))
    min_score = float(np.median(backend(images[0], -1)[1].sum(1)))
    expected = [backend(image, min_score) for image in images]
    backend.batch_size = 4  # batches of 4, 3 and 3 images
    for actual_outputs, expected_outputs in zip(backend.run_batch(images, min_score), expected, strict=True):
        assert len(expected_outputs[0])
        np.testing.assert_allclose(np.hstack(actual_outputs), np.hstack(expected_outputs), atol=0.05)
    assert [boxes.shape for boxes, _ in backend.run_batch(images[:3], 9)] == [(0, 4)] * 3
    assert backend.run_batch([], 0) == []


def test_device_nms_equals_the_numpy_form():
    backend, arguments = open_backend(FIXTURES / "tiny.pth", "torch"), create_boxes(600, oriented=False)
    expected = nms(*arguments)
    assert len(expected) < 550
    np.testing.assert_array_equal(backend._apply_nms(*arguments), expected)


def test_config_is_refused_for_an_exported_file():
    with pytest.raises(TomatodetError, match="`config` applies to checkpoints"):
        open_backend(FIXTURES / "tiny.onnx", config="yolo11n")


def test_polynomial_approximates_silu():
    openvino = import_openvino()
    ops, x = openvino.opset13, np.linspace(-30, 30, 100_000, dtype=np.float32)
    parameter = ops.parameter(x.shape)
    model = openvino.Model([ops.multiply(parameter, ops.sigmoid(parameter))], [parameter])
    replace_large_silus(model)
    assert "Sigmoid" not in [op.get_type_name() for op in model.get_ops()]
    result = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})([x])[0]
    np.testing.assert_allclose(result, x / (1 + np.exp(-x)), atol=0.003)


HOST_SCRIPT = """
import os, sys, numpy as np
from tomatodet import Detector

environment = dict(os.environ)
for backend in ("openvino", "onnxruntime"):
    Detector(sys.argv[1], backend=backend)(np.zeros((64, 64, 3), np.uint8))
assert dict(os.environ) == environment
assert not {"torch", "openvino_telemetry", "openvino.tools.ovc"} & set(sys.modules)

sys.modules["openvino_telemetry"] = None  # the converter then uses its stub, and sends nothing
from openvino import convert_model
import openvino
assert convert_model is openvino.tools.ovc.convert_model and not hasattr(openvino, "missing")
"""


def test_runtimes_load_no_telemetry_and_leave_the_host_unchanged():
    subprocess.run([sys.executable, "-c", HOST_SCRIPT, FIXTURES / "tiny.onnx"], check=True)
