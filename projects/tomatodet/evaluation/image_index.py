"""Identifying a dataset's images by the file names and COCO ids that result files use."""

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from tomatodet.data.dataset import Dataset
from tomatodet.data.image_io import walk_directory
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.text import read_text

MAX_JSON_BYTES = 1_000_000_000


class CocoIds(NamedTuple):
    """The ids of a COCO annotation file."""

    file_names: dict[Any, str]  # by image id
    class_names: dict[Any, str]  # by category id


def _count_common_suffix(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(takewhile(bool, map(eq, reversed(first), reversed(second))))


class ImageIndex:
    """Resolves a path from another machine or tool to a sample, by the longest common path suffix.

    Args:
        dataset: All images, so that a name of another split is not mistaken for one of `samples`.
        samples: The images to be scored.
    """

    def __init__(self, dataset: Dataset, samples: Sequence[Sample]) -> None:
        self._dataset = dataset
        self._index_by_path = {sample.path: index for index, sample in enumerate(samples)}
        self._paths_by_stem = defaultdict(list)
        for sample in dataset.get_samples():
            # Some tools convert a numeric stem to an integer.
            self._paths_by_stem[sample.path.stem.lstrip("0")].append(sample.path)

    def find_sample(self, name: object) -> int | None:
        """Return the index in `samples` of the image with this path or stem, or None."""
        query = PureWindowsPath(str(name))  # splits at both kinds of slash
        paths = self._paths_by_stem.get(query.name.lstrip("0")) or self._paths_by_stem.get(
            query.stem.lstrip("0"), []
        )
        lengths = [_count_common_suffix(query.parts, path.absolute().parts) for path in paths]
        max_length = max(lengths, default=0)
        indices = [
            self._index_by_path[path]
            for path, length in zip(paths, lengths, strict=True)
            if length == max_length and path in self._index_by_path
        ]
        if len(indices) > 1:
            raise TomatodetError(f"{name} could be any of {len(indices)} images: give it with its directory")
        return indices[0] if indices else None

    def read_coco_ids(self, split: str = "") -> CocoIds:
        """Return the ids of the dataset's COCO file that covers most of `samples`; empty if there is none.

        Args:
            split: Among files that cover equally many, one with this text in its path is preferred.
        """
        best_ids, best_rank = CocoIds({}, {}), (0, True)
        if "coco" not in self._dataset.format:
            return best_ids
        root = self._dataset.root
        for directory, names in walk_directory(root):
            for path in (directory / name for name in names if name.lower().endswith(".json")):
                try:
                    content = json.loads(read_text(path, MAX_JSON_BYTES))
                    ids = CocoIds(
                        {image["id"]: image["file_name"] for image in content["images"]},
                        {category["id"]: category["name"] for category in content["categories"]},
                    )
                    covered_count = sum(
                        self.find_sample(name) is not None for name in ids.file_names.values()
                    )
                except (TomatodetError, KeyError, TypeError, ValueError, RecursionError):
                    continue  # not a COCO file
                rank = covered_count, split in str(path.relative_to(root)).lower()
                if rank > best_rank:
                    best_ids, best_rank = ids, rank
        return best_ids
