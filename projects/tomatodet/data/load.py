"""Loading a `Dataset` from a directory in any supported format and layout."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from tomatodet.data.dataset import Dataset
from tomatodet.data.dataset_cache import load_cached_dataset
from tomatodet.data.discovery.annotation_files import read_annotation_files
from tomatodet.data.discovery.classes import merge_classes
from tomatodet.data.discovery.coordinates import build_sample, ignores_exif
from tomatodet.data.discovery.layout import Layout, classify_files
from tomatodet.data.discovery.listing import Listing, list_directories, rebase_path
from tomatodet.data.discovery.match_images import UNLABELLED_IMAGES, add_negatives, match_images
from tomatodet.data.discovery.path_names import SPLITS, find_split_word, get_stem_key
from tomatodet.data.discovery.source_directories import list_dataset_files
from tomatodet.data.discovery.splits import assign_splits, read_image_list
from tomatodet.data.formats.raw_annotation import EMPTY_FORMAT, RawAnnotation
from tomatodet.data.image_io import ImageHeader, read_header
from tomatodet.data.validation.issues import DAMAGED_IMAGES, ValidationIssue, raise_on_errors
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError


def load_dataset(
    data: Path | str, *, ann_file: Path | str | None = None, unlabelled_as_negatives: bool = False
) -> Dataset:
    """Load a labelled dataset, and log what was left out.

    Args:
        data: The dataset's directory, or its `data.yaml`.
        ann_file: Read only this annotation file, directory of annotation files or image list, absolute or
            relative to the directory. Its images form one split: the one in its name, or else `all`.
        unlabelled_as_negatives: Load every image without annotations as free of objects. By default it is
            left out, except in a YOLO dataset.

    Raises:
        TomatodetError: If a file is damaged or ambiguous, or there is nothing to load.
    """
    dataset = read_dataset(data, ann_file=ann_file, unlabelled_as_negatives=unlabelled_as_negatives)
    raise_on_errors(dataset.problems)
    return dataset


def read_dataset(
    data: Path | str, *, ann_file: Path | str | None = None, unlabelled_as_negatives: bool = False
) -> Dataset:
    """Like `load_dataset`, but read what is readable and return the errors in `Dataset.problems`."""
    source = Path(data).expanduser()
    listing = list_dataset_files(source)
    selection, selected_files = None, []
    if ann_file is not None:
        selection = (source if source.is_dir() else source.parent) / Path(ann_file).expanduser()
        if not selection.exists():
            raise TomatodetError(f"`ann_file` {selection} does not exist")
        selection = rebase_path(selection, listing.root) or selection
        selected_files = [selection]
        if selection.is_dir():
            selected_files = classify_files(list_directories(selection, [selection])).annotation_files
    build = partial(_build_dataset, listing, selection, selected_files, unlabelled_as_negatives)
    return load_cached_dataset(listing, selected_files, (selection, unlabelled_as_negatives), build)


def _restrict_layout(layout: Layout, selection: Path, selected_files: list[Path]) -> None:
    """Keep only the annotation files or the image list that `ann_file` selects."""
    layout.issues, layout.split_lists = [], []
    if selection.suffix.lower() == ".txt" and get_stem_key(selection.stem) not in layout.images_by_stem:
        layout.annotation_files = [path for path in layout.annotation_files if path != selection]
        layout.split_lists = [selection]
    else:
        layout.annotation_files = selected_files


def _build_dataset(
    listing: Listing, selection: Path | None, selected_files: list[Path], unlabelled_as_negatives: bool
) -> Dataset:
    layout = classify_files(listing)
    if selection:
        _restrict_layout(layout, selection, selected_files)
    issues = layout.issues
    annotations = read_annotation_files(layout, issues)
    labelled = match_images(layout, annotations, issues)
    format = _get_dominant_format(labelled.values() or annotations)
    matches = add_negatives(layout, labelled, format, unlabelled_as_negatives, issues)
    if selection is None:
        image_splits = assign_splits(layout, matches, issues)
    else:
        issues = [issue for issue in issues if issue.kind != UNLABELLED_IMAGES]
        selected_split = find_split_word(selection.stem) or "all"
        if layout.split_lists:
            listed = set(read_image_list(layout, selection, selected_split, issues))
            matches = {image: annotation for image, annotation in matches.items() if image in listed}
        image_splits = dict.fromkeys(matches, selected_split)
    if not matches and not any(issue.is_error for issue in issues):
        message = _explain_empty_dataset(layout, annotations)
        issues.insert(0, ValidationIssue("nothing to read", layout.root, message, is_error=True))
    classes, lookups = merge_classes(layout, list(labelled.values()) or annotations, issues)
    samples = _build_samples(matches, lookups, len(classes), issues)
    splits: dict[str, list[Sample]] = {split: [] for split in (*SPLITS, "all")}
    for image, split in image_splits.items():
        if split is None:
            issues.append(ValidationIssue("images in no split", image, f"{image} is left out"))
        elif image in samples:
            splits[split].append(samples[image])
    non_empty_splits = {split: members for split, members in splits.items() if members}
    return Dataset(layout.root, format, classes, non_empty_splits, issues, listing.directories)


def _get_dominant_format(annotations: Iterable[RawAnnotation]) -> str:
    counts = Counter(annotation.format for annotation in annotations)
    has_empty_files = counts.pop(EMPTY_FORMAT, 0)
    if "yolo" in counts:
        counts["yolo"] += counts.pop("yolo-obb", 0)  # some polygons have four points
    if counts:
        return counts.most_common(1)[0][0]
    return "yolo" if has_empty_files else "unknown"


def _explain_empty_dataset(layout: Layout, annotations: list[RawAnnotation]) -> str:
    root = layout.root
    if annotations and annotations[0].format == "cvat":
        first = annotations[0]
        return (
            f"{root} lacks the images that {first.source.name} labels, such as {first.image_name}: export "
            "again from CVAT with 'Save images'"
        )
    if not layout.images:
        return f"{root} holds no images: give the directory that holds both the images and their annotations"
    if annotations:
        return f"no annotations in {root} are named after an image, such as {layout.images[0].name}"
    return f"{root} holds images but no COCO, VOC, LabelMe, CVAT, YOLO or DOTA annotations"


@np.errstate(all="ignore")
def _build_samples(
    matches: dict[Path, RawAnnotation],
    lookups: dict[tuple[str, ...], np.ndarray],
    class_count: int,
    issues: list[ValidationIssue],
) -> dict[Path, Sample]:
    headers: dict[Path, ImageHeader] = {}
    for image in matches:
        try:
            headers[image] = read_header(image)
        except TomatodetError as error:
            issues.append(ValidationIssue(DAMAGED_IMAGES, image, str(error), is_error=True))
    evidence = {image: ignores_exif(matches[image], header) for image, header in headers.items()}
    # A 180-degree rotation does not show in the stated size, so it follows the same format's other images.
    verdicts = {
        (matches[image].format, verdict) for image, verdict in evidence.items() if verdict is not None
    }
    samples = {}
    for image, header in headers.items():
        annotation, verdict = matches[image], evidence[image]
        if verdict is None:
            verdict = (annotation.format, True) in verdicts and (annotation.format, False) not in verdicts
        labels = (
            lookups[annotation.class_names][annotation.labels]
            if annotation.class_names
            else annotation.labels
        )
        try:
            samples[image] = build_sample(image, header, annotation, labels, class_count, verdict, issues)
        except TomatodetError as error:
            issues.append(ValidationIssue("annotations that do not fit their image", image, str(error), True))
    return samples
