"""Check the GPU path: run the CUDA tests, then time training and batched inference beside Ultralytics.

Every job is a separate process, and a failed job does not stop the others. The report is rewritten after
each job. The exit status is 1 if any job failed.
"""

import argparse
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from timing import PEER_ENV, PEER_PYTHON, create_timer
from training import (
    KEEP_MOSAIC,
    PEERS,
    ROOT,
    build_peer_command,
    build_train_command,
    convert_for_peer,
    read_history,
)

from tomatodet.data.image_io import read_image
from tomatodet.data.load import load_dataset
from tomatodet.data.synthetic import generate_dataset

PARTS = ("tests", "training", "inference")
MODELS = ("afbf-yolo", "sn-yolo")
GENERATED_IMAGE_COUNT, VAL_IMAGE_COUNT = 32, 16
GRAPH_FALLBACK_MESSAGE = "Training without CUDA graphs"


class JobError(Exception):
    """A job failed. The message has its last output."""


def describe_environment() -> dict:
    """Return the versions and the device. On a machine's first use, this compiles mmcv's ops."""
    import torch

    from sn_yolo.mmcv_ops import has_cuda_ops
    from tomatodet.models.precision import get_amp_dtype

    has_gpu = torch.cuda.is_available()
    return {
        "GPU": torch.cuda.get_device_name() if has_gpu else None,
        "CPU cores": os.cpu_count(),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "mmcv's CUDA ops": has_gpu and has_cuda_ops(torch.zeros(1, device="cuda")),
        "Training dtype": str(get_amp_dtype()),
    }


def time_batch(weights: str, images_file: str, imgsz: int, repeats: int) -> dict:
    """Return the median `seconds` from a list of decoded images to their detections."""
    from tomatodet import Detector

    detector, images = Detector(weights, imgsz=imgsz, backend="torch", tile=0), list(np.load(images_file))
    for _ in range(3):
        detections = detector(images)
    return {
        "seconds": create_timer(lambda: detector(images), repeats)(),
        "detection_count": sum(map(len, detections)),
    }


WORKER_TASKS = {"describe_environment": describe_environment, "time_batch": time_batch}


def resize_splits(data: Path, train_count: int) -> None:
    """Repeat or drop the images of a YOLO directory, to `train_count` train and a few val images."""
    for split, count in (("train", train_count), ("val", VAL_IMAGE_COUNT)):
        images = sorted((data / "images" / split).iterdir())
        for index, image in enumerate(islice(cycle(images), count if split == "train" else 0)):
            if index >= len(images):
                for path in filter(Path.exists, (image, data / "labels" / split / f"{image.stem}.txt")):
                    shutil.copyfile(path, path.with_stem(f"{path.stem}_copy{index}"))
        for image in images[count:]:
            image.unlink()
            (data / "labels" / split / f"{image.stem}.txt").unlink(missing_ok=True)


class GpuCheck:
    """Runs the jobs within one time limit, and keeps the report's lines."""

    def __init__(self, args: argparse.Namespace, directory: Path) -> None:
        self.args, self.directory = args, directory
        self.deadline: float | None = None
        self.lines = ["# GPU check"]
        self.failures: list[str] = []
        self.pairs = [(model, peer) for model in args.models for peer in PEERS[model][: 1 + args.yolo26]]
        self.peer_weights: dict[str, str] = {}

    def append_lines(self, *lines: str) -> None:
        print(*lines, sep="\n", flush=True)
        self.lines += lines
        self.write_report()

    def write_report(self) -> None:
        self.args.out.write_text("\n".join([*self.lines, *self.failures, ""]), encoding="utf-8")

    def append_row(self, *cells: object) -> None:
        self.append_lines(f"| {' | '.join(map(str, cells))} |")

    def start_table(self, title: str, method: str, *header: str) -> None:
        self.append_lines("", f"## {title}", "", method, "")
        self.append_row(*header)
        self.append_lines("|" + "---|" * len(header))

    @contextmanager
    def catch_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            details = str(error) if isinstance(error, JobError) else repr(error)
            self.failures.append(f"\n## Failed: {name}\n\n```text\n{details}\n```")
            print(f"Failed: {name}\n{details}", file=sys.stderr, flush=True)
            self.write_report()

    def run_job(self, command: Sequence[object], env: dict[str, str] | None = None) -> str:
        """Run `command` and return its output. One job may take at most half of the time limit."""
        timeout = None
        if self.deadline is not None:
            timeout = min(self.deadline - time.monotonic(), self.args.timeout / 2)
            if timeout <= 0:
                raise JobError(f"not started: --timeout {self.args.timeout} has expired")
        log_path, status = self.directory / "job.log", "timeout"
        with log_path.open("w") as log:
            # In its own process group, so that its data loader workers can be stopped with it.
            process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, cwd=ROOT, env=env, start_new_session=True
            )
            try:
                with suppress(subprocess.TimeoutExpired):
                    status = process.wait(timeout)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        output = log_path.read_text(errors="replace")
        if status != 0:
            raise JobError(f"{output[-6000:]}\nExit status: {status}")
        return output

    def run_task(self, task: str, is_peer: bool = False, **options: object) -> dict:
        """Run a task of `WORKER_TASKS` or of peer_training.py in a new process, and return its result."""
        result_file = self.directory / "result.json"
        if is_peer:
            command = build_peer_command(self.args.peer_python, task, options, result_file)
            self.run_job(command, {**PEER_ENV, "YOLO_CONFIG_DIR": str(self.directory)})
        else:
            script, encoded = Path(__file__).resolve(), json.dumps(options, default=str)
            self.run_job([sys.executable, script, "--worker", task, encoded, result_file])
        return json.loads(result_file.read_text())

    def prepare_data(self) -> None:
        self.data, self.data_name = self.args.data, str(self.args.data)
        if self.data is None:
            laboro = Path(os.environ.get("TOMATODET_DATA", "data"), "laboro")
            if laboro.is_dir():
                self.data, self.data_name = laboro, "Laboro"
            else:
                self.data = generate_dataset(self.directory / "scenes", GENERATED_IMAGE_COUNT)
                self.data_name = "generated scenes"

    def check_tests(self) -> None:
        output = self.run_job([sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", *self.args.tests])
        summary = [line for line in output.splitlines() if line.startswith("SKIPPED")]
        self.append_lines("", "## Tests", "", "```text", *summary, output.splitlines()[-1], "```")

    def check_training(self) -> None:
        args = self.args
        datasets = {
            oriented: convert_for_peer(self.data, oriented, self.directory)
            for oriented in {"obb" in peer for _, peer in self.pairs}
        }
        for data in datasets.values():
            resize_splits(data, args.images)
        self.start_table(
            "Training",
            f"From scratch on {args.images} images (repeated from {self.data_name}) at {args.imgsz} px, "
            f"batch {args.batch}, each side with its default recipe and workers. Of {args.epochs} epochs, "
            "the first (warm-up) and the last (validation) are not timed. Checkpoints are included.",
            *("Ours", "Loss, first and last epoch", "Graph fallback", "Peer"),
            *("Our images/s", "Peer's images/s", "Speed-up"),
        )
        for model in args.models:
            peers = [peer for name, peer in self.pairs if name == model]
            data, rate, cells = datasets["obb" in peers[0]], None, ["failed", ""]
            with self.catch_failure(f"training {model}"):
                rate, cells = self._train_ours(model, data)
            for peer in peers:
                peer_rate = None
                with self.catch_failure(f"training {peer}"):
                    peer_rate = self._train_peer(peer, data)
                self.append_row(model, *cells, peer, *format_rates(rate, peer_rate))

    def _compute_rate(self, epoch_ends: list[float]) -> float:
        return self.args.images / float(np.diff(epoch_ends[:-1]).mean())

    def _train_ours(self, model: str, data: Path) -> tuple[float, list[str]]:
        options = {
            **KEEP_MOSAIC,
            "imgsz": self.args.imgsz,
            "train_cfg.max_epochs": self.args.epochs,
            "train_cfg.val_interval": self.args.epochs,
            "train_dataloader.batch_size": self.args.batch,
        }
        output = self.run_job(build_train_command(model, data, self.directory / model, options))
        history = read_history(self.directory / model)
        losses = np.sum([history[name] for name in history if name.startswith("loss_")], 0)
        with self.catch_failure(f"learning of {model}"):
            if not losses[-1] < losses[0]:
                raise JobError(f"the loss did not fall: {losses.round(3).tolist()}")
        fallback = next((line for line in output.splitlines() if GRAPH_FALLBACK_MESSAGE in line), "no")
        cells = [f"{losses[0]:.2f}, {losses[-1]:.2f}", fallback.rpartition("slower: ")[2]]
        return self._compute_rate(history["seconds"]), cells

    def _train_peer(self, peer: str, data: Path) -> float:
        options = {name: getattr(self.args, name) for name in ("epochs", "imgsz", "batch")}
        options.update(data=data / "data.yaml", project=self.directory / f"peer-{peer}", val=False)
        result = self.run_task("train", is_peer=True, architecture=peer, **options)
        self.peer_weights[peer] = result["weights"]
        return self._compute_rate(result["seconds"])

    def check_inference(self) -> None:
        args, images_file = self.args, self.directory / "images.npy"
        samples = islice(cycle(load_dataset(self.data).splits["train"]), args.batch)
        size = (args.imgsz, args.imgsz * 3 // 4)
        np.save(images_file, [cv2.resize(read_image(sample.path), size) for sample in samples])
        self.start_table(
            "Batched inference",
            f"A list of {args.batch} decoded {size[0]}x{size[1]} images to detections on the host, in "
            f"float16 on a GPU; median of {args.repeats} calls. Ours has the zoo's weights. The peer has "
            "those trained above, or random ones, so it may have fewer detections to post-process.",
            *("Ours", "Peer", "Detections, ours and peer's", "Our images/s", "Peer's images/s", "Speed-up"),
        )
        options = dict(images_file=images_file, imgsz=args.imgsz, repeats=args.repeats)
        results: dict[str, dict] = {}
        for model, peer in self.pairs:
            for name, weights in ((model, model), (peer, self.peer_weights.get(peer, f"{peer}.yaml"))):
                if name not in results:
                    results[name] = {}
                    with self.catch_failure(f"inference of {name}"):
                        results[name] = self.run_task("time_batch", name == peer, weights=weights, **options)
            sides = results[model], results[peer]
            counts = ", ".join(str(side.get("detection_count", "none")) for side in sides)
            rates = (args.batch / side["seconds"] if side else None for side in sides)
            self.append_row(model, peer, counts, *format_rates(*rates))

    def run(self) -> None:
        with self.catch_failure("environment"):
            environment = self.run_task("describe_environment")
            self.append_lines("", *(f"- {name}: {value}" for name, value in environment.items()))
            if not (environment["GPU"] or self.args.allow_cpu):
                raise JobError("torch finds no CUDA device; --allow-cpu runs the check without one")
        if self.failures:
            return
        start = time.monotonic()
        self.deadline = start + self.args.timeout
        if {"training", "inference"} & set(self.args.parts):
            with self.catch_failure("data"):
                self.prepare_data()
        for part in self.args.parts:
            with self.catch_failure(part):
                getattr(self, f"check_{part}")()
        self.append_lines("", f"{len(self.failures)} failures in {time.monotonic() - start:.0f} s.")


def format_rates(rate: float | None, peer_rate: float | None) -> list[str]:
    """Return the cells for two throughputs, of which a failed one is None, and their ratio."""
    cells = ["failed" if value is None else f"{value:.1f}" for value in (rate, peer_rate)]
    return [*cells, f"{rate / peer_rate:.2f}x" if rate and peer_rate else ""]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.md"), help="the report")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--yolo26", action="store_true", help="also compare with YOLO26n and YOLO26n-OBB")
    parser.add_argument("--tests", nargs="+", default=["tests/cuda"], help="paths for pytest")
    parser.add_argument("--data", type=Path, help="default: $TOMATODET_DATA/laboro, else generated scenes")
    parser.add_argument("--peer-python", type=Path, default=PEER_PYTHON, help="a Python with Ultralytics")
    parser.add_argument("--images", type=int, default=1920, help="training images in an epoch")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=20, help="timed inference calls")
    parser.add_argument("--timeout", type=int, default=540, help="seconds for all parts, after mmcv's build")
    parser.add_argument("--allow-cpu", action="store_true", help="run without a GPU, to test this script")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        task, options, result_file = args.worker
        Path(result_file).write_text(json.dumps(WORKER_TASKS[task](**json.loads(options))))
        return 0
    if args.epochs < 3:
        parser.error("--epochs must be at least 3")
    if args.peer_python.exists():
        args.peer_python = args.peer_python.absolute()  # not resolved: a venv's Python is a symbolic link
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as directory:
        check = GpuCheck(args, Path(directory))
        check.run()
    print(f"\nReport: {args.out}")
    return 1 if check.failures else 0


if __name__ == "__main__":
    sys.exit(main())
