"""One image's annotations as a file states them, before they are matched to an image."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tomatodet.data.formats.geometry import compute_convex_hull, polygon_to_box
from tomatodet.structures.bbox import boxes_to_corners

EMPTY_FORMAT = "text"  # a text file without rows, which may be YOLO or DOTA


@dataclass
class RawAnnotation:
    """The N annotations of one image, in the file's own classes and coordinates."""

    source: Path  # the annotation file
    format: str
    class_names: tuple[str, ...]
    labels: np.ndarray  # (N,) indices into `class_names`
    boxes: np.ndarray  # (N, 4) opposite corners, in either order
    polygons: list[np.ndarray | None] | None = None
    crowd: np.ndarray | None = None  # (N,) bool
    difficult: np.ndarray | None = None  # (N,) 0, 1 or 2
    image_name: str = ""  # as the file states it
    image_size: tuple[float, float] = (0, 0)  # width and height as the file states them
    is_normalized: bool = False  # coordinates are fractions of the width and height
    is_multi_image: bool = False  # the file covers many images; otherwise it is named after its image
    is_optional: bool = False  # a missing image is no issue: a video frame without shapes
    declares_classes: bool = False  # `class_names` is the dataset's class list, used or not
    embeds_image: bool = False  # the file holds the image itself
    split: str | None = None
    skipped: Counter[str] | None = None  # the number of shapes of each kind that are not areas


@dataclass
class AnnotationBuilder:
    """Collects one image's shapes. Its methods raise `ValueError`, to which the reader adds a location."""

    class_ids: dict[str, int] = field(default_factory=dict)
    labels: list[int] = field(default_factory=list)
    boxes: list[Sequence[float]] = field(default_factory=list)
    polygons: list[np.ndarray | None] = field(default_factory=list)
    difficult: list[int] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    _group_indices: dict[tuple[int, Hashable], int] = field(default_factory=dict)

    def add_box(
        self,
        name: str | None,
        box: Sequence[float],
        polygon: np.ndarray | None = None,
        *,
        difficult: int = 0,
        group_id: Hashable = None,
    ) -> None:
        """Add a box of the class `name`. Shapes of one class and `group_id` merge into their convex hull."""
        if not name or name.isspace():
            raise ValueError("a shape has no class name")
        class_id = self.class_ids.setdefault(name, len(self.class_ids))
        if group_id is not None:
            index = self._group_indices.setdefault((class_id, group_id), len(self.labels))
            if index < len(self.labels):
                self._merge_into(index, box, polygon)
                return
        self.labels.append(class_id)
        self.boxes.append(box)
        self.polygons.append(polygon)
        self.difficult.append(difficult)

    def add_polygon(
        self,
        name: str | None,
        points: Sequence | np.ndarray,
        *,
        difficult: int = 0,
        group_id: Hashable = None,
    ) -> None:
        """Add a polygon of (K, 2) or 2K coordinates; the other arguments are those of `add_box`."""
        polygon = np.asarray(points, np.float64).reshape(-1, 2)
        if len(polygon) < 3:
            self.skipped["polygon of under three points"] += 1
        else:
            self.add_box(name, polygon_to_box(polygon), polygon, difficult=difficult, group_id=group_id)

    def _merge_into(self, index: int, box: Sequence[float], polygon: np.ndarray | None) -> None:
        polygons = (self.polygons[index], polygon)
        corners = boxes_to_corners(np.array([self.boxes[index], box], np.float64))
        points = np.concatenate([c if p is None else p for c, p in zip(corners, polygons, strict=True)])
        self.boxes[index] = polygon_to_box(points)
        if any(part is not None for part in polygons):
            self.polygons[index] = compute_convex_hull(points)

    def build(
        self, source: Path, format: str, image_name: str = "", image_size: tuple[float, float] = (0, 0)
    ) -> RawAnnotation:
        """Return the collected shapes; the arguments are fields of `RawAnnotation`."""
        return RawAnnotation(
            source,
            format,
            tuple(self.class_ids),
            np.array(self.labels, np.int64),
            np.array(self.boxes, np.float64).reshape(-1, 4),
            self.polygons if any(polygon is not None for polygon in self.polygons) else None,
            difficult=np.array(self.difficult, np.uint8) if any(self.difficult) else None,
            image_name=image_name,
            image_size=image_size,
            skipped=self.skipped,
        )
