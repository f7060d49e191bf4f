"""Writing a dataset, including its images, in each format."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from tomatodet.data.dataset import Dataset
from tomatodet.data.discovery.path_names import get_stem_key
from tomatodet.data.formats import coco, labelme, text_rows, voc
from tomatodet.data.formats.data_yaml import CLASS_LIST_NAMES, encode_class_list
from tomatodet.data.formats.geometry import polygon_to_box
from tomatodet.data.image_io import copy_image, get_image_suffix
from tomatodet.data.validation.checks import count_ignore_regions
from tomatodet.structures.class_names import get_class_key
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger
from tomatodet.utils.output_directory import atomic_directory, open_output_directory
from tomatodet.utils.progress import track_progress


class OutputLayout(NamedTuple):
    """Where a format keeps its files, as templates of `split` and an image's `stem`."""

    image_directory: str
    annotation_file: str


_YOLO_LAYOUT = OutputLayout("images/{split}", "labels/{split}/{stem}.txt")
OUTPUT_LAYOUTS = {
    "coco": OutputLayout("images/{split}", "annotations/{split}.json"),
    "voc": OutputLayout("{split}", "{split}/{stem}.xml"),
    "labelme": OutputLayout("{split}", "{split}/{stem}.json"),
    "yolo": _YOLO_LAYOUT,
    "yolo-obb": _YOLO_LAYOUT,
    "yolo-seg": _YOLO_LAYOUT,
    "dota": OutputLayout("{split}/images", "{split}/labelTxt/{stem}.txt"),
}
_TEXT_ENCODERS = {
    "yolo": text_rows.encode_yolo,
    "yolo-obb": text_rows.encode_yolo_obb,
    "yolo-seg": text_rows.encode_yolo_seg,
    "dota": text_rows.encode_dota,
}
_POLYGON_MISMATCH = "polygons differ from their own box by over a pixel and are written as that box"


def parse_format(name: str) -> str:
    """Return the key of `OUTPUT_LAYOUTS` for a format `name` as users type it."""
    if (format := name.strip().lower().replace("_", "-")) not in OUTPUT_LAYOUTS:
        raise TomatodetError(f"cannot write the format {name!r}: choose from {', '.join(OUTPUT_LAYOUTS)}")
    return format


def _describe_polygon_loss(format: str, polygon: np.ndarray, box: np.ndarray) -> str | None:
    if format == "yolo" or (format == "voc" and not voc.is_rectangle(polygon)):
        return "polygons or oriented boxes are written as the horizontal box around them"
    if format in ("yolo-obb", "dota") and len(polygon) != 4:
        return "polygons are written as their minimum-area rectangle, which has a larger horizontal box"
    if np.abs(polygon_to_box(polygon) - box).max() > 0.99:
        return _POLYGON_MISMATCH
    return None


def _restrict_to_format(sample: Sample, format: str, losses: Counter[str]) -> Sample:
    """Return the sample without what `format` cannot store, and count that in `losses`."""
    if format == "coco":
        return sample
    if sample.crowd.any():
        losses["crowd regions are left out"] += count_ignore_regions([sample])
    sample = sample.select_annotations(np.flatnonzero(~sample.crowd))
    if format.startswith("yolo") and sample.difficult is not None and sample.difficult.any():
        losses["difficult flags are dropped"] += np.count_nonzero(sample.difficult)
    polygons = list(sample.polygons or ())
    for index, polygon in enumerate(polygons):
        if polygon is not None and (loss := _describe_polygon_loss(format, polygon, sample.boxes[index])):
            losses[loss] += 1
            if loss == _POLYGON_MISMATCH:
                polygons[index] = None
    return replace(sample, polygons=polygons or None)


def select_lossless_format(dataset: Dataset) -> str:
    """Return the dataset's own format if that can store all of it, and otherwise COCO."""
    candidates = ("yolo", "yolo-seg") if dataset.format == "yolo" else (dataset.format,)
    for format in filter(OUTPUT_LAYOUTS.__contains__, candidates):
        losses = Counter[str]()
        for sample in dataset.get_samples():
            _restrict_to_format(sample, format, losses)
        if not losses:
            return format
    return "coco"


def _generate_file_names(paths: Sequence[Path]) -> Iterator[str]:
    """Yield image names with distinct stems.

    If any stems collide, all get their directories as a prefix, so that copies still match by name.
    """
    has_collision = len({get_stem_key(f"{path.stem}.jpg") for path in paths}) < len(paths)
    common_directory = os.path.commonpath([path.parent for path in paths]) if has_collision else ""
    used_keys = {Path(name).stem for name in CLASS_LIST_NAMES}
    for path in paths:
        prefixes = path.parent.relative_to(common_directory).parts if has_collision else ()
        base = "_".join((*prefixes, path.stem)).strip()
        stem = base = "".join(char if char.isprintable() and char != "\\" else "_" for char in base)
        suffix, number = get_image_suffix(path), 1
        while (key := get_stem_key(stem + suffix)) in used_keys:
            number += 1
            stem = f"{base}-{number}"
        used_keys.add(key)
        yield stem + suffix


def encode_annotations(
    format: str, sample: Sample, classes: Sequence[str], scores: np.ndarray | None = None
) -> bytes:
    """Return one image's annotation file in any format but COCO.

    Args:
        format: A key of `OUTPUT_LAYOUTS`.
        sample: The image and its N annotations.
        classes: The names that its labels index.
        scores: (N,) a model's scores. VOC and LabelMe files are then marked as model-labelled.
    """
    if format in _TEXT_ENCODERS:
        return _TEXT_ENCODERS[format](sample, classes)
    encode = voc.encode_voc if format == "voc" else labelme.encode_labelme
    try:
        return encode(sample, classes, scores)
    except ValueError as error:
        raise TomatodetError(
            f"{format} cannot store one of the class names {list(classes)}: {error}"
        ) from error


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _write_class_names(dataset: Dataset, format: str, directory: Path, losses: Counter[str]) -> None:
    classes = list(dataset.classes)
    if format.startswith("yolo"):
        entries = {s: _YOLO_LAYOUT.image_directory.format(split=s) for s in dataset.splits if s != "all"}
        text = yaml.safe_dump(
            {**entries, "names": dict(enumerate(classes))}, allow_unicode=True, sort_keys=False
        )
        _write_file(directory / "data.yaml", text.encode())
        return
    for class_id, name in enumerate(classes if format == "dota" else ()):
        if get_class_key(dota_name := text_rows.to_dota_name(name)) != get_class_key(name):
            classes[class_id] = dota_name
            losses["class names have their commas, semicolons or quotes replaced"] += 1
    _write_file(directory / "classes.txt", encode_class_list(classes))


@contextmanager
def open_dataset_directory(
    out: Path | str | None, command: str, source: Dataset
) -> Iterator[tuple[Path, Path]]:
    """Yield a locked, empty output directory outside `source`, and the staging directory to fill."""
    with (
        open_output_directory(out, command, data_root=source.find_conflicting_directory(out)) as directory,
        atomic_directory(directory) as staging,
    ):
        yield directory, staging


def write_dataset(dataset: Dataset, format: str, directory: Path) -> None:
    """Write `dataset` into the empty `directory` in `format`, and log what the format cannot store."""
    layout, losses = OUTPUT_LAYOUTS[format], Counter[str]()
    renamed_count = 0
    for split, samples in dataset.splits.items():
        subdirectory = "." if split == "all" else split
        image_directory = directory / layout.image_directory.format(split=subdirectory)
        image_directory.mkdir(parents=True, exist_ok=True)
        copies = []
        names = _generate_file_names([sample.path for sample in samples])
        for sample, name in track_progress(
            zip(samples, names, strict=True), f"Writing {split}", len(samples)
        ):
            copy = replace(_restrict_to_format(sample, format, losses), path=image_directory / name)
            copy_image(sample.path, copy.path)
            copies.append(copy)
            renamed_count += copy.path.stem != sample.path.stem
            if format != "coco":
                path = directory / layout.annotation_file.format(split=subdirectory, stem=copy.path.stem)
                _write_file(path, encode_annotations(format, copy, dataset.classes))
        if format == "coco":
            path = directory / layout.annotation_file.format(split=split)
            _write_file(path, coco.encode_coco(copies, dataset.classes))
    if format != "coco":
        _write_class_names(dataset, format, directory, losses)
    for loss, count in losses.items():
        logger.warning(f"{format} cannot store everything: {count} {loss}")
    if renamed_count:
        logger.info(f"{renamed_count} images are renamed, so that each has its own annotation file")
