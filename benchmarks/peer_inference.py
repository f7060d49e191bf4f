"""Ultralytics' side of the inference benchmarks: a worker that trains, exports, scores and times."""

import shutil
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from timing import create_timer, serve_requests
from ultralytics import YOLO

from tomatodet.data.image_io import read_image
from tomatodet.data.load import load_dataset
from tomatodet.evaluation.metrics import DEFAULT_CONF, EVALUATION_CONF, compute_metrics
from tomatodet.structures.bbox import to_le90
from tomatodet.structures.detections import Detections
from tomatodet.utils.parallel import get_core_count

TRAINING_IMGSZ = 256
MAX_DETECTIONS = 1000  # its default of 300 would spare it part of a crowded image
CALIBRATION_FRACTION = 0.25  # of the val images
# The options of each OpenVINO export. `default` is float, and runs in bfloat16 where the CPU has it.
EXPORT_OPTIONS = {"default": {}, "int8": {"quantize": 8}, "int8-nms-free": {"quantize": 8, "nms": False}}


def train_model(weights: str, data_yaml: str, epochs: int) -> None:
    """Train the architecture that the stem of `weights` names from scratch, and save it to `weights`."""
    model = YOLO(f"{Path(weights).stem}.yaml")
    model.add_callback("on_train_epoch_start", lambda _: torch.set_num_threads(get_core_count()))
    # Small batches, without accumulation or warm-up, learn the most from a short run.
    recipe = {"epochs": epochs, "imgsz": TRAINING_IMGSZ, "batch": 8, "nbs": 8, "warmup_epochs": 0}
    with TemporaryDirectory() as directory:
        model.train(
            data=data_yaml,
            single_cls=model.task == "obb",
            pretrained=False,
            val=False,
            plots=False,
            project=directory,
            **recipe,
        )
        shutil.copyfile(model.trainer.last, weights)


def export_model(weights: str, precision: str, data_yaml: str, shape: list[int]) -> str:
    """Return the cached OpenVINO export for a (height, width) input; `precision` is in `EXPORT_OPTIONS`."""
    source = Path(weights)
    path = source.with_name(f"{source.stem}-{precision}-{shape[0]}x{shape[1]}_openvino_model")
    if not path.exists() or path.stat().st_mtime < source.stat().st_mtime:
        shutil.rmtree(path, ignore_errors=True)
        options = EXPORT_OPTIONS[precision]
        if "quantize" in options:
            options = {**options, "data": data_yaml, "fraction": CALIBRATION_FRACTION}
        shutil.move(YOLO(weights).export(format="openvino", imgsz=shape, **options), path)
    return str(path)


@cache
def load_model(path: str) -> YOLO:
    return YOLO(path, "obb" if "obb" in Path(path).name else "detect")


def create_predictor(path: str, shape: list[int]) -> partial:
    """Return the model as a function of a BGR image: a .pt file on CUDA in float16, an export on the CPU."""
    options = {"quantize": 16, "device": 0} if path.endswith(".pt") else {"device": "cpu"}
    return partial(load_model(path), imgsz=shape, max_det=MAX_DETECTIONS, verbose=False, **options)


def get_boxes(results: list):
    return (results[0].boxes if results[0].obb is None else results[0].obb).cpu().numpy()


def find_threshold(path: str, shape: list[int], image_file: str, count: int) -> tuple[float, int]:
    """Return the score threshold at which the model has about `count` detections, and their exact number.

    Post-processing then has the same work on both sides, however briefly the peer was trained.
    """
    predict, image = create_predictor(path, shape), np.load(image_file)
    scores = np.sort(get_boxes(predict(image, conf=EVALUATION_CONF)).conf)[::-1]
    conf = 0.9999 * float(scores[:count][-1]) if count and len(scores) else DEFAULT_CONF
    return conf, len(get_boxes(predict(image, conf=conf)))


def time_model(path: str, shape: list[int], image_file: str, conf: float, repeats: int) -> float:
    """Return the median seconds from the decoded image to its detections."""
    return create_timer(partial(create_predictor(path, shape), np.load(image_file), conf=conf), repeats)()


def measure_map50(path: str, shape: list[int], data: str) -> float:
    """Return the model's val mAP50 by tomatodet's metrics."""
    predict, dataset = create_predictor(path, shape), load_dataset(Path(data))
    detections = []
    for sample in dataset.splits["val"]:
        results = predict(read_image(sample.path), conf=EVALUATION_CONF)
        boxes, names = get_boxes(results), results[0].names
        rboxes = None if results[0].obb is None else to_le90(boxes.xywhr)
        classes = tuple(names.values()) if len(names) > 1 else ("tomato",)
        detections.append(
            Detections(classes, sample.width, sample.height, boxes.cls, boxes.conf, boxes.xyxy, rboxes)
        )
    return compute_metrics(dataset.splits["val"], dataset.classes, detections).map50


HANDLERS = {
    "train": train_model,
    "export": export_model,
    "threshold": find_threshold,
    "time": time_model,
    "map50": measure_map50,
}

if __name__ == "__main__":
    serve_requests(lambda name, *arguments: HANDLERS[name](*arguments))
