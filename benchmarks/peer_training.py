"""Ultralytics' side of training.py and gpu_check.py: `peer_training.py TASK OPTIONS_JSON RESULT_FILE`.

It does not import tomatodet, so any Python with Ultralytics can run it.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
import ultralytics.data.utils
import ultralytics.engine.trainer
from timing import create_timer
from ultralytics import YOLO

# Both would download a file: a font for plots, and a pretrained model to test mixed precision on.
ultralytics.data.utils.check_font = lambda _: None
ultralytics.engine.trainer.check_amp = lambda _: torch.cuda.is_available()


def train_model(architecture: str, save_predictions: bool = False, **options: object) -> dict:
    """Train from scratch with Ultralytics' defaults and `options`, on every core.

    Returns:
        `seconds` from the start of training to each epoch's end, the path of the best `weights` and, with
        `save_predictions`, their val `predictions` as COCO results.
    """
    model, timestamps = YOLO(f"{architecture}.yaml"), []
    if not torch.cuda.is_available():
        thread_count = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count())
        model.add_callback("on_train_epoch_start", lambda _: torch.set_num_threads(thread_count))
    for event in ("on_train_start", "on_model_save"):
        model.add_callback(event, lambda _: timestamps.append(time.perf_counter()))
    # tomatodet's oriented models have one class too.
    model.train(pretrained=False, plots=False, single_cls=model.task == "obb", **options)
    result = {"seconds": [end - timestamps[0] for end in timestamps[1:]], "weights": str(model.trainer.best)}
    if save_predictions:
        validator = model.trainer.validator
        validator.args.save_json = True
        validator(model=model.trainer.best)
        result["predictions"] = validator.jdict
    return result


def time_batch(weights: str, images_file: str, imgsz: int, repeats: int) -> dict:
    """Return the median `seconds` from a list of decoded images to their detections, in float16 on a GPU."""
    model, images = YOLO(weights), list(np.load(images_file))
    options = {"quantize": 16, "device": 0} if torch.cuda.is_available() else {"device": "cpu"}

    def predict_batch() -> list:
        results = model(images, imgsz=imgsz, verbose=False, **options)
        return [(result.boxes if result.obb is None else result.obb).cpu().numpy() for result in results]

    for _ in range(3):
        detections = predict_batch()
    return {"seconds": create_timer(predict_batch, repeats)(), "detection_count": sum(map(len, detections))}


if __name__ == "__main__":
    task, task_options, result_file = sys.argv[1:]
    task_result = {"train": train_model, "time_batch": time_batch}[task](**json.loads(task_options))
    Path(result_file).write_text(json.dumps(task_result))
