"""Pascal VOC XML as LabelImg and roLabelImg write it: one file per image.

Coordinates are read and written unchanged, as pixel edges with the origin at 0. The VOC challenge's 1-based
pixel indices are not applied, since labelling tools do not use them.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from lxml import etree

from tomatodet.data.formats.geometry import rbox_to_polygon, rotate_box
from tomatodet.data.formats.parsing import parse_difficulty, parse_number
from tomatodet.data.formats.raw_annotation import AnnotationBuilder, RawAnnotation
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError

_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
_RBOX_TAGS = ("cx", "cy", "w", "h", "angle")


def _parse_children(element: Any, tags: Sequence[str]) -> list[float]:
    texts = {child.tag: child.text for child in element}
    try:
        return [parse_number(texts[tag]) for tag in tags]
    except KeyError as error:
        raise ValueError(f"<{element.tag}> lacks <{error.args[0]}>") from None


def _parse_polygon(element: Any) -> list[float]:
    """Roboflow writes <x1>, <y1>, ...; the LabelMe web tool writes <pt><x>, <y>."""
    return [parse_number(leaf.text) for leaf in element.iter() if leaf.tag.rstrip("0123456789") in ("x", "y")]


def _add_object(builder: AnnotationBuilder, element: Any) -> None:
    children = {child.tag: child for child in element}
    name = children["name"].text if "name" in children else None
    difficult = parse_difficulty(children["difficult"].text) if "difficult" in children else 0
    if "deleted" in children and (children["deleted"].text or "").strip() == "1":
        builder.skipped["deleted object"] += 1
    elif "robndbox" in children:
        cx, cy, width, height, angle = _parse_children(children["robndbox"], _RBOX_TAGS)
        if abs(angle) > 2 * math.pi + 0.01:
            raise ValueError(f"the angle {angle:g} looks like degrees; roLabelImg angles are radians")
        builder.add_polygon(name, rbox_to_polygon(cx, cy, width, height, angle), difficult=difficult)
    elif "polygon" in children:
        builder.add_polygon(name, _parse_polygon(children["polygon"]), difficult=difficult)
    elif "bndbox" in children:
        box, degrees = _parse_children(children["bndbox"], _BOX_TAGS), 0.0
        if "attributes" in children:  # CVAT's
            degrees = parse_number(children["attributes"].findtext("attribute[name='rotation']/value") or "0")
        if degrees:
            builder.add_polygon(name, rotate_box(box, degrees), difficult=difficult)
        else:
            builder.add_box(name, box, difficult=difficult)
    else:
        builder.skipped["object without a box"] += 1


def read_voc(path: Path, root: Any) -> RawAnnotation:
    """Return the annotations under `root`, the root element of the file `path`."""
    builder, element = AnnotationBuilder(), root
    try:
        width, height = (parse_number(root.findtext(f"size/{tag}") or "0") for tag in ("width", "height"))
        for element in root.iterchildren("object"):
            _add_object(builder, element)
    except ValueError as error:
        raise TomatodetError(f"{path}, line {element.sourceline}: {error}") from error
    return builder.build(path, "voc", root.findtext("filename", "").strip(), (width, height))


def _append_element(parent: Any, tag: str, **fields: object) -> Any:
    element = etree.SubElement(parent, tag)
    for name, value in fields.items():
        etree.SubElement(element, name).text = str(value)
    return element


def is_rectangle(polygon: np.ndarray | None) -> bool:
    """Return whether a (K, 2) polygon is an oriented box, within half a pixel."""
    if polygon is None or len(polygon) != 4:
        return False
    corners = cv2.boxPoints(cv2.minAreaRect(polygon.astype(np.float32)))
    return bool(np.linalg.norm(corners[:, None] - polygon, axis=2).min(1).max() < 0.5)


def _round_box(box: Sequence[float]) -> tuple[int, int, int, int]:
    """Round to integers, which LabelImg and many scripts require, without collapsing a thin box."""
    x1, y1, x2, y2 = map(round, box)
    if x1 == x2:
        x1, x2 = math.floor(box[0]), math.ceil(box[2])
    if y1 == y2:
        y1, y2 = math.floor(box[1]), math.ceil(box[3])
    return x1, y1, x2, y2


def encode_voc(sample: Sample, classes: Sequence[str], scores: np.ndarray | None = None) -> bytes:
    """Return the sample's VOC file. With (N,) `scores`, it is marked as model-labelled.

    An oriented box gets roLabelImg's <robndbox> beside the <bndbox> that other tools read.
    """
    root = etree.Element("annotation")
    etree.SubElement(root, "filename").text = sample.path.name
    source = _append_element(root, "source", database="Unknown")
    if scores is not None:
        etree.SubElement(source, "annotation").text = "model-labelled"
    _append_element(root, "size", width=sample.width, height=sample.height, depth=3)
    for index, (box, rbox) in enumerate(
        zip(sample.boxes.tolist(), sample.get_rboxes().tolist(), strict=True)
    ):
        is_oriented = is_rectangle(sample.polygons[index] if sample.polygons else None)
        element = _append_element(
            root,
            "object",
            type="robndbox" if is_oriented else "bndbox",
            name=classes[sample.labels[index]],
            pose="Unspecified",
            truncated=0,
            difficult=0 if sample.difficult is None else int(sample.difficult[index]),
        )
        _append_element(element, "bndbox", **dict(zip(_BOX_TAGS, _round_box(box), strict=True)))
        if is_oriented:
            values = (round(value, 6) for value in (*rbox[:4], rbox[4] % math.pi))
            _append_element(element, "robndbox", **dict(zip(_RBOX_TAGS, values, strict=True)))
    return etree.tostring(root, encoding="utf-8", pretty_print=True)
