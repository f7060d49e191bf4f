"""CVAT 1.1 XML, for images or for video: one file for many images."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tomatodet.data.formats.geometry import ellipse_to_polygon, rotate_box, runs_to_polygon
from tomatodet.data.formats.parsing import parse_number
from tomatodet.data.formats.raw_annotation import AnnotationBuilder, RawAnnotation
from tomatodet.utils.errors import TomatodetError

MAX_FRAMES = 1_000_000
FRAME_NAME = "frame_{:06d}"  # as CVAT names the frames that it exports
_AREA_TYPES = ("", "any", "rectangle", "polygon", "ellipse", "mask")


def _add_shape(builder: AnnotationBuilder, element: Any, name: str | None, group_id: str | None) -> None:
    def parse_numbers(*attributes: str) -> list[float]:
        return [parse_number(element.get(attribute)) for attribute in attributes]

    degrees = parse_number(element.get("rotation", "0"))
    # CVAT's own COCO export joins the grouped parts of an instance; 0 stands for no group.
    group_id = None if group_id == "0" else group_id
    if element.tag == "box" and not degrees:
        builder.add_box(name, parse_numbers("xtl", "ytl", "xbr", "ybr"))
    elif element.tag == "box":
        builder.add_polygon(name, rotate_box(parse_numbers("xtl", "ytl", "xbr", "ybr"), degrees))
    elif element.tag == "polygon":
        points = element.get("points", "").replace(";", " ").replace(",", " ").split()
        builder.add_polygon(name, points, group_id=group_id)
    elif element.tag == "ellipse":
        cx, cy, rx, ry = parse_numbers("cx", "cy", "rx", "ry")
        builder.add_polygon(name, ellipse_to_polygon(cx, cy, rx, ry, math.radians(degrees)))
    elif element.tag == "mask":
        left, top, width, height = map(int, parse_numbers("left", "top", "width", "height"))
        runs = [int(run) for run in element.get("rle", "").split(",")]
        builder.add_polygon(
            name, np.add(runs_to_polygon(runs, width, height), (left, top)), group_id=group_id
        )
    else:
        builder.skipped[str(element.tag)] += 1


def _read_images(path: Path, root: Any, class_ids: dict[str, int]) -> Iterator[RawAnnotation]:
    for image in root.iterfind("image"):
        builder, element = AnnotationBuilder(dict(class_ids)), image
        try:
            size = (parse_number(image.get("width", "0")), parse_number(image.get("height", "0")))
            for element in image:
                _add_shape(builder, element, element.get("label"), element.get("group_id"))
        except (ValueError, OverflowError) as error:
            raise TomatodetError(f"{path}, line {element.sourceline}: {error}") from error
        annotation = builder.build(path, "cvat", image.get("name", ""), size)
        annotation.split = image.get("subset")
        yield annotation


def _get_frame_range(task: Any) -> range:
    """Return the frames of a task or job, which include those without shapes."""
    start, stop = int(task.findtext("start_frame") or 0), int(task.findtext("stop_frame") or -1)
    step = re.search(r"step\s*=\s*([1-9]\d*)", task.findtext("frame_filter") or "")
    frames = range(start, stop + 1, int(step[1]) if step else 1)
    if len(frames) > MAX_FRAMES:
        raise ValueError(f"the task has over {MAX_FRAMES:,} frames")
    return frames


def _read_tracks(path: Path, root: Any, class_ids: dict[str, int]) -> Iterator[RawAnnotation]:
    """Yield the annotations of each frame. CVAT writes the interpolated shapes as well as the keyframes."""
    builders: dict[tuple[str, int], AnnotationBuilder] = {}
    element = root
    try:
        for element in root.xpath("meta/task | meta/job"):
            builders = {
                ("", frame): AnnotationBuilder(dict(class_ids)) for frame in _get_frame_range(element)
            }
        # A project has a directory of frames for each subset; a task or job has one directory.
        is_project = root.find("meta/project") is not None
        for track in root.iterfind("track"):
            subset = track.get("subset", "") if is_project else ""
            for element in track:
                if element.get("frame") is not None and element.get("outside") != "1":
                    key = (subset, int(element.get("frame")))
                    builder = builders.setdefault(key, AnnotationBuilder(dict(class_ids)))
                    _add_shape(builder, element, track.get("label"), track.get("group_id"))
        sizes = {
            (parse_number(size.findtext("width") or "0"), parse_number(size.findtext("height") or "0"))
            for size in root.iterfind("meta//original_size")
        }
    except (ValueError, OverflowError) as error:
        raise TomatodetError(f"{path}, line {element.sourceline}: {error}") from error
    size = sizes.pop() if len(sizes) == 1 else (0, 0)
    task_subset = root.findtext("meta/*/subset")
    for (subset, frame), builder in builders.items():
        annotation = builder.build(path, "cvat", f"{subset}/{FRAME_NAME.format(frame)}".lstrip("/"), size)
        annotation.split, annotation.is_optional = subset or task_subset, not builder.labels
        yield annotation


def read_cvat(path: Path, root: Any) -> list[RawAnnotation]:
    """Return the annotations of each image or video frame; `root` is the root element of the file `path`."""
    labels = root.iterfind("meta//labels/label")
    names = (label.findtext("name") for label in labels if label.findtext("type", "") in _AREA_TYPES)
    class_ids = {name: class_id for class_id, name in enumerate(dict.fromkeys(filter(None, names)))}
    read = _read_images if root.find("track") is None else _read_tracks
    annotations = list(read(path, root, class_ids))
    for annotation in annotations:
        annotation.is_multi_image = annotation.declares_classes = True
    return annotations
