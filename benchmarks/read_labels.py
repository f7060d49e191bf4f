"""First and cached loads of 10,000 images with 500,000 boxes, beside supervision and Ultralytics."""

import argparse
import os
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from timing import (
    PEER_PYTHON,
    compare_timers,
    create_timer,
    format_duration,
    open_peer_worker,
    print_table,
    run_process,
)

from tomatodet.data.export import encode_annotations
from tomatodet.data.formats.coco import encode_coco
from tomatodet.data.image_io import write_image
from tomatodet.data.load import load_dataset
from tomatodet.data.synthetic import render_scene
from tomatodet.structures.sample import Sample

CLASSES = ("green", "turning", "ripe", "fully_ripe")
BOXES_PER_IMAGE = 50
# Each peer, and whether both sides load from their caches.
COMPARISONS = {
    "yolo": [("ultralytics", False), ("supervision", False), ("ultralytics", True)],
    "coco": [("supervision", False)],
    "voc": [("supervision", False)],
}


def write_benchmark_dataset(root: Path, format: str, image_count: int, image: Path) -> Path:
    """Write hard links to one 640 x 480 `image`, each with its own random boxes, and return `root`."""
    rng, samples = np.random.default_rng(0), []
    (root / "images").mkdir(parents=True)
    (root / "labels").mkdir()
    for index in range(image_count):
        os.link(image, path := root / "images" / f"{index:06d}.jpg")
        top_left = rng.uniform(0, (580, 420), (BOXES_PER_IMAGE, 2))
        boxes = np.hstack([top_left, top_left + rng.uniform(10, 60, top_left.shape)]).astype(np.float32)
        labels = rng.integers(len(CLASSES), size=len(boxes))
        samples.append(Sample(path, 640, 480, labels, boxes, np.zeros(len(boxes), bool)))
    if format == "coco":
        (root / "labels" / "all.json").write_bytes(encode_coco(samples, CLASSES))
    else:
        for sample in samples:
            name = sample.path.with_suffix(".txt" if format == "yolo" else ".xml").name
            (root / "labels" / name).write_bytes(encode_annotations(format, sample, CLASSES))
    (root / "data.yaml").write_text(f"names: [{', '.join(CLASSES)}]\n")
    for path in root.rglob("*"):
        os.utime(path, (1e9, 1e9))  # files that were modified a moment ago are not cached
    return root


def clear_cache() -> None:
    shutil.rmtree(os.environ["TOMATODET_CACHE"], ignore_errors=True)


def time_load(root: Path, image_count: int, is_cached: bool) -> float:
    """Return the seconds of one load. A first load includes writing the cache, as the peer's does."""

    def load() -> None:
        box_count = sum(len(sample.boxes) for sample in load_dataset(root).get_samples())
        assert box_count == image_count * BOXES_PER_IMAGE

    if is_cached:
        load()
    else:
        clear_cache()
    return create_timer(load)()


def measure_rows(directory: Path, formats: list[str], image_count: int, rounds: int) -> Iterator[list[str]]:
    write_image(image := directory / "image.jpg", render_scene(0).image)
    small_count = image_count // 10
    with open_peer_worker(Path(__file__).with_name("peer_read_labels.py")) as call_peer:
        for format in formats:
            small_root = write_benchmark_dataset(directory / f"{format}-small", format, small_count, image)
            root = write_benchmark_dataset(directory / format, format, image_count, image)
            script = f"from tomatodet import load_dataset; load_dataset({str(root)!r})"
            for peer, is_cached in COMPARISONS[format]:
                call_peer(peer, format, small_root, small_count * BOXES_PER_IMAGE, False)  # its imports
                small_seconds = min(time_load(small_root, small_count, is_cached) for _ in range(3))
                result = compare_timers(
                    partial(time_load, root, image_count, is_cached),
                    partial(call_peer, peer, format, root, image_count * BOXES_PER_IMAGE, is_cached),
                    rounds,
                    warm_up=is_cached,
                )
                if not is_cached:
                    clear_cache()
                memory = f"{run_process([sys.executable, '-c', script]).peak_megabytes:.0f} MB"
                load_type = "cached" if is_cached else "first"
                yield [
                    format,
                    load_type,
                    peer,
                    *result.format_cells(),
                    format_duration(small_seconds),
                    memory,
                ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--formats", nargs="+", choices=list(COMPARISONS), default=["yolo", "coco"])
    args = parser.parse_args()
    if not PEER_PYTHON.exists():
        sys.exit("the peers are not installed: run `make .venv-peer`")
    header = ["Format", "Load", "Peer", "Ours", "Peer's", "Speed-up", "Ours at a tenth", "Our peak memory"]
    with TemporaryDirectory() as directory:
        os.environ["TOMATODET_CACHE"] = os.path.join(directory, "cache")
        print_table(header, measure_rows(Path(directory), args.formats, args.images, args.rounds))
