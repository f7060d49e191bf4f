"""The peers' side of read_labels.py."""

import time
from pathlib import Path

import supervision as sv
import yaml
from timing import serve_requests
from ultralytics.data import YOLODataset


def load_with_ultralytics(root: Path) -> int:
    names = yaml.safe_load((root / "data.yaml").read_text())["names"]
    data = {"names": dict(enumerate(names)), "channels": 3}
    dataset = YOLODataset(img_path=str(root / "images"), data=data, augment=False)
    return sum(len(label["cls"]) for label in dataset.labels)


def load_with_supervision(root: Path, format: str) -> int:
    images, labels = str(root / "images"), str(root / "labels")
    if format == "yolo":
        dataset = sv.DetectionDataset.from_yolo(images, labels, str(root / "data.yaml"))
    elif format == "coco":
        dataset = sv.DetectionDataset.from_coco(images, f"{labels}/all.json")
    else:
        dataset = sv.DetectionDataset.from_pascal_voc(images, labels)
    return sum(map(len, dataset.annotations.values()))


def time_load(peer: str, format: str, root: str, expected_count: int, is_cached: bool) -> float:
    if not is_cached:
        Path(root, "labels.cache").unlink(missing_ok=True)
    start = time.perf_counter()
    if peer == "supervision":
        box_count = load_with_supervision(Path(root), format)
    else:
        box_count = load_with_ultralytics(Path(root))
    seconds = time.perf_counter() - start
    assert box_count == expected_count
    return seconds


serve_requests(time_load)
