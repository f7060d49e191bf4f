"""Matching each image with its annotations."""

import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from tomatodet.data.discovery.layout import Layout
from tomatodet.data.discovery.path_names import get_stem_key, split_path
from tomatodet.data.formats.raw_annotation import EMPTY_FORMAT, RawAnnotation
from tomatodet.data.formats.text_rows import create_empty_annotation
from tomatodet.data.validation.issues import (
    AMBIGUOUS_NAMES,
    IN_TWO_SPLITS,
    UNREADABLE_FILES,
    ValidationIssue,
)
from tomatodet.structures.class_names import get_class_key

UNLABELLED_IMAGES = "images without annotations"
# If an image is labelled in several formats, the most expressive one is used.
_FORMAT_PRIORITY = ("coco", "cvat", "labelme", "voc", "dota", "yolo-obb", "yolo", EMPTY_FORMAT)
_LABEL_STUDIO_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # added to the name of each uploaded image


def _get_image_name(annotation: RawAnnotation) -> str:
    """A single-image file is matched by its own name, since the name inside it is often stale."""
    if annotation.is_multi_image:
        return annotation.image_name
    stem = annotation.source.stem
    stated_name = split_path(annotation.image_name)[-1] if annotation.image_name else ""
    return stated_name if stated_name and get_stem_key(stated_name) == get_stem_key(stem) else stem


def _get_directory_hint(annotation: RawAnnotation) -> str:
    """`val.json` or `batch2.json` may be named after the directory of its images."""
    return f"{annotation.split or ''} {annotation.source.stem}" if annotation.is_multi_image else ""


def _have_same_boxes(first: RawAnnotation, second: RawAnnotation) -> bool:
    first_names, second_names = ([a.class_names[label] for label in a.labels] for a in (first, second))
    return first_names == second_names and np.allclose(first.boxes, second.boxes)


def _have_different_objects(first: RawAnnotation, second: RawAnnotation) -> bool:
    """Compare what every format preserves: the number of objects and, if they have names, their classes."""
    if EMPTY_FORMAT in (first.format, second.format):
        return False
    first_keys, second_keys = (
        Counter(
            get_class_key(a.class_names[label])
            for label in (a.labels if a.crowd is None else a.labels[~a.crowd])
        )
        for a in (first, second)
    )
    has_names = not any(key.isdigit() for key in (*first_keys, *second_keys))
    return first_keys != second_keys if has_names else first_keys.total() != second_keys.total()


def _select_annotation(
    layout: Layout, image: Path, candidates: list[RawAnnotation], issues: list[ValidationIssue]
) -> RawAnnotation:
    def rank(annotation: RawAnnotation) -> tuple:
        name, hint = _get_image_name(annotation), _get_directory_hint(annotation)
        shared_keywords = layout.score_match(image, annotation.source, name, hint)[0]
        distance = 0 if annotation.is_multi_image else layout.compute_distance(image, annotation.source)
        priority = -_FORMAT_PRIORITY.index(annotation.format)
        return shared_keywords, priority, annotation.split is not None, -distance

    # An image that is listed for train and for another split must not be evaluated on.
    best, *others = sorted(candidates, key=lambda a: (rank(a), a.split == "train"), reverse=True)
    for other in others:
        conflict = f"{image} is labelled in both {best.source} and {other.source}"
        if best.split and other.split and best.split != other.split:
            issues.append(ValidationIssue(IN_TWO_SPLITS, image, f"{conflict}: it stays in {best.split}"))
        elif (rank(other) == rank(best) and not _have_same_boxes(best, other)) or (
            other.format != best.format and _have_different_objects(best, other)
        ):
            issues.append(ValidationIssue("conflicting annotations", image, f"{conflict}: remove one", True))
        elif other.format != best.format or not _have_same_boxes(best, other):
            issues.append(ValidationIssue("images labelled twice", image, f"{conflict}: the first is used"))
    return best


def _find_renamed_image(layout: Layout, annotation: RawAnnotation) -> Path | None:
    """Find the image by the name inside the file, or by its name before it was uploaded to Label Studio."""
    *directories, base_name = split_path(_get_image_name(annotation))
    original_name = "/".join([*directories, _LABEL_STUDIO_PREFIX.sub("", base_name)])
    for name in filter(None, (annotation.image_name, original_name)):
        if len(images := layout.find_images(annotation.source, name, _get_directory_hint(annotation))) == 1:
            return images[0]
    return None


def _has_own_image_file(layout: Layout, annotation: RawAnnotation, images: list[Path]) -> bool:
    """An embedded image is used unless the file of that name clearly belongs to the annotation."""
    return len(images) == 1 and not layout.compute_distance(images[0], annotation.source)


def match_images(
    layout: Layout, annotations: list[RawAnnotation], issues: list[ValidationIssue]
) -> dict[Path, RawAnnotation]:
    """Return the annotation of each labelled image, in the order of the images.

    A LabelMe file whose image exists only as `imageData` is added to `layout` as an image.
    """
    candidates: dict[Path, list[RawAnnotation]] = defaultdict(list)
    unmatched = []
    for annotation in annotations:
        source = annotation.source
        images = layout.find_images(source, _get_image_name(annotation), _get_directory_hint(annotation))
        if not images or (annotation.embeds_image and not _has_own_image_file(layout, annotation, images)):
            unmatched.append(annotation)
        elif len(images) > 1:
            message = f"{source} could label {images[0]} or {images[1]}: rename or remove one image"
            issues.append(ValidationIssue(AMBIGUOUS_NAMES, source, message, is_error=True))
        else:
            candidates[images[0]].append(annotation)
    embedded = []
    for annotation in unmatched:
        source, image = annotation.source, _find_renamed_image(layout, annotation)
        if image and annotation.embeds_image:
            splits = {layout.get_directory_split(image), layout.get_directory_split(source)} - {None}
            image = image if len(splits) < 2 else None
        if image and image not in candidates:
            candidates[image].append(annotation)
        elif annotation.embeds_image:
            candidates[source].append(annotation)
            embedded.append(source)
        elif len(annotation.labels) or (annotation.is_multi_image and not annotation.is_optional):
            name = _get_image_name(annotation)
            message = f"{source} has {len(annotation.labels)} annotations for {name!r}, which is missing"
            issues.append(ValidationIssue("annotations without an image", source, message))
    for source in embedded:
        layout.add_image(source, source.stem)
    return {
        image: matches[0] if len(matches) == 1 else _select_annotation(layout, image, matches, issues)
        for image in layout.images
        if (matches := candidates.get(image))
    }


def add_negatives(
    layout: Layout,
    matches: dict[Path, RawAnnotation],
    dataset_format: str,
    unlabelled_as_negatives: bool,
    issues: list[ValidationIssue],
) -> dict[Path, RawAnnotation]:
    """Return `matches` with an empty annotation for each image that is known to have no objects.

    YOLO marks such an image by the absence of its file. In other formats, and in a directory where most
    files are absent, an image without annotations is not yet labelled, unless `unlabelled_as_negatives`.
    """
    if len(matches) == len(layout.images):
        return matches
    image_counts = Counter(map(layout.get_parts, layout.images))
    formats_by_directory = defaultdict(list)
    for image, annotation in matches.items():
        formats_by_directory[layout.get_parts(image)].append(annotation.format)
    yolo_directories = set()
    for parts, formats in formats_by_directory.items():
        distinct_formats = set(formats) - {EMPTY_FORMAT} or {dataset_format}
        if distinct_formats <= {"yolo", "yolo-obb"} and 2 * len(formats) >= image_counts[parts]:
            yolo_directories.add(parts)
    unreadable_stems = {get_stem_key(issue.path.stem) for issue in issues if issue.kind == UNREADABLE_FILES}
    result = {}
    for image in layout.images:
        if image in matches:
            result[image] = matches[image]
        elif get_stem_key(image.name) in unreadable_stems:
            continue
        elif unlabelled_as_negatives:
            result[image] = create_empty_annotation(image)
        elif layout.get_parts(image) in yolo_directories:
            result[image] = create_empty_annotation(image)
            message = f"{image} has no annotation file and counts as free of objects"
            issues.append(ValidationIssue(UNLABELLED_IMAGES, image, message))
        else:
            issues.append(ValidationIssue(UNLABELLED_IMAGES, image, f"{image} is unlabelled and is left out"))
    return result
