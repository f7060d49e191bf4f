"""Converting what a caller passes as an image (a path, an array or a PIL image) to a BGR array."""

import math
import os
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from tomatodet.data.image_io import MAX_PIXELS, read_image, read_image_size
from tomatodet.utils.errors import TomatodetError

ImageSource = str | os.PathLike[str] | np.ndarray | Image.Image

CHANNEL_ORDERS = ("bgr", "rgb")
# Files above this pixel count are processed one at a time, which bounds memory.
HUGE_PIXEL_COUNT = 30_000_000

_CONVERSIONS = {
    ("bgr", 1): cv2.COLOR_GRAY2BGR,
    ("rgb", 1): cv2.COLOR_GRAY2BGR,
    ("rgb", 3): cv2.COLOR_RGB2BGR,
    ("bgr", 4): cv2.COLOR_BGRA2BGR,
    ("rgb", 4): cv2.COLOR_RGBA2BGR,
}


def check_channel_order(channel_order: str) -> str:
    """Return `channel_order` in lowercase, or raise `TomatodetError` if it is not in `CHANNEL_ORDERS`."""
    if (lowercase := str(channel_order).lower()) not in CHANNEL_ORDERS:
        raise TomatodetError(f"`channel_order` must be 'bgr' or 'rgb', not {channel_order!r}")
    return lowercase


def is_huge_file(source: ImageSource) -> bool:
    """Return whether `source` is a file of over `HUGE_PIXEL_COUNT` pixels, from its header."""
    is_path = isinstance(source, str | os.PathLike)
    return is_path and math.prod(read_image_size(Path(source))) > HUGE_PIXEL_COUNT  # type: ignore[arg-type]


def load_image(source: ImageSource, channel_order: str = "bgr") -> np.ndarray:
    """Return `source` as an EXIF-transposed (H, W, 3) BGR uint8 array.

    Args:
        source: A path, a PIL image, or a uint8 array with 1, 3 or 4 channels last.
        channel_order: The order of an array's channels. Files and PIL images state their own.
    """
    if isinstance(source, str | os.PathLike):
        return read_image(Path(source))
    if isinstance(source, Image.Image):
        return _convert_array(_decode_pil_image(source), "rgb")
    if isinstance(source, np.ndarray):
        return _convert_array(source, channel_order)
    raise TomatodetError(f"an image must be a path, an array or a PIL image, not {type(source).__name__}")


def _decode_pil_image(image: Image.Image) -> np.ndarray:
    _check_pixel_count(image.width * image.height)
    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16-bit gray, which `convert` would clip
            return (np.asarray(image) >> 8).astype(np.uint8)
        return np.asarray(image.convert("RGB"))
    except OSError as error:
        raise TomatodetError(f"cannot decode the PIL image: {error}") from error


def _convert_array(array: np.ndarray, channel_order: str) -> np.ndarray:
    channel_count = array.shape[2] if array.ndim == 3 else 1
    if (
        array.dtype != np.uint8
        or array.ndim not in (2, 3)
        or channel_count not in (1, 3, 4)
        or not array.size
    ):
        raise TomatodetError(
            f"an image array must be (height, width, 3) uint8, not {array.shape} {array.dtype}"
        )
    _check_pixel_count(array.shape[0] * array.shape[1])
    conversion = _CONVERSIONS.get((channel_order, channel_count))
    return array if conversion is None else cv2.cvtColor(array, conversion)


def _check_pixel_count(pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise TomatodetError(f"the image has over {MAX_PIXELS:,} pixels: downscale or crop it")
