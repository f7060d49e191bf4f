"""The whole `tomatodet predict` process against `yolo predict`, and its time and memory as jobs grow."""

import argparse
import sys
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from benchmark_inputs import (
    PEER_SCRIPT,
    PEERS,
    add_input_options,
    get_weights,
    load_val_images,
    prepare_peer_weights,
)
from timing import (
    PEER_ENV,
    PEER_HOME,
    Comparison,
    ProcessCost,
    format_duration,
    open_peer_worker,
    print_table,
    run_process,
)

from tomatodet.data.image_io import write_image
from tomatodet.data.video_writer import VideoWriter
from tomatodet.structures.letterbox import get_input_shape

FRAME_RATE = 30


def write_images(
    images: list[np.ndarray], count: int, parent: Path, size: tuple[int, int] = (640, 480)
) -> Path:
    """Write `count` JPEG files of (width, height) `size` to a new directory in `parent`, and return it."""
    directory = parent / f"{count} at {size[0]}x{size[1]}"
    for index, image in enumerate(islice(cycle(images), count)):
        write_image(directory / f"{index}.jpg", cv2.resize(image, size))
    return directory


def write_video(images: list[np.ndarray], seconds: int, parent: Path) -> Path:
    """Write a video that shows each image for one second, and return its path."""
    path = parent / f"{seconds} s of video.mp4"
    with VideoWriter(path, FRAME_RATE) as writer:
        for frame_index in range(FRAME_RATE * seconds):
            writer.write(images[frame_index // FRAME_RATE % len(images)])
    return path


def run_predict(source: Path, args: argparse.Namespace) -> ProcessCost:
    with TemporaryDirectory() as out:
        options = ["--weights", get_weights(args.model, args), "--imgsz", args.imgsz, "--out", out]
        return run_process([sys.executable, "-m", "tomatodet", "predict", source, *options])


def run_peer_predict(source: Path, peer_model: str, args: argparse.Namespace) -> ProcessCost:
    height, width = get_input_shape(480, 640, args.imgsz)
    with TemporaryDirectory() as out:
        options = [f"model={peer_model}", f"source={source}", f"imgsz={height},{width}", f"project={out}"]
        return run_process([PEER_HOME / "bin" / "yolo", "predict", *options], PEER_ENV)


def compare_with_peer(
    images: list[np.ndarray], args: argparse.Namespace, parent: Path
) -> Iterator[list[str]]:
    """Yield the time and memory of both commands on one image, on many, and on large ones."""
    with open_peer_worker(PEER_SCRIPT) as call_peer:
        weights, data_yaml = prepare_peer_weights(args.model, args, call_peer)
        peer_model = str(weights)
        if args.precision != "torch":
            shape = get_input_shape(480, 640, args.imgsz)
            peer_model = call_peer("export", weights, args.precision, data_yaml, shape)
    long_rounds = max(args.rounds // 2, 1)
    jobs = [
        (write_images(images, 1, parent), args.rounds),
        (write_images(images, args.image_count, parent), long_rounds),
        (write_images(images, max(args.image_count // 25, 1), parent, (4032, 3024)), long_rounds),
    ]
    for source, round_count in jobs:
        run_predict(source / "0.jpg", args)  # fills the compile cache, as any earlier run would
        rounds = [
            (run_predict(source, args), run_peer_predict(source, peer_model, args))
            for _ in range(round_count)
        ]
        costs_by_side = list(zip(*rounds, strict=True))
        comparison = Comparison(*([cost.seconds for cost in costs] for costs in costs_by_side))
        memory = [f"{median(cost.peak_megabytes for cost in costs):.0f} MB" for costs in costs_by_side]
        yield [source.name, *comparison.format_cells(), *memory]


def measure_growth(images: list[np.ndarray], args: argparse.Namespace, parent: Path) -> Iterator[list[str]]:
    """Yield the time and memory of a directory and of a video, each at two sizes a factor of ten apart."""
    for write_source, size in (write_images, 10 * args.image_count), (write_video, args.video_seconds):
        for source in (write_source(images, max(size // 10, 1), parent), write_source(images, size, parent)):
            cost = run_predict(source, args)
            yield [source.name, format_duration(cost.seconds), f"{cost.peak_megabytes:.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_input_options(parser)
    parser.add_argument("--model", default="afbf-yolo", choices=PEERS)
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument(
        "--precision",
        default="int8",
        choices=["int8", "default", "torch"],
        help="the peer's OpenVINO export, or its .pt file",
    )
    parser.add_argument("--image-count", type=int, default=500)
    parser.add_argument("--growth", action="store_true", help="also ten times the images, and a long video")
    parser.add_argument("--video-seconds", type=int, default=600, help="for --growth")
    args = parser.parse_args()
    images = load_val_images(args.data)[::-1]
    with TemporaryDirectory() as directory:
        header = ["Images", "Time", f"yolo predict, {args.precision}", "Speed-up", "Memory", "Peer's memory"]
        print_table(header, compare_with_peer(images, args, Path(directory)))
        if args.growth:
            print_table(["Input", "Time", "Memory"], measure_growth(images, args, Path(directory)))


if __name__ == "__main__":
    main()
