"""`tomatodet data split`."""

from dataclasses import replace
from pathlib import Path

from tomatodet.data.export import open_dataset_directory, parse_format, select_lossless_format, write_dataset
from tomatodet.data.load import load_dataset
from tomatodet.data.split import DEFAULT_RATIO, describe_splits, parse_ratio, split_samples
from tomatodet.utils.logging import logger


def split_dataset(
    data: Path | str,
    out: Path | str | None = None,
    *,
    ratio: str = DEFAULT_RATIO,
    seed: int = 0,
    to: str | None = None,
) -> Path:
    """Copy a dataset in new splits. Existing splits are pooled, but test stays if `ratio` has two terms.

    Args:
        data: The dataset's directory, or its `data.yaml`.
        out: A new or empty directory; by default a new one in `runs/`.
        ratio: `train:val` or `train:val:test`.
        seed: The same seed gives the same split.
        to: The output format; by default the dataset's own if that is lossless, and otherwise COCO.

    Returns:
        The output directory.
    """
    fractions, format = parse_ratio(ratio), to and parse_format(to)
    dataset = load_dataset(data)
    keeps_test = "test" in dataset.splits and "test" not in fractions and len(dataset.splits) > 1
    kept_splits = {"test": dataset.splits["test"]} if keeps_test else {}
    pooled_names = [name for name in dataset.splits if name not in kept_splits]
    if len(pooled_names) > 1:
        logger.info(f"{' and '.join(pooled_names)} are pooled and split again")
    samples = [sample for name in pooled_names for sample in dataset.splits[name]]
    with open_dataset_directory(out, "split", dataset) as (directory, staging):
        splits = split_samples(samples, len(dataset.classes), ratio, seed) | kept_splits
        write_dataset(replace(dataset, splits=splits), format or select_lossless_format(dataset), staging)
    logger.info(describe_splits(splits))
    return directory
