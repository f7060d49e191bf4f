"""Groups of images that must share a split: augmented copies, near-duplicates and bursts."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from tomatodet.data.hash_search import HashSearch, merge_components
from tomatodet.data.image_hash import compute_image_hash
from tomatodet.data.image_io import read_capture_time
from tomatodet.utils.parallel import parallel_map
from tomatodet.utils.progress import track_progress

# Looser than a duplicate, to include the next frame of a slow pan. Unrelated images differ by about 110 bits.
MAX_SIMILAR_DISTANCE = 56
MAX_BURST_GAP_SECONDS = 2
_MISS_PROBABILITY = 0.01  # at MAX_SIMILAR_DISTANCE; for a duplicate this gives less than 1e-12

_AUGMENTATION = (
    r"(aug(mented)?|[hv]?flip(ped)?|mirror(ed)?|blur(red)?|nois[ey]|rot(ated?|ation)?|scal(ed?|ing))"
)
_CERTAIN_COPY_AFFIX = re.compile(r"(_(jpe?g|png))*\.rf\..+|_aug-(flip|blur|noise|rotation|scaling).*")
_LIKELY_COPY_AFFIX = re.compile(rf"([ _.-]{_AUGMENTATION}([_-]?\d+)?)+$|^({_AUGMENTATION}\d*[_-])+")
_TIMESTAMP = re.compile(r"(20\d\d)-?(\d\d)-?(\d\d)[ _T-]?(\d\d)[._-]?(\d\d)[._-]?(\d\d)")


def find_copies_by_name(paths: Sequence[Path]) -> Iterator[list[int]]:
    """Yield the indices of each image and its copies by `data augment`, Roboflow or common scripts."""
    stems = [path.stem.lower() for path in paths]
    existing_stems, groups = set(stems), defaultdict(list)
    for index, stem in enumerate(stems):
        name = _CERTAIN_COPY_AFFIX.sub("", stem)
        original_name = _LIKELY_COPY_AFFIX.sub("", name)
        # `row_blur_7` is a copy only if there is a `row`.
        groups[original_name if original_name in existing_stems else name].append(index)
    for name, members in groups.items():
        if any(stems[index] != name for index in members):
            yield members


def _read_timestamp(path: Path) -> datetime | None:
    if match := _TIMESTAMP.search(read_capture_time(path).replace(":", "-") or path.stem):
        with suppress(ValueError):
            return datetime.strptime("".join(match.groups()), "%Y%m%d%H%M%S")
    return None


def _find_bursts(paths: Sequence[Path]) -> Iterator[list[int]]:
    """Yield the indices of images taken within seconds. A continuous capture is cut into segments."""
    max_length = max(10, len(paths) // 20)
    captures = sorted((time, index) for index, path in enumerate(paths) if (time := _read_timestamp(path)))
    burst = [index for _, index in captures[:1]]
    for (previous_time, _), (time, index) in pairwise(captures):
        if len(burst) == max_length or (time - previous_time).total_seconds() > MAX_BURST_GAP_SECONDS:
            yield burst
            burst = []
        burst.append(index)
    yield burst


def group_images(paths: Sequence[Path]) -> np.ndarray:
    """Return (N,) the group of each image, numbered from 0 in order of first appearance."""
    hashes = list(track_progress(parallel_map(compute_image_hash, paths), "Hashing images", len(paths)))
    edges = [
        edge for group in chain(find_copies_by_name(paths), _find_bursts(paths)) for edge in pairwise(group)
    ]
    groups = merge_components(np.arange(len(paths)), *np.array(edges, np.int64).reshape(-1, 2).T)
    return HashSearch(hashes, hashes, MAX_SIMILAR_DISTANCE, _MISS_PROBABILITY).find_components(groups)
