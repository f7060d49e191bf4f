"""Window attention and dynamic filters on the CPU: compiled loops with hand-written gradients."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from tomatodet.models.kernels.memory import view_as_array
from tomatodet.models.kernels.simd import LANES
from tomatodet.models.kernels.threads import run_parallel

from . import cpu_kernels
from .windows import ATTENTION_SIZE, HEADS, Links, Windows, build_windows


def _run_kernel(kernel: Any, *arguments: Any) -> None:
    """Run a kernel over all the pixels of its last argument."""
    out = arguments[-1]
    arrays = (view_as_array(a) if isinstance(a, Tensor) else a for a in arguments)
    run_parallel(kernel, out.shape[0] * out.shape[1], out.numel(), *arrays)


def _run_weighted_sum(weights: Tensor, x: Tensor, links: Links) -> Tensor:
    out = x.new_empty(len(x), len(links.starts) - 1, x.shape[2])
    _run_kernel(cpu_kernels.weighted_sum, weights, x, links, out)
    return out


def _run_dot_products(centers: Tensor, x: Tensor, links: Links, taps: tuple[int, ...]) -> Tensor:
    out = torch.empty(*centers.shape[:2], *taps, dtype=torch.float32)
    _run_kernel(cpu_kernels.dot_products, centers, x, links, out)
    return out


def _run_softmax(logits: Tensor, tap_count: int, out: Tensor) -> Tensor:
    bias = torch.zeros(logits.shape[2:], dtype=torch.float32)
    bias[tap_count:] = -1e30
    _run_kernel(cpu_kernels.softmax, logits, bias, out)
    return out


def _compute_gradients(
    gradient: Tensor, weights: Tensor, x: Tensor, window: Windows, logit_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the gradients of x and of the logits, for out = weighted_sum(softmax(logits), x)."""
    gradient = gradient.contiguous()
    weight_grad = _run_dot_products(gradient, x, window.forward, weights.shape[2:])
    logit_grad = (
        weight_grad if logit_dtype == torch.float32 else torch.empty_like(weight_grad, dtype=logit_dtype)
    )
    _run_kernel(cpu_kernels.softmax_gradient, weights, weight_grad, logit_grad)
    return _run_weighted_sum(weights, gradient, window.transposed), logit_grad


class _AttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, height: int, width: int) -> Tensor:
        taps = ATTENTION_SIZE**2
        slots = taps + -taps % (LANES // HEADS)
        ctx.window = build_windows(height, width, ATTENTION_SIZE, 1, True, slots)
        logits = _run_dot_products(query, key, ctx.window.forward, (slots, HEADS))
        weights = _run_softmax(logits, taps, out=logits)
        ctx.save_for_backward(query, key, value, weights)
        return _run_weighted_sum(weights, value, ctx.window.forward)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, weights = ctx.saved_tensors
        value_grad, logit_grad = _compute_gradients(gradient, weights, value, ctx.window, torch.float32)
        query_grad = _run_weighted_sum(logit_grad, key, ctx.window.forward)
        return query_grad, _run_weighted_sum(logit_grad, query, ctx.window.transposed), value_grad, None, None


class _FilterFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, logits: Tensor, window: Windows, taps: int) -> Tensor:
        weights = _run_softmax(logits, taps, out=torch.empty_like(logits, dtype=torch.float32))
        ctx.window = window
        ctx.save_for_backward(x, weights)
        return _run_weighted_sum(weights, x, window.forward)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weights = ctx.saved_tensors
        return *_compute_gradients(gradient, weights, x, ctx.window, x.dtype), None, None


def _flatten_pixels(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return contiguous (batch, pixels, channels), zero-padded to whole vectors."""
    pixels = x.to(dtype).permute(0, 2, 3, 1).flatten(1, 2)
    padding = -x.shape[1] % LANES
    return (F.pad(pixels, (0, padding)) if padding else pixels).contiguous()


def _remove_padding(pixels: Tensor, channels: int) -> Tensor:
    # Even a full slice costs a copy in the backward pass.
    return pixels[..., :channels] if pixels.shape[2] > channels else pixels


def _unflatten_pixels(pixels: Tensor, height: int, width: int) -> Tensor:
    return pixels.unflatten(1, (height, width)).permute(0, 3, 1, 2)


def window_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """See `afbf_yolo.ops.window_attention`."""
    channels, height, width = query.shape[1:]
    out = _AttentionFunction.apply(
        *(_flatten_pixels(x, query.dtype) for x in (query, key, value)), height, width
    )
    by_head = _remove_padding(out, channels).unflatten(2, (-1, HEADS)).transpose(2, 3).flatten(2)
    return _unflatten_pixels(by_head, height, width)


def dynamic_filter(x: Tensor, logits: Tensor, scale: int) -> Tensor:
    """See `afbf_yolo.ops.dynamic_filter`."""
    channels, height, width = x.shape[1:]
    taps, padded_logits = logits.shape[1], _flatten_pixels(logits, logits.dtype)
    window = build_windows(height, width, math.isqrt(taps), scale, False, padded_logits.shape[2])
    out = _FilterFunction.apply(_flatten_pixels(x, logits.dtype), padded_logits, window, taps)
    return _unflatten_pixels(_remove_padding(out, channels), *logits.shape[2:])
