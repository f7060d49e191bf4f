"""A pinhole camera with lens distortion."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from tomatodet.utils.errors import TomatodetError

# The largest offset of the principal point from the image center, as a fraction of the image size, that is
# accepted from intrinsics without a size.
_MAX_PRINCIPAL_POINT_OFFSET = 0.1
_MIN_FOCAL_LENGTH = 20  # pixels; a smaller value is in millimeters or normalized


@dataclass(frozen=True)
class Intrinsics:
    """Camera intrinsics in OpenCV's convention: the center of the top left pixel is (0, 0).

    Args:
        fx, fy: Focal lengths in pixels.
        cx, cy: The principal point in pixels.
        width, height: The calibrated image size in pixels, if known.
        distortion: k1, k2, p1, p2[, k3, ...], or k1 to k4 if `fisheye`.
        fisheye: Whether `distortion` is for the equidistant model.
        depth_scale: Meters per unit of the camera's raw depth, if known.
    """

    fx: float
    fy: float
    cx: float
    cy: float
    width: int | None = None
    height: int | None = None
    distortion: tuple[float, ...] = ()
    fisheye: bool = False
    depth_scale: float | None = None

    def __post_init__(self) -> None:
        if not np.isfinite([self.fx, self.fy, self.cx, self.cy, *self.distortion]).all():
            raise TomatodetError("fx, fy, cx, cy and the distortion coefficients must be finite")
        if min(self.fx, self.fy) < _MIN_FOCAL_LENGTH:
            raise TomatodetError(f"fx and fy are {self.fx:g} and {self.fy:g}: give them in pixels")
        valid_lengths = (4,) if self.fisheye else (0, 4, 5, 8, 12, 14)
        if len(self.distortion) not in valid_lengths:
            raise TomatodetError(
                f"there are {len(self.distortion)} distortion coefficients; "
                f"the lens model takes {' or '.join(map(str, valid_lengths))}"
            )

    def check_size(self, width: int, height: int) -> None:
        """Raise TomatodetError unless the camera was calibrated at this image size, in pixels."""
        if self.width and self.height:
            if (self.width, self.height) != (width, height):
                raise TomatodetError(
                    f"the intrinsics are for {self.width}x{self.height} but the image is {width}x{height}: "
                    "give those of the color stream at this size"
                )
        elif max(abs(self.cx / width - 0.5), abs(self.cy / height - 0.5)) > _MAX_PRINCIPAL_POINT_OFFSET:
            raise TomatodetError(
                f"the intrinsics seem to be for another size than {width}x{height}, since cx, cy is "
                f"{self.cx:g}, {self.cy:g}: if they are right, add width and height to them"
            )

    def unproject_points(self, points: np.ndarray) -> np.ndarray:
        """Convert image points to view rays.

        Args:
            points: (..., 2) box coordinates, in which a pixel's center is at +0.5.

        Returns:
            (..., 3) undistorted rays with z = 1.
        """
        pixels = points.reshape(-1, 1, 2).astype(np.float64) - 0.5
        if pixels.size and (self.fisheye or any(self.distortion)):
            matrix = np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]], np.float64)
            undistort: Any = cv2.fisheye.undistortPoints if self.fisheye else cv2.undistortPoints
            normalized = undistort(pixels, matrix, np.array(self.distortion, np.float64))
        else:
            normalized = (pixels - (self.cx, self.cy)) / (self.fx, self.fy)
        rays = np.ones((*points.shape[:-1], 3), np.float32)
        rays[..., :2] = normalized.reshape(points.shape)
        return rays
