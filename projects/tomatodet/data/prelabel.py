"""A model's detections as annotation files, for users to correct in their labelling tool."""

import filecmp
import shutil
from itertools import count
from pathlib import Path

import numpy as np

from tomatodet.data.export import encode_annotations
from tomatodet.data.formats.data_yaml import encode_class_list, read_class_list
from tomatodet.data.image_io import IMAGE_SUFFIXES
from tomatodet.structures.bbox import rboxes_to_corners
from tomatodet.structures.detections import Detections
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.fileio import atomic_path
from tomatodet.utils.logging import logger

_SUFFIXES = {"labelme": ".json", "rolabelimg": ".xml", "voc": ".xml", "yolo": ".txt"}
PRELABEL_FORMATS = tuple(_SUFFIXES)


def _copy_image_once(image: Path, directory: Path) -> Path:
    """Return the image's copy in `directory`, numbered if another image has its stem."""
    suffixes = [spelling for suffix in IMAGE_SUFFIXES for spelling in (suffix, suffix.upper())]
    for number in count(1):
        copy = directory / (image.name if number == 1 else f"{image.stem}-{number}{image.suffix}")
        if copy.exists() and filecmp.cmp(image, copy, shallow=False):
            break
        if not any(copy.with_suffix(suffix).exists() for suffix in suffixes):
            with atomic_path(copy) as temporary_path:
                shutil.copyfile(image, temporary_path)
            break
    return copy


def _ensure_class_list(path: Path, classes: tuple[str, ...]) -> None:
    if not path.exists():
        with atomic_path(path) as temporary_path:
            temporary_path.write_bytes(encode_class_list(classes))
    elif read_class_list(path)[: len(classes)] != classes:
        raise TomatodetError(f"{path} lists other classes than the model's: choose a new output directory")


def write_prelabel(
    format: str, image_path: Path | str, detections: Detections, output_directory: Path | str
) -> Path | None:
    """Write one image's detections beside a copy of the image, where labelling tools look for them.

    Args:
        format: One of `PRELABEL_FORMATS`.
        image_path: The image file.
        detections: Its detections.
        output_directory: Receives the copy and the annotation file.

    Returns:
        The annotation file, or None if the image already has one, which is left unchanged.
    """
    if (format := format.lower()) not in _SUFFIXES:
        raise TomatodetError(f"cannot pre-label as {format!r}: choose from {', '.join(_SUFFIXES)}")
    directory = Path(output_directory)
    if format == "yolo":
        _ensure_class_list(directory / "classes.txt", tuple(detections.classes))
    image = _copy_image_once(Path(image_path), directory)
    for suffix in set(_SUFFIXES.values()):
        if (existing := image.with_suffix(suffix)).exists():
            logger.info(f"{existing} already exists and is kept")
            return None
    polygons = None if detections.rboxes is None else list(rboxes_to_corners(detections.rboxes))
    crowd = np.zeros(len(detections), bool)
    sample = Sample(
        image, detections.width, detections.height, detections.labels, detections.boxes, crowd, polygons
    )
    encodings = {"rolabelimg": "voc", "yolo": "yolo-obb" if detections.oriented else "yolo"}
    content = encode_annotations(encodings.get(format, format), sample, detections.classes, detections.scores)
    with atomic_path(path := image.with_suffix(_SUFFIXES[format])) as temporary_path:
        temporary_path.write_bytes(content)
    return path
