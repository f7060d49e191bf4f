import numpy as np
import onnx
import pytest

from tomatodet import export
from tomatodet.backends import get_cpu_backend_name
from tomatodet.backends.runtime_imports import import_onnxruntime, import_openvino
from tomatodet.deploy import quantization
from tomatodet.inference.backend_selection import open_backend
from tomatodet.structures.letterbox import letterbox


@pytest.fixture(scope="module", params=["sn-yolo", pytest.param("afbf-yolo", marks=pytest.mark.slow)])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def int8_export(get_checkpoint, data_root, tmp_path_factory, name):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(quantization, "MAX_MAP50_LOSS", 1)
        return export(
            get_checkpoint(name), tmp_path_factory.mktemp("int8") / "a.onnx", int8=True, data=data_root
        )


def test_int8_weights_cannot_saturate_a_16_bit_sum_of_two_products(int8_export):
    tensors = onnx.load(int8_export.path).graph.initializer
    weights = [onnx.numpy_helper.to_array(tensor) for tensor in tensors if tensor.data_type == tensor.INT8]
    weights = [weight for weight in weights if weight.ndim != 4 or weight.shape[1] > 1]  # not depthwise
    assert len(weights) > 30
    assert 2 * 255 * max(np.abs(weight.astype(int)).max() for weight in weights) < 2**15


@pytest.mark.skipif(get_cpu_backend_name() != "openvino", reason="OpenVINO's INT8 kernels are for x86")
def test_openvino_runs_every_quantized_convolution_in_int8(int8_export):
    nodes = onnx.load(int8_export.path).graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    expected_count = sum(node.op_type == "Conv" and node.input[1] in dequantized for node in nodes)
    core = import_openvino().Core()
    graph = core.read_model(int8_export.path)
    graph.reshape({"image": (1, 160, 192, 3)})
    layers = (op.get_rt_info() for op in core.compile_model(graph, "CPU").get_runtime_model().get_ops())
    precisions = [layer["runtimePrecision"] for layer in layers if layer["layerType"] == "Convolution"]
    assert sum(precision in ("u8", "i8") for precision in precisions) == expected_count > 30


def test_int8_file_is_small_and_reports_its_accuracy(int8_export, get_onnx_file, name):
    assert "mAP50 INT8" in int8_export.int8.format_table()
    assert int8_export.path.stat().st_size < get_onnx_file(name).stat().st_size / 3


@pytest.mark.parametrize("backend_name", ["onnxruntime", "openvino"])
def test_int8_kernels_agree_with_float_emulation(int8_export, get_onnx_file, scene, name, backend_name):
    image = letterbox(scene, 192)[0]
    # Without graph optimizations, ONNX Runtime dequantizes every tensor and computes in float32.
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(int8_export.path, options, ["CPUExecutionProvider"])
    emulated_boxes, emulated_scores = session.run(None, {"image": image[None], "min_score": np.float32([-1])})
    float_boxes, float_scores = open_backend(get_onnx_file(name), "onnxruntime")(image, -1)

    backend = open_backend(int8_export.path, backend_name)
    boxes, scores = backend(image, -1)
    quantization_error = np.abs(emulated_scores - float_scores).mean()
    assert np.abs(scores - float_scores).mean() < 1.3 * quantization_error
    assert np.corrcoef(scores.ravel(), float_scores.ravel())[0, 1] > 0.9
    # Quantized decoding would leave at most 256 distinct coordinates.
    assert len(np.unique(boxes[:, 0])) > 256
    box_error, emulated_box_error = (
        np.median(np.abs(each - float_boxes)[:, :4]) for each in (boxes, emulated_boxes)
    )
    assert box_error < 1.3 * emulated_box_error < 3
    assert len(backend(image, 0.6)[0]) == (scores.sum(1) > 0.6).sum()
