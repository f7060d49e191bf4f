"""Large images: the accuracy that tiling gains on mosaics of val images, and its speed against SAHI.

Both sides run INT8 on OpenVINO, on the same tiles and the full image. SAHI's briefly trained model has few
detections, which spares it most of its merging.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from benchmark_inputs import PEERS, add_input_options, get_weights, load_val_images, prepare_peer_weights
from timing import compare_timers, create_timer, format_duration, open_peer_worker, print_table

from tomatodet import Detector
from tomatodet.data.image_io import read_image
from tomatodet.data.load import load_dataset
from tomatodet.evaluation.metrics import compute_metrics
from tomatodet.inference.tiling import OVERLAP
from tomatodet.structures.sample import Sample

TILE = 640


def stack_images(images: list[np.ndarray], column_count: int) -> np.ndarray:
    starts = range(0, len(images), column_count)
    return np.vstack([np.hstack(images[start : start + column_count]) for start in starts])


def create_mosaic(samples: list[Sample], column_count: int, scale: float = 1) -> tuple[np.ndarray, Sample]:
    """Return images of one size, resized by `scale`, in a grid, with their annotations."""
    images = [
        cv2.resize(read_image(sample.path), None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
        for sample in samples
    ]
    mosaic = stack_images(images, column_count)
    offsets = [
        np.multiply(divmod(index, column_count), images[0].shape[:2])[::-1] for index in range(len(images))
    ]
    pairs = list(zip(samples, offsets, strict=True))
    return mosaic, Sample(
        samples[0].path,
        width=mosaic.shape[1],
        height=mosaic.shape[0],
        labels=np.concatenate([sample.labels for sample in samples]),
        boxes=np.concatenate([sample.boxes * scale + np.tile(offset, 2) for sample, offset in pairs]),
        crowd=np.concatenate([sample.crowd for sample in samples]),
        polygons=[polygon * scale + offset for sample, offset in pairs for polygon in sample.get_polygons()],
    )


def measure_accuracy(args: argparse.Namespace) -> Iterator[list[str]]:
    """Yield the mAP50 by label score of `predict` at a threshold of 0.05, with the mean time per image."""
    dataset = load_dataset(args.data)
    val = [sample for sample in dataset.splits["val"] if (sample.width, sample.height) == (480, 640)]
    cases = {
        "Mosaic of 40, 3840x3200": [create_mosaic(val[:40], 8)],
        "Mosaics of 6, 1440x1280": [create_mosaic(val[start : start + 6], 3) for start in range(0, 36, 6)],
        "Close-ups enlarged to 3024x4032": [create_mosaic([sample], 1, 6.3) for sample in val[:40:5]],
    }
    for model_name in args.models:
        backend = Detector(get_weights(model_name, args)).backend
        for case_name, mosaics in cases.items():
            images, samples = zip(*mosaics, strict=True)
            cells = []
            for tile in (0, None, TILE):
                detector = Detector(backend, conf=0.05, tile=tile)
                detector(images[0])  # compiles the input shapes
                start = time.perf_counter()
                detections = list(map(detector, images))
                seconds = (time.perf_counter() - start) / len(images)
                ranked = [replace(result, scores=result.label_scores) for result in detections]
                map50 = compute_metrics(samples, dataset.classes, ranked).map50
                cells.append(f"{map50:.3f} ({format_duration(seconds)})")
            yield [case_name, model_name, *cells]


def measure_speed(args: argparse.Namespace) -> Iterator[list[object]]:
    """Yield the time from a decoded 4032x3024 mosaic of val images to merged detections."""
    image = np.ascontiguousarray(stack_images(load_val_images(args.data)[:49], 7)[:3024, :4032])
    with (
        TemporaryDirectory() as directory,
        open_peer_worker(Path(__file__).with_name("peer_tiling.py")) as call_peer,
    ):
        np.save(image_file := Path(directory, "image.npy"), image)
        for model_name in args.models:
            detector = Detector(get_weights(model_name, args), tile=TILE)
            weights, data_yaml = prepare_peer_weights(model_name, args, call_peer)
            for precision in args.precisions:
                peer_model = call_peer("export", weights, precision, data_yaml, (TILE, TILE))
                time_peer = partial(call_peer, "slice", peer_model, image_file, TILE, OVERLAP)
                comparison = compare_timers(create_timer(partial(detector, image)), time_peer, args.rounds)
                yield [
                    model_name,
                    f"{PEERS[model_name]}, {precision}",
                    len(detector(image)),
                    *comparison.format_cells(),
                ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_input_options(parser)
    parser.add_argument("--models", nargs="+", default=["afbf-yolo-edge", "afbf-yolo"], choices=PEERS)
    parser.add_argument(
        "--precisions", nargs="+", default=["int8"], choices=["int8", "default"], help="the peer's exports"
    )
    parser.add_argument("--only", nargs="+", choices=["accuracy", "speed"], default=["accuracy", "speed"])
    args = parser.parse_args()
    if "accuracy" in args.only:
        header = ["mAP50 (time) on", "Model", "`--tile 0`", "Default", f"`--tile {TILE}`"]
        print_table(header, measure_accuracy(args))
    if "speed" in args.only:
        header = [f"4032x3024, {TILE} px tiles", "SAHI over", "Detections", "Time", "SAHI's time", "Speed-up"]
        print_table(header, measure_speed(args))


if __name__ == "__main__":
    main()
