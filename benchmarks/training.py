"""Training against `yolo train`: images per second over whole epochs, and time to the peer's accuracy."""

import argparse
import csv
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
from timing import PEER_ENV, PEER_PYTHON, Comparison, print_table, run_process

from tomatodet import convert_dataset
from tomatodet.data.load import load_dataset
from tomatodet.evaluation.metrics import compute_metrics
from tomatodet.structures.bbox import points_to_boxes, rboxes_to_corners, to_le90
from tomatodet.structures.detections import Detections

ROOT = Path(__file__).resolve().parents[1]
PEERS = {
    "yolo11n": ("yolo11n", "yolo26n"),
    "afbf-yolo": ("yolo11n", "yolo26n"),
    "sn-yolo": ("yolov8n-obb", "yolo26n-obb"),
}
# The recipe's last ten epochs have no mosaic. A shorter run of the peer keeps it, so ours must too.
KEEP_MOSAIC = {"train_dataloader.dataset.pipeline.0.single_epochs": 0}


def build_train_command(model: str, data: Path, work_dir: Path, cfg_options: dict[str, object]) -> list:
    """Return the command that trains `model` from scratch with the recommended recipe and `cfg_options`."""
    options = [f"{key}={value}" for key, value in {"load_from": "none", **cfg_options}.items()]
    arguments = [model, "--data", data, "--work-dir", work_dir, "--cfg-options", *options]
    return [sys.executable, ROOT / "tools" / "train.py", *arguments]


def build_peer_command(python: Path, task: str, options: dict[str, object], result_file: Path) -> list:
    """Return the command that runs a task of peer_training.py."""
    script = Path(__file__).with_name("peer_training.py")
    return [python, script, task, json.dumps(options, default=str), result_file]


def read_history(work_dir: Path) -> dict[str, list[float]]:
    """Return the columns of a run's history.csv. An empty cell is NaN."""
    with (work_dir / "history.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {name: [float(row[name] or "nan") for row in rows] for name in rows[0]}


@cache
def convert_for_peer(data: Path, oriented: bool, directory: Path) -> Path:
    """Return a copy of `data` in YOLO's format, under `directory`."""
    label_format = "yolo-obb" if oriented else "yolo"
    return convert_dataset(data, label_format, directory / label_format)


def train_ours(model: str, args: argparse.Namespace, directory: Path) -> dict[str, list[float]]:
    work_dir = Path(mkdtemp(dir=directory))
    options = {"train_cfg.max_epochs": args.epochs, "imgsz": args.imgsz}
    if not args.accuracy:
        options.update(KEEP_MOSAIC)
    run_process(build_train_command(model, args.data, work_dir, options))
    return read_history(work_dir)


def train_peer(peer: str, args: argparse.Namespace, directory: Path) -> dict:
    work_dir = Path(mkdtemp(dir=directory))
    options = {
        "architecture": peer,
        "data": convert_for_peer(args.data, "obb" in peer, directory) / "data.yaml",
        "epochs": args.epochs,
        "imgsz": args.imgsz,
        "project": work_dir,
        "save_predictions": args.accuracy,
    }
    run_process(build_peer_command(args.peer_python, "train", options, work_dir / "result.json"), PEER_ENV)
    return json.loads((work_dir / "result.json").read_text())


def list_pairs(args: argparse.Namespace) -> list[tuple[str, str]]:
    return [(model, peer) for model in args.models for peer in PEERS[model] if peer in args.peers]


def measure_speed(args: argparse.Namespace, directory: Path) -> Iterator[list[str]]:
    """Yield a table row for each pair. Every round trains each model once, so that drift affects all."""
    image_count, pairs = len(load_dataset(args.data).splits["train"]), list_pairs(args)
    runs = dict.fromkeys(run for model, peer in pairs for run in ((train_ours, model), (train_peer, peer)))
    epoch_seconds = defaultdict(list)
    for _ in range(args.rounds):
        for train, name in runs:
            epoch_seconds[train, name].append(np.diff(train(name, args, directory)["seconds"]).mean())
    for model, peer in pairs:
        result = Comparison(epoch_seconds[train_ours, model], epoch_seconds[train_peer, peer])
        rates = (
            f"{image_count / np.median(seconds):.1f}" for seconds in (result.seconds, result.peer_seconds)
        )
        yield [model, peer, *rates, result.format_cells()[2]]


def score_peer(predictions: list[dict], data: Path, oriented: bool) -> float:
    """Return the val mAP50-95 of the peer's COCO-style `predictions`, by tomatodet's metrics."""
    dataset, rows_by_stem = load_dataset(data), defaultdict(list)
    for row in predictions:
        rows_by_stem[Path(row["file_name"]).stem].append(row)
    detections = []
    for sample in dataset.splits["val"]:
        rows = sorted(rows_by_stem[sample.path.stem], key=lambda row: -row["score"])
        labels, scores = [row["category_id"] - 1 for row in rows], [row["score"] for row in rows]
        if oriented:
            rboxes = to_le90(np.reshape([row["rbox"] for row in rows], (-1, 5)))
            classes, boxes = ("tomato",), points_to_boxes(rboxes_to_corners(rboxes))
        else:
            classes, boxes, rboxes = dataset.classes, np.reshape([row["bbox"] for row in rows], (-1, 4)), None
            boxes[:, 2:] += boxes[:, :2]
        detections.append(Detections(classes, sample.width, sample.height, labels, scores, boxes, rboxes))
    return compute_metrics(dataset.splits["val"], dataset.classes, detections).map50_95


def measure_time_to_accuracy(args: argparse.Namespace, directory: Path) -> Iterator[list[str]]:
    """Yield a table row for each pair: when our val mAP50-95 first reaches the peer's best."""
    pairs = list_pairs(args)
    histories = {model: train_ours(model, args, directory) for model in dict(pairs)}
    peer_runs = {peer: train_peer(peer, args, directory) for peer in dict.fromkeys(peer for _, peer in pairs)}
    for model, peer in pairs:
        history, peer_seconds = histories[model], peer_runs[peer]["seconds"][-1]
        target = score_peer(peer_runs[peer]["predictions"], args.data, "obb" in peer)
        cells = ["not reached", "", ""]
        if len(indices := np.flatnonzero(np.array(history["map50_95"]) >= target)):
            seconds = history["seconds"][indices[0]]
            cells = [f"{indices[0] + 1}", f"{seconds:.0f} s", f"{peer_seconds / seconds:.2f}x"]
        best = np.nanmax(history["map50_95"])
        yield [model, peer, f"{target:.3f}", f"{peer_seconds:.0f} s", *cells, f"{best:.3f}"]


def main() -> None:
    all_peers = list(dict.fromkeys(peer for peers in PEERS.values() for peer in peers))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("TOMATODET_DATA", "data"), "laboro"))
    parser.add_argument("--models", nargs="+", default=list(PEERS), choices=PEERS)
    parser.add_argument("--peers", nargs="+", default=all_peers, choices=all_peers)
    parser.add_argument("--peer-python", type=Path, default=PEER_PYTHON, help="a Python with Ultralytics")
    parser.add_argument("--accuracy", action="store_true", help="measure the time to the peer's mAP50-95")
    parser.add_argument("--epochs", type=int, help="3, of which the first is a warm-up; 100 with --accuracy")
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--rounds", type=int, default=3, help="repetitions of the speed measurement")
    args = parser.parse_args()
    args.epochs = args.epochs or (100 if args.accuracy else 3)
    if args.epochs < 2:
        parser.error("--epochs must be at least 2")
    with TemporaryDirectory() as directory:
        if args.accuracy:
            header = [
                "Peer's mAP50-95",
                "Peer's time",
                "Our epochs to it",
                "Our time",
                "Speed-up",
                "Our best",
            ]
            rows = measure_time_to_accuracy(args, Path(directory))
        else:
            header, rows = (
                ["Our images/s", "Peer's images/s", "Speed-up"],
                measure_speed(args, Path(directory)),
            )
        print_table(["Ours", "Peer", *header], rows)


if __name__ == "__main__":
    main()
