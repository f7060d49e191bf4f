"""Reading intrinsics from the calibration files of ROS, OpenCV, Open3D, Kalibr and camera SDKs.

These tools store the same values under different names and at different depths, so a file is flattened to a
list of fields, which are then looked up by normalized name.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from zipfile import BadZipFile

import numpy as np
import yaml

from tomatodet.harvest.localization.camera import Intrinsics
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.text import read_text

MAX_FILE_BYTES = 100_000
_MAX_FIELD_COUNT = 10_000  # bounds the expansion of YAML aliases
_MAX_MATRIX_SIZE = 16
_MIN_UNITS_PER_METER = 50  # a stored depth scale this large is the reciprocal, as Open3D writes it

# Patterns for normalized names: lower case, without separators and without "color" or "rgb".
_MATRIX = r"(camera|cam)?(intrinsics?|calibration)?(matrix|mat|mtx)|(camera|cam)?(intrinsics?|k)"
_PROJECTION = r"p|projection(matrix)?|(new|optimal|optimalnew)(camera)?(matrix|mtx)|newk"
_MODEL = r"(distortion|dist|lens|camera)?(model|modeltype)|distortiontype"
_COEFFICIENT_LIST = r"d|kc|.*(dist(?!ance)|coef|radial|tangential).*"
_COEFFICIENT = r"[kpsd]\d|xi|tau[xy]|(dist(?!ance)|radial|tangential).*"
_DEPTH_SCALE = r"depth(scale|units?|(map|scale)?factor)"
_DEPTH_CAMERA = re.compile(r"depth|infra|(?<![a-z])ir(?![a-z])", re.IGNORECASE)
_ROI = re.compile(r"\broi\.", re.IGNORECASE)

_PINHOLE_MODELS = re.compile(r"none|plumb.?bob|rational|radtan|radial.?tangential|brown|pinhole|opencv")
_FISHEYE_MODELS = re.compile(r"equi(distant)?$|fisheye|kannala")
_PINHOLE_COEFFICIENTS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
_FISHEYE_COEFFICIENTS = ("k1", "k2", "k3", "k4")


class _Field(NamedTuple):
    key: str  # the dotted path, as the file spells it
    name: str  # the normalized last part of the path
    value: Any


def read_intrinsics(path: Path | str, rectified: bool = False) -> Intrinsics:
    """Read a camera's intrinsics.

    Args:
        path: A JSON, YAML, OpenCV XML or .npz calibration file, an echoed ROS CameraInfo message, or a text
            file with only the camera matrix.
        rectified: The images are already undistorted. Use the file's projection matrix P if it has one, and
            no distortion.

    Returns:
        The intrinsics of the delivered images, after the file's binning and region of interest.
    """
    path = Path(path)
    if not path.is_file():
        raise TomatodetError(f"{path} is not a file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise TomatodetError(f"{path} has over {MAX_FILE_BYTES:,} bytes, too many for intrinsics")
    try:
        document = _parse_file(path)
        if not isinstance(document, dict):
            document = {"camera_matrix": document}
        fields = list(islice(_flatten_fields(document), _MAX_FIELD_COUNT + 1))
        if len(fields) > _MAX_FIELD_COUNT:
            raise ValueError(f"it has over {_MAX_FIELD_COUNT:,} values, too many for intrinsics")
        return _build_intrinsics(fields, rectified)
    except (
        TomatodetError,
        ValueError,
        EOFError,
        OverflowError,
        RecursionError,
        BadZipFile,
        ElementTree.ParseError,
        yaml.YAMLError,
    ) as error:
        raise TomatodetError(f"cannot read intrinsics from {path}: {' '.join(str(error).split())}") from error


def _parse_file(path: Path) -> Any:
    if path.suffix.lower() == ".npz":
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name: archive[name].tolist() for name in archive}
    text = read_text(path).strip()
    if path.suffix.lower() == ".json":
        return json.loads(text)
    if text.startswith("<"):
        return _convert_xml(ElementTree.fromstring(text))
    # OpenCV's directive is not valid YAML. BaseLoader ignores tags such as !!opencv-matrix, and leaves
    # scalars as strings. An echoed ROS topic is a series of documents.
    return next(yaml.load_all(re.sub(r"(?m)^%YAML:.*", "", text), yaml.BaseLoader), {})


def _convert_xml(element: ElementTree.Element) -> Any:
    return {child.tag: _convert_xml(child) for child in element} or (element.text or "").strip()


def _flatten_fields(node: dict[Any, Any], prefix: str = "") -> Iterator[_Field]:
    """Yield the leaves of nested mappings. A mapping with `data` is a ROS or OpenCV matrix, so a leaf."""
    for key, value in node.items():
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
            value = value[0]
        if isinstance(value, dict):
            value = value.get("data", value)
        name = re.sub(r"colou?r|rgb|[^a-z\d]", "", str(key).lower().rpartition(".")[2])
        if isinstance(value, dict):
            yield _Field(f"{prefix}{key}", name, None)  # counts towards _MAX_FIELD_COUNT
            yield from _flatten_fields(value, f"{prefix}{key}.")
        else:
            yield _Field(f"{prefix}{key}", name, value)


def _find_fields(fields: list[_Field], pattern: str) -> list[_Field]:
    return [field for field in fields if re.fullmatch(pattern, field.name)]


def _parse_numbers(field: _Field) -> list[float]:
    """Flatten a number, a string of numbers, a list, or a list of rows."""
    rows = field.value if isinstance(field.value, list) else [field.value]
    cells = (cell for row in rows for cell in (row if isinstance(row, list) else [row]))
    numbers: list[float] = []
    try:
        for cell in islice(cells, _MAX_MATRIX_SIZE + 1):
            parts = re.findall(r"[^\s,;\[\]]+", cell) if isinstance(cell, str) else [cell]
            numbers += map(float, parts)
    except (TypeError, ValueError):
        raise ValueError(f"{field.key} must hold only numbers") from None
    return numbers


def _get_numbers(fields: list[_Field], pattern: str) -> list[float]:
    """Return the numbers of the fields that match `pattern`, which must agree; [] if there is none."""
    matches = _find_fields(fields, pattern)
    values = [_parse_numbers(field) for field in matches]
    for field, numbers in zip(matches[1:], values[1:], strict=True):
        if numbers != values[0]:
            raise ValueError(f"{matches[0].key} and {field.key} differ: keep only the color camera's values")
    return values[0] if values else []


def _get_number(fields: list[_Field], pattern: str) -> float | None:
    numbers = _get_numbers(fields, pattern)
    if len(numbers) > 1:
        raise ValueError(f"{_find_fields(fields, pattern)[0].key} has {len(numbers)} numbers, not 1")
    return numbers[0] if numbers else None


def _build_intrinsics(fields: list[_Field], rectified: bool) -> Intrinsics:
    fields = [field for field in fields if field.value not in (None, "", [], "null", "~")]
    depth_scale = _get_number(fields, _DEPTH_SCALE)
    if depth_scale is not None and depth_scale >= _MIN_UNITS_PER_METER:
        depth_scale = 1 / depth_scale

    # Depth is aligned to the color image, so the values of a separate depth camera do not apply.
    color_fields = [field for field in fields if not _DEPTH_CAMERA.search(field.key)]
    if _find_fields(color_fields, f"{_MATRIX}|fx"):
        fields = color_fields
    roi_fields = [field for field in fields if _ROI.search(field.key)]
    fields = [field for field in fields if not _ROI.search(field.key)]

    fx, fy, cx, cy = _get_pinhole_parameters(fields, rectified)
    distortion, fisheye = ((), False) if rectified else _get_distortion(fields)
    width, height = _get_image_size(fields, cx, cy)

    # As in ROS's image_geometry, the region of interest is in unbinned pixels, and a size of 0 means unset.
    width = _get_number(roi_fields, "width") or width
    height = _get_number(roi_fields, "height") or height
    cx -= _get_number(roi_fields, "xoffset") or 0
    cy -= _get_number(roi_fields, "yoffset") or 0
    binning_x, binning_y = (_get_number(fields, f"binning{axis}?") or 1 for axis in "xy")
    size = (int(width / binning_x), int(height / binning_y)) if width and height else (None, None)
    return Intrinsics(
        fx / binning_x,
        fy / binning_y,
        cx / binning_x,
        cy / binning_y,
        size[0],
        size[1],
        distortion,
        fisheye,
        depth_scale,
    )


def _get_pinhole_parameters(fields: list[_Field], rectified: bool) -> list[float]:
    """Return fx, fy, cx and cy."""
    if rectified and (numbers := _get_numbers(fields, _PROJECTION)):
        return _decompose_camera_matrix(numbers)
    if numbers := _get_numbers(fields, _MATRIX):
        return _decompose_camera_matrix(numbers)
    parameters = []
    for name, pattern in {"fx": "fl?x", "fy": "fl?y", "cx": "cx|ppx", "cy": "cy|ppy"}.items():
        if (number := _get_number(fields, pattern)) is None:
            raise ValueError(f"it lacks {name!r}: intrinsics need fx, fy, cx and cy, or a camera_matrix")
        parameters.append(number)
    return parameters


def _decompose_camera_matrix(numbers: list[float]) -> list[float]:
    """Return fx, fy, cx and cy of a 3x3, 3x4 or 4x4 matrix in either order, or of that list itself."""
    if len(numbers) == 4:
        return numbers
    shape = {9: (3, 3), 12: (3, 4), 16: (4, 4)}.get(len(numbers))
    if shape is None:
        raise ValueError(f"its camera matrix has {len(numbers)} numbers, not 9")
    for matrix in (np.reshape(numbers, shape), np.reshape(numbers, shape, order="F")):
        (fx, skew, cx), (lower, fy, cy), last_row = matrix[:3, :3].tolist()
        if lower == 0 and last_row == [0, 0, 1] and abs(skew) <= 0.01 * abs(fx):
            return [fx, fy, cx, cy]
    raise ValueError("its camera matrix is not [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] or its transpose")


def _get_image_size(fields: list[_Field], cx: float, cy: float) -> tuple[float | None, float | None]:
    size = _get_numbers(fields, r"resolution|(image|img|frame)?(size|shape)")
    if len(size) in (2, 3):
        # Tools disagree on the order of width and height; the principal point is near the center.
        short_side, long_side = sorted(size[:2])
        return (long_side, short_side) if cx >= cy else (short_side, long_side)
    return _get_number(fields, "w|(image|img)?width"), _get_number(fields, "h|(image|img)?height")


def _get_distortion(fields: list[_Field]) -> tuple[tuple[float, ...], bool]:
    """Return the coefficients in OpenCV's order, and whether they are for a fisheye lens."""
    # distortion_model overrides `model`, which may be the projection's or the product's name.
    model_fields = _find_fields(fields, "dist(ortion)?(model|type)") or _find_fields(fields, _MODEL)
    models = [str(field.value).lower() for field in model_fields if isinstance(field.value, str | int)]
    fisheye_flags = [field.value for field in _find_fields(fields, "(is)?fisheye(model)?")]
    fisheye = any(map(_FISHEYE_MODELS.search, models)) or any(
        flag in (True, "1", "true", "True") for flag in fisheye_flags
    )

    candidates = [
        field
        for field in _find_fields(fields, f"{_COEFFICIENT_LIST}|{_COEFFICIENT}")
        if not re.fullmatch(_MODEL, field.name) and not re.match("fix|(assume)?zero", field.name)
    ]
    coefficients = _collect_coefficients(candidates, fisheye)
    if any(coefficients) and not fisheye:
        for model in models:
            if not _PINHOLE_MODELS.search(model):
                raise ValueError(
                    f"its distortion model {model!r} is not plumb_bob, rational_polynomial or equidistant"
                )
    if fisheye and not any(coefficients[4:]):
        coefficients = [*coefficients, 0, 0, 0, 0][:4]  # ROS and RealSense pad the list to 5
    return tuple(coefficients), fisheye


def _collect_coefficients(fields: list[_Field], fisheye: bool) -> list[float]:
    """Combine fields that may hold distortion. One that cannot be interpreted is an error unless it is 0."""
    names = _FISHEYE_COEFFICIENTS if fisheye else _PINHOLE_COEFFICIENTS
    named: dict[str, float] = {}
    listed: dict[str, list[float]] = {}
    for field in fields:
        numbers = _parse_numbers(field)
        if field.name in names:
            named[field.name] = _get_number(fields, field.name) or 0
        elif "radial" in field.name and "tangential" not in field.name and 2 <= len(numbers) <= 6:
            named |= {f"k{index}": number for index, number in enumerate(numbers, 1)}
        elif "tangential" in field.name and len(numbers) == 2:
            named |= {"p1": numbers[0], "p2": numbers[1]}
        elif len(numbers) >= 4:
            listed[field.key] = numbers
        elif any(numbers):
            raise ValueError(
                f"{field.key} may hold distortion in an unsupported form: "
                "give distortion as [k1, k2, p1, p2, k3]"
            )
    if named:
        listed[", ".join(named)] = [named.get(name, 0) for name in names]
    if len({tuple(np.trim_zeros(numbers, "b")) for numbers in listed.values()}) > 1:
        raise ValueError(f"{' and '.join(listed)} differ: keep only the color camera's distortion")
    return next(iter(listed.values()), [])
