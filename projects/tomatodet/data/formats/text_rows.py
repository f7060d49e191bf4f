"""One text file per image and one row per shape: YOLO boxes, polygons, oriented boxes and poses, and DOTA."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tomatodet.data.formats.parsing import parse_difficulty, read_annotation_text
from tomatodet.data.formats.raw_annotation import EMPTY_FORMAT, RawAnnotation
from tomatodet.structures.bbox import points_to_boxes, rboxes_to_corners
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError

# Normalized coordinates exceed 1 where a shape leaves the image, but not by this much.
MAX_NORMALIZED = 2.0
_CXCYWH_TO_XYXY = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
# Comments and DOTA's header lines. A spreadsheet's #DIV/0! or #N/A is not a comment.
_HEADER = re.compile(r"#(?![\w/]+[!?]|N/A)|(imagesource|gsd|acquisition dates?)\s*:|sep=.$", re.IGNORECASE)


class TextSchema(NamedTuple):
    """What the dataset's metadata says about the rows of its text files."""

    classes: tuple[str, ...] = ()  # the name of each class index; if empty, the indices are the names
    keypoint_columns: int = 0


class _RowError(ValueError):
    def __init__(self, line_number: int, message: str) -> None:
        super().__init__(f"line {line_number}: {message}")


@dataclass
class _Table:
    """The rows of a file that have the same layout, so that they are validated and converted together."""

    line_numbers: list[int] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)  # row by row
    names: list[str] = field(default_factory=list)  # empty if the class is one of the numbers


class _Shapes(NamedTuple):
    line_numbers: list[int]
    classes: list[str] | list[float]  # names or indices
    coordinates: np.ndarray  # (rows, columns)
    difficult: list[int] | None = None


def _split_delimited(line: str) -> list[str]:
    """Split at spaces, tabs or semicolons, in which case a comma is a decimal mark, or else at commas."""
    fields = re.findall(r"[^\s;]+", re.sub(r',\s|,+$|,?",?', " ", line))
    if len(fields) < 5:
        return re.findall(r"[^\s;,]+", line.replace('"', " "))
    return [re.sub(r"^([-+]?\d*),(?=\d)", r"\1.", text) for text in fields]


def _try_parse_float(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _split_named_row(line_number: int, fields: list[str]) -> tuple[str, list[float]]:
    """Return the class name and the numbers. The name may have spaces, and is first or after 8 numbers."""
    values = list(map(_try_parse_float, fields))
    numbers = [value for value in values if value is not None]
    if len(fields) > 8 and None not in values[:8]:
        has_flag = len(fields) > 9 and values[-1] is not None
        if values[8] is None or len(fields) > 9 + has_flag:
            return " ".join(fields[8 : len(fields) - has_flag]), numbers[:8] + numbers[-1:] * has_flag
    word_count = len(values) - len(numbers)
    if None in values[word_count:]:
        words = [text[:40] for text, value in zip(fields, values, strict=True) if value is None]
        raise _RowError(
            line_number, f"expected a class and numbers, found {' and '.join(map(repr, words[:3]))}"
        )
    return " ".join(fields[:word_count]), numbers


def _parse_tables(text: str) -> tuple[list[_Table], int]:
    """Return the file's rows grouped by layout, and the number of title lines above them."""
    split_line = _split_delimited if "," in text or ";" in text or '"' in text else str.split
    tables: dict[int, _Table] = {}  # by the count of numbers, negated for rows with a class name
    title_lines = []
    for line_number, line in enumerate(text.splitlines(), 1):
        fields, name = split_line(line), ""
        try:
            numbers = list(map(float, fields))
        except ValueError:
            if _HEADER.match(line.strip(' \t"')):
                continue
            if not tables and sum(_try_parse_float(text) is not None for text in fields) < 2:
                title_lines.append(line_number)
                continue
            name, numbers = _split_named_row(line_number, fields)
        if fields:
            key = -len(numbers) if name else len(numbers)
            table = tables.get(key) or tables.setdefault(key, _Table())
            table.line_numbers.append(line_number)
            table.numbers += numbers
            if name:
                table.names.append(name)
    if title_lines and not tables:
        raise _RowError(title_lines[0], "expected a class and coordinates")
    return list(tables.values()), len(title_lines)


def _is_index(value: float) -> bool:
    return value >= 0 and value.is_integer()


def _compute_skew(corners: np.ndarray) -> float:
    """Return how far (N, 8) quadrilaterals are from parallelograms, in total."""
    return np.abs(corners[:, 0:2] - corners[:, 2:4] + corners[:, 4:6] - corners[:, 6:8]).sum()


def _is_class_last(rows: np.ndarray, line_number: int) -> bool:
    """Return whether the class index follows the eight coordinates of (N, 9) `rows`."""
    if not all(map(_is_index, rows[:, 8].tolist())):
        return False
    if not all(map(_is_index, rows[:, 0].tolist())):
        return True
    if np.abs(rows[:, 1:]).max() <= MAX_NORMALIZED:
        return False
    skew_if_first, skew_if_last = _compute_skew(rows[:, 1:]), _compute_skew(rows[:, :8])
    if min(skew_if_first, skew_if_last) * 2 >= max(skew_if_first, skew_if_last):
        raise _RowError(
            line_number, "the class index could be the first column or the ninth: write the class as a name"
        )
    return bool(skew_if_last < skew_if_first)


def _has_visibility_columns(rows: np.ndarray) -> bool:
    """Return whether (N, K) numeric rows are a normalized box with keypoints of x, y and visibility."""
    if rows.shape[1] < 8 or (rows.shape[1] - 5) % 3:
        return False
    visibility = rows[:, 7::3]
    return bool(np.isin(visibility, (0, 1, 2)).all() and (visibility == 2).any() and rows[:, 1:5].max() <= 1)


def _split_columns(tables: list[_Table], keypoint_columns: int) -> list[_Shapes]:
    """Separate each table's class, coordinates and `difficult` flags, and drop keypoints and scores."""
    arrays: list[np.ndarray] = [
        np.fromiter(table.numbers, np.float64).reshape(len(table.line_numbers), -1) for table in tables
    ]
    numeric = [rows for table, rows in zip(tables, arrays, strict=True) if not table.names]
    if len(numeric) == 1 and not keypoint_columns and _has_visibility_columns(numeric[0]):
        keypoint_columns = numeric[0].shape[1] - 5
    has_corners = not keypoint_columns and bool(numeric) and all(rows.shape[1] in (9, 10) for rows in numeric)
    is_class_last = has_corners and _is_class_last(
        np.concatenate([rows[:, :9] for rows in numeric]), tables[0].line_numbers[0]
    )
    all_shapes = []
    for table, rows in zip(tables, arrays, strict=True):
        if table.names:
            classes, coordinates = table.names, rows
        elif is_class_last:
            classes, coordinates = rows[:, 8].tolist(), np.delete(rows, 8, axis=1)
        else:
            classes, coordinates = rows[:, 0].tolist(), rows[:, 1:]
        difficult = None
        if keypoint_columns:
            if coordinates.shape[1] not in (4, 4 + keypoint_columns):
                message = f"kpt_shape gives {5 + keypoint_columns} columns, found {coordinates.shape[1] + 1}"
                raise _RowError(table.line_numbers[0], message)
            coordinates = coordinates[:, :4]
        elif coordinates.shape[1] == 9 and (table.names or has_corners):
            coordinates, difficult = (
                coordinates[:, :8],
                list(map(parse_difficulty, coordinates[:, 8].tolist())),
            )
        all_shapes.append(_Shapes(table.line_numbers, classes, coordinates, difficult))
    return all_shapes


def _get_class_name(value: str | float, classes: Sequence[str], is_normalized: bool) -> str:
    if isinstance(value, str):
        return value
    if not _is_index(value):
        raise ValueError(f"the class {value:g} is not a whole number from 0 up")
    index = int(value)
    if not classes or (not is_normalized and str(index) in classes):  # a DOTA class name may be a number
        return str(index)
    if index >= len(classes):
        raise ValueError(f"class {index} is not in the class list, which goes from 0 to {len(classes) - 1}")
    return classes[index]


def _compute_labels(
    shapes: _Shapes, classes: Sequence[str], is_normalized: bool, class_ids: dict[str, int]
) -> list[int]:
    """Return each row's index in `class_ids`, to which new names are added."""
    lookup = {}
    values: list = shapes.classes
    for value in dict.fromkeys(values):
        try:
            name = _get_class_name(value, classes, is_normalized)
        except ValueError as error:
            raise _RowError(shapes.line_numbers[values.index(value)], str(error)) from None
        lookup[value] = class_ids.setdefault(name, len(class_ids))
    return list(map(lookup.__getitem__, values))


def _validate_coordinates(shapes: _Shapes, in_unit_range: np.ndarray, is_normalized: bool) -> None:
    count, first_line = shapes.coordinates.shape[1], shapes.line_numbers[0]
    if count == 5:
        raise _RowError(
            first_line, "the sixth column could be a score or an angle: remove it, or write four corners"
        )
    if count < 4 or count % 2:
        raise _RowError(
            first_line, f"expected a class with a box, four corners or a polygon, found {count} coordinates"
        )
    if is_normalized and not in_unit_range.all():
        row = in_unit_range.argmin()
        values = shapes.coordinates[row, :8].tolist()
        raise _RowError(shapes.line_numbers[row], f"expected normalized coordinates, 0 to 1, found {values}")
    if count == 4 and not is_normalized:
        raise _RowError(
            first_line,
            "four numbers in pixels could be corners or a center and size: YOLO boxes go from 0 to 1",
        )


def _build_annotation(path: Path, all_shapes: list[_Shapes], classes: tuple[str, ...]) -> RawAnnotation:
    in_unit_range = [(np.abs(shapes.coordinates) <= MAX_NORMALIZED).all(1) for shapes in all_shapes]
    is_normalized = 2 * sum(map(np.count_nonzero, in_unit_range)) >= sum(map(len, in_unit_range))
    declares_classes = bool(classes) and any(not isinstance(s.classes[0], str) for s in all_shapes)
    class_ids = {name: i for i, name in enumerate(dict.fromkeys(classes))} if declares_classes else {}
    line_numbers, labels, difficult, boxes = list[int](), list[int](), list[int](), []
    polygons: list[np.ndarray | None] = []
    for shapes, mask in zip(all_shapes, in_unit_range, strict=True):
        _validate_coordinates(shapes, mask, is_normalized)
        line_numbers += shapes.line_numbers
        labels += _compute_labels(shapes, classes, is_normalized, class_ids)
        difficult += shapes.difficult or [0] * len(mask)
        if shapes.coordinates.shape[1] == 4:
            boxes.append(shapes.coordinates @ _CXCYWH_TO_XYXY)
            polygons += [None] * len(mask)
        else:
            points = shapes.coordinates.reshape(len(mask), -1, 2)
            boxes.append(points_to_boxes(points))
            polygons += list(points)
    widths = {shapes.coordinates.shape[1] for shapes in all_shapes}
    format = "yolo-obb" if widths == {8} else "yolo"
    order = np.argsort(line_numbers)
    return RawAnnotation(
        path,
        format if is_normalized else "dota",
        tuple(class_ids),
        np.array(labels, np.int64)[order],
        np.concatenate(boxes)[order],
        None if widths == {4} else [polygons[index] for index in order.tolist()],
        # After normalized corners, the last column is a score.
        difficult=np.array(difficult, np.uint8)[order] if not is_normalized and any(difficult) else None,
        is_normalized=is_normalized,
        declares_classes=declares_classes,
    )


def _read_uniform_yolo(path: Path, text: str, schema: TextSchema) -> RawAnnotation | None:
    """Read the usual YOLO file, all boxes or all oriented boxes, in half the time; None for any other."""
    if schema.keypoint_columns or not text or text.isspace():
        return None
    try:
        rows = np.loadtxt(text.splitlines(), ndmin=2, comments=None)
    except ValueError:
        return None
    classes, coordinates = schema.classes, rows[:, 1:]
    if rows.shape[1] not in (5, 9) or not np.abs(coordinates).max() <= MAX_NORMALIZED:
        return None
    if not set(rows[:, 0].tolist()).issubset(range(len(classes))):
        return None
    polygons: list[np.ndarray | None] | None
    if rows.shape[1] == 5:
        format, boxes, polygons = "yolo", coordinates @ _CXCYWH_TO_XYXY, None
    else:
        corners = coordinates.reshape(-1, 4, 2)
        format, boxes, polygons = "yolo-obb", points_to_boxes(corners), list(corners)
    labels = rows[:, 0].astype(np.int64)
    return RawAnnotation(
        path, format, classes, labels, boxes, polygons, is_normalized=True, declares_classes=True
    )


def create_empty_annotation(source: Path) -> RawAnnotation:
    """Return the annotation of an image without objects."""
    return RawAnnotation(source, EMPTY_FORMAT, (), np.zeros(0, np.int64), np.zeros((0, 4)))


def read_text_rows(path: Path, schema: TextSchema) -> RawAnnotation:
    """Return the annotations in the YOLO or DOTA file `path`."""
    text = read_annotation_text(path)
    if annotation := _read_uniform_yolo(path, text, schema):
        return annotation
    try:
        tables, title_count = _parse_tables(text)
        if not tables:
            return create_empty_annotation(path)
        annotation = _build_annotation(path, _split_columns(tables, schema.keypoint_columns), schema.classes)
    except _RowError as error:
        raise TomatodetError(f"{path}, {error}") from error
    if title_count:
        annotation.skipped = Counter({"title line": title_count})
    return annotation


def _encode_normalized(sample: Sample, shapes: Iterable[np.ndarray]) -> bytes:
    rows = ((points / (sample.width, sample.height)).ravel().tolist() for points in shapes)
    lines = (
        f"{label} {' '.join(f'{value:.6f}' for value in row)}\n"
        for label, row in zip(sample.labels.tolist(), rows, strict=True)
    )
    return "".join(lines).encode()


def _get_corners(sample: Sample) -> np.ndarray:
    """Return (N, 4, 2): four-point polygons unchanged, and the minimum-area rectangle of any other."""
    corners = rboxes_to_corners(sample.get_rboxes())
    for index, polygon in enumerate(sample.get_polygons()):
        if len(polygon) == 4:
            corners[index] = polygon
    return corners


def encode_yolo(sample: Sample, classes: Sequence[str]) -> bytes:
    """Return the sample's YOLO file of horizontal boxes."""
    top_left, bottom_right = sample.boxes[:, :2], sample.boxes[:, 2:]
    return _encode_normalized(sample, np.stack([(top_left + bottom_right) / 2, bottom_right - top_left], 1))


def encode_yolo_obb(sample: Sample, classes: Sequence[str]) -> bytes:
    """Return the sample's YOLO file of oriented boxes."""
    return _encode_normalized(sample, _get_corners(sample))


def encode_yolo_seg(sample: Sample, classes: Sequence[str]) -> bytes:
    """Return the sample's YOLO file of polygons."""
    return _encode_normalized(sample, sample.get_polygons())


def to_dota_name(name: str) -> str:
    """Return the class name as a single column."""
    return re.sub(r'[\s,;"]+', "_", name)


def encode_dota(sample: Sample, classes: Sequence[str]) -> bytes:
    """Return the sample's DOTA file: eight coordinates, the class name and the `difficult` flag per row."""
    lines = []
    for index, corners in enumerate(_get_corners(sample).reshape(-1, 8).tolist()):
        coordinates = " ".join(f"{value:.2f}" for value in corners)
        difficult = 0 if sample.difficult is None else int(sample.difficult[index])
        lines.append(f"{coordinates} {to_dota_name(classes[sample.labels[index]])} {difficult}\n")
    return "".join(lines).encode()
