"""Latency from a decoded image to detections, against Ultralytics at equal precision.

On a CPU both sides run INT8 on OpenVINO, and on a GPU both run float16 on torch. The peer's input is as small
as the image allows at 640 px, and its threshold is set so that it returns as many detections as tomatodet.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from heapq import nlargest
from itertools import product
from pathlib import Path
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
from timing import PeerCall, compare_timers, create_timer, open_peer_worker, print_table

from tomatodet import Detector, list_models
from tomatodet.backends import has_cuda
from tomatodet.data.image_io import read_image
from tomatodet.data.load import load_dataset
from tomatodet.structures.letterbox import get_input_shape

PEER_IMGSZ = 640
IMAGE_NAMES = ("640x480", "400 fruit", "no fruit", "1280x720", "4032x3024")
HEADER = ["Model", "Input", "Peer", "Peer's input", "Image", "Detections", "Time", "Peer's time", "Speed-up"]


def create_crowded_image(data: Path) -> np.ndarray:
    """Return a 640x480 grid of the 400 largest val fruit, each cropped with a margin."""
    crops = []
    for sample in load_dataset(data).splits["val"]:
        image, margins = read_image(sample.path), (sample.boxes[:, 2:] - sample.boxes[:, :2]) / 8
        windows = (sample.boxes + np.hstack([-margins, margins])).clip(0).astype(int)
        crops += [image[top:bottom, left:right] for left, top, right, bottom in windows]
    cells = [
        cv2.resize(crop, (32, 24), interpolation=cv2.INTER_AREA) for crop in nlargest(400, crops, np.size)
    ]
    return np.vstack([np.hstack(cells[row::20]) for row in range(20)])


def create_images(data: Path) -> dict[str, np.ndarray]:
    """Return each of `IMAGE_NAMES`. The plain ones show the val image with the median fruit count."""
    val_images = load_val_images(data)
    median_image = val_images[len(val_images) // 2]
    return {
        "640x480": median_image,
        "400 fruit": create_crowded_image(data),
        "no fruit": np.full_like(median_image, 90),
        "1280x720": cv2.resize(median_image, (1280, 960))[120:840].copy(),
        "4032x3024": cv2.resize(median_image, (4032, 3024)),
    }


def get_peer_precisions(model_name: str, args: argparse.Namespace) -> list[str]:
    """Return the peer's exports to time. YOLO26 has two heads, and either may be the faster."""
    if has_cuda():
        return ["float16"]
    precisions = list(args.precisions)
    if "int8" in precisions and PEERS[model_name].startswith("yolo26"):
        precisions.append("int8-nms-free")
    return precisions


def prepare_peer_model(
    model_name: str, precision: str, shape: tuple[int, int], args: argparse.Namespace, call_peer: PeerCall
) -> str:
    """Return the file or directory that the peer loads for a (height, width) input."""
    weights, data_yaml = prepare_peer_weights(model_name, args, call_peer)
    return str(weights) if has_cuda() else call_peer("export", weights, precision, data_yaml, shape)


def format_input_size(image: np.ndarray, imgsz: int) -> str:
    height, width = get_input_shape(*image.shape[:2], imgsz)
    return f"{width}x{height}"


def measure_latencies(
    args: argparse.Namespace, call_peer: PeerCall, image_file: Path
) -> Iterator[list[object]]:
    """Yield the rows of `HEADER`. A model with another input size than the peer's is timed at both."""
    images = create_images(args.data)
    for model_name in args.models:
        default = Detector(get_weights(model_name, args), tile=0)
        sizes = dict.fromkeys([default.imgsz, PEER_IMGSZ])
        detectors = [Detector(default.backend, imgsz=imgsz, tile=0) for imgsz in sizes]
        for image_name in args.images:
            np.save(image_file, image := images[image_name])
            shape = get_input_shape(*image.shape[:2], PEER_IMGSZ)
            for detector, precision in product(detectors, get_peer_precisions(model_name, args)):
                peer_model = prepare_peer_model(model_name, precision, shape, args, call_peer)
                count = len(detector(image))
                conf, peer_count = call_peer("threshold", peer_model, shape, image_file, count)
                comparison = compare_timers(
                    create_timer(partial(detector, image), args.repeats),
                    partial(call_peer, "time", peer_model, shape, image_file, conf, args.repeats),
                    args.rounds,
                )
                yield [
                    model_name,
                    format_input_size(image, detector.imgsz),
                    f"{PEERS[model_name]}, {precision}",
                    format_input_size(image, PEER_IMGSZ),
                    image_name,
                    f"{count}, {peer_count}",
                    *comparison.format_cells(),
                ]


def measure_peer_accuracy(args: argparse.Namespace, call_peer: PeerCall) -> Iterator[list[object]]:
    """Yield the val mAP50 of each of the peer's exports, near its training size."""
    shape = (320, 320)
    for model_name in args.models:
        for precision in get_peer_precisions(model_name, args):
            peer_model = prepare_peer_model(model_name, precision, shape, args, call_peer)
            yield [
                f"{PEERS[model_name]}, {precision}",
                f"{call_peer('map50', peer_model, shape, args.data):.3f}",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_input_options(parser)
    parser.add_argument(
        "--models", nargs="+", default=[name for name in PEERS if name in list_models()], choices=PEERS
    )
    parser.add_argument("--images", nargs="+", default=IMAGE_NAMES[:2], choices=IMAGE_NAMES)
    parser.add_argument(
        "--precisions",
        nargs="+",
        default=["int8"],
        choices=["int8", "default"],
        help="the peer's CPU exports",
    )
    parser.add_argument("--repeats", type=int, default=20, help="calls in a round")
    parser.add_argument("--accuracy", action="store_true", help="also score the peer's exports")
    args = parser.parse_args()
    with TemporaryDirectory() as directory, open_peer_worker(PEER_SCRIPT) as call_peer:
        print_table(HEADER, measure_latencies(args, call_peer, Path(directory, "image.npy")))
        if args.accuracy:
            print_table(["Peer", "Val mAP50"], measure_peer_accuracy(args, call_peer))


if __name__ == "__main__":
    main()
