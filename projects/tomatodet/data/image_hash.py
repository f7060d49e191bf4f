"""Perceptual hashes, which identify an image after resizing, re-encoding, flips and 90-degree rotations.

A hash holds the signs of the 16 x 16 lowest DCT frequencies of the gray image. Weights files store these
hashes, so a change to them would break leak detection for existing weights.
"""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from tomatodet.data.hash_search import HASH_SIDE, HashSearch
from tomatodet.data.image_io import read_image

MAX_DUPLICATE_DISTANCE = 32  # bits
BLANK_HASH = "0" * (HASH_SIDE * HASH_SIDE // 4)  # of a uniform image; it matches nothing
_MISS_PROBABILITY = 1e-6


def compute_image_hash(path: Path | str) -> str:
    """Return the image's hash as 64 hexadecimal digits, for `find_near_duplicates`."""
    status = os.stat(path)
    return _hash_file(os.path.abspath(path), status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=1 << 18)
def _hash_file(path: str, mtime_ns: int, size: int) -> str:
    """`mtime_ns` and `size` are only part of the cache key."""
    gray = cv2.cvtColor(read_image(path, min_side=160), cv2.COLOR_BGR2GRAY).astype(np.float32)
    if np.ptp(gray) < 2:
        return BLANK_HASH
    spectrum = cv2.dct(cv2.resize(gray, (64, 64), interpolation=cv2.INTER_AREA))
    return np.packbits(spectrum[:HASH_SIDE, :HASH_SIDE] > 0).tobytes().hex()


def find_duplicate_indices(hashes: Sequence[str], others: Sequence[str]) -> np.ndarray:
    """Return, for each of the N `hashes`, the index of a near-duplicate in `others`, or -1. Shape (N,)."""
    return HashSearch(hashes, others, MAX_DUPLICATE_DISTANCE, _MISS_PROBABILITY).find_matches()


def find_near_duplicates(hashes: Sequence[str], others: Sequence[str]) -> np.ndarray:
    """Return an (N,) bool mask of the `hashes` that have a near-duplicate in `others`."""
    return find_duplicate_indices(hashes, others) >= 0
