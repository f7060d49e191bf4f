"""`tomatodet data augment`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tomatodet.data.dataset import Dataset
from tomatodet.data.export import open_dataset_directory, parse_format, select_lossless_format, write_dataset
from tomatodet.data.image_io import HEIF_SUFFIXES, copy_image, get_image_suffix, read_image, write_image
from tomatodet.data.load import load_dataset
from tomatodet.data.offline_augment import generate_augmentations
from tomatodet.data.split import describe_splits, ensure_val_split
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger
from tomatodet.utils.progress import track_progress

_SLOW_ENCODING_SUFFIXES = HEIF_SUFFIXES | {".avif"}  # their augmented copies are JPEG


def _write_augmented_images(dataset: Dataset, directory: Path, seed: int) -> Iterator[Sample]:
    """Originals and copies share one directory tree, so that colliding names get the same prefixes."""
    rng = np.random.default_rng(seed)
    for sample in track_progress(dataset.splits["train"], "Augmenting"):
        original = (directory / sample.path.relative_to(dataset.root)).with_suffix(
            get_image_suffix(sample.path)
        )
        original.parent.mkdir(parents=True, exist_ok=True)
        copy_image(sample.path, original)
        yield replace(sample, path=original)
        suffix = ".jpg" if original.suffix.lower() in _SLOW_ENCODING_SUFFIXES else original.suffix
        for name, image, augmented in generate_augmentations(read_image(sample.path), sample, rng):
            path = original.with_name(f"{original.stem}_aug-{name}{suffix}")
            while path.exists() or sample.path.with_name(path.name).exists():
                path = path.with_stem(f"{path.stem}_aug")
            write_image(path, image)
            yield replace(augmented, path=path)


def augment_dataset(
    data: Path | str, out: Path | str | None = None, *, seed: int = 0, to: str | None = None
) -> Path:
    """Copy a dataset, adding five augmented copies of each training image.

    A dataset without splits is split first, so that no copy of a val image is trained on.

    Args:
        data: The dataset's directory, or its `data.yaml`.
        out: A new or empty directory; by default a new one in `runs/`.
        seed: The same seed gives the same copies.
        to: The output format; by default the dataset's own if that is lossless, and otherwise COCO.

    Returns:
        The output directory.
    """
    format = to and parse_format(to)
    dataset = load_dataset(data)
    if not dataset.splits.keys() & {"train", "all"}:
        raise TomatodetError(f"{dataset.root} has no training images, and only those are augmented")
    with (
        open_dataset_directory(out, "augment", dataset) as (directory, staging),
        TemporaryDirectory(prefix=".", dir=staging) as temporary_directory,
    ):
        if "all" in dataset.splits:
            dataset, _ = ensure_val_split(dataset)
        train_samples = list(_write_augmented_images(dataset, Path(temporary_directory), seed))
        dataset = replace(dataset, splits=dataset.splits | {"train": train_samples})
        write_dataset(dataset, format or select_lossless_format(dataset), staging)
    logger.info(describe_splits(dataset.splits))
    return directory
