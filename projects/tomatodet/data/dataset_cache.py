"""A cache of loaded datasets, as MessagePack in the user's cache directory.

An entry's key covers the path, size, modification time and change time of each of the dataset's files, and
the source code that reads them.
"""

import hashlib
import os
import time
from collections.abc import Callable
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path

import msgspec
import numpy as np
import PIL

from tomatodet.data.dataset import Dataset
from tomatodet.data.discovery.classes import find_parent_metadata
from tomatodet.data.discovery.listing import Listing
from tomatodet.data.validation.issues import ValidationIssue
from tomatodet.structures.sample import Sample
from tomatodet.utils.cache import load_or_create

MIN_FILE_COUNT = 200  # a smaller dataset loads in milliseconds
# FAT's timestamps are this coarse, so a more recent file could change again without changing its timestamps.
MIN_FILE_AGE_SECONDS = 2.0
_VOLATILE_SUFFIXES = (".cache", ".log")  # other tools rewrite these, and loading never reads them
_SOURCE_PATTERNS = ("data/**/*.py", "structures/*.py", "utils/text.py")


class _CachedSample(msgspec.Struct, array_like=True, gc=False):
    directory_index: int
    file_name: bytes  # a file name need not be UTF-8
    width: int
    height: int
    box_count: int
    polygon_sizes: list[int]  # the number of points of each annotation's polygon, or 0; empty without any
    difficult: list[int] | None


class _CachedDataset(msgspec.Struct, array_like=True):
    format: str
    classes: tuple[str, ...]
    splits: dict[str, list[_CachedSample]]
    image_directories: list[bytes]
    issues: list[tuple[str, bytes, bytes, bool, int]]  # the fields of ValidationIssue
    # The arrays of all samples, concatenated.
    labels: bytearray
    boxes: bytearray
    crowd: bytearray
    points: bytearray


@cache
def _hash_source_code() -> str:
    package = Path(__file__).parents[1]
    digest = hashlib.sha256(f"{np.__version__} {PIL.__version__} {msgspec.__version__}".encode())
    for path in sorted(path for pattern in _SOURCE_PATTERNS for path in package.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _hash_file_states(listing: Listing, extra_files: list[Path]) -> str | None:
    """Return a digest of the files' names and states, or None if one is missing or too recent."""
    entry_paths = (entry.path for resolved in listing.data_yamls for entry in resolved.entries)
    image_lists = [path for path in entry_paths if path and path.is_file()]
    names = list(map(str, (*extra_files, *image_lists, *find_parent_metadata(listing.root))))
    for directory, file_names in listing.file_names.items():
        prefix = os.path.join(directory, "")
        names += [prefix + name for name in file_names if not name.endswith(_VOLATILE_SUFFIXES)]
    try:
        states = [(state.st_mtime_ns, state.st_ctime_ns, state.st_size) for state in map(os.stat, names)]
        table = np.array(states, np.int64).reshape(-1, 3)
    except (OSError, OverflowError):  # a dangling link; a timestamp outside the years 1678 to 2262
        return None
    if (np.abs(table[:, 0] - time.time_ns()) < MIN_FILE_AGE_SECONDS * 1e9).any():
        return None
    return hashlib.sha256(os.fsencode("\0".join(names)) + table.tobytes()).hexdigest()


def _concatenate(arrays: list[np.ndarray], dtype: type) -> bytearray:
    return bytearray(np.concatenate(arrays, dtype=dtype)) if arrays else bytearray()


def _encode_dataset(dataset: Dataset) -> bytes:
    directory_indices: dict[str, int] = {}

    def encode_sample(sample: Sample) -> _CachedSample:
        directory, name = os.path.split(sample.path)
        return _CachedSample(
            directory_indices.setdefault(directory, len(directory_indices)),
            os.fsencode(name),
            sample.width,
            sample.height,
            len(sample.labels),
            [0 if polygon is None else len(polygon) for polygon in sample.polygons or ()],
            None if sample.difficult is None else sample.difficult.tolist(),
        )

    splits = {split: list(map(encode_sample, members)) for split, members in dataset.splits.items()}
    samples = dataset.get_samples()
    polygons = [polygon for sample in samples for polygon in sample.polygons or () if polygon is not None]
    cached = _CachedDataset(
        dataset.format,
        dataset.classes,
        splits,
        list(map(os.fsencode, directory_indices)),
        [
            (i.kind, os.fsencode(i.path), os.fsencode(i.message), i.is_error, i.count)
            for i in dataset.problems
        ],
        _concatenate([sample.labels for sample in samples], np.int64),
        _concatenate([sample.boxes for sample in samples], np.float32),
        _concatenate([sample.crowd for sample in samples], bool),
        _concatenate(polygons, np.float32),
    )
    return msgspec.msgpack.encode(cached)


def _decode_dataset(content: bytes, listing: Listing) -> Dataset:
    cached = msgspec.msgpack.decode(content, type=_CachedDataset)
    labels, crowd = np.frombuffer(cached.labels, np.int64), np.frombuffer(cached.crowd, bool)
    boxes = np.frombuffer(cached.boxes, np.float32).reshape(-1, 4)
    points = np.frombuffer(cached.points, np.float32).reshape(-1, 2)
    splits: dict[str, list[Sample]] = {split: [] for split in cached.splits}
    directories = [Path(os.fsdecode(name)) for name in cached.image_directories]
    box_offset = point_offset = 0
    for split, members in cached.splits.items():
        for member in members:
            rows = slice(box_offset, box_offset := box_offset + member.box_count)
            path = directories[member.directory_index] / os.fsdecode(member.file_name)
            sample = Sample(path, member.width, member.height, labels[rows], boxes[rows], crowd[rows])
            if member.polygon_sizes:
                bounds = list(accumulate(member.polygon_sizes, initial=point_offset))
                sample.polygons = [
                    points[start:end] if end > start else None for start, end in pairwise(bounds)
                ]
                point_offset = bounds[-1]
            if member.difficult is not None:
                sample.difficult = np.array(member.difficult, np.uint8)
            splits[split].append(sample)
    issues = [
        ValidationIssue(kind, Path(os.fsdecode(path)), os.fsdecode(message), is_error, count)
        for kind, path, message, is_error, count in cached.issues
    ]
    return Dataset(listing.root, cached.format, cached.classes, splits, issues, listing.directories)


def load_cached_dataset(
    listing: Listing, extra_files: list[Path], options: object, build: Callable[[], Dataset]
) -> Dataset:
    """Return the result of `build`, from the cache if neither the files, the code nor `options` changed.

    Args:
        listing: The files that `build` reads.
        extra_files: Any others that it reads.
        options: Anything else that the result depends on; its `repr` is part of the key.
        build: Loads the dataset on a cache miss.
    """
    file_count = sum(map(len, listing.file_names.values()))
    if file_count < MIN_FILE_COUNT or not (file_states := _hash_file_states(listing, extra_files)):
        return build()
    build_once = cache(build)

    def create_entry() -> bytes:
        dataset = build_once()
        # An error may be transient, such as a failed read from a network drive.
        return b"" if any(issue.is_error for issue in dataset.problems) else _encode_dataset(dataset)

    metadata = (os.path.abspath(listing.root), listing.data_yamls, listing.issues)
    content = load_or_create(("dataset", _hash_source_code(), file_states, metadata, options), create_entry)
    if not content or build_once.cache_info().currsize:
        return build_once()
    return _decode_dataset(content, listing)
