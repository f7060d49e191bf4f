"""Depth maps: reading them, and resolving their unit."""

from pathlib import Path

import cv2
import numpy as np

from tomatodet.data.image_io import read_image_size
from tomatodet.utils.errors import TomatodetError

DEPTH_SUFFIXES = frozenset({".png", ".tif", ".tiff", ".npy"})
# A median depth outside this range, in meters, means that the unit is wrong.
_MIN_SCENE_DEPTH, _MAX_SCENE_DEPTH = 0.03, 50


def read_depth(path: Path | str) -> np.ndarray:
    """Read a depth map.

    Args:
        path: A PNG, TIFF or .npy file.

    Returns:
        The values as stored, without a conversion of unit or type.
    """
    path = Path(path)
    try:
        if path.suffix.lower() == ".npy":
            return np.lib.format.open_memmap(path, "r")
        if path.suffix.lower() not in DEPTH_SUFFIXES:
            raise TomatodetError(f"{path} is not a depth map: give a 16-bit PNG, a TIFF or a .npy file")
        if path.suffix.lower() == ".png":
            read_image_size(path)  # refuses an oversized file before it is decoded
        depth = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    except (ValueError, EOFError, SyntaxError, cv2.error):
        depth = None
    except OSError as error:
        raise TomatodetError(f"cannot read {path}: {error.strerror}") from error
    if depth is None:
        raise TomatodetError(f"cannot read {path}: it is damaged, or holds no array of numbers")
    return depth


def validate_depth(depth: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return `depth` as a (height, width) array; raise TomatodetError if it is no raw map of that size."""
    depth = np.asarray(depth)
    if depth.ndim == 3:
        depth = depth.squeeze()
    if depth.ndim != 2 or depth.itemsize == 1 or depth.dtype.kind not in "uif":
        raise TomatodetError(
            "the depth map is an 8-bit or colorized image, which holds no distances: "
            "save the camera's raw depth, one channel of 16-bit integers or floats"
        )
    if depth.shape != (height, width):
        raise TomatodetError(
            f"the depth map is {depth.shape[1]}x{depth.shape[0]} but the image is {width}x{height}: "
            "save depth aligned to the color stream"
        )
    return depth


def resolve_depth_scale(depth: np.ndarray, depth_scale: float | None, camera_scale: float | None) -> float:
    """Choose the unit of a depth map, and check that it gives a plausible scene.

    Args:
        depth: (H, W) stored values.
        depth_scale: Meters per unit as the caller gave it, which overrides the rest.
        camera_scale: Meters per raw unit from the intrinsics. It does not apply to floats already in meters.

    Returns:
        Meters per unit. Without either argument it is 0.001 for integers and 1 for floats.
    """
    height, width = depth.shape
    samples = depth[:: height // 24 + 1, :: width // 24 + 1]
    samples = np.sort(samples[is_valid_depth(samples)])
    median = float(samples[len(samples) // 2]) if len(samples) else np.nan
    if depth_scale is None:
        is_float = depth.dtype.kind == "f"
        if camera_scale is not None and (not is_float or median > _MAX_SCENE_DEPTH):
            depth_scale = camera_scale
        else:
            depth_scale = 1.0 if is_float else 0.001
    if not 0 < depth_scale < np.inf:
        raise TomatodetError(f"`depth_scale` is {depth_scale:g}: give the meters per stored unit")
    if len(samples) and not _MIN_SCENE_DEPTH < median * depth_scale < _MAX_SCENE_DEPTH:
        raise TomatodetError(
            f"at {depth_scale:g} m per unit, the depth map puts the scene {median * depth_scale:.3g} m away: "
            "set `depth_scale` to the meters per stored unit, such as 0.001 for millimeters"
        )
    return depth_scale


def is_valid_depth(depth: np.ndarray) -> np.ndarray:
    """Return a mask that is false in holes, which cameras mark with 0, NaN, infinity or 65535."""
    return (depth > 0) & (depth < np.float32(65535))
