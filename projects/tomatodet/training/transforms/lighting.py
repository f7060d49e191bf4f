"""Changes of light that leave ripeness readable: color is the label, so hue is never rotated."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmyolo.registry import TRANSFORMS
from numpy import random

from tomatodet.training.transforms.results import Results
from tomatodet.training.transforms.warp import sample_log_uniform

LUMA_BGR = np.array([0.114, 0.587, 0.299])
DISPLAY_GAMMA = 2.2
# Ranges of the linear B, G and R gains of magenta LEDs and of sodium lamps.
LED_GAINS = ((0.5, 1.8), (0.06, 0.7), (0.8, 1.6))
SODIUM_GAINS = ((0.1, 0.6), (0.6, 1.0), (1.0, 1.6))
LED_FRACTION = 0.85


def _sample_factor(spread: float, size: int | None = None) -> Any:
    """A log-uniform factor between 1 / (1 + spread) and 1 + spread."""
    return (1 + spread) ** random.uniform(-1, 1, size)


@TRANSFORMS.register_module()
@dataclass(eq=False)
class RandomLighting(BaseTransform):
    """Changes exposure, contrast, saturation and white balance of `img`, and at random adds other effects.

    Args:
        exposure: Brightness changes by a factor of up to 1 + `exposure`, either way.
        gamma: The same for the tone curve's exponent.
        saturation: The same for saturation.
        white_balance: The same for each channel's gain.
        tint: The probability of a color cast of up to 35% per channel.
        grow_light: The probability of magenta LED or sodium light.
        glare: The probability of bright or dark patches.
        blur: The probability of a Gaussian blur.
        noise: The probability of sensor noise.
    """

    exposure: float = 0.4
    gamma: float = 0.25
    saturation: float = 0.3
    white_balance: float = 0.06
    tint: float = 0
    grow_light: float = 0
    glare: float = 0.1
    blur: float = 0
    noise: float = 0

    def transform(self, results: Results) -> Results:
        saturation = _sample_factor(self.saturation)
        gains = _sample_factor(self.white_balance, 3)
        if random.random() < self.tint:
            gains = gains * _sample_factor(0.35, 3)
        gains *= _sample_factor(self.exposure) / (gains @ LUMA_BGR)
        if random.random() < self.grow_light:
            ranges = LED_GAINS if random.random() < LED_FRACTION else SODIUM_GAINS
            gains *= np.array([sample_log_uniform(each) for each in ranges]) ** (1 / DISPLAY_GAMMA)
        mixing = gains[:, None] * (saturation * np.eye(3) + (1 - saturation) * LUMA_BGR)
        curve = 255 * np.linspace(0, 1, 256) ** _sample_factor(self.gamma)
        image = cv2.LUT(cv2.transform(results["img"], mixing), curve.round().astype(np.uint8))
        if random.random() < self.glare:
            image = _add_glare(image)
        if random.random() < self.blur:
            image = cv2.GaussianBlur(image, (0, 0), random.uniform(0.5, 1.5))
        if random.random() < self.noise:
            image = _add_noise(image)
        results["img"] = image
        return results


def _add_glare(image: np.ndarray) -> np.ndarray:
    patches = (random.random((4, 4, 1)) ** 3 * 110).astype(np.uint8).repeat(3, 2)
    coarse = 255 - cv2.resize(patches, (32, 32), interpolation=cv2.INTER_CUBIC)
    transmission = cv2.resize(coarse, image.shape[1::-1])
    if random.random() < 0.5:
        return cv2.bitwise_not(cv2.multiply(~image, transmission, scale=1 / 255))
    return cv2.multiply(image, transmission, scale=1 / 255)


def _add_noise(image: np.ndarray) -> np.ndarray:
    generator, amplitude = np.random.default_rng(random.randint(2**31)), random.uniform(0.03, 0.15)
    noise = np.frombuffer(generator.bytes(image.size), np.uint8).reshape(image.shape)
    return cv2.addWeighted(image, 1, noise, amplitude, -127.5 * amplitude)
