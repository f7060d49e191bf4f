"""The pixel indices that each window reads."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

HEADS = 4
ATTENTION_SIZE = 7


def get_last_index(size: int, device: torch.device) -> Tensor:
    """Return size - 1 as a (1,) tensor, so that computations with it stay symbolic under tracing."""
    return torch.arange(size, device=device)[-1:]


def reflect_indices(indices: Tensor, size: int) -> Tensor:
    """Reflect indices into [0, size) without repeating the edge, as often as a short axis requires."""
    period = (2 * get_last_index(size, indices.device)).clamp(min=1)
    indices = indices.abs() % period
    return torch.minimum(indices, period - indices)


class Links(NamedTuple):
    """A sparse matrix in CSR form: pixel p reads `pixels[i]` with the weight at index `slots[i]`.

    Here i runs from `starts[p]` to `starts[p + 1]`. The arrays are unsigned, so that numba generates no test
    for negative indices.
    """

    starts: np.ndarray
    pixels: np.ndarray
    slots: np.ndarray


class Windows(NamedTuple):
    forward: Links  # from each output pixel to the input pixels in its window
    transposed: Links


def _build_links(rows: Tensor, pixels: Tensor, slots: Tensor, row_count: int) -> Links:
    order = rows.argsort(stable=True)
    starts = torch.searchsorted(rows[order], torch.arange(row_count + 1))
    return Links(*(array.numpy().astype(np.uint32) for array in (starts, pixels[order], slots[order])))


@lru_cache(maxsize=16)
def build_windows(
    height: int, width: int, size: int, scale: int, reflect: bool, slots_per_pixel: int
) -> Windows:
    """Build the links of square windows.

    Args:
        height: The input's height.
        width: The input's width.
        size: The window's side.
        scale: Ratio of the output's resolution to the input's.
        reflect: Reflect taps outside the input into it. Otherwise they are omitted.
        slots_per_pixel: Weights stored for each output pixel, including padding.
    """

    def get_axis_indices(length: int) -> Tensor:
        indices = torch.arange(length * scale)[:, None] // scale + torch.arange(size) - size // 2
        return reflect_indices(indices, length) if reflect else indices

    rows, columns = get_axis_indices(height)[:, None, :, None], get_axis_indices(width)[None, :, None, :]
    is_inside = ((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)).reshape(-1, size * size)
    outputs, taps = is_inside.nonzero(as_tuple=True)
    inputs = (rows * width + columns).reshape(is_inside.shape)[outputs, taps]
    slots = outputs * slots_per_pixel + taps
    return Windows(
        _build_links(outputs, inputs, slots, len(is_inside)),
        _build_links(inputs, outputs, slots, height * width),
    )
