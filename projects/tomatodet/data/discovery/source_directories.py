"""Which directories make up a dataset, given its directory or its `data.yaml`."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from tomatodet.data.discovery.listing import (
    YAML_SUFFIXES,
    Listing,
    ResolvedDataYaml,
    SplitEntry,
    list_directories,
)
from tomatodet.data.discovery.path_names import (
    get_keywords,
    is_annotation_directory,
    is_image_directory,
    parse_split_name,
    split_path,
)
from tomatodet.data.formats.data_yaml import DataYaml, read_data_yaml
from tomatodet.data.formats.parsing import read_annotation_text
from tomatodet.data.validation.issues import ValidationIssue
from tomatodet.utils.errors import TomatodetError

_STALE_PATHS = "data.yaml paths that are replaced"


def _join_path(base: Path, text: str) -> Path:
    return Path(os.path.abspath(base / os.path.expanduser(text.strip().replace("\\", "/"))))


def _get_base_directory(data_yaml: DataYaml) -> Path:
    return _join_path(data_yaml.source.parent, data_yaml.base_path)


def _find_literal_path(data_yaml: DataYaml, entry: str) -> Path | None:
    path = _join_path(_get_base_directory(data_yaml), entry)
    return path if os.path.exists(path) else None


def _find_local_path(data_yaml: DataYaml, directory: Path, entry: str) -> Path | None:
    """Match the trailing components of `entry`, which may start with directories of another machine."""
    parts, base_parts = split_path(entry), split_path(data_yaml.base_path)
    last_start = max((i for i, part in enumerate(parts) if parse_split_name(part)), default=len(parts) - 1)
    parent = data_yaml.source.parent
    bases = [parent, directory, *(parent.joinpath(*base_parts[start:]) for start in range(len(base_parts)))]
    candidates = (base.joinpath(*parts[start:]) for start in range(last_start + 1) for base in bases)
    return next((Path(os.path.abspath(path)) for path in candidates if os.path.exists(path)), None)


def _resolve_entries(
    data_yaml: DataYaml, directory: Path, prefers_local: bool, issues: list[ValidationIssue]
) -> ResolvedDataYaml:
    """Locate each entry: as written if that exists, and otherwise by its trailing components.

    With `prefers_local`, a copy of a dataset is read from `directory`, though its file names the original.
    """
    literal_paths = [_find_literal_path(data_yaml, text) for _, text in data_yaml.entries]
    local_paths = [_find_local_path(data_yaml, directory, text) for _, text in data_yaml.entries]
    existing = [
        (literal, local) for literal, local in zip(literal_paths, local_paths, strict=True) if literal
    ]
    is_copy = prefers_local and all(
        local and not literal.is_relative_to(os.path.abspath(directory)) for literal, local in existing
    )
    entries = []
    for (split, text), literal, local in zip(data_yaml.entries, literal_paths, local_paths, strict=True):
        path = local if is_copy else literal or local
        entries.append(SplitEntry(split, text, path))
        # A file whose paths are all stale was simply moved. Any other replacement may be unintended.
        if existing and path and not (literal and literal.samefile(path)):
            message = (
                f"{data_yaml.source} names {literal or text} for {split}, and {path} is read in its place"
            )
            issues.append(ValidationIssue(_STALE_PATHS, data_yaml.source, message))
    return ResolvedDataYaml(data_yaml, entries)


def _find_data_yamls(listing: Listing) -> Iterator[DataYaml]:
    """Yield the `data.yaml` of each directory, under that name or another, outermost first."""
    by_directory = defaultdict(list)
    for path in sorted(listing.find_yaml_files(), key=lambda path: len(path.parts)):
        if data_yaml := read_data_yaml(path):
            by_directory[path.parent].append(data_yaml)
    for candidates in by_directory.values():
        first, *others = [c for c in candidates if c.source.stem == "data"] or candidates
        for other in others:
            if (other.classes, other.entries) != (first.classes, first.entries):
                raise TomatodetError(
                    f"{first.source} and {other.source} differ: give the one to use as the data"
                )
        yield first


def _is_covered(data_yaml: DataYaml, outer: ResolvedDataYaml) -> bool:
    """Return whether a `data.yaml` in a parent directory already lists this one's images."""
    directory = Path(os.path.abspath(data_yaml.source.parent))
    if not directory.is_relative_to(os.path.abspath(outer.data_yaml.source.parent)):
        return False
    paths = (entry.path for entry in outer.entries if entry.path)
    return any(path.is_relative_to(directory) or directory.is_relative_to(path) for path in paths)


def _find_annotation_directories(image_directory: Path) -> Iterator[Path]:
    """Yield the likes of `labels/train` for `images/train`, or `may_labels` for `may`."""
    is_named = (path for path in (image_directory, *image_directory.parents) if is_image_directory(path.name))
    anchor = next(is_named, image_directory)
    for top in dict.fromkeys((anchor, image_directory)):
        keywords = set(get_keywords(top.name))
        for name in sorted(os.listdir(top.parent)) if os.access(top.parent, os.R_OK) else ():
            sibling = top.parent / name
            if is_annotation_directory(name) and set(get_keywords(name)) <= keywords and sibling.is_dir():
                counterpart = sibling / image_directory.relative_to(top)
                yield counterpart if counterpart.is_dir() else sibling


def _find_entry_directories(path: Path) -> Iterator[Path]:
    """Yield the directories with the images and annotations of a directory or an image list."""
    if path.is_dir():
        image_directories = [path]
    else:
        yield path.parent
        names = (os.path.dirname(line.replace("\\", "/")) for line in read_annotation_text(path).splitlines())
        candidates = (_join_path(path.parent, name) for name in dict.fromkeys(names))
        image_directories = list(filter(os.path.isdir, candidates))
    for image_directory in image_directories:
        yield image_directory
        yield from _find_annotation_directories(image_directory)


def _remove_nested(directories: Iterable[Path]) -> list[Path]:
    unique = dict.fromkeys(directories)
    return [path for path in unique if not any(parent in unique for parent in path.parents)]


def _select_directories(
    directory: Path, data_yamls: list[ResolvedDataYaml], has_other_images: bool
) -> list[Path]:
    """Return the absolute directories to read: `directory`, the ones that entries name, or both."""
    paths = [entry.path for resolved in data_yamls for entry in resolved.entries if entry.path]
    outside_paths = [path for path in paths if not path.is_relative_to(directory)]
    is_replaced = bool(paths) and len(outside_paths) == len(paths) and not has_other_images
    if paths and len(data_yamls) == 1 and data_yamls[0].data_yaml.source.parent.samefile(directory):
        base = _get_base_directory(data_yamls[0].data_yaml)
        is_replaced |= directory in base.parents and base.is_dir()  # `path` selects one subdirectory
    if is_replaced:
        return _remove_nested(found for path in paths for found in _find_entry_directories(path))
    if has_other_images:  # a local image list is matched by name, since it may list the original of a copy
        paths = outside_paths
    else:
        paths = [path for path in paths if path in outside_paths or path.is_file()]
    return _remove_nested([directory, *(found for path in paths for found in _find_entry_directories(path))])


def list_dataset_files(source: Path) -> Listing:
    """Return the files of the dataset that `source`, a directory or a `data.yaml`, stands for."""
    issues: list[ValidationIssue] = []
    data_yamls: list[ResolvedDataYaml] = []
    listing, has_images = None, False
    if source.is_dir():
        directory, listing = source, list_directories(source, [source])
        has_images = listing.has_images()
        for data_yaml in _find_data_yamls(listing):
            if not any(_is_covered(data_yaml, outer) for outer in data_yamls):
                data_yamls.append(_resolve_entries(data_yaml, directory, has_images, issues))
    elif source.suffix.lower() in YAML_SUFFIXES and (source_yaml := read_data_yaml(source)):
        directory = source.parent
        data_yamls.append(_resolve_entries(source_yaml, directory, False, issues))
    else:
        raise TomatodetError(
            f"{source} is not a directory or a data.yaml: give the directory that holds the images and their "
            "annotations"
        )
    absolute_directory = Path(os.path.abspath(directory))
    directories = _select_directories(absolute_directory, data_yamls, has_images)
    if directories != [absolute_directory]:
        listing = list_directories(Path(os.path.commonpath(directories)), directories)
    listing = listing or list_directories(directory, [directory])
    listing.data_yamls = data_yamls
    listing.issues += issues
    return listing
