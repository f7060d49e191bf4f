"""Writing detections in the result formats of COCO and DOTA."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tomatodet.data.dataset import Dataset
from tomatodet.evaluation.class_mapping import ClassMapping
from tomatodet.evaluation.image_index import ImageIndex
from tomatodet.evaluation.matching import gather_predictions
from tomatodet.structures.bbox import boxes_to_corners, rboxes_to_corners
from tomatodet.structures.class_names import get_class_key
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import to_horizontal_boxes
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.fileio import atomic_path
from tomatodet.utils.logging import logger


def _get_coco_ids(
    samples: Sequence[Sample], mapping: ClassMapping, dataset: Dataset | None
) -> tuple[list[Any], list[Any]]:
    """Return the image id of each sample and the category id of each scored class."""
    image_ids: list[Any] = [sample.path.stem for sample in samples]
    category_ids: list[Any] = list(range(1, len(mapping.classes) + 1))
    if dataset is None:
        return image_ids, category_ids
    image_index = ImageIndex(dataset, samples)
    file_names, class_names = image_index.read_coco_ids()
    id_by_index = {image_index.find_sample(name): image_id for image_id, name in file_names.items()}
    if not all(index in id_by_index for index in range(len(samples))):
        return image_ids, category_ids
    id_by_key = {get_class_key(name): category_id for category_id, name in class_names.items()}
    class_keys = list(map(get_class_key, mapping.classes))
    if all(key in id_by_key for key in class_keys):
        category_ids = [id_by_key[key] for key in class_keys]
    else:
        logger.warning(f"The scored classes are not the COCO file's: category ids number {mapping.classes}.")
    return [id_by_index[index] for index in range(len(samples))], category_ids


def write_coco_results(
    path: Path,
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    mapping: ClassMapping,
    dataset: Dataset | None = None,
) -> None:
    """Write the scored detections as COCO results, which pycocotools and `read_predictions` load.

    Each result has `image_id`, `category_id`, `score` and `bbox` (x, y, width, height), and in addition
    `file_name`, `category_name` and, from an oriented model, `rbox` (cx, cy, width, height, radians).

    Args:
        path: The JSON file to write.
        samples: The images.
        detections: One result for each sample.
        mapping: The scored classes.
        dataset: If one COCO file of it lists all of `samples`, that file's ids are used. Otherwise an image's
            id is its stem, and the scored classes are numbered from 1.
    """
    image_ids, category_ids = _get_coco_ids(samples, mapping, dataset)
    instances = gather_predictions(detections, mapping)
    boxes = to_horizontal_boxes(instances.bboxes)
    columns = {
        "image_id": [image_ids[index] for index in instances.image_indices],
        "category_id": [category_ids[class_id] for class_id in instances.class_ids],
        "score": instances.scores.round(5).tolist(),
        "bbox": np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).round(2).tolist(),
        "file_name": [samples[index].path.as_posix() for index in instances.image_indices],
        "category_name": [mapping.classes[class_id] for class_id in instances.class_ids],
    }
    if instances.bboxes.shape[1] == 5:
        columns["rbox"] = instances.bboxes.round(4).tolist()
    results = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    with atomic_path(path) as temporary_path:
        temporary_path.write_text(json.dumps(results))


def write_dota_results(
    directory: Path, samples: Sequence[Sample], detections: Sequence[Detections], mapping: ClassMapping
) -> None:
    """Write the scored detections as DOTA's `Task1_CLASS.txt` files of `stem score x1 y1 ... x4 y4` lines.

    Args:
        directory: Receives one file for each scored class.
        samples: The images, whose stems must be unique and free of whitespace.
        detections: One result for each sample. Horizontal boxes are written as their four corners.
        mapping: The scored classes.
    """
    stems = [sample.path.stem for sample in samples]
    for stem, count in Counter(stems).items():
        if count > 1 or len(stem.split()) != 1:
            raise TomatodetError(
                f"DOTA results identify an image by a unique stem without whitespace, which {stem!r} is not: "
                "rename the image, or write COCO results"
            )
    file_names = ["Task1_" + re.sub(r"[^\w\-]", "_", name) + ".txt" for name in mapping.classes]
    if len(set(file_names)) < len(file_names):
        raise TomatodetError(
            f"two of the classes {', '.join(mapping.classes)} would share a DOTA result file"
        )
    instances = gather_predictions(detections, mapping)
    to_corners = rboxes_to_corners if instances.bboxes.shape[1] == 5 else boxes_to_corners
    corners = to_corners(instances.bboxes).reshape(-1, 8)
    for class_id, file_name in enumerate(file_names):
        lines = [
            f"{stems[instances.image_indices[index]]} {instances.scores[index]:.5f} "
            + " ".join(f"{value:.2f}" for value in corners[index])
            + "\n"
            for index in np.flatnonzero(instances.class_ids == class_id)
        ]
        with atomic_path(directory / file_name) as temporary_path:
            temporary_path.write_text("".join(lines), "utf-8", "surrogateescape")
