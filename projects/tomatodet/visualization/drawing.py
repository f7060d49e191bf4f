"""Drawing detections on an image: boxes, labels that cover nothing important, and a color legend."""

import colorsys
import zlib
from collections.abc import Sequence
from functools import cache, lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw

from tomatodet.structures.bbox import points_to_boxes
from tomatodet.structures.class_names import CLUSTER, normalize_class_name
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import compute_aligned_intersection, compute_areas
from tomatodet.visualization.fonts import get_font, get_font_path

Color = tuple[int, int, int]  # BGR

WHITE: Color = (255, 255, 255)
# With more captions than this, none is drawn, and the legend identifies the classes.
MAX_LABEL_COUNT = 80
# The largest fraction of any box that a label may cover.
MAX_COVERED_FRACTION = 0.1

_CLASS_COLORS: dict[str, Color] = {
    "cluster": (255, 200, 60),
    "green": (90, 240, 120),
    "turning": (60, 230, 255),
    "ripe": (30, 150, 255),
    "half_ripened": (40, 190, 255),
    "fully_ripe": (110, 60, 255),
    "tomato": (255, 120, 230),
}
_MAX_LABEL_LENGTH = 80
_MIN_FONT_SIZE = 10
# A label may be this many times as wide as its box; a wider one no longer points at it.
_MAX_LABEL_WIDTH_RATIO = 2.5
_LEGEND_OPACITY = 0.8
# A box's line is at most this fraction of its short side, so that it does not cover a small fruit.
_MAX_LINE_FRACTION = 0.06


@cache
def get_class_color(name: str) -> Color:
    """Return the BGR color of a class, which is the same in every image."""
    key = normalize_class_name(name)
    red, green, blue = colorsys.hsv_to_rgb(zlib.crc32(key.encode(errors="replace")) / 2**32, 0.6, 1)
    return _CLASS_COLORS.get(key, (round(255 * blue), round(255 * green), round(255 * red)))


def get_line_thickness(image: np.ndarray) -> int:
    """Return the thickness in pixels of the lines of large boxes on `image`."""
    return max(1, round(max(image.shape[:2]) / 400))


def get_display_names(classes: Sequence[str]) -> list[str]:
    """Return drawable class names: where no font has a name's characters, its English name or its index."""
    names = []
    for index, name in enumerate(classes):
        if name.isascii() or get_font_path(name):
            names.append(name)
        elif (english_name := normalize_class_name(name)).isascii():
            names.append(english_name)
        else:
            names.append(f"class {index}")
    return names


def draw_detections(
    image: np.ndarray,
    detections: Detections,
    captions: Sequence[str | Sequence[str]] | None = None,
    colors: Sequence[Color] | None = None,
    header: str | None = None,
    legend: bool = True,
) -> np.ndarray:
    """Return a copy of a BGR image with the detections drawn on it.

    A label scales with its box. It is dropped where it would cover another label or a small box.

    Args:
        image: The detections' image, at any scale.
        detections: N detections. The labels of clusters are placed first, then the others by score.
        captions: For each detection a text, or alternatives from which the first that fits is drawn; an empty
            text draws no label. By default the class name and the score, or else the score.
        colors: N BGR colors; by default those of the classes.
        header: A line of text for the top left corner.
        legend: Whether to show the color of each class that occurs.
    """
    canvas, class_names = image.copy(), get_display_names(detections.classes)
    class_colors = [get_class_color(name) for name in detections.classes]
    labels = detections.labels.tolist()
    if colors is None:
        colors = [class_colors[label] for label in labels]
    if captions is None:
        scores = [f"{score:.2f}" for score in detections.scores.tolist()]
        captions = [
            (f"{class_names[label]} {score}", score) for label, score in zip(labels, scores, strict=True)
        ]

    entries = [(header, WHITE)] if header else []
    if legend:
        entries += [(class_names[label], class_colors[label]) for label in sorted(set(labels))]
    occupied = _draw_legend(canvas, entries)

    corners = (
        detections.get_corners() * (image.shape[1] / detections.width) if labels else np.empty((0, 4, 2))
    )
    polygons = corners.round().astype(np.int32)
    boxes = points_to_boxes(polygons)
    short_sides = (boxes[:, 2:] - boxes[:, :2]).min(1)
    thicknesses = (_MAX_LINE_FRACTION * short_sides).astype(int).clip(1, get_line_thickness(image)).tolist()
    line_type = cv2.LINE_AA if detections.oriented else cv2.LINE_8
    for index in reversed(range(len(labels))):  # the highest score ends up on top
        cv2.polylines(canvas, [polygons[index]], True, colors[index], thicknesses[index], line_type)

    if sum(map(bool, captions)) <= MAX_LABEL_COUNT:
        placer = _LabelPlacer(canvas, boxes, occupied)
        for index in np.argsort(~detections.has_role(CLUSTER), kind="stable").tolist():
            alternatives = [captions[index]] if isinstance(captions[index], str) else captions[index]
            any(placer.try_draw(text, index, colors[index]) for text in alternatives if text)  # type: ignore[arg-type]
    return canvas


def draw_label(
    image: np.ndarray, text: str, corner: np.ndarray | tuple[int, int], color: Color, size: int | None = None
) -> None:
    """Draw `text` on a `color` background in place, above the (x, y) `corner` and inside the image.

    `size` is the font size in pixels; by default it scales with the image.
    """
    height, width = image.shape[:2]
    label = _render_label(text, color, size or _get_font_size(image))[:height, :width]
    left = min(max(int(corner[0]), 0), width - label.shape[1])
    top = min(max(int(corner[1]) - label.shape[0], 0), height - label.shape[0])
    image[top : top + label.shape[0], left : left + label.shape[1]] = label


class _LabelPlacer:
    """Draws labels beside (N, 4) `boxes`, clear of the `occupied` rectangles and of one another."""

    def __init__(self, canvas: np.ndarray, boxes: np.ndarray, occupied: list[list[int]]) -> None:
        self._canvas, self._boxes = canvas, boxes
        self._max_font_size = _get_font_size(canvas)
        self._min_font_size = max(_MIN_FONT_SIZE, self._max_font_size // 2)
        # The rectangles that a label may overlap, and by how many pixels each.
        self._obstacles = np.vstack([boxes, np.reshape(occupied, (-1, 4))])
        self._allowances = np.append(MAX_COVERED_FRACTION * compute_areas(boxes), np.zeros(len(occupied)))

    def try_draw(self, text: str, index: int, color: Color) -> bool:
        """Draw `text` above, below or inside box `index`, and return whether it fitted."""
        x1, y1, x2, y2 = self._boxes[index].tolist()
        font_size = min(max((x2 - x1) // 5, self._min_font_size), self._max_font_size)
        width, height = _measure_label(text, font_size)
        canvas_height, canvas_width = self._canvas.shape[:2]
        if width > min(_MAX_LABEL_WIDTH_RATIO * (x2 - x1), canvas_width):
            return False
        candidates = np.array(
            [
                (left, top, left + width, top + height)
                for top in (y1 - height, y2, max(y1, 0))
                for left in (min(max(x, 0), canvas_width - width) for x in (x1, x2 - width))
            ]
        )
        overlaps = compute_aligned_intersection(candidates[:, None], self._obstacles[None])
        fits = (
            (overlaps <= self._allowances).all(1)
            & (candidates[:, 1] >= 0)
            & (candidates[:, 3] <= canvas_height)
        )
        if not fits.any():
            return False
        chosen = fits.argmax()
        left, top, right, bottom = candidates[chosen]
        self._canvas[top:bottom, left:right] = _render_label(text, color, font_size)
        self._obstacles = np.vstack([self._obstacles, candidates[chosen]])
        self._allowances = np.append(self._allowances - overlaps[chosen], 0)
        return True


def _draw_legend(canvas: np.ndarray, entries: Sequence[tuple[str, Color]]) -> list[list[int]]:
    """Draw translucent labels along the top edge in place, and return their rectangles."""
    rectangles, left, top = [], 0, 0
    for text, color in entries:
        label = _render_label(text, color, _get_font_size(canvas))
        if left and left + label.shape[1] > canvas.shape[1]:
            left, top = 0, top + label.shape[0]
        region = canvas[top : top + label.shape[0], left : left + label.shape[1]]
        if region.size:
            label = label[: region.shape[0], : region.shape[1]]
            region[:] = cv2.addWeighted(label, _LEGEND_OPACITY, region, 1 - _LEGEND_OPACITY, 0)
        rectangles.append([left, top, left + label.shape[1], top + label.shape[0]])
        left += label.shape[1]
    return rectangles


def _get_font_size(image: np.ndarray) -> int:
    return max(_MIN_FONT_SIZE, max(image.shape[:2]) // 54)


def _clean_label_text(text: str) -> str:
    return " ".join(text[:_MAX_LABEL_LENGTH].split())


@lru_cache(maxsize=4096)
def _measure_label(text: str, font_size: int) -> tuple[int, int]:
    """Return the label's (width, height) in pixels."""
    text = _clean_label_text(text)
    return round(get_font(text, font_size).getlength(text)) + font_size // 2, round(font_size * 1.3)


@lru_cache(maxsize=1024)
def _render_label(text: str, color: Color, font_size: int) -> np.ndarray:
    label = Image.new("RGB", _measure_label(text, font_size), color)
    text = _clean_label_text(text)
    ImageDraw.Draw(label).text(
        (font_size // 4, font_size), text, (0, 0, 0), get_font(text, font_size), anchor="ls"
    )
    return np.asarray(label)
