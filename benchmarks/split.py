"""How splitting and the leak check grow with the number of images.

The images are 32 x 32 pixels of noise, of which a tenth are flipped copies. Decoding and hashing is linear
and grows with the image size, so it has a column of its own. Times are CPU seconds.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np
from timing import format_duration, print_table

from tomatodet.data.image_hash import compute_image_hash, find_near_duplicates
from tomatodet.data.image_io import write_image
from tomatodet.data.split import split_samples
from tomatodet.structures.sample import Sample

CLASS_COUNT, BOXES_PER_IMAGE, IMAGE_SIZE = 4, 10, 32

Result = TypeVar("Result")


def write_samples(directory: Path, count: int) -> list[Sample]:
    rng, samples = np.random.default_rng(count), []
    boxes, crowd = np.tile(np.float32([0, 0, 8, 8]), (BOXES_PER_IMAGE, 1)), np.zeros(BOXES_PER_IMAGE, bool)
    image = np.empty(0)
    for index in range(count):
        is_copy = index % 10 == 9
        image = image[:, ::-1] if is_copy else rng.integers(0, 256, (IMAGE_SIZE, IMAGE_SIZE), np.uint8)
        write_image(path := directory / f"{index}.jpg", image)
        labels = rng.integers(CLASS_COUNT, size=BOXES_PER_IMAGE)
        samples.append(Sample(path, IMAGE_SIZE, IMAGE_SIZE, labels, boxes, crowd))
    return samples


def measure_cpu_time(function: Callable[[], Result]) -> tuple[Result, str]:
    start = time.process_time()
    return function(), format_duration(time.process_time() - start)


def hash_samples(samples: list[Sample]) -> dict[Path, str]:
    return {sample.path: compute_image_hash(sample.path) for sample in samples}


def measure_rows(counts: list[int]) -> Iterator[list[str]]:
    import scipy.sparse.csgraph  # noqa: F401  (imports are not timed)

    for count in counts:
        with TemporaryDirectory() as directory:
            samples = write_samples(Path(directory), count)
            hashes, hash_time = measure_cpu_time(partial(hash_samples, samples))
            splits, split_time = measure_cpu_time(partial(split_samples, samples, CLASS_COUNT))
        train, val = ([hashes[sample.path] for sample in splits[name]] for name in ("train", "val"))
        leaks, leak_time = measure_cpu_time(partial(find_near_duplicates, val, train))
        assert not leaks.any()
        yield [f"{count:,}", hash_time, split_time, leak_time]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[2_000, 20_000, 100_000])
    print_table(["Images", "Hashing", "Splitting", "Leak check"], measure_rows(parser.parse_args().images))
