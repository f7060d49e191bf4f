"""Resizing and padding an image to a network's input."""

import cv2
import numpy as np

from tomatodet.utils.errors import TomatodetError

STRIDE = 32
MIN_INPUT_SIZE = 128  # ACmix reflect-pads three cells of the coarsest feature map
MAX_IMGSZ = 4096  # global attention's cost grows with the fourth power of the input size
PAD_VALUE = 114


def get_input_shape(height: int, width: int, imgsz: int) -> tuple[int, int]:
    """Return the (height, width) to which `letterbox` pads an image of this size."""
    scale = imgsz / max(height, width)
    input_height, input_width = (
        max(MIN_INPUT_SIZE, -(-round(size * scale) // STRIDE) * STRIDE) for size in (height, width)
    )
    return input_height, input_width


def letterbox(
    image: np.ndarray, imgsz: int, shape: tuple[int, int] | None = None
) -> tuple[np.ndarray, float]:
    """Resize an image, keeping its aspect ratio, and pad its right and bottom with `PAD_VALUE`.

    Args:
        image: (H, W, 3) uint8.
        imgsz: The long side after resizing, in pixels.
        shape: The (height, width) to pad to; by default `get_input_shape`'s.

    Returns:
        The network's input, and the scale from image coordinates to input coordinates.
    """
    scale = imgsz / max(image.shape[:2])
    height, width = shape or get_input_shape(image.shape[0], image.shape[1], imgsz)
    # One bilinear step would skip most pixels of a large image, and small fruit with them.
    step_scales = (2 * scale, 0.5) if scale < 0.5 else (scale,)
    for step_scale in step_scales:
        if step_scale != 1:
            scale_y, scale_x = (max(step_scale, 1 / size) for size in image.shape[:2])  # at least one pixel
            image = cv2.resize(image, None, fx=scale_x, fy=scale_y)
    image = image[:height, :width]
    if image.shape[:2] != (height, width):
        bottom, right = height - image.shape[0], width - image.shape[1]
        image = cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=(PAD_VALUE,) * 3)
    return np.ascontiguousarray(image), scale


def check_input_size(name: str, pixels: int | None, min_pixels: int = STRIDE) -> None:
    """Raise `TomatodetError`, naming the parameter `name`, unless `pixels` is None or a valid input size."""
    if pixels is not None and not (
        isinstance(pixels, int | np.integer) and min_pixels <= pixels <= MAX_IMGSZ
    ):
        raise TomatodetError(
            f"{name} must be an integer from {min_pixels} to {MAX_IMGSZ} pixels, not {pixels!r}"
        )
