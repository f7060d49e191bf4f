import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tools.model_zoo.dataset import CLASSES, LabelDeriver
from tools.model_zoo.stage_classifier import STAGES, StageClassifier

from tomatodet import Detections, Detector, load_dataset
from tomatodet.data.dataset import Dataset
from tomatodet.data.export import write_dataset
from tomatodet.data.image_io import write_image
from tomatodet.structures.sample import Sample


def write_sample(path, image, labels, boxes):
    write_image(path, image)
    height, width = image.shape[:2]
    return Sample(path, width, height, np.array(labels), np.float32(boxes), np.zeros(len(labels), bool))


def test_only_small_unannotated_detections_become_ignore_regions(tmp_path):
    annotated, far_fruit, planting_hole = [100, 100, 120, 120], [300, 300, 316, 316], [400, 500, 445, 525]
    sample = write_sample(tmp_path / "row.png", np.zeros((640, 640, 3), np.uint8), [0], [annotated])

    def detect(image):
        return Detections(("green",), 640, 640, [0] * 3, [0.9] * 3, [annotated, far_fruit, planting_hole])

    deriver = LabelDeriver(far_fruit_detector=detect)
    derived = deriver.derive_sample(sample, ("semi-ripe",), is_training=True)
    assert CLASSES[derived.labels[0]] == "half_ripened"
    assert derived.crowd.tolist() == [False, True]
    assert derived.boxes.tolist() == [annotated, far_fruit]
    assert deriver.derive_sample(sample, ("semi-ripe",), is_training=False).boxes.tolist() == [annotated]


def test_stage_classifier_leaves_a_fruit_without_color_as_any_stage(tmp_path):
    green, orange, red, gray = (60, 170, 120), (40, 130, 220), (30, 35, 200), (128, 128, 128)
    image = np.uint8([[green, orange, red, gray]]).repeat(40, 0).repeat(40, 1)
    boxes = np.float32([[40 * index, 0, 40 * index + 40, 40] for index in range(4)])
    sample = write_sample(tmp_path / "swatches.png", image, [0, 1, 2], boxes[:3])
    classifier = StageClassifier(Dataset(tmp_path, "coco", STAGES, {"train": [sample]}))
    assert classifier.predict_stages(image, boxes) == [*STAGES, "tomato"]


@pytest.mark.slow
def test_build_zoo_publishes_a_model_that_runs(real_data, tmp_path, monkeypatch):
    arguments = []
    sources = {"laboro": "laboro-full", "tomatod": "tomatod", "makeml": "makeml", "negatives": "negatives"}
    for option, name in sources.items():
        dataset = load_dataset(real_data / name)
        splits = {"train": dataset.splits["train"][::60], "val": dataset.splits["val"][::20]}
        write_dataset(replace(dataset, splits=splits), "coco", tmp_path / name)
        arguments += [f"--{option}", tmp_path / name]
    arguments += ["--work-dir", tmp_path / "work", "--zoo", tmp_path / "zoo"]
    arguments += ["--cfg-options", "train_cfg.max_epochs=2", "imgsz=160", "train_dataloader.batch_size=8"]
    tool = Path(__file__).parents[2] / "tools" / "build_zoo.py"
    subprocess.run([sys.executable, tool, "afbf-yolo-edge", *arguments], check=True)
    monkeypatch.setenv("TOMATODET_ZOO", str(tmp_path / "zoo"))
    card = Detector("afbf-yolo-edge").card
    assert (card.classes, card.imgsz, card.licenses) == (CLASSES[:5], 160, ["CC BY-NC-SA 4.0"])
