"""Window attention and dynamic filters in standard torch operators, for export and as the reference.

Sizes stay symbolic under tracing. The layouts suit OpenVINO's CPU plugin, which copies rows quickly but is
slow to transpose bfloat16 and to take a softmax along the last axis.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .windows import ATTENTION_SIZE, HEADS, reflect_indices

TILE = 4
HALO = ATTENTION_SIZE // 2
MASKED_LOGIT = -3e4  # finite in float16


class _GatherND(torch.autograd.Function):
    """Exports as GatherND: OpenVINO's Gather is ten times slower on rows of up to 16 values."""

    @staticmethod
    def forward(_ctx: Any, table: Tensor, indices: Tensor) -> Tensor:
        return table[indices[..., 0]]

    @staticmethod
    def symbolic(graph: Any, table: Any, indices: Any) -> Any:
        return graph.op("GatherND", table, indices)


class _SplitRows(torch.autograd.Function):
    """Exports as a three-way Split of axis 2, which OpenVINO does in place. It copies for a Slice."""

    @staticmethod
    def forward(_ctx: Any, x: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        return tuple(chunk.clone() for chunk in x.split(sizes.tolist(), 2))

    @staticmethod
    def symbolic(graph: Any, x: Any, sizes: Any) -> Any:
        return graph.op("Split", x, sizes, axis_i=2, outputs=3)


def _is_exporting() -> bool:
    return torch.onnx.is_in_onnx_export() and torch.jit.is_tracing()


def _gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]` for a 2D table."""
    if _is_exporting():
        return _GatherND.apply(table, indices.unsqueeze(-1))
    return table.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def _get_patch_indices(rows: Tensor, columns: Tensor, width: int) -> Tensor:
    """Return (patches, pixels per patch) pixel indices from each axis's (patches, patch size) indices."""
    size = int(rows.shape[1]) * int(columns.shape[1])
    return (rows[:, None, :, None] * width + columns[None, :, None, :]).reshape(-1, size)


def _attend_tiles(query: Tensor, key: Tensor, value: Tensor, in_window: Tensor) -> Tensor:
    logits = key @ query.transpose(2, 3)
    weights = (logits + (~in_window).to(logits.dtype) * MASKED_LOGIT).softmax(2)
    return weights.transpose(2, 3) @ value


def window_attention(
    query: Tensor, key: Tensor, value: Tensor, attend_tiles: Callable[..., Tensor] = _attend_tiles
) -> Tensor:
    """Attend each 4x4 tile of queries to the 10x10 keys around it, masked to each query's own window.

    `attend_tiles` takes (B * heads, tiles, 16, dim) queries, (B * heads, tiles, 100, dim) keys and values,
    and a (100, 16) boolean mask, and returns a tensor of the queries' shape.
    """
    batch, channels, height, width = query.shape
    dim, device = int(channels) // HEADS, query.device
    planes = torch.arange(batch * HEADS, device=device)[:, None, None]
    corners = [torch.arange(0, length, TILE, device=device)[:, None] for length in (height, width)]
    inner, outer = torch.arange(TILE, device=device), torch.arange(-HALO, TILE + HALO, device=device)

    def get_tile_indices(offsets: Tensor) -> Tensor:
        rows, columns = (
            reflect_indices(corners[0] + offsets, height),
            reflect_indices(corners[1] + offsets, width),
        )
        return planes * (height * width) + _get_patch_indices(rows, columns, width)

    def split_heads(x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).reshape(batch, -1, dim, HEADS).permute(0, 3, 1, 2).reshape(-1, dim)

    is_near = (outer[:, None] - inner).abs() <= HALO
    in_window = (is_near[:, None, :, None] & is_near[None, :, None, :]).reshape(-1, TILE * TILE)
    key_indices = get_tile_indices(outer)
    out = attend_tiles(
        _gather_rows(split_heads(query), get_tile_indices(inner)),
        _gather_rows(split_heads(key), key_indices),
        _gather_rows(split_heads(value), key_indices),
        in_window,
    )

    tile_rows, tile_columns = (corner.shape[0] for corner in corners)
    y, x = torch.arange(height, device=device)[:, None], torch.arange(width, device=device)
    indices = (y // TILE * tile_columns + x // TILE) * TILE**2 + y % TILE * TILE + x % TILE
    plane_starts = planes.reshape(-1, 1, 1, HEADS) * (tile_rows * tile_columns * TILE**2)
    out = _gather_rows(out.reshape(-1, dim), plane_starts + indices[:, :, None])
    return out.reshape(batch, height, width, channels).permute(0, 3, 1, 2)


def slice_taps(padded: Tensor, size: int) -> list[Tensor]:
    """Return the size * size shifted views of a map padded by size // 2, in row-major order."""
    shifts = [slice(start, start + 1 - size or None) for start in range(size)]
    return [band[..., shift] for band in (padded[:, :, shift] for shift in shifts) for shift in shifts]


def dynamic_filter(x: Tensor, logits: Tensor, scale: int) -> Tensor:
    """See `afbf_yolo.ops.dynamic_filter`."""
    size = math.isqrt(int(logits.shape[1]))
    weights = logits.softmax(1).to(x.dtype)
    if scale == 1 and _is_exporting() and x.shape[0] == 1:
        return _filter_flattened(x, weights, size)
    padded = F.pad(x, [size // 2] * 4)
    if scale > 1:
        return _filter_patches(padded, weights, size, scale)
    first, *rest = (w * tap for w, tap in zip(weights.split(1, 1), slice_taps(padded, size), strict=True))
    return sum(rest, first)


def _filter_flattened(x: Tensor, weights: Tensor, size: int) -> Tensor:
    """Filter one image as a list of pixels, in which each tap is a contiguous range. Sizes must be traced."""
    _, channels, height, width = x.shape
    radius = size // 2
    # A tap beyond the left or right edge wraps around to another row, so its weight is zeroed.
    columns = torch.arange(width) + torch.arange(-radius, radius + 1).repeat(size)[:, None, None]
    tap_weights = (weights * ((columns >= 0) & (columns < width))).reshape(1, size * size, -1, 1).split(1, 1)
    margin = radius * width + radius + 1
    pixels = F.pad(x.permute(0, 2, 3, 1).reshape(1, 1, -1, int(channels)), (0, 0, margin, margin))
    products = []
    for tap, weight in enumerate(tap_weights):
        start = margin + (tap // size - radius) * width + tap % size - radius
        sizes = torch.stack([start, height * width, 2 * margin - start])  # type: ignore[list-item]
        products.append(weight * _SplitRows.apply(pixels, sizes)[1])
    return sum(products[1:], products[0]).reshape(1, height, width, int(channels)).permute(0, 3, 1, 2)


def _filter_patches(padded: Tensor, weights: Tensor, size: int, scale: int) -> Tensor:
    """The output pixels inside one input pixel share its patch, so they are one small matrix product."""
    batch, channels, padded_height, padded_width = padded.shape
    height, width = weights.shape[2:]

    def arange(count: int) -> Tensor:
        return torch.arange(count, device=padded.device)

    def flatten_pixels(x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).reshape(-1, int(x.shape[1]))

    rows, columns = (arange(length - size + 1)[:, None] for length in (padded_height, padded_width))
    images = arange(batch)[:, None, None]
    patches = images * (padded_height * padded_width) + _get_patch_indices(
        rows + arange(size), columns + arange(size), padded_width
    )
    cells = images * (height * width) + _get_patch_indices(
        rows * scale + arange(scale), columns * scale + arange(scale), width
    )
    out = _gather_rows(flatten_pixels(weights), cells) @ _gather_rows(flatten_pixels(padded), patches)
    y, x = arange(height)[:, None], arange(width)
    indices = (y // scale * width + y % scale) * scale + x // scale * scale**2 + x % scale
    out = _gather_rows(out.reshape(-1, int(channels)), images * (height * width) + indices)
    return out.permute(0, 3, 1, 2)
