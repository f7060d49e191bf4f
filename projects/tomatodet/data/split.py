"""Splitting samples into train, val and test."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from tomatodet.data.dataset import Dataset
from tomatodet.data.discovery.path_names import SPLITS
from tomatodet.data.grouping import group_images
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger

DEFAULT_RATIO = "8:2"
MIN_TRIALS, MAX_TRIALS = 50, 1000
# Trials times groups. A random split of many groups is already balanced, so it needs fewer trials.
_TRIAL_BUDGET = 5_000_000
_RATIO_TERM = re.compile(r"([0-9]{1,9}|[0-9]{0,9}\.[0-9]+)%?")


def parse_ratio(ratio: str) -> dict[str, float]:
    """Convert a `ratio` such as `8:2` or `7:2:1` to the fraction of each non-empty split."""
    terms = re.split(r"\s*[:/,：]\s*|\s+", ratio.strip())  # noqa: RUF001
    if len(terms) in (2, 3) and all(map(_RATIO_TERM.fullmatch, terms)):
        weights = [float(term.rstrip("%")) for term in terms]
        if weights[0] and any(weights[1:]):
            return {
                split: weight / sum(weights) for split, weight in zip(SPLITS, weights, strict=False) if weight
            }
    raise TomatodetError(f"{ratio!r} is not a ratio: give train:val or train:val:test, such as 8:2 or 7:2:1")


def _assign_groups(counts: np.ndarray, fractions: np.ndarray, seed: int) -> np.ndarray:
    """Return (G,) the split index of each group, from the best-balanced of many random permutations.

    Args:
        counts: (G, 1 + classes) each group's number of images, then its number of boxes of each class.
        fractions: (splits,) the requested fraction of each split.
        seed: The seed of the permutations.
    """
    group_count = len(counts)
    counts = counts[:, counts.any(0)]
    counts = counts / counts.sum(0)
    weights = np.ones(counts.shape[1])
    weights[0] = 10 * len(weights)
    rng = np.random.default_rng(seed)
    assignment, min_cost = np.zeros(group_count, int), np.inf
    for _ in range(np.clip(_TRIAL_BUDGET // group_count, MIN_TRIALS, MAX_TRIALS)):
        order = rng.permutation(group_count)
        cumulative = np.vstack([np.zeros(len(weights)), counts[order].cumsum(0)])
        cuts = [0]
        for remaining, boundary in zip(range(len(fractions) - 1, 0, -1), fractions.cumsum(), strict=False):
            nearest = int(np.abs(cumulative[:, 0] - boundary).argmin())
            cuts.append(min(max(nearest, cuts[-1] + 1), group_count - remaining))  # no split stays empty
        cuts.append(group_count)
        actual = np.diff(cumulative[cuts], axis=0)
        # A class missing from a split costs more than any small imbalance, and most of all in train.
        cost = ((actual - fractions[:, None]) ** 2 @ weights).sum() + (actual < 1e-12).sum(1) @ fractions
        if cost < min_cost:
            min_cost, assignment[order] = cost, np.repeat(np.arange(len(fractions)), np.diff(cuts))
    return assignment


def split_samples(
    samples: Sequence[Sample], class_count: int, ratio: str = DEFAULT_RATIO, seed: int = 0
) -> dict[str, list[Sample]]:
    """Split samples, balanced by class, keeping bursts, near-duplicates and augmented copies together.

    Args:
        samples: The samples to split.
        class_count: The number of classes that their labels index.
        ratio: `train:val` or `train:val:test`.
        seed: The same seed gives the same split.

    Returns:
        The samples of each split, in their original order.
    """
    fractions = parse_ratio(ratio)
    groups = group_images([sample.path for sample in samples])
    if (group_count := groups.max(initial=-1) + 1) < len(fractions):
        raise TomatodetError(
            f"{len(fractions)} splits need {len(fractions)} distinct images, and these {len(samples)} count "
            f"as {group_count} with duplicates and bursts merged: add images"
        )
    counts = np.zeros((group_count, 1 + class_count))
    for group, sample in zip(groups, samples, strict=True):
        counts[group, 0] += 1
        counts[group, 1:] += np.bincount(sample.labels[~sample.crowd], minlength=class_count)
    split_indices = _assign_groups(counts, np.array(list(fractions.values())), seed)[groups]
    return {
        split: [samples[index] for index in np.flatnonzero(split_indices == split_index)]
        for split_index, split in enumerate(fractions)
    }


def describe_splits(splits: dict[str, list[Sample]]) -> str:
    """Return the split sizes as text, such as `80 train, 20 val images`."""
    sizes = ", ".join(f"{len(samples)} {split}" for split, samples in splits.items())
    return sizes.removesuffix(" all") + " images"


def _get_relative_path(dataset: Dataset, sample: Sample) -> str:
    return sample.path.relative_to(dataset.root).as_posix()


def _apply_recorded_split(
    dataset: Dataset, samples: list[Sample], recorded: dict[str, list[str]]
) -> dict[str, list[Sample]]:
    """Match samples by relative path or, if they were moved, by a unique stem."""
    by_path = {path: split for split in SPLITS for path in recorded.get(split, ())}
    stems = {path: PurePosixPath(path).stem for path in by_path}
    stem_counts = Counter(stems.values())
    by_stem = {stem: by_path[path] for path, stem in stems.items() if stem_counts[stem] == 1}
    splits: dict[str, list[Sample]] = {split: [] for split in SPLITS}
    for sample in samples:
        if split := by_path.get(_get_relative_path(dataset, sample)) or by_stem.get(sample.path.stem):
            splits[split].append(sample)
    return {split: members for split, members in splits.items() if members}


def ensure_val_split(
    dataset: Dataset, recorded: dict[str, list[str]] | None = None
) -> tuple[Dataset, dict[str, list[str]] | None]:
    """Give a dataset a val split, taken from train or from the unsplit images and never from test.

    Args:
        dataset: Returned unchanged if it has a val split.
        recorded: An earlier split to repeat, as relative paths by split. If it names none of these images,
            all of them are unseen and become val.

    Returns:
        The dataset, and the record of the split if one had to be made.
    """
    samples = dataset.splits.get("train") or dataset.splits.get("all")
    if "val" in dataset.splits or not samples:
        return dataset, None
    reason = f"{dataset.root} has no val split"
    if recorded is None:
        splits = split_samples(samples, len(dataset.classes))
        logger.info(
            f"{reason}, so it is split {DEFAULT_RATIO} as `data split` does: {describe_splits(splits)}"
        )
    elif "val" in (splits := _apply_recorded_split(dataset, samples, recorded)):
        logger.info(f"{reason}, so the one recorded in the weights is used: {describe_splits(splits)}")
        if unrecorded_count := len(samples) - sum(map(len, splits.values())):
            logger.warning(f"{unrecorded_count} images are not in that record and are left out")
    else:
        splits = {"val": samples}
        logger.info(f"{reason}, and the weights record none for it: all of its images count as val")
    record = {
        split: [_get_relative_path(dataset, sample) for sample in members]
        for split, members in splits.items()
    }
    if "test" in dataset.splits:
        splits["test"] = dataset.splits["test"]
    return replace(dataset, splits=splits), record


def select_split(
    dataset: Dataset, split: str, recorded: dict[str, list[str]] | None = None
) -> tuple[str, list[Sample]]:
    """Select the samples to evaluate.

    Args:
        dataset: The dataset.
        split: `train`, `val`, `test` or `all`.
        recorded: The split that training made, if any; see `ensure_val_split`.

    Returns:
        The name of the selected split and its samples. For `val` in a dataset of one split, that is `all`.
    """
    all_samples = dataset.get_samples()
    if split == "all":
        return split, all_samples
    if split not in dataset.splits and recorded:
        dataset, _ = ensure_val_split(dataset, recorded)
    if dataset.splits.get(split):
        return split, dataset.splits[split]
    if split == "val" and len(dataset.splits) == 1:
        logger.info(f"{dataset.root} has no val split, so all of its {len(all_samples)} images are scored.")
        return "all", all_samples
    choices = dict.fromkeys([*(name for name, samples in dataset.splits.items() if samples), "all"])
    raise TomatodetError(f"{dataset.root} has no {split} images: `split` can be {', '.join(choices)}")
