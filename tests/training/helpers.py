import csv
import json

import cv2
import numpy as np

from tomatodet.stack.configs import config_dir

DISC_COLORS = {"green": (40, 200, 40), "fully_ripe": (30, 30, 220)}
TINY_MODEL = """
model = dict(
    backbone=dict(
        _delete_=True,
        type="mmyolo.YOLOv8CSPDarknet",
        deepen_factor=0.1,
        widen_factor=1 / 64,
        last_stage_out_channels=512,
    ),
    neck=dict(
        _delete_=True, type="mmyolo.YOLOv8PAFPN", in_channels=[8] * 3, out_channels=[8] * 3, num_csp_blocks=1
    ),
    bbox_head=dict(head_module=dict(in_channels=[8] * 3, widen_factor=1, reg_max=4)),
    test_cfg=dict(score_thr=0, nms_pre=50),
)
imgsz = 128
train_cfg = dict(max_epochs=1)
train_dataloader = dict(batch_size=4, num_workers=0)
val_dataloader = dict(num_workers=0)
"""


def write_discs(directory, train_count=10, val_count=3, seed=0):
    """Write a COCO dataset of green and red discs on noise, which a tiny network can learn."""
    random = np.random.RandomState(seed)
    for split, count in (("train", train_count), ("val", val_count)):
        (directory / split).mkdir(parents=True)
        categories = [{"id": index, "name": name} for index, name in enumerate(DISC_COLORS, 1)]
        coco = {"images": [], "annotations": [], "categories": categories}
        for image_id in range(count):
            image = np.kron(random.randint(60, 140, (16, 16, 1)), np.ones((8, 8, 3))).astype(np.uint8)
            for cell in random.permutation(9)[:4].tolist():
                radius, label = random.randint(10, 16), random.randint(2)
                x, y = (22 + 42 * index + random.randint(-5, 6) for index in divmod(cell, 3))
                cv2.circle(image, (x, y), radius, list(DISC_COLORS.values())[label], -1)
                annotation = {
                    "id": len(coco["annotations"]) + 1,
                    "image_id": image_id,
                    "category_id": label + 1,
                }
                box = [x - radius, y - radius, 2 * radius, 2 * radius]
                coco["annotations"].append({**annotation, "bbox": box, "area": 4 * radius**2, "iscrowd": 0})
            name = f"{split}-{image_id}.png"
            cv2.imencode(".png", image)[1].tofile(directory / split / name)
            coco["images"].append({"id": image_id, "file_name": name, "width": 128, "height": 128})
        (directory / split / "annotations.json").write_text(json.dumps(coco))
    return directory


def write_tiny_config(directory, extra="", model="yolo11n", recipe="recommended"):
    """Write the config of a network with 8 channels. `extra` overrides it."""
    bases = [str(config_dir() / "_base_" / name) for name in (f"models/{model}.py", f"recipes/{recipe}.py")]
    directory.mkdir(exist_ok=True)
    (directory / "tiny_base.py").write_text(f"_base_ = {bases!r}\n{TINY_MODEL}")
    (directory / "tiny.py").write_text(f"_base_ = 'tiny_base.py'\n{extra}")
    return directory / "tiny.py"


def read_history_rows(work_dir):
    with (work_dir / "history.csv").open(encoding="utf-8-sig") as file:
        return [{**row, "seconds": None} for row in csv.DictReader(file)]
