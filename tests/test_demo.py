import json
import os
import subprocess
import sys

import numpy as np

from tomatodet.data.synthetic import render_scene
from tomatodet.structures.iou import box_iou


def test_demo_detects_and_localizes_the_generated_fruit_without_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "tomatodet", "demo", "--out", tmp_path]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "matplotlib"}
    scene = render_scene(0)
    for name in ("afbf-yolo", "sn-yolo"):
        visualization = tmp_path / name / "scene.jpg"
        assert str(visualization) in process.stdout and visualization.exists()
        record = json.loads((tmp_path / name / "predictions.jsonl").read_bytes())
        fruit = [entry for entry in record["detections"] if entry["label"] != "cluster"]
        ious = box_iou(scene.boxes[scene.labels > 0], np.array([entry["box"] for entry in fruit]))
        assert (ious.max(1) > 0.5).mean() > 0.6 and (ious.max(0) > 0.3).mean() > 0.7
        assert 0.45 < np.median([entry["position"][2] for entry in fruit if entry["position"]]) < 0.65
