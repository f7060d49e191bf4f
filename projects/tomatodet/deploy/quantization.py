"""INT8 graphs, calibrated by NNCF and held to an accuracy limit."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO

import numpy as np
import onnx

from tomatodet.backends.onnx_model import OnnxModel, attach_model_card
from tomatodet.backends.runtime_imports import import_nncf, import_openvino
from tomatodet.deploy.graph_passes import (
    compress_graph,
    convert_activations_to_uint8,
    reduce_grouped_weights_to_7_bits,
)
from tomatodet.evaluation.metrics import EvaluationResult
from tomatodet.utils.logging import logger
from tomatodet.utils.tables import format_markdown_table

MAX_MAP50_LOSS = 0.005
MIN_OUTPUT_CHANNELS = 4  # narrower layers are attention gates, which are sensitive and cheap
# The operators between convolutions through which INT8 values pass unchanged.
_PASS_THROUGH_OPS = {"Concat", "MaxPool", "Resize", "Split", "Slice", "Relu", "Clip"}


@dataclass(frozen=True)
class Int8Result:
    """An INT8 model, with the float32 and the INT8 scores on each validation set."""

    file: OnnxModel
    before: Sequence[EvaluationResult]
    after: Sequence[EvaluationResult]

    @property
    def loss(self) -> float:
        """The decrease in mAP50, averaged over the sets by their image counts."""
        losses = [before.map50 - after.map50 for before, after in zip(self.before, self.after, strict=True)]
        return float(np.average(losses, weights=[result.matches.image_count for result in self.before]))

    def format_table(self) -> str:
        """Return a Markdown table of mAP before and after, overall and by class."""
        rows = []
        for before, after in zip(self.before, self.after, strict=True):
            pairs = {"all": ({"map50": before.map50, "map50_95": before.map50_95}, vars(after))}
            pairs |= {name: (metrics, after.per_class[name]) for name, metrics in before.per_class.items()}
            for name, pair in pairs.items():
                rows.append([name, *(f"{side[key]:.3f}" for key in ("map50", "map50_95") for side in pair)])
        return format_markdown_table(
            ["class", "mAP50 float32", "mAP50 INT8", "mAP50-95 float32", "mAP50-95 INT8"], rows
        )


def quantize_model(
    file: OnnxModel,
    calibration_images: Sequence[np.ndarray],
    score_model: Callable[[OnnxModel], Sequence[EvaluationResult]],
    baseline: Sequence[EvaluationResult],
) -> Int8Result:
    """Return the fastest INT8 form within `MAX_MAP50_LOSS` of `baseline`, or else the most accurate.

    Args:
        file: The float32 model, as `convert_to_onnx` returns it.
        calibration_images: Letterboxed (H, W, 3) BGR uint8 images.
        score_model: Scores a model on each validation set.
        baseline: The float32 model's scores on the same sets.
    """
    results = []
    for float_layers, conv_names in _list_candidates(file):
        graph = calibrate_graph(file, conv_names, calibration_images)
        compress_graph(graph.graph)
        candidate = attach_model_card(graph, file.card, file.source)
        result = Int8Result(candidate, baseline, score_model(candidate))
        logger.info(f"INT8 with {float_layers} in float changes mAP50 by {-100 * result.loss:+.2f} points.")
        results.append(result)
        if result.loss <= MAX_MAP50_LOSS:
            break
    return min(results, key=lambda result: result.loss)


def _list_candidates(file: OnnxModel) -> Iterator[tuple[str, list[str]]]:
    """Yield shrinking lists of convolutions to quantize, each with a description of what stays in float."""
    graph = onnx.load_from_string(file.content).graph
    sized_graph = import_openvino().Core().read_model(file.content)
    sized_graph.reshape({"image": (1, 256, 256, 3)})
    outputs = (output for op in sized_graph.get_ops() for output in op.outputs())
    shapes = {name: output.partial_shape for output in outputs for name in output.names}
    producers = {output: node.op_type for node in graph.node for output in node.output}
    weight_shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    convs = [node for node in graph.node if node.op_type == "Conv" and node.input[1] in weight_shapes]

    def is_faster_in_int8(node: onnx.NodeProto) -> bool:
        if node.input[0] == convs[0].input[0]:
            return True  # the image is uint8 already, and its consumers must agree on a type to share it
        if "cls_preds" in node.name or "box_branches" in node.name:
            return node.name.endswith("/conv/Conv")  # a ConvModule, so not an output layer
        output_channels, group_channels, kernel_size, _ = weight_shapes[node.input[1]]
        is_pooled = all(size == 1 for size in list(shapes[node.output[0]])[2:])
        is_depthwise = group_channels == 1
        # NNCF moves a per-channel quantizer back through a reshape without moving its channel axis.
        is_reshaped = producers[node.input[0]] in ("Reshape", "Transpose")
        is_excluded = is_pooled or is_reshaped or (is_depthwise and kernel_size > 3)
        return output_channels >= MIN_OUTPUT_CHANNELS and not is_excluded

    names = [node.name for node in convs if is_faster_in_int8(node)]
    yield "the box branches and the output layers", names
    body = [name for name in names if "cls_preds" not in name and "box_branches" not in name]
    yield "the head and the first two layers", body[2:]
    yield "the head and the first quarter", body[len(body) // 4 :]


def calibrate_graph(
    file: OnnxModel, conv_names: Sequence[str], images: Sequence[np.ndarray]
) -> onnx.ModelProto:
    """Quantize the named convolutions only, so that the scores and the decoding of boxes stay in float."""
    nncf = import_nncf()
    nncf.set_log_level(logging.ERROR)
    model = onnx.load_from_string(file.content)
    # The sparse box branches stay in float: OpenVINO 2026.5 corrupts a zero point that it moves through
    # their padding, and without VNNI its INT8 matrix product is no faster.
    ignored_names = [
        node.name
        for node in model.graph.node
        if node.name not in conv_names
        and (node.op_type not in _PASS_THROUGH_OPS or "box_branches" in node.name)
    ]
    feeds = [{"image": image[None], "min_score": np.ones(1, np.float32)} for image in images]
    # Without VNNI, x86 sums two uint8 x int8 products in a saturating int16, which 7-bit weights always fit.
    parameters = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()):
        model = nncf.quantize(
            model,
            nncf.Dataset(feeds),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(feeds),
            ignored_scope=nncf.IgnoredScope(names=ignored_names, validate=False),
            advanced_parameters=parameters,
        )
    reduce_grouped_weights_to_7_bits(model.graph)
    convert_activations_to_uint8(model.graph)
    return model
