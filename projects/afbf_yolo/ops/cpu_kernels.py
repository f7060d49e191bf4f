"""The compiled loops of window attention, dynamic filters and their gradients.

Maps are contiguous (batch, pixels, channels). Weights are contiguous (batch, pixels, taps) or, with one for
each of four heads, (batch, pixels, taps, 4); channel c then belongs to head c % 4. A pixel's channels, and
its weights, fill whole vectors of `LANES`.
Each kernel writes the batch's pixels `start_row` to `end_row`.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils

from tomatodet.models.kernels.simd import (
    INT32_VECTOR,
    LANES,
    broadcast,
    get_address,
    intrinsic,
    lanes,
    load,
    select_greater,
    sigmoid,
    store,
)

from .windows import HEADS, Links

kernel = njit(cache=True, nogil=True, error_model="numpy")


def _shuffle(builder: ir.IRBuilder, vector: ir.Value, order: list[int]) -> ir.Value:
    return builder.shuffle_vector(
        vector, vector, ir.Constant(ir.VectorType(INT32_VECTOR.element, len(order)), order)
    )


def _get_head_count(weights: types.Array) -> int:
    return HEADS if weights.ndim == 4 else 1


def _get_slot_address(
    context: Any, builder: ir.IRBuilder, signature: Any, args: tuple
) -> tuple[ir.Value, ir.VectorType]:
    ir_type = ir.VectorType(ir.FloatType(), _get_head_count(signature.args[0]))
    index = builder.mul(args[1], args[1].type(ir_type.count))
    return get_address(context, builder, signature, (args[0], index), ir_type), ir_type


def _reduce_by_head(builder: ir.IRBuilder, vector: ir.Value, heads: int, combine: Any) -> ir.Value:
    while (half := vector.type.count // 2) >= heads:
        vector = combine(*(_shuffle(builder, vector, list(range(i, i + half))) for i in (0, half)))
    return vector


def _repeat_heads(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return _shuffle(builder, vector, [lane % vector.type.count for lane in range(LANES)])


@intrinsic
def _load_weight(_typing: Any, weights: Any, _slot_index: Any) -> tuple:
    """Load, for each lane, its head's weight in a slot."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> ir.Value:
        address, ir_type = _get_slot_address(context, builder, signature, args)
        return _repeat_heads(builder, builder.load(address, align=4, typ=ir_type))

    return lanes(weights, types.intp), generate


@intrinsic
def _add_to_weight(_typing: Any, weights: Any, _slot_index: Any, _value: Any) -> tuple:
    """Add each lane to its head's weight in a slot."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> None:
        address, ir_type = _get_slot_address(context, builder, signature, args)
        sums = _reduce_by_head(builder, args[2], ir_type.count, builder.fadd)
        builder.store(builder.fadd(builder.load(address, align=4, typ=ir_type), sums), address, align=4)

    return types.void(weights, types.intp, lanes), generate


@intrinsic
def _prefetch(_typing: Any, weights: Any, _slot_index: Any) -> tuple:
    """Start loading a slot into the cache. An index past the end is harmless."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> None:
        address = builder.bitcast(_get_slot_address(context, builder, signature, args)[0], cgutils.voidptr_t)
        arguments = [address, *map(cgutils.int32_t, (0, 2, 1))]  # to read, into the second-level cache, data
        ir_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, ir_type, "llvm.prefetch.p0"), arguments)

    return types.void(weights, types.intp), generate


def _define_head_reduction(combine: Any) -> Any:
    """Define an operation that gives each lane the reduction of all lanes of its head."""

    @intrinsic
    def operation(_typing: Any, weights: Any, _value: Any) -> tuple:
        def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, args: tuple) -> ir.Value:
            reduced = _reduce_by_head(
                builder, args[1], _get_head_count(weights), lambda a, b: combine(builder, a, b)
            )
            return _repeat_heads(builder, reduced)

        return lanes(weights, lanes), generate

    return operation


_sum_by_head = _define_head_reduction(lambda builder, a, b: builder.fadd(a, b))
_max_by_head = _define_head_reduction(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)


@njit
def _get_vector_offsets(start: int, channels: int) -> tuple[int, int, int, int]:
    """Return the offsets of four vectors, which saturate the FMA units. Past the end, the last repeats."""
    last = channels - LANES
    return start, min(start + LANES, last), min(start + 2 * LANES, last), min(start + 3 * LANES, last)


@kernel
def weighted_sum(
    start_row: int, end_row: int, weights: np.ndarray, x: np.ndarray, links: Links, out: np.ndarray
) -> None:
    """out[pixel] = the sum over its links of weights[slot] * x[linked pixel]."""
    starts, pixels, slots = links
    _, pixel_count, channels = out.shape
    taps = weights.shape[2]
    slots_per_line = LANES * taps // weights[0, 0].size
    for row in range(start_row, end_row):
        image, pixel = divmod(row, pixel_count)
        first_pixel, first_slot = image * x.shape[1], image * weights.shape[1] * taps
        # Transposed links jump between pixels' weights, which defeats the hardware prefetcher.
        next_slot = first_slot + slots[starts[pixel + 1] - 1] + 2 * taps
        for slot in range(next_slot, next_slot + taps, slots_per_line):
            _prefetch(weights, slot)
        for start in range(0, channels, 4 * LANES):
            offset0, offset1, offset2, offset3 = _get_vector_offsets(start, channels)
            sum0 = sum1 = sum2 = sum3 = broadcast(0.0)
            for link in range(starts[pixel], starts[pixel + 1]):
                weight = _load_weight(weights, first_slot + slots[link])
                source = (first_pixel + pixels[link]) * channels
                sum0 = sum0 + weight * load(x, source + offset0)
                sum1 = sum1 + weight * load(x, source + offset1)
                if offset2 > offset1:
                    sum2 = sum2 + weight * load(x, source + offset2)
                    sum3 = sum3 + weight * load(x, source + offset3)
            target = row * channels
            store(out, target + offset0, sum0)
            store(out, target + offset1, sum1)
            if offset2 > offset1:
                store(out, target + offset2, sum2)
                store(out, target + offset3, sum3)


@kernel
def dot_products(
    start_row: int, end_row: int, centers: np.ndarray, x: np.ndarray, links: Links, out: np.ndarray
) -> None:
    """out[slot] = centers[pixel] . x[linked pixel], by head. Slots without a link get 0."""
    starts, pixels, slots = links
    _, pixel_count, channels = centers.shape
    length = out[0, 0].size
    for row in range(start_row, end_row):
        image, pixel = divmod(row, pixel_count)
        first_pixel, first_slot = image * x.shape[1], image * pixel_count * out.shape[2]
        for offset in range(0, length, LANES):
            store(out, row * length + offset, broadcast(0.0))
        for start in range(0, channels, 4 * LANES):
            offset0, offset1, offset2, offset3 = _get_vector_offsets(start, channels)
            center = row * channels
            center0 = load(centers, center + offset0)
            center1 = load(centers, center + offset1) * (offset1 > offset0)
            center2 = load(centers, center + offset2)
            center3 = load(centers, center + offset3) * (offset3 > offset2)
            for link in range(starts[pixel], starts[pixel + 1]):
                source = (first_pixel + pixels[link]) * channels
                products = center0 * load(x, source + offset0) + center1 * load(x, source + offset1)
                if offset2 > offset1:
                    products = (
                        products + center2 * load(x, source + offset2) + center3 * load(x, source + offset3)
                    )
                _add_to_weight(out, first_slot + slots[link], products)


@kernel
def softmax(start_row: int, end_row: int, logits: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    """Softmax of logits + bias over each pixel's taps. `out` may be `logits`."""
    length = bias.size
    for row in range(start_row, end_row):
        start = row * length
        max_logit = broadcast(-np.inf)
        for offset in range(0, length, LANES):
            logit = load(logits, start + offset) + load(bias, offset)
            max_logit = select_greater(logit, max_logit, logit, max_logit)
        max_logit = _max_by_head(out, max_logit)
        total = broadcast(0.0)
        for offset in range(0, length, LANES):
            prob = sigmoid(load(logits, start + offset) + load(bias, offset) - max_logit)
            exponential = prob / (1.0 - prob)  # accurate, since the argument is not positive
            total = total + exponential
            store(out, start + offset, exponential)
        scale = 1.0 / _sum_by_head(out, total)
        for offset in range(0, length, LANES):
            store(out, start + offset, load(out, start + offset) * scale)


@kernel
def softmax_gradient(
    start_row: int, end_row: int, weights: np.ndarray, gradient: np.ndarray, out: np.ndarray
) -> None:
    """Backpropagate `gradient` through a softmax whose output is `weights`. `out` may be `gradient`."""
    length = out[0, 0].size
    for row in range(start_row, end_row):
        start = row * length
        mean = broadcast(0.0)
        for offset in range(start, start + length, LANES):
            mean = mean + load(weights, offset) * load(gradient, offset)
        mean = _sum_by_head(weights, mean)
        for offset in range(start, start + length, LANES):
            store(out, offset, load(weights, offset) * (load(gradient, offset) - mean))
