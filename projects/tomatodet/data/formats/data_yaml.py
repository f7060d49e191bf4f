"""The metadata files of text annotations: `data.yaml` and class lists."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import yaml

from tomatodet.data.formats.parsing import read_annotation_text
from tomatodet.utils.errors import TomatodetError

MAX_BRACKET_DEPTH = 50
CLASS_LIST_NAMES = frozenset(
    {"classes.txt", "labels.txt", "label_list.txt", "class_names.txt", "_darknet.labels"}
)
_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_DATASET_KEY = re.compile(r"""^[\s{"']*(names|train|val)["']?\s*:|"names\"""", re.MULTILINE)
_NULLS = ("", "null", "~")


@dataclass
class DataYaml:
    """The contents of a YOLO `data.yaml`."""

    source: Path
    classes: tuple[str, ...]
    base_path: str  # the `path` key, to which the entries are relative
    entries: list[tuple[str, str]]  # each split's name, with a directory or an image list
    keypoint_columns: int = 0  # the columns that follow the box in each row, from `kpt_shape`


def read_class_list(path: Path) -> tuple[str, ...]:
    """Return the class names in `path`: one per line, optionally after its index."""
    lines = [line.strip().rstrip(",;").strip('"') for line in read_annotation_text(path).splitlines()]
    while lines and not lines[-1]:
        lines.pop()
    if "" in lines:
        raise TomatodetError(
            f"{path}, line {lines.index('') + 1}: an empty line may or may not count as a class"
        )
    matches = [re.fullmatch(rf"{index}[\s:,;]+(.+)", line) for index, line in enumerate(lines)]
    return tuple(match[1] for match in matches if match) if all(matches) else tuple(lines)


def encode_class_list(classes: Sequence[str]) -> bytes:
    """Return a `classes.txt` with one name per line."""
    return "".join(f"{name}\n" for name in classes).encode()


def _parse_class_names(path: Path, names: object) -> tuple[str, ...]:
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
        raise TomatodetError(f"{path}: 'names' must be a list of class names, or number them 0, 1, 2, ...")
    return tuple(names)


def _count_keypoint_columns(path: Path, shape: object) -> int:
    match shape:
        case "" | "null" | "~":
            return 0
        case [str(count), "2" | "3" as dimensions] if re.fullmatch("[0-9]{1,6}", count):
            return int(count) * int(dimensions)
    raise TomatodetError(f"{path}: 'kpt_shape' must be the number of keypoints and 2 or 3, such as [4, 3]")


def _parse_yaml(path: Path, text: str) -> object:
    depth_message = f"{path} is nested too deeply to describe a dataset"
    # PyYAML takes quadratic time on open brackets before it reaches its recursion limit.
    if max(accumulate((char in "[{") - (char in "]}") for char in text)) > MAX_BRACKET_DEPTH:
        raise TomatodetError(depth_message)
    try:
        # BaseLoader builds only strings, lists and mappings, so a class named `no` stays a string.
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or "a control character"
        raise TomatodetError(f"{path}, line {mark.line + 1 if mark else 1}: damaged YAML: {cause}") from error
    except RecursionError as error:
        raise TomatodetError(depth_message) from error


def read_data_yaml(path: Path) -> DataYaml | None:
    """Read a YOLO `data.yaml`, or return None if `path` is another kind of YAML file."""
    text = "\n".join(read_annotation_text(path).splitlines()).replace("\t", "  ").replace("\xa0", " ")
    if not _DATASET_KEY.search(text):
        return None
    fields = _parse_yaml(path, text)
    if not isinstance(fields, dict) or not fields.keys() & {"names", "train"}:
        return None
    entries = []
    for key, split in _SPLIT_KEYS.items():
        values = fields[key] if isinstance(fields.get(key), list) else [fields.get(key)]
        entries += [(split, value) for value in values if isinstance(value, str) and value not in _NULLS]
    base_path = fields.get("path")
    return DataYaml(
        path,
        _parse_class_names(path, fields.get("names", [])),
        base_path if isinstance(base_path, str) and base_path not in _NULLS else "",
        entries,
        _count_keypoint_columns(path, fields.get("kpt_shape", "")),
    )
