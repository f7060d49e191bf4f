"""Training-mode batch normalization and its activation as one operation, on channels-last maps.

The kernels iterate over rows of whole vectors: one pixel's channels, or several pixels' if those do not
fill a vector. Sums are kept per block of rows and added in float64, so the thread count does not change them.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn

from tomatodet.models.kernels.memory import view_pixels
from tomatodet.models.kernels.simd import LANES, Lanes, clamp, load, select_greater, sigmoid, store
from tomatodet.models.kernels.threads import run_parallel

IDENTITY, SILU, RELU, RELU6, HARD_SWISH = range(5)
ACTIVATIONS = {type(None): IDENTITY, nn.SiLU: SILU, nn.ReLU: RELU, nn.ReLU6: RELU6, nn.Hardswish: HARD_SWISH}
BLOCK_ROWS = 256

Array = np.ndarray


@njit(forceinline=True)
def _apply_activation(z: Lanes, activation: int) -> Lanes:
    if activation == SILU:
        return z * sigmoid(z)
    if activation == IDENTITY:
        return z
    if activation == HARD_SWISH:
        return z * clamp(z * (1 / 6) + 0.5, 0.0, 1.0)
    return clamp(z, 0.0, 6.0 if activation == RELU6 else np.inf)


@njit(forceinline=True)
def _backpropagate_activation(gradient: Lanes, z: Lanes, activation: int) -> Lanes:
    if activation == SILU:
        gate = sigmoid(z)
        return gradient * gate * (1.0 + z * (1.0 - gate))
    if activation == IDENTITY:
        return gradient
    if activation == HARD_SWISH:
        return gradient * select_greater(z, -3.0, select_greater(3.0, z, z * (1 / 3) + 0.5, 1.0), 0.0)
    upper_bound = 6.0 if activation == RELU6 else np.inf
    return select_greater(z, 0.0, select_greater(upper_bound, z, gradient, 0.0), 0.0)


@njit(forceinline=True)
def _get_row_range(start_block: int, end_block: int, size: int, width: int) -> Any:
    return range(start_block * BLOCK_ROWS, min(end_block * BLOCK_ROWS, size // width))


@njit(cache=True, nogil=True)
def _sum_moments(start: int, end: int, x: Array, width: int, sums: Array) -> None:
    """Sum moments about each block's first row, which keeps float32 accurate for any mean."""
    for block in range(start, end):
        origin, offset = block * BLOCK_ROWS * width, block * 3 * width
        for lane in range(0, width, LANES):
            store(sums, offset + 2 * width + lane, load(x, origin + lane))
        for row in _get_row_range(block, block + 1, x.size, width):
            for lane in range(0, width, LANES):
                delta = load(x, row * width + lane) - load(x, origin + lane)
                store(sums, offset + lane, load(sums, offset + lane) + delta)
                store(sums, offset + width + lane, load(sums, offset + width + lane) + delta * delta)


@njit(cache=True)
def _combine_moments(sums: Array, row_count: int, channels: int) -> tuple[Array, Array]:
    """Return each channel's mean and biased variance."""
    block_count, _, width = sums.shape
    total, squares = np.zeros(width), np.zeros(width)
    for block in range(block_count):
        count = min(BLOCK_ROWS, row_count - block * BLOCK_ROWS)
        for column in range(width):
            deltas, origin = np.float64(sums[block, 0, column]), np.float64(sums[block, 2, column])
            total[column] += deltas + count * origin
            squares[column] += sums[block, 1, column] + origin * (2 * deltas + count * origin)
    mean, mean_square = np.zeros(channels), np.zeros(channels)
    for column in range(width):
        mean[column % channels] += total[column] / (row_count * width // channels)
        mean_square[column % channels] += squares[column] / (row_count * width // channels)
    return mean, mean_square - mean * mean


@njit(cache=True)
def _tile_channels(width: int, *values: Array) -> Array:
    """Repeat each array of per-channel values into a float32 row of `width`."""
    table = np.empty((len(values), width), np.float32)
    for row in range(len(values)):
        for column in range(width):
            table[row, column] = values[row][column % len(values[row])]
    return table


@njit(cache=True, nogil=True)
def _normalize_rows(
    start: int, end: int, x: Array, width: int, table: Array, activation: int, out: Array
) -> None:
    """`table` holds the rows mean, scale and bias."""
    for row in _get_row_range(start, end, x.size, width):
        for lane in range(0, width, LANES):
            centered = load(x, row * width + lane) - load(table, lane)
            z = centered * load(table, width + lane) + load(table, 2 * width + lane)
            store(out, row * width + lane, _apply_activation(z, activation))


@njit(cache=True, nogil=True)
def _sum_gradients(
    start: int, end: int, x: Array, width: int, table: Array, activation: int, gradient: Array, stride: int,
    out: Array, sums: Array,
) -> None:  # fmt: skip
    """Write the gradient before the activation to `out`. Sum it, and its product with x - mean."""
    for row in _get_row_range(start, end, x.size, width):
        offset = row // BLOCK_ROWS * 2 * width
        for lane in range(0, width, LANES):
            centered = load(x, row * width + lane) - load(table, lane)
            z = centered * load(table, width + lane) + load(table, 2 * width + lane)
            inner = _backpropagate_activation(load(gradient, row * stride + lane), z, activation)
            store(out, row * width + lane, inner)
            store(sums, offset + lane, load(sums, offset + lane) + inner)
            store(sums, offset + width + lane, load(sums, offset + width + lane) + inner * centered)


@njit(cache=True, nogil=True)
def _backpropagate_statistics(
    start: int, end: int, x: Array, width: int, table: Array, means: Array, out: Array
) -> None:
    """Turn `out` into the gradient of x. `means` holds its mean and its regression slope on x."""
    for row in _get_row_range(start, end, x.size, width):
        for lane in range(0, width, LANES):
            index = row * width + lane
            explained = load(means, lane) + load(means, width + lane) * (load(x, index) - load(table, lane))
            store(out, index, (load(out, index) - explained) * load(table, width + lane))


def _get_block_layout(size: int, channels: int, multiple: int = LANES) -> tuple[int, int]:
    """Return the row width and the number of blocks."""
    width = math.lcm(channels, multiple)
    return width, math.ceil(size / (width * BLOCK_ROWS))


def _compute_moments(values: Array, channels: int) -> tuple[Array, Array]:
    # Wider rows hide the latency between successive additions to one sum.
    width, block_count = _get_block_layout(values.size, channels, math.gcd(values.size, 8 * LANES))
    sums = np.zeros((block_count, 3, width), np.float32)
    run_parallel(_sum_moments, block_count, values.size // 4, values, width, sums)
    return _combine_moments(sums, values.size // width, channels)


class _NormActFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, activation: int) -> Tensor:
        values, channels = view_pixels(x)[0], x.shape[1]
        width, block_count = _get_block_layout(values.size, channels)
        mean, variance = _compute_moments(values, channels)
        pixel_count = values.size // channels
        unbiased_variance = variance * pixel_count / (pixel_count - 1)
        for buffer, statistic in ((norm.running_mean, mean), (norm.running_var, unbiased_variance)):
            running = buffer.numpy()
            running += norm.momentum * (statistic - running)
        norm.num_batches_tracked.numpy()[...] += 1

        ctx.precision = 1 / (variance + norm.eps)
        scale = weight.detach().numpy() * np.sqrt(ctx.precision)
        ctx.table = _tile_channels(width, mean, scale, bias.detach().numpy().astype(np.float64))
        ctx.activation = activation
        ctx.save_for_backward(x)
        output = torch.empty_like(x, memory_format=torch.channels_last)
        arguments = values, width, ctx.table, activation, view_pixels(output)[0]
        run_parallel(_normalize_rows, block_count, values.size, *arguments)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        values, channels = view_pixels(x)[0], x.shape[1]
        width, block_count = _get_block_layout(values.size, channels)
        if width == channels:
            incoming = view_pixels(gradient)
        else:
            incoming = view_pixels(gradient.contiguous(memory_format=torch.channels_last))[0], width
        x_gradient = torch.empty_like(x, memory_format=torch.channels_last)
        out = view_pixels(x_gradient)[0]
        sums = np.zeros((block_count, 2, width // channels, channels), np.float32)
        shared = block_count, values.size, values, width, ctx.table
        run_parallel(_sum_gradients, *shared, ctx.activation, *incoming, out, sums)
        total, moment = sums.sum((0, 2), np.float64)
        pixel_count = values.size // channels
        means = _tile_channels(width, total / pixel_count, moment * ctx.precision / pixel_count)
        run_parallel(_backpropagate_statistics, *shared, means, out)
        weight_gradient = torch.from_numpy((moment * np.sqrt(ctx.precision)).astype(np.float32))
        return x_gradient, weight_gradient, torch.from_numpy(total.astype(np.float32)), None, None


def is_supported_norm(x: Tensor, norm: nn.Module | None, activation: nn.Module | None) -> bool:
    """Return whether `apply_norm_act` supports these layers on the (B, C, H, W) input `x`."""
    return (
        type(norm) is nn.BatchNorm2d
        and type(activation) in ACTIVATIONS
        and norm.training
        and norm.affine
        and norm.track_running_stats
        and norm.momentum is not None
        and norm.weight.dtype == torch.float32
        and x.numel() > x.shape[1] == norm.num_features
        and x.numel() % LANES == 0
    )


def apply_norm_act(x: Tensor, norm: nn.Module, activation: nn.Module | None) -> Tensor:
    """Return `activation(norm(x))` for a (B, C, H, W) input, and update the running statistics."""
    x = x.contiguous(memory_format=torch.channels_last)
    return _NormActFunction.apply(x, norm.weight, norm.bias, norm, ACTIVATIONS[type(activation)])
