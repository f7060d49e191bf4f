"""COCO JSON: boxes, polygons and run-length masks."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated

import cv2
import msgspec
import numpy as np

from tomatodet.data.formats.geometry import (
    compute_convex_hull,
    decode_run_lengths,
    polygon_to_box,
    rotate_box,
    runs_to_polygon,
)
from tomatodet.data.formats.parsing import parse_difficulty
from tomatodet.data.formats.raw_annotation import RawAnnotation
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError

Id = int | str


class ImageInfo(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class Category(msgspec.Struct):
    id: Id
    name: Annotated[str, msgspec.Meta(pattern=r"\S")] | int
    supercategory: str | int | None = None


class CvatAttributes(msgspec.Struct, gc=False):
    rotation: float | None = None  # degrees by which the horizontal `bbox` is rotated
    occluded: bool | int | str | None = None  # always present, so it identifies a CVAT export


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None
    iscrowd: bool | float | None = False
    difficult: bool | float | str | None = None
    # Decoded one at a time: as Python numbers, a large file's polygons would exhaust the memory.
    segmentation: msgspec.Raw = msgspec.Raw(b"[]")
    attributes: CvatAttributes | list | str | None = None


class RunLengthMask(msgspec.Struct):
    size: tuple[int, int]
    counts: str | list[int]


class Document(msgspec.Struct):
    images: list[ImageInfo]
    categories: list[Category] = []
    annotations: list[Annotation] = []


_SEGMENTATION_DECODER = msgspec.json.Decoder(list[list[float] | float] | RunLengthMask | None, strict=False)


def _decode_polygon(segmentation: msgspec.Raw) -> np.ndarray | None:
    parts = _SEGMENTATION_DECODER.decode(segmentation)
    if not parts:
        return None
    if isinstance(parts, RunLengthMask):
        runs = decode_run_lengths(parts.counts) if isinstance(parts.counts, str) else parts.counts
        points = runs_to_polygon(runs, *parts.size)[:, ::-1]  # COCO's masks are column-major
    elif len(parts) > 1 and isinstance(parts[0], list):
        points = compute_convex_hull(np.concatenate(parts).reshape(-1, 2))
    else:
        points = np.array(parts).reshape(-1, 2)
    return points if len(points) >= 3 else None


def _is_crowd(annotation: Annotation) -> bool:
    """CVAT sets `iscrowd` on every mask, where it only means that the mask is run-length encoded."""
    if not annotation.iscrowd:
        return False
    is_cvat = isinstance(annotation.attributes, CvatAttributes) and annotation.attributes.occluded is not None
    return not (is_cvat and bytes(annotation.segmentation).startswith(b"{"))


def _resolve_ids(path: Path, field: str, references: list[Id], ids: list[Id]) -> np.ndarray:
    """Return the index in `ids` of each reference. Some tools quote an id in one list and not the other."""
    index_by_id = {str(id): index for index, id in enumerate(ids)}
    if len(index_by_id) < len(ids):
        duplicate = next(id for index, id in enumerate(ids) if index_by_id[str(id)] != index)
        raise TomatodetError(f"{path}: the {field} {duplicate!r} is given to two entries")
    resolved = {id: index_by_id.get(str(id), -1) for id in set(references)}
    indices = np.fromiter(map(resolved.__getitem__, references), np.int64, len(references))
    if (indices < 0).any():
        first = indices.argmin()
        raise TomatodetError(
            f"{path}: annotations[{first}] has the {field} {references[first]!r}, which is not listed"
        )
    return indices


def _polygon_to_xywh(polygon: np.ndarray) -> tuple[float, ...]:
    x1, y1, x2, y2 = polygon_to_box(polygon)
    return x1, y1, x2 - x1, y2 - y1


def _read_geometry(path: Path, annotations: list[Annotation]) -> tuple[np.ndarray, list[np.ndarray | None]]:
    """Return the (N, 4) boxes as corners, and each annotation's polygon if it has one."""
    polygons: list[np.ndarray | None] = [None] * len(annotations)
    bboxes = []
    try:
        for index, annotation in enumerate(annotations):
            bbox = annotation.bbox
            if len(annotation.segmentation) > 2:
                polygon = polygons[index] = _decode_polygon(annotation.segmentation)
                if polygon is not None and not (bbox and any(bbox)):
                    bbox = _polygon_to_xywh(polygon)
            if bbox and len(bbox) != 4:
                raise ValueError(f"its bbox has {len(bbox)} numbers, where COCO has x, y, width and height")
            attributes = annotation.attributes
            if bbox and isinstance(attributes, CvatAttributes) and attributes.rotation:
                x, y, width, height = bbox
                polygon = polygons[index] = rotate_box((x, y, x + width, y + height), attributes.rotation)
                bbox = _polygon_to_xywh(polygon)
            bboxes.append(bbox or (0, 0, 0, 0))
    except (ValueError, msgspec.DecodeError) as error:
        raise TomatodetError(f"{path}: annotations[{index}] is damaged: {error}") from error
    boxes = np.fromiter(chain.from_iterable(bboxes), np.float64, 4 * len(bboxes)).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes, polygons


def read_coco(path: Path, document: Document) -> list[RawAnnotation]:
    """Return the annotations of each image in `document`, which was parsed from `path`."""
    annotations, images = document.annotations, document.images
    category_ids = [annotation.category_id for annotation in annotations]
    used_ids = set(map(str, set(category_ids)))
    # Roboflow lists the project's name as an unused parent of the real classes.
    parents = {c.supercategory for c in document.categories if c.supercategory != c.name}
    categories = [c for c in document.categories if str(c.id) in used_ids or c.name not in parents]
    categories.sort(key=lambda category: str(category.id).zfill(20))
    labels = _resolve_ids(path, "category_id", category_ids, [category.id for category in categories])
    image_indices = _resolve_ids(path, "image_id", [a.image_id for a in annotations], [i.id for i in images])
    boxes, polygons = _read_geometry(path, annotations)
    crowd = np.array(list(map(_is_crowd, annotations)), bool)
    difficult = np.array([parse_difficulty(a.difficult) if a.difficult else 0 for a in annotations], np.uint8)
    has_polygons, has_difficult = any(polygon is not None for polygon in polygons), difficult.any()
    class_names = tuple(str(category.name) for category in categories)
    order = np.argsort(image_indices, kind="stable")
    indices_by_image = np.split(order, np.searchsorted(image_indices[order], np.arange(1, len(images))))
    return [
        RawAnnotation(
            path,
            "coco",
            class_names,
            labels[indices],
            boxes[indices],
            [polygons[index] for index in indices.tolist()] if has_polygons else None,
            crowd[indices],
            difficult[indices] if has_difficult else None,
            image_name=image.file_name,
            image_size=(image.width or 0, image.height or 0),
            is_multi_image=True,
            declares_classes=True,
        )
        for image, indices in zip(images, indices_by_image, strict=False)
    ]


def encode_coco(samples: Sequence[Sample], classes: Sequence[str]) -> bytes:
    """Return one COCO file for `samples`. Image, annotation and category ids count from 1."""
    images, annotations = [], list[dict]()
    for image_id, sample in enumerate(samples, 1):
        images.append(
            {"id": image_id, "file_name": sample.path.name, "width": sample.width, "height": sample.height}
        )
        for index, (x1, y1, x2, y2) in enumerate(sample.boxes.tolist()):
            polygon = sample.polygons[index] if sample.polygons else None
            area = (x2 - x1) * (y2 - y1) if polygon is None else cv2.contourArea(polygon.astype(np.float32))
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": int(sample.labels[index]) + 1,
                "bbox": [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)],
                "area": round(area, 3),
                "iscrowd": int(sample.crowd[index]),
                "segmentation": [] if polygon is None else [polygon.astype(float).round(3).ravel().tolist()],
            }
            if sample.difficult is not None:
                annotation["difficult"] = int(sample.difficult[index])
            annotations.append(annotation)
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate(classes, 1)]
    return msgspec.json.encode(
        {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    )
