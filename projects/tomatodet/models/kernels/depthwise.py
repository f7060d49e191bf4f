"""Depthwise convolution with stride 1 and "same" padding. torch's bfloat16 backward pass is very slow.

A job is one group of sixteen channels of one image. It is copied into a zero-padded float32 plane that fits
in the cache, and read in strips of eight adjacent pixels, whose sums stay in registers.
"""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn

from tomatodet.models.kernels.memory import view_pixels
from tomatodet.models.kernels.simd import LANES, Lanes, broadcast, load, store
from tomatodet.models.kernels.threads import run_parallel

STRIP = 8

Array = np.ndarray


@njit(forceinline=True)
def _create_strip() -> tuple:
    zero = broadcast(0.0)
    return zero, zero, zero, zero, zero, zero, zero, zero


@njit(forceinline=True)
def _accumulate_strip(sums: tuple, factor: Lanes, plane: Array, offset: int) -> tuple:
    return (
        sums[0] + factor * load(plane, offset),
        sums[1] + factor * load(plane, offset + LANES),
        sums[2] + factor * load(plane, offset + 2 * LANES),
        sums[3] + factor * load(plane, offset + 3 * LANES),
        sums[4] + factor * load(plane, offset + 4 * LANES),
        sums[5] + factor * load(plane, offset + 5 * LANES),
        sums[6] + factor * load(plane, offset + 6 * LANES),
        sums[7] + factor * load(plane, offset + 7 * LANES),
    )


@njit
def _create_plane(height: int, width: int, size: int) -> tuple[Array, int]:
    """Return a zero plane that is aligned to a cache line, and the stride between its rows."""
    pitch = (width + size + STRIP) * LANES
    memory = np.zeros((height + size) * pitch + LANES, np.float32)
    return memory[(-np.intp(memory.ctypes.data) // 4) % LANES :], pitch


@njit(forceinline=True)
def _fill_plane(plane: Array, pitch: int, x: Array, start: int, stride: int, shape: tuple, size: int) -> None:
    _, _, height, width = shape
    for row in range(height):
        offset = (row + size // 2) * pitch + size // 2 * LANES
        for column in range(width):
            store(plane, offset + column * LANES, load(x, start + (row * width + column) * stride))


@njit(cache=True, nogil=True)
def _correlate(start: int, end: int, x: Array, stride: int, shape: tuple, taps: Array, out: Array) -> None:
    """`taps` is (groups, size, size, LANES)."""
    _, channels, height, width = shape
    groups, size = taps.shape[:2]
    plane, pitch = _create_plane(height, width, size)
    for job in range(start, end):
        pixel, group = job // groups * height * width, job % groups
        _fill_plane(plane, pitch, x, pixel * stride + group * LANES, stride, shape, size)
        for row in range(height):
            for column in range(0, width, STRIP):
                sums = _create_strip()
                for dy in range(size):
                    for dx in range(size):
                        tap = load(taps, ((group * size + dy) * size + dx) * LANES)
                        sums = _accumulate_strip(sums, tap, plane, (row + dy) * pitch + (column + dx) * LANES)
                offset = (pixel + row * width + column) * channels + group * LANES
                for index in range(STRIP):
                    if column + index < width:
                        store(out, offset + index * channels, sums[index])


@njit(cache=True, nogil=True)
def _accumulate_tap_gradients(
    start: int, end: int, x: Array, stride: int, shape: tuple, grad: Array, grad_stride: int, out: Array
) -> None:
    """Add to `out`, which is (images, groups, size, STRIP, LANES). A strip holds one row of taps."""
    _, _, height, width = shape
    groups, size = out.shape[1:3]
    plane, pitch = _create_plane(height, width, size)
    for job in range(start, end):
        pixel, group = job // groups * height * width, job % groups
        _fill_plane(plane, pitch, x, pixel * stride + group * LANES, stride, shape, size)
        for row in range(height):
            for dy in range(size):
                sums = _create_strip()
                for column in range(width):
                    factor = load(grad, (pixel + row * width + column) * grad_stride + group * LANES)
                    sums = _accumulate_strip(sums, factor, plane, (row + dy) * pitch + column * LANES)
                for dx in range(STRIP):
                    offset = ((job * size + dy) * STRIP + dx) * LANES
                    store(out, offset, load(out, offset) + sums[dx])


def _run_correlation(x: Tensor, taps: Array) -> Tensor:
    out = torch.empty_like(x, memory_format=torch.channels_last)
    arguments = *view_pixels(x), tuple(x.shape), np.ascontiguousarray(taps), view_pixels(out)[0]
    run_parallel(_correlate, len(x) * len(taps), x.numel(), *arguments)
    return out


class _DepthwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.taps = weight.detach().numpy().reshape(-1, LANES, *weight.shape[2:]).transpose(0, 2, 3, 1).copy()
        return _run_correlation(x, ctx.taps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        (x,) = ctx.saved_tensors
        groups, size = ctx.taps.shape[:2]
        sums = np.zeros((len(x), groups, size, STRIP, LANES), np.float32)
        arguments = *view_pixels(x), tuple(x.shape), *view_pixels(grad), sums
        run_parallel(_accumulate_tap_gradients, len(x) * groups, x.numel(), *arguments)
        weight_grad = sums.sum(0)[:, :, :size].transpose(0, 3, 1, 2).copy().reshape(-1, 1, size, size)
        return _run_correlation(grad, ctx.taps[:, ::-1, ::-1]), torch.from_numpy(weight_grad)


def is_supported_depthwise(conv: nn.Conv2d) -> bool:
    """Return whether `depthwise_conv2d` computes this layer."""
    return (
        conv.groups == conv.in_channels == conv.out_channels
        and conv.groups % LANES == 0
        and conv.kernel_size in ((3, 3), (5, 5), (7, 7))
        and conv.padding == (conv.kernel_size[0] // 2,) * 2
        and conv.stride == conv.dilation == (1, 1)
        and conv.padding_mode == "zeros"
        and conv.bias is None
    )


def depthwise_conv2d(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve (B, C, H, W) `x` with a float32 (C, 1, k, k) `weight`. Sums in float32; keeps `x`'s dtype."""
    return _DepthwiseFunction.apply(x, weight)
