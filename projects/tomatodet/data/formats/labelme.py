"""LabelMe and X-AnyLabeling JSON: one file per image."""

import base64
import io
import math
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from tomatodet.data.formats.geometry import ellipse_to_polygon, pixels_to_polygon
from tomatodet.data.formats.parsing import parse_difficulty
from tomatodet.data.formats.raw_annotation import AnnotationBuilder, RawAnnotation
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError


class Shape(msgspec.Struct, gc=False):
    label: str | int | None
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: float | str | None = None
    difficult: bool | float | str | None = None  # X-AnyLabeling's
    mask: str | None = None  # a base64 PNG


class Document(msgspec.Struct, rename="camel"):
    shapes: list[Shape]
    image_path: str | None = None
    image_data: msgspec.Raw = msgspec.Raw()
    image_width: float | None = None
    image_height: float | None = None


def _mask_to_polygon(encoded_mask: str) -> np.ndarray:
    with Image.open(io.BytesIO(base64.b64decode(encoded_mask)), formats=["PNG"]) as mask:
        return pixels_to_polygon(np.argwhere(np.asarray(mask.convert("L")))[:, ::-1])


def _add_shape(builder: AnnotationBuilder, shape: Shape) -> None:
    name, points = None if shape.label is None else str(shape.label), shape.points
    difficult = parse_difficulty(shape.difficult)
    # Shapes with one label and group_id are one instance, as in LabelMe's own exports.
    group_id = None if shape.group_id == "" else shape.group_id
    shape_type = (shape.shape_type or "polygon").strip().lower()
    match shape_type, len(points):
        case "rectangle", 2:
            builder.add_box(name, (*points[0], *points[1]), difficult=difficult, group_id=group_id)
            return
        case "circle", 2:
            radius = math.dist(*points)
            polygon = ellipse_to_polygon(*points[0], radius, radius)
        case "mask", 2 if shape.mask:
            polygon = _mask_to_polygon(shape.mask) + np.floor(np.min(points, 0))
        case ("polygon", _) | ("rectangle" | "rotation" | "oriented_rectangle" | "quadrilateral", 4):
            polygon = np.array(points)
        case ("point" | "points" | "line" | "linestrip" | "cuboid", _) | (_, 0 | 1):
            builder.skipped[shape_type] += 1
            return
        case _:
            raise ValueError(f"a {shape_type!r} of {len(points)} points is not a known shape")
    builder.add_polygon(name, polygon, difficult=difficult, group_id=group_id)


def read_labelme(path: Path, document: Document) -> RawAnnotation:
    """Return the annotations in `document`, which was parsed from `path`."""
    builder = AnnotationBuilder()
    for index, shape in enumerate(document.shapes):
        try:
            _add_shape(builder, shape)
        except (ValueError, OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise TomatodetError(f"{path}: shapes[{index}] is damaged: {error}") from error
    size = (document.image_width or 0, document.image_height or 0)
    annotation = builder.build(path, "labelme", document.image_path or "", size)
    annotation.embeds_image = len(document.image_data) > len("null")
    return annotation


def encode_labelme(sample: Sample, classes: Sequence[str], scores: np.ndarray | None = None) -> bytes:
    """Return the sample's LabelMe file. With (N,) `scores`, it is marked as model-labelled."""
    shapes = []
    for index, box in enumerate(sample.boxes):
        polygon = sample.polygons[index] if sample.polygons else None
        shape = {
            "label": classes[sample.labels[index]],
            "points": (box.reshape(2, 2) if polygon is None else polygon).astype(float).round(3).tolist(),
            "group_id": None,
            "description": "" if scores is None else f"model-labelled, score {scores[index]:.2f}",
            "shape_type": "rectangle" if polygon is None else "polygon",
            "flags": {},
        }
        if sample.difficult is not None:
            level = int(sample.difficult[index])
            shape["difficult"] = level if level > 1 else bool(level)
        shapes.append(shape)
    document = {
        "version": "5.5.0",
        "flags": {} if scores is None else {"model-labelled": True},
        "shapes": shapes,
        "imagePath": sample.path.name,
        "imageData": None,
        "imageHeight": sample.height,
        "imageWidth": sample.width,
    }
    return msgspec.json.format(msgspec.json.encode(document))
