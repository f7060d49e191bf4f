"""`assess` for image files, each paired with its depth map."""

import re
from collections.abc import Sequence
from pathlib import Path

from tomatodet.data.image_io import walk_directory
from tomatodet.harvest.localization.calibration_files import read_intrinsics
from tomatodet.harvest.localization.depth_map import DEPTH_SUFFIXES, read_depth
from tomatodet.harvest.picking import DiameterRange, assess, validate_depth_options
from tomatodet.harvest.ripeness import ReadyRule
from tomatodet.structures.detections import Detections
from tomatodet.utils.errors import TomatodetError

# Camera tools save a pair as `a_Color.png` and `a_Depth.png`, or `rgb_001.jpg` and `depth_001.png`.
_STREAM_NAMES = re.compile(r"(?<![a-z])(colou?r|rgb|depth)(?![a-z])")


class ImageAssessor:
    """Validates `predict`'s harvest options once, then applies them to each image's detections.

    Args:
        image_paths: The images that will be assessed.
        depth: One depth map for one image, or a directory of maps named as the images.
        intrinsics: A calibration file; see `read_intrinsics`, also for `rectified`.
        depth_scale, max_distance, ready, diameter_range: As for `assess`.
    """

    def __init__(
        self,
        image_paths: Sequence[Path],
        depth: Path | str | None = None,
        intrinsics: Path | str | None = None,
        depth_scale: float | None = None,
        max_distance: float | None = None,
        ready: ReadyRule | str | None = None,
        *,
        rectified: bool = False,
        diameter_range: DiameterRange | None = None,
    ) -> None:
        has_depth, has_intrinsics = depth is not None, intrinsics is not None
        validate_depth_options(has_depth, has_intrinsics, depth_scale, max_distance, diameter_range)
        if rectified and not has_intrinsics:
            raise TomatodetError("`rectified` needs `intrinsics`")
        self._depth_scale = depth_scale
        self._max_distance = max_distance
        self._diameter_range = diameter_range
        self._ready = None if ready is None else ReadyRule.parse(ready)
        self._intrinsics = None if intrinsics is None else read_intrinsics(intrinsics, rectified)
        self._depth_path = None if depth is None else Path(depth)
        self._depth_maps_by_key: dict[str, list[Path]] = {}
        if self._depth_path is None:
            return
        if not self._depth_path.exists():
            raise TomatodetError(f"{self._depth_path} does not exist")
        if not image_paths or (len(image_paths) > 1 and self._depth_path.is_file()):
            raise TomatodetError(
                "`depth` takes one map for one image, or a directory of maps named as the images"
            )
        if self._depth_path.is_dir():
            for parent, names in walk_directory(self._depth_path):
                for path in (parent / name for name in names if Path(name).suffix.lower() in DEPTH_SUFFIXES):
                    self._depth_maps_by_key.setdefault(_get_pairing_key(path.stem), []).append(path)

    def __call__(self, detections: Detections, image_path: Path | None = None) -> Detections:
        """Return `assess`'s result for the image at `image_path`, or for a video frame if that is None."""
        if self._depth_path is None:
            return assess(detections, ready=self._ready)
        if image_path is None:
            raise TomatodetError("`depth` works with images, not with videos")
        depth_path = self._depth_path if self._depth_path.is_file() else self._find_depth_map(image_path)
        depth = read_depth(depth_path)
        try:
            return assess(
                detections,
                depth,
                self._intrinsics,
                depth_scale=self._depth_scale,
                max_distance=self._max_distance,
                ready=self._ready,
                diameter_range=self._diameter_range,
            )
        except TomatodetError as error:
            raise TomatodetError(f"{image_path} with {depth_path}: {error}") from error

    def _find_depth_map(self, image_path: Path) -> Path:
        same_name = self._depth_maps_by_key.get(_get_pairing_key(image_path.stem), [])
        candidates = [path for path in same_name if not path.samefile(image_path)]
        if not candidates:
            raise TomatodetError(
                f"{self._depth_path} has no PNG, TIFF or .npy depth map named as {image_path}"
            )
        # If names repeat across subdirectories, take the map that shares the most directory names.
        scores = [len(_get_directory_keys(path) & _get_directory_keys(image_path)) for path in candidates]
        best, *ties = (path for path, score in zip(candidates, scores, strict=True) if score == max(scores))
        if ties:
            raise TomatodetError(
                f"both {best} and {ties[0]} could be the depth map of {image_path}: keep one"
            )
        return best


def _get_pairing_key(name: str) -> str:
    return " ".join(re.split(r"[\s_.-]+", _STREAM_NAMES.sub("", name.casefold()))).strip()


def _get_directory_keys(path: Path) -> set[str]:
    return {_get_pairing_key(part) for part in path.absolute().parent.parts}
