"""The split that a dataset's own files give each image.

A directory may hold several exports. Each statement about splits has a scope, the directory of its export,
and says nothing about the images outside it.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, reduce
from pathlib import Path

from tomatodet.data.discovery.layout import Layout
from tomatodet.data.discovery.listing import ResolvedDataYaml, rebase_path
from tomatodet.data.discovery.path_names import (
    SPLITS,
    Parts,
    find_directory_split,
    get_common_prefix,
    get_export_directory,
    is_inside,
    parse_split_name,
)
from tomatodet.data.formats.parsing import read_annotation_text
from tomatodet.data.formats.raw_annotation import RawAnnotation
from tomatodet.data.validation.issues import AMBIGUOUS_NAMES, IN_TWO_SPLITS, ValidationIssue

Members = dict[str, list[Path]]  # the images of each split

_OTHER_VOC_TASKS = ("Segmentation", "Layout", "Action")


def read_image_list(layout: Layout, path: Path, split: str, issues: list[ValidationIssue]) -> list[Path]:
    """Return the images that the text file `path` names, one per line; `split` may name their directory."""
    images = []
    for line_number, line in enumerate(read_annotation_text(path).splitlines(), 1):
        if not (name := line.strip().strip('",;').strip()) or name.startswith("#"):
            continue
        matches = layout.find_images(path, name, split) or layout.find_images(path, name.split()[0], split)
        if len(matches) != 1:
            location = f"{path}, line {line_number}: {name!r}"
            if matches:
                message = f"{location} could be {matches[0]} or {matches[1]}: give its directory"
                issues.append(ValidationIssue(AMBIGUOUS_NAMES, path, message, is_error=True))
            else:
                issues.append(ValidationIssue("listed images that are missing", path, location))
        images += matches[:1]
    return images


def _read_yaml_members(layout: Layout, resolved: ResolvedDataYaml, issues: list[ValidationIssue]) -> Members:
    members: Members = defaultdict(list)
    for split, text, absolute_path in resolved.entries:
        path = absolute_path and rebase_path(absolute_path, layout.root)
        if path is None:
            if split != "test":  # templates name a test directory that few people create
                source = resolved.data_yaml.source
                message = f"{source} names {text!r} for {split}, which does not exist"
                issues.append(ValidationIssue("missing splits", source, message))
        elif path.is_dir():
            members[split] += (image for image in layout.images if is_inside(image.parts, path.parts))
        else:
            members[split] += read_image_list(layout, path, split, issues)
    return members


def _read_list_members(layout: Layout, paths: list[Path], issues: list[ValidationIssue]) -> Members:
    members: Members = defaultdict(list)
    for path in paths:
        split = parse_split_name(path.stem) or "trainval"
        members[split] += read_image_list(layout, path, split, issues)
    trainval = members.pop("trainval", [])
    if not members["train"]:
        val = set(members["val"])
        members["train"] = [image for image in trainval if image not in val]
    return members


def _read_split_definitions(layout: Layout, issues: list[ValidationIssue]) -> Iterator[tuple[Parts, Members]]:
    """Yield the scope and members of each `data.yaml`, and of the split lists outside those scopes."""

    def get_scope(source_parts: Parts, members: Members) -> Parts:
        image_parts = {layout.get_parts(image) for images in members.values() for image in images}
        return get_export_directory(reduce(get_common_prefix, image_parts, source_parts))

    yaml_scopes = []
    for resolved in layout.data_yamls:
        members = _read_yaml_members(layout, resolved, issues)
        if any(members.values()):
            yaml_scopes.append(get_scope(layout.get_scope(resolved.data_yaml), members))
            yield yaml_scopes[-1], members
    lists_by_directory = defaultdict(list)
    for path in layout.split_lists:
        parts = layout.get_parts(path)
        if path.parent.name not in _OTHER_VOC_TASKS and not any(is_inside(parts, s) for s in yaml_scopes):
            lists_by_directory[parts].append(path)
    for parts, paths in lists_by_directory.items():
        members = _read_list_members(layout, paths, issues)
        yield get_scope(parts, members), members


def _get_implied_split(layout: Layout, image: Path, annotation: RawAnnotation) -> tuple[str | None, Parts]:
    """Return the split and its scope, by the annotation file's own statement or else by directory names."""
    image_parts, source_parts = layout.get_parts(image), layout.get_parts(annotation.source)
    if annotation.split:
        return annotation.split, get_export_directory(get_common_prefix(image_parts, source_parts))
    split, scope = find_directory_split(image_parts)
    if not split:
        split, scope = find_directory_split(source_parts)
        scope = get_common_prefix(image_parts, scope)
    return split, get_export_directory(scope)


def _collect_splits(splits_by_scope: dict[Parts, set[str]], parts: Parts) -> set[str]:
    """Return the splits of every scope that contains the directory `parts`."""
    return {split for depth in range(len(parts) + 1) for split in splits_by_scope.get(parts[:depth], ())}


def _is_copy_of_split_image(layout: Layout, image: Path, splits: dict[Path, str | None]) -> bool:
    namesakes = (other for other in layout.get_namesakes(image) if splits.get(other))
    return any(os.path.getsize(other) == os.path.getsize(image) for other in namesakes)


def assign_splits(
    layout: Layout, matches: dict[Path, RawAnnotation], issues: list[ValidationIssue]
) -> dict[Path, str | None]:
    """Return each matched image's split: `all` if the dataset has none, and None if the image is in none.

    The sources are, in order: `data.yaml`, split lists, the annotation file, and directory names. Images
    without a split become train, unless their export has a train split that leaves them out.
    """
    definitions = list(_read_split_definitions(layout, issues))
    listed: dict[Path, str] = {}
    listed_splits: dict[Parts, set[str]] = defaultdict(set)
    for split in SPLITS:
        for scope, members in definitions:
            for image in members.get(split, ()):
                if (first_split := listed.setdefault(image, split)) == split:
                    listed_splits[scope].add(split)
                else:
                    message = f"{image} is listed for {first_split} and {split}: it stays in {first_split}"
                    issues.append(ValidationIssue(IN_TWO_SPLITS, image, message))

    get_listed_splits = cache(lambda parts: _collect_splits(listed_splits, parts))
    known_splits = defaultdict(set, {scope: set(names) for scope, names in listed_splits.items()})
    splits: dict[Path, str | None] = {}
    for image, annotation in matches.items():
        splits[image] = listed.get(image)
        if not splits[image]:
            implied_split, scope = _get_implied_split(layout, image, annotation)
            # A list is the whole of its split, whatever else lies in a directory of that name.
            if implied_split and implied_split not in get_listed_splits(layout.get_parts(image)):
                splits[image] = implied_split
                known_splits[scope].add(implied_split)
    if not any(splits.values()):
        return dict.fromkeys(splits, "all")
    # The unsplit original beside its split copy must not put the val images into train.
    extra_train_images = [
        image
        for image, split in splits.items()
        if not split
        and "train" not in _collect_splits(known_splits, layout.get_parts(image))
        and not _is_copy_of_split_image(layout, image, splits)
    ]
    return splits | dict.fromkeys(extra_train_images, "train")
