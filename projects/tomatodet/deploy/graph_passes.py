"""In-place rewrites of an ONNX graph that make it faster or smaller."""

from itertools import count

import numpy as np
import onnx
from onnx import helper, numpy_helper

MIN_HALF_PRECISION_SIZE = 256  # elements; a smaller tensor saves less than its Cast node costs
MAX_HALF_PRECISION_VALUE = 6e4


def fold_channel_swap(graph: onnx.GraphProto) -> None:
    """Remove the pass that converts BGR to RGB, by flipping the weights of the layers that read the image.

    The graph must begin as `ImagePreprocessor` does with `swap_channels`.
    """

    def get_consumers(tensor: str) -> list[onnx.NodeProto]:
        return [node for node in graph.node if tensor in node.input]

    (transpose,) = get_consumers("image")
    while transpose.op_type != "Transpose":
        (transpose,) = get_consumers(transpose.output[0])
    (flip,) = get_consumers(transpose.output[0])
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for node in get_consumers(flip.output[0]):
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "Conv" and node.input[1] in initializers and attributes["group"] == 1:
            weight = numpy_helper.to_array(initializers[node.input[1]])
        elif node.op_type == "AveragePool" and not (any(attributes["pads"]) or attributes.get("ceil_mode")):
            window, strides = attributes["kernel_shape"], attributes["strides"]
            weight = np.multiply.outer(np.eye(3), np.full(window, 1 / np.prod(window))).astype(np.float32)
            node.CopyFrom(
                helper.make_node("Conv", [], node.output, node.name, kernel_shape=window, strides=strides)
            )
        else:
            continue
        node.input[:2] = transpose.output[0], f"{node.name}/bgr_weight"
        graph.initializer.append(numpy_helper.from_array(weight[:, ::-1], node.input[1]))
    remove_unused_nodes(graph)


def remove_unused_nodes(graph: onnx.GraphProto) -> None:
    """Remove the nodes and initializers on which no output depends."""
    used = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if used.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            used.update(graph.node[index].input)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]


def reduce_grouped_weights_to_7_bits(graph: onnx.GraphProto) -> None:
    """Halve the INT8 weights that NNCF's overflow fix skips, and double their scales, in place.

    NNCF takes every grouped convolution for a depthwise one, whose products are not summed in 16 bits.
    """
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        tensor = tensors.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
        if tensor is None or tensor.data_type != tensor.INT8 or len(tensor.dims) != 4 or tensor.dims[1] == 1:
            continue
        weights = numpy_helper.to_array(tensor)
        if np.abs(weights.astype(int)).max() > 64:
            scales = tensors[node.input[1]]
            tensor.CopyFrom(numpy_helper.from_array(np.rint(weights / 2).astype(np.int8), tensor.name))
            scales.CopyFrom(numpy_helper.from_array(2 * numpy_helper.to_array(scales), scales.name))


def convert_activations_to_uint8(graph: onnx.GraphProto) -> None:
    """Shift int8 quantizers to uint8. With int8, OpenVINO 2026.5 silently floors a concatenation's values."""
    zero_points = {node.input[2] for node in graph.node if node.op_type == "QuantizeLinear"}
    for tensor in graph.initializer:
        if tensor.name in zero_points and tensor.data_type == onnx.TensorProto.INT8:
            shifted = numpy_helper.to_array(tensor).astype(np.int16) + 128
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(shifted, np.uint8), tensor.name))
    del graph.value_info[:]


def compress_graph(graph: onnx.GraphProto) -> None:
    """Store large float weights in float16 and equal constants once, and shorten the internal names."""
    counter = count()
    new_names = {name: name for name in ("", *(value.name for value in (*graph.input, *graph.output)))}
    constants = [(tensor.name, tensor) for tensor in graph.initializer]
    constants += [(node.output[0], node.attribute[0].t) for node in graph.node if node.op_type == "Constant"]
    name_by_content: dict[bytes, str] = {}
    initializers, nodes = [], []
    for name, tensor in constants:
        values = numpy_helper.to_array(tensor)
        content = numpy_helper.from_array(values).SerializeToString()
        if content not in name_by_content:
            stored_name = name_by_content[content] = f"{next(counter):x}"
            # Vectors are biases and quantization scales, which need their precision.
            is_weight = (
                values.dtype == np.float32 and values.ndim > 1 and values.size >= MIN_HALF_PRECISION_SIZE
            )
            if is_weight and np.abs(values).max() < MAX_HALF_PRECISION_VALUE:
                values, stored_name = values.astype(np.float16), f"{stored_name}h"
                nodes.append(
                    helper.make_node(
                        "Cast", [stored_name], [name_by_content[content]], to=onnx.TensorProto.FLOAT
                    )
                )
            initializers.append(numpy_helper.from_array(values, stored_name))
        new_names[name] = name_by_content[content]
    for node in (node for node in graph.node if node.op_type != "Constant"):
        outputs = [new_names.setdefault(name, f"{next(counter):x}") for name in node.output]
        nodes.append(helper.make_node(node.op_type, [new_names[name] for name in node.input], outputs))
        nodes[-1].attribute.extend(node.attribute)
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers))
