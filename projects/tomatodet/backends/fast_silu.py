"""A polynomial in place of SiLU, whose exponential is a quarter of these networks' time in OpenVINO.

SiLU(x) is ReLU(x) plus a residual that depends only on |x|. A minimax quintic approximates the residual
within 0.003, which is below bfloat16's rounding error at 1, and OpenVINO fuses its operations into one pass.
"""

import math
from typing import Any

import numpy as np

from tomatodet.backends.runtime_imports import import_openvino

MAX_MAGNITUDE = 7.25  # the residual is constant beyond this |x|
COEFFICIENTS = (-3.61707642e-04, 8.76839900e-03, -8.01317307e-02, 3.30194619e-01, -5.24505667e-01)
# Each replacement is a kernel to compile at start-up, which a small feature map does not amortize.
MIN_ELEMENTS = 70_000


def replace_large_silus(graph: Any) -> None:
    """Replace each SiLU of at least `MIN_ELEMENTS` elements in an OpenVINO model of fixed input shape."""
    ops = import_openvino().opset13
    for sigmoid in graph.get_ordered_ops():
        if sigmoid.get_type_name() != "Sigmoid":
            continue
        x = sigmoid.input_value(0)
        if x.partial_shape.is_dynamic or math.prod(x.shape) < MIN_ELEMENTS:
            continue
        for consumer in sigmoid.output(0).get_target_inputs():
            product = consumer.get_node()
            if product.get_type_name() == "Multiply" and x in product.input_values():
                magnitude = ops.minimum(ops.abs(x), np.float32(MAX_MAGNITUDE))
                residual = ops.multiply(magnitude, np.float32(COEFFICIENTS[0]))
                for coefficient in COEFFICIENTS[1:]:
                    residual = ops.multiply(ops.add(residual, np.float32(coefficient)), magnitude)
                product.output(0).replace(ops.add(residual, ops.maximum(x, np.float32(0))).output(0))
