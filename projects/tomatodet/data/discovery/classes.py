"""The class names of a dataset, and what the class indices in its text files mean."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tomatodet.data.discovery.layout import Layout
from tomatodet.data.discovery.path_names import Parts, get_common_prefix, is_inside, parse_split_name
from tomatodet.data.formats.data_yaml import DataYaml, read_class_list, read_data_yaml
from tomatodet.data.formats.raw_annotation import RawAnnotation
from tomatodet.data.formats.text_rows import TextSchema
from tomatodet.data.image_io import natural_sort_key
from tomatodet.data.validation.issues import ValidationIssue
from tomatodet.structures.class_names import clean_class_name, get_class_key
from tomatodet.utils.errors import TomatodetError

# LabelMe's reserved names, which its exports carry into other formats, are not classes.
IGNORE_LABEL, BACKGROUND_LABEL = -1, -2
_RESERVED_LABELS = {
    get_class_key("__ignore__"): IGNORE_LABEL,
    get_class_key("_background_"): BACKGROUND_LABEL,
}


def find_parent_metadata(root: Path) -> list[Path]:
    """Return the `data.yaml` and `classes.txt` above `root`, if `root` is one split of a larger dataset."""
    root = root.absolute()
    candidates = (root.parent / name for name in ("data.yaml", "classes.txt"))
    return [path for path in candidates if path.is_file()] if parse_split_name(root.name) else []


def _read_parent_schema(root: Path) -> TextSchema:
    for path in find_parent_metadata(root):
        if path.suffix == ".txt":
            return TextSchema(read_class_list(path))
        if data_yaml := read_data_yaml(path):
            return TextSchema(data_yaml.classes, data_yaml.keypoint_columns)
    return TextSchema()


def _find_class_list(layout: Layout, parts: Parts) -> Path | None:
    """Return the class list that most likely describes the text files in the directory `parts`."""
    directory = layout.root.joinpath(*parts)
    if path := layout.class_lists_by_directory.get(directory):
        return path

    def rank(path: Path) -> tuple[int, int]:
        shared_depth = len(get_common_prefix(layout.get_parts(path), parts))
        return layout.compute_distance(path, directory / path.name), -shared_depth

    return min(layout.class_lists, key=rank, default=None)


def _find_data_yaml(layout: Layout, parts: Parts) -> DataYaml | None:
    """Return the `data.yaml` nearest to the directory `parts`, preferring one in a parent directory."""
    candidates = [resolved.data_yaml for resolved in layout.data_yamls]
    scopes = map(layout.get_scope, candidates)
    ranks = [(len(get_common_prefix(scope, parts)), is_inside(parts, scope)) for scope in scopes]
    best_rank = max(ranks, default=None)
    nearest = [candidate for candidate, rank in zip(candidates, ranks, strict=True) if rank == best_rank]
    return nearest[0] if len({candidate.classes for candidate in nearest}) == 1 else None


def get_text_schema(layout: Layout, parts: Parts) -> TextSchema:
    """Return the class names and keypoint columns of the text files in the directory `parts`."""
    data_yaml, list_path = _find_data_yaml(layout, parts), _find_class_list(layout, parts)
    list_parts = layout.get_parts(list_path) if list_path else ()
    scope = layout.get_scope(data_yaml) if data_yaml else ()
    if data_yaml and list_path and not is_inside(list_parts, scope):  # they belong to different exports
        if is_inside(parts, scope):
            list_path = None
        else:
            data_yaml = None
    listed = read_class_list(list_path) if list_path else ()
    if not data_yaml:
        return TextSchema(listed) if listed else _read_parent_schema(layout.root)
    yaml_keys, listed_keys = (list(map(get_class_key, names)) for names in (data_yaml.classes, listed))
    if any(key != other and other in yaml_keys for key, other in zip(yaml_keys, listed_keys, strict=False)):
        raise TomatodetError(f"{data_yaml.source} and {list_path} number the classes differently: remove one")
    return TextSchema(data_yaml.classes or listed, data_yaml.keypoint_columns)


def _get_listed_classes(layout: Layout, used_keys: set[str]) -> list[str]:
    """Return the class order of a dataset whose annotation files declare none."""
    listed: Sequence[str] = ()
    if layout.data_yamls:
        listed = layout.data_yamls[0].data_yaml.classes
    elif layout.class_lists:
        listed = read_class_list(layout.class_lists[0])
    listed = [name for name in listed if get_class_key(name).strip("_") not in ("ignore", "background")]
    # A list that lacks classes in use is a tool's sample list, and gives only an order.
    is_complete = used_keys <= set(map(get_class_key, listed))
    return [name for name in listed if is_complete or get_class_key(name) in used_keys]


def merge_classes(
    layout: Layout, annotations: Sequence[RawAnnotation], issues: list[ValidationIssue]
) -> tuple[tuple[str, ...], dict[tuple[str, ...], np.ndarray]]:
    """Merge the class names of all files by name, in the order of the train split.

    Returns:
        The dataset's classes, and for each distinct `class_names` of `annotations` the labels that its names
        map to: indices into the classes, `IGNORE_LABEL` or `BACKGROUND_LABEL`.
    """
    annotations = sorted(
        annotations, key=lambda a: (a.split or layout.get_directory_split(a.source)) != "train"
    )
    name_lists = dict.fromkeys(annotation.class_names for annotation in annotations)
    used = sorted(
        {name for names in name_lists for name in names},
        key=lambda name: natural_sort_key(get_class_key(name) + name),
    )
    declared_lists = dict.fromkeys(a.class_names for a in annotations if a.declares_classes)
    declared = [name for names in declared_lists for name in names]
    declared = declared or _get_listed_classes(
        layout, set(map(get_class_key, used)) - _RESERVED_LABELS.keys()
    )
    for annotation in annotations:
        is_text = annotation.is_normalized or annotation.format == "dota"
        if is_text and not annotation.declares_classes and all(map(str.isdigit, annotation.class_names)):
            message = (
                f"{annotation.source} has no data.yaml or classes.txt, so its classes are named by index"
            )
            issues.append(ValidationIssue("classes without names", layout.root, message))
            break
    names_by_key: dict[str, str] = {}
    for name in (*declared, *used):
        if (key := get_class_key(name)) not in _RESERVED_LABELS:
            names_by_key.setdefault(key, clean_class_name(name))
    labels = {key: class_id for class_id, key in enumerate(names_by_key)} | _RESERVED_LABELS
    lookups = {names: np.array([labels[get_class_key(n)] for n in names], np.int64) for names in name_lists}
    return tuple(names_by_key.values()), lookups
