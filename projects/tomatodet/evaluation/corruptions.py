"""Simulated lighting and blur corruptions of BGR uint8 images."""

import os
from collections.abc import Callable, Sequence

import cv2
import numpy as np

SEVERITIES = (1, 2, 3)
_GAMMA = 2.2
_LEVELS = np.arange(256) / 255


def apply_linear_gains(image: np.ndarray, gains: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return an (H, W, 3) BGR uint8 `image` with the linear light of each channel multiplied by `gains`."""
    table = 255 * _LEVELS[:, None] * np.power(gains, 1 / _GAMMA)
    return cv2.LUT(image, table.clip(0, 255).round().astype(np.uint8)[None])


def _blend_images(image: np.ndarray, overlay: np.ndarray, coarse_alpha: np.ndarray) -> np.ndarray:
    alpha = cv2.resize(coarse_alpha.astype(np.float32), image.shape[1::-1], interpolation=cv2.INTER_LINEAR)
    return cv2.blendLinear(image, overlay, 1 - alpha, alpha)


def _apply_dimming(image: np.ndarray, stops: float, rng: np.random.Generator) -> np.ndarray:
    return apply_linear_gains(image, np.full(3, 2.0**-stops))


def _apply_glare(image: np.ndarray, peak_alpha: float, rng: np.random.Generator) -> np.ndarray:
    """Blend in white, with a Gaussian alpha around a random point."""
    y, x = np.mgrid[0:1:64j, 0:1:64j] - rng.uniform(0.2, 0.8, (2, 1, 1))
    return _blend_images(image, np.full_like(image, 255), peak_alpha * np.exp(-(x**2 + y**2) / (2 * 0.3**2)))


def _apply_shadow(image: np.ndarray, stops: float, rng: np.random.Generator) -> np.ndarray:
    """Dim half of the image in soft-edged patches, like the shadows of leaves."""
    noise: np.ndarray = cv2.resize(rng.normal(size=(7, 7)), (128, 128), interpolation=cv2.INTER_CUBIC)
    alpha = (0.5 + 5 * (noise - np.median(noise))).clip(0, 1)
    return _blend_images(image, _apply_dimming(image, stops, rng), alpha)


def _apply_color_cast(image: np.ndarray, stops: float, rng: np.random.Generator) -> np.ndarray:
    """Tint warm, cool or magenta, with `stops` between the strongest and the weakest channel."""
    tint = rng.choice([(-0.5, 0, 0.5), (0.5, 0, -0.5), (0.25, -0.75, 0.25)])
    return apply_linear_gains(image, 2.0 ** (stops * tint))


def _apply_blur(image: np.ndarray, sigma_ratio: float, rng: np.random.Generator) -> np.ndarray:
    """Apply a Gaussian blur whose sigma is `sigma_ratio` of the long side."""
    return cv2.GaussianBlur(image, (0, 0), sigma_ratio * max(image.shape[:2]))


# By key in metrics.json: the function, and its strength at each of SEVERITIES.
CORRUPTIONS: dict[str, tuple[Callable[..., np.ndarray], tuple[float, ...]]] = {
    "dimming": (_apply_dimming, (2, 4, 6)),
    "glare": (_apply_glare, (0.4, 0.65, 0.9)),
    "shadow": (_apply_shadow, (2, 4, 6)),
    "colour_cast": (_apply_color_cast, (1, 2, 3)),
    "blur": (_apply_blur, (0.002, 0.005, 0.01)),
}


def corrupt_image(image: np.ndarray, corruption: str, severity: int, seed: str) -> np.ndarray:
    """Return a corrupted copy of an image.

    Args:
        image: (H, W, 3) BGR uint8.
        corruption: A key of `CORRUPTIONS`.
        severity: One of `SEVERITIES`.
        seed: Fixes the position, patches or tint, for every severity and every model.
    """
    apply_corruption, strengths = CORRUPTIONS[corruption]
    return apply_corruption(image, strengths[severity - 1], np.random.default_rng(list(os.fsencode(seed))))
