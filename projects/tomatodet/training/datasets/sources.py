"""Loading one or several labelled directories as one dataset with a val split."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tomatodet.data.dataset import Dataset
from tomatodet.data.load import load_dataset
from tomatodet.data.split import ensure_val_split
from tomatodet.data.validation.checks import validate_for_training
from tomatodet.structures.class_names import get_class_key, normalize_class_name
from tomatodet.structures.sample import Sample

RecordedSplit = dict[str, list[str]]

_loaded: ContextVar[dict[str, "Sources"] | None] = ContextVar("loaded_sources", default=None)


@dataclass
class Sources:
    """The merged content of the data roots.

    Attributes:
        dataset: All samples, with labels that index `dataset.classes`.
        source_indices: The index of each image's data root, by image path.
        recorded_split: The split that had to be generated, as paths within the data roots, or None.
    """

    dataset: Dataset
    source_indices: dict[Path, int]
    recorded_split: RecordedSplit | None
    _validated: bool = field(default=False, init=False)

    def validate(self) -> None:
        """Raise on faults that make training pointless, and log the warnings, once."""
        if not self._validated:
            validate_for_training(self.dataset)
            self._validated = True


@contextmanager
def reuse_loaded_sources() -> Iterator[None]:
    """Within this context, `load_sources` reads, splits and validates the same data only once."""
    token = _loaded.set({})
    try:
        yield
    finally:
        _loaded.reset(token)


def load_sources(
    data_roots: Sequence[str | Path], ann_file: str = "", recorded_split: RecordedSplit | None = None
) -> Sources:
    """Load and merge labelled directories. Each one without a val split is split on its own.

    Args:
        data_roots: The directories, in any format.
        ann_file: Read only this annotation file, and do not split it.
        recorded_split: An earlier `Sources.recorded_split` to repeat.
    """
    cache = _loaded.get()
    key = repr(([str(root) for root in data_roots], ann_file, recorded_split and dict(recorded_split)))
    if cache is not None and key in cache:
        return cache[key]
    datasets, records = [], []
    for index, root in enumerate(data_roots):
        prefix = f"{index}:" if index else ""
        if ann_file:
            datasets.append(load_dataset(root, ann_file=ann_file))
            continue
        dataset, record = ensure_val_split(load_dataset(root), _select_record(recorded_split, prefix))
        datasets.append(dataset)
        records += [(prefix + split, paths) for split, paths in (record or {}).items()]
    indices = {sample.path: index for index, each in enumerate(datasets) for sample in each.get_samples()}
    sources = Sources(merge_datasets(datasets), indices, dict(records) or None)
    if cache is not None:
        cache[key] = sources
    return sources


def _select_record(recorded_split: RecordedSplit | None, prefix: str) -> RecordedSplit | None:
    """One data root's part of a record. From the second root on, keys are `INDEX:SPLIT`."""
    if recorded_split is None:
        return None
    keys = (split for split in ("train", "val") if prefix + split in recorded_split)
    return {split: list(recorded_split[prefix + split]) for split in keys}


def merge_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Concatenate the splits. Classes match by name, and by synonym where the class lists differ."""
    if len(datasets) == 1:
        return datasets[0]
    annotated = [each for each in datasets if any(len(sample.labels) for sample in each.get_samples())]
    same_classes = len({frozenset(map(get_class_key, each.classes)) for each in annotated}) == 1
    get_key = get_class_key if same_classes else normalize_class_name
    spellings: dict[str, dict[str, str]] = {}
    for dataset in annotated:
        for name in dataset.classes:
            spellings.setdefault(get_key(name), {}).setdefault(get_class_key(name), name)
    class_ids = {key: index for index, key in enumerate(spellings)}
    classes = tuple(
        next(iter(names.values())) if len(names) == 1 else key for key, names in spellings.items()
    )
    splits: dict[str, list[Sample]] = {}
    for dataset in datasets:
        lookup = np.array([class_ids.get(get_key(name), -1) for name in dataset.classes], np.int64)
        for split, samples in dataset.splits.items():
            splits.setdefault(split, []).extend(replace(each, labels=lookup[each.labels]) for each in samples)
    root = Path(os.path.commonpath([dataset.root.absolute() for dataset in datasets]))
    return Dataset(root, datasets[0].format, classes, splits)
