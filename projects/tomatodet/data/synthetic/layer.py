"""A layer of rendered objects at one distance from the camera."""

import cv2
import numpy as np

NO_FRUIT = -1


class Layer:
    """Color, alpha, depth and fruit-id buffers, in which later sprites cover earlier ones.

    Args:
        width: In pixels.
        height: In pixels.
        distance: From the camera, in meters.
        focal_length: The camera's, in pixels.
    """

    def __init__(self, width: int, height: int, distance: float, focal_length: float) -> None:
        self.width, self.height, self.distance = width, height, distance
        self.pixels_per_meter = focal_length / distance
        self.image: np.ndarray = np.zeros((height, width, 3), np.uint8)  # premultiplied by `alpha`
        self.alpha = np.zeros((height, width), np.uint8)
        self.depth = np.zeros((height, width), np.float32)
        self.fruit_ids = np.full((height, width), NO_FRUIT, np.int32)

    def paste_sprite(
        self,
        top_left: np.ndarray,
        color: np.ndarray,
        alpha: np.ndarray,
        depth: float | np.ndarray,
        fruit_id: int = NO_FRUIT,
    ) -> None:
        """Blend an (H, W, 3) uint8 `color` with (H, W) float32 `alpha` in [0, 1]; `depth` is in meters."""
        left, top = (int(value) for value in top_left)
        rows = slice(max(top, 0), min(top + alpha.shape[0], self.height))
        columns = slice(max(left, 0), min(left + alpha.shape[1], self.width))
        if rows.start >= rows.stop or columns.start >= columns.stop:
            return
        source = np.s_[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
        target, alpha = (rows, columns), alpha[source]
        transparency, is_opaque = 1 - alpha, alpha > 0.5
        self.image[target] = cv2.blendLinear(color[source], self.image[target], alpha, transparency)
        self.alpha[target] = alpha * 255 + self.alpha[target] * transparency + 0.5
        np.copyto(
            self.depth[target], depth[source] if isinstance(depth, np.ndarray) else depth, where=is_opaque
        )
        np.copyto(self.fruit_ids[target], fruit_id, where=is_opaque)


def generate_smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], cell_size: float) -> np.ndarray:
    """Return float32 noise of the (H, W) `shape` and about unit variance, with features of `cell_size` px."""
    height, width = shape
    coarse = rng.standard_normal((int(height / cell_size) + 2, int(width / cell_size) + 2), np.float32)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def to_uint8(color: np.ndarray) -> np.ndarray:
    """Clip to [0, 255] and convert."""
    return color.clip(0, 255).astype(np.uint8)


def angle_to_vector(angle: float) -> np.ndarray:
    """Return the (2,) unit vector at `angle` radians."""
    return np.array([np.cos(angle), np.sin(angle)])
