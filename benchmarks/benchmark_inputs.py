"""Weights and images for the inference benchmarks. The peer's weights are trained once and cached."""

import argparse
import os
from pathlib import Path

import cv2
import numpy as np
from timing import PeerCall

from tomatodet import convert_dataset
from tomatodet.data.image_io import read_image
from tomatodet.data.load import load_dataset
from tomatodet.utils.cache import get_cache_directory

PEER_SCRIPT = Path(__file__).with_name("peer_inference.py")
# The Ultralytics architecture that each zoo model is measured against.
PEERS = {
    "afbf-yolo-edge": "yolo26n",
    "sn-yolo-edge": "yolo26n-obb",
    "afbf-yolo": "yolo11n",
    "sn-yolo": "yolov8n-obb",
}


def add_input_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `get_weights` and `prepare_peer_weights` read, and `--rounds`."""
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("TOMATODET_DATA", "data"), "laboro"))
    parser.add_argument(
        "--weights", nargs="*", default=[], metavar="NAME=FILE", help="a file in place of the zoo model NAME"
    )
    parser.add_argument(
        "--store", type=Path, default=get_cache_directory("benchmarks"), help="the peer's weights and exports"
    )
    parser.add_argument("--epochs", type=int, default=5, help="for peer weights that the store lacks")
    parser.add_argument("--rounds", type=int, default=5)


def get_weights(model_name: str, args: argparse.Namespace) -> str:
    """Return the file that `--weights` gives for a zoo model, or else its name."""
    return dict(pair.split("=", 1) for pair in args.weights).get(model_name, model_name)


def prepare_peer_weights(model_name: str, args: argparse.Namespace, call_peer: PeerCall) -> tuple[Path, Path]:
    """Return the weights of a zoo model's peer, and the data.yaml that calibrates its INT8 export."""
    architecture, store = PEERS[model_name], args.store.resolve()
    label_format = "yolo-obb" if "obb" in architecture else "yolo"
    weights, data_yaml = (
        store / f"{architecture}.pt",
        store / f"{args.data.name}-{label_format}" / "data.yaml",
    )
    if not data_yaml.exists():
        convert_dataset(args.data, label_format, data_yaml.parent)
    if not weights.exists():
        call_peer("train", weights, data_yaml, args.epochs)
    return weights, data_yaml


def load_val_images(data: Path) -> list[np.ndarray]:
    """Return the val images at 640x480, portrait ones rotated, in ascending order of their fruit count."""
    samples = sorted(load_dataset(data).splits["val"], key=lambda sample: len(sample.labels))
    images = (read_image(sample.path) for sample in samples)
    landscapes = (np.rot90(image) if image.shape[0] > image.shape[1] else image for image in images)
    return [cv2.resize(np.ascontiguousarray(image), (640, 480)) for image in landscapes]
