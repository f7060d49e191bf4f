"""Checks for faults that would spoil a training run or its metrics."""

from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import combinations
from pathlib import Path

import numpy as np

from tomatodet.data.dataset import Dataset
from tomatodet.data.grouping import find_copies_by_name
from tomatodet.data.image_hash import BLANK_HASH, compute_image_hash, find_duplicate_indices
from tomatodet.data.validation.issues import DAMAGED_IMAGES, ValidationIssue, raise_on_errors
from tomatodet.structures.class_names import get_class_key
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.parallel import parallel_map
from tomatodet.utils.progress import track_progress

LEAKS = "near-duplicate images across splits"
BOXES_OUTSIDE = "boxes outside the image"
MIN_BOX_SIZE = 2  # pixels
_MAX_COMPARED_CLASSES = 300
# Prefixes by which ripeness names differ on purpose.
_QUALIFIERS = ("un", "im", "non", "not", "semi", "half", "over", "under", "full", "fully")


def count_classes(samples: list[Sample], class_count: int) -> np.ndarray:
    """Return the (class_count,) number of boxes of each class in `samples`, without ignore regions."""
    labels = [sample.labels[~sample.crowd] for sample in samples]
    return np.bincount(np.concatenate([np.zeros(0, np.int64), *labels]), minlength=class_count)


def count_ignore_regions(samples: list[Sample]) -> int:
    """Return the number of ignore regions in `samples`. One that is repeated for each class counts once."""
    return sum(len(np.unique(sample.boxes[sample.crowd], axis=0)) for sample in samples if sample.crowd.any())


def find_suspect_boxes(sample: Sample) -> dict[str, np.ndarray]:
    """Return, for each kind of fault, an (N,) bool mask of the sample's boxes that have it."""
    top_left, bottom_right = sample.boxes[:, :2], sample.boxes[:, 2:]
    size = np.array((sample.width, sample.height))
    is_outside = ((bottom_right <= 0) | (top_left >= size)).any(1)
    crosses_edge = ((top_left < -1) | (bottom_right > size + 1)).any(1)
    first_indices: dict[tuple, int] = {}
    keys = zip(sample.labels.tolist(), *sample.boxes.round().T.tolist(), strict=True)
    is_duplicate = [first_indices.setdefault(key, index) != index for index, key in enumerate(keys)]
    return {
        BOXES_OUTSIDE: is_outside,
        "boxes that cross the image's edge": crosses_edge & ~is_outside,
        f"boxes under {MIN_BOX_SIZE} pixels wide": (bottom_right - top_left < MIN_BOX_SIZE).any(1),
        "duplicate boxes": np.array(is_duplicate, bool),
    }


def _check_boxes(dataset: Dataset) -> Iterator[ValidationIssue]:
    for sample in dataset.get_samples():
        for kind, mask in find_suspect_boxes(sample).items():
            if mask.any():
                index = mask.argmax()
                box = ", ".join(f"{value:.0f}" for value in sample.boxes[index])
                name = dataset.classes[sample.labels[index]]
                message = f"{sample.path} is {sample.width} x {sample.height} and has {name!r} at ({box})"
                yield ValidationIssue(kind, sample.path, message, kind == BOXES_OUTSIDE, int(mask.sum()))


def is_likely_typo(first_name: str, second_name: str) -> bool:
    """Return whether one class name may be a misspelling of the other."""
    first_key, second_key = get_class_key(first_name), get_class_key(second_name)
    short, long = sorted((key.replace("_", "") for key in (first_key, second_key)), key=len)
    if long in (f"{short}s", f"{short}es"):
        return True
    if any(long == qualifier + short for qualifier in _QUALIFIERS):
        return False
    if short.rstrip("0123456789") == long.rstrip("0123456789") and short[-1:].isdigit():
        return False
    if first_key[:2] != second_key[:2] and first_key[1:2] == "_" and short[1:] == long[1:]:
        return False  # size prefixes, as in b_green and l_green
    is_anagram = len(short) > 2 and sorted(short) == sorted(long)
    matched = sum(block.size for block in SequenceMatcher(None, short, long).get_matching_blocks())
    return is_anagram or (matched >= 3 and len(long) - matched <= 1 + (matched >= 10))


def _check_classes(dataset: Dataset) -> Iterator[ValidationIssue]:
    classes, root = dataset.classes, dataset.root
    split_counts = {split: count_classes(samples, len(classes)) for split, samples in dataset.splits.items()}
    totals = sum(split_counts.values(), np.zeros(len(classes), int))
    if split_counts and not totals.any():
        yield ValidationIssue("no boxes", root, f"no image in {root} has a box", is_error=True)
    for pair in combinations(np.flatnonzero(totals)[:_MAX_COMPARED_CLASSES], 2):
        if is_likely_typo(classes[pair[0]], classes[pair[1]]):
            message = " and ".join(f"{classes[class_id]!r} ({totals[class_id]} boxes)" for class_id in pair)
            yield ValidationIssue("class names that look like typos", root, message)
    for split, counts in split_counts.items():
        for class_id in np.flatnonzero(counts == 0):
            yield ValidationIssue(
                "classes without boxes", root, f"{classes[class_id]!r} has no box in {split}"
            )


def _try_hash_image(path: Path) -> str | TomatodetError:
    try:
        return compute_image_hash(path)
    except TomatodetError as error:
        return error


def _check_images(dataset: Dataset) -> Iterator[ValidationIssue]:
    """Decode every image, and look for near-duplicates across splits."""
    all_paths = [sample.path for sample in dataset.get_samples()]
    results = track_progress(parallel_map(_try_hash_image, all_paths), "Checking images", len(all_paths))
    hashes = dict.fromkeys(all_paths, BLANK_HASH)
    for path, result in zip(all_paths, results, strict=True):
        if isinstance(result, str):
            hashes[path] = result
        else:
            yield ValidationIssue(DAMAGED_IMAGES, path, str(result), is_error=True)
    split_paths = {split: [sample.path for sample in samples] for split, samples in dataset.splits.items()}
    for (split, paths), (later_split, later_paths) in combinations(split_paths.items(), 2):
        originals = find_duplicate_indices([hashes[p] for p in later_paths], [hashes[p] for p in paths])
        for group in find_copies_by_name(paths + later_paths):
            if group[0] < len(paths):
                originals[[index - len(paths) for index in group if index >= len(paths)]] = group[0]
        for index in np.flatnonzero(originals >= 0):
            duplicate, original = later_paths[index], paths[originals[index]]
            message = f"{duplicate} in {later_split} is a copy of {original} in {split}"
            yield ValidationIssue(LEAKS, duplicate, message, is_error=True)


def find_issues(dataset: Dataset) -> list[ValidationIssue]:
    """Return the issues of the dataset's boxes, classes and images, beyond those found while reading it."""
    return [*_check_boxes(dataset), *_check_classes(dataset), *_check_images(dataset)]


def validate_for_training(dataset: Dataset) -> None:
    """Raise a `TomatodetError` if `dataset` cannot be trained on, and otherwise log its warnings."""
    train_samples = dataset.splits.get("train") or dataset.splits.get("all")
    if not train_samples:
        raise TomatodetError(
            f"{dataset.root} has no training images: `tomatodet data split` makes a train split"
        )
    if not count_classes(train_samples, len(dataset.classes)).any():
        raise TomatodetError(f"no training image in {dataset.root} has a box")
    # Evaluation excludes the images that the weights trained on, so a leak need not stop the run.
    issues = find_issues(dataset)
    raise_on_errors([replace(issue, is_error=False) if issue.kind == LEAKS else issue for issue in issues])
