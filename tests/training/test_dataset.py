import json
import pickle
from collections import Counter

import cv2
import numpy as np
import pytest

from tomatodet import Detections, TomatodetError
from tomatodet.evaluation.metrics import compute_metrics
from tomatodet.training.datasets import SampleKey, TomatoDataset
from tomatodet.training.datasets.class_selection import UNUSED, select_classes

STAGES = ("green", "turning", "ripe", "fully_ripe")


def write_coco(root, classes, counts=(("train", 3), ("val", 2))):
    """Noise images with one 20 px box of each class."""
    generator = np.random.default_rng(list(root.name.encode()))
    for split, count in counts:
        (root / split).mkdir(parents=True)
        images = [
            dict(id=index, file_name=f"{split}{index}.png", width=200, height=100) for index in range(count)
        ]
        for image in images:
            cv2.imwrite(
                str(root / split / image["file_name"]), generator.integers(0, 255, (100, 200, 3), np.uint8)
            )
        annotations = [
            dict(image_id=index, category_id=class_id, bbox=[30 * class_id, 10, 20, 20])
            for index in range(count)
            for class_id in range(len(classes))
        ]
        categories = [dict(id=index, name=name) for index, name in enumerate(classes or ["tomato"])]
        (root / f"{split}.json").write_text(
            json.dumps(dict(images=images, annotations=annotations, categories=categories))
        )
    return root


@pytest.mark.parametrize(
    ("data_classes", "merge_fruit", "classes", "labels", "unions"),
    [
        (("crop", "weed"), True, ("crop", "weed"), [0, 1], []),
        (("green", "leaf", "bunch", "red"), True, ("tomato", "leaf"), [0, 1, UNUSED, 0], []),
        (("b_green", "l_green"), False, ("b_green", "l_green"), [0, 1], []),
        (("semi-ripe", *STAGES), False, STAGES, [4, 0, 1, 2, 3], [[1, 2]]),
        (("tomato", "cluster", "green", "red"), False, ("cluster", "green", "red"), [3, 0, 1, 2], [[1, 2]]),
        (("tomato", "green_tomato"), False, ("tomato", "green_tomato"), [0, 1], []),
    ],
)
def test_class_selection(data_classes, merge_fruit, classes, labels, unions):
    selection = select_classes(data_classes, merge_fruit=merge_fruit)
    assert (selection.classes, selection.labels, selection.class_unions) == (classes, labels, unions)


def test_data_roots_merge_by_synonym_and_repeat(tmp_path):
    roots = [
        write_coco(tmp_path / "laboro", ["b_green", "l_green", "b_fully_ripened"]),
        write_coco(tmp_path / "tomatod", ["fully-ripe", "unripe"]),
        write_coco(tmp_path / "negatives", []),
    ]
    dataset = TomatoDataset(roots, repeats=[2, 1, 3])
    assert dataset.metainfo["classes"] == ("green", "fully_ripe")
    labels = Counter(tuple(dataset.get_cat_ids(index)) for index in range(len(dataset)))
    assert labels == {(0, 0, 1): 6, (1, 0): 3, (): 9}
    assert len(TomatoDataset(roots, test_mode=True)) == 6


def test_fruit_of_unknown_stage_is_neither_missed_nor_a_false_positive(tmp_path):
    roots = [write_coco(tmp_path / "stages", ["green", "red"]), write_coco(tmp_path / "plain", ["tomato"])]
    dataset = TomatoDataset(roots, test_mode=True)
    classes, boxes = dataset.metainfo["classes"], [[0, 10, 20, 30], [30, 10, 50, 30]]
    staged = Detections(classes, 200, 100, [0, 1], [0.5, 0.5], boxes)
    plain = Detections(classes, 200, 100, [1], [0.9], boxes[:1])
    detections = [staged, staged, plain, plain]
    assert (
        compute_metrics(dataset.samples, dataset.data_classes, detections, dataset.class_mapping).map50 == 1
    )


def test_metainfo_indices_and_ann_file(tmp_path):
    root = write_coco(tmp_path / "data", ["green", "leaf", "red"])
    dataset = TomatoDataset(root, metainfo=dict(classes=("fully_ripe", "green")), indices=[2, 0])
    info = dataset.get_data_info(0)
    assert info["img_path"].endswith("train2.png") and len(dataset) == len(dataset.image_store) == 2
    assert [(each["bbox"], each["bbox_label"]) for each in info["instances"]] == [
        ([0, 10, 20, 30], 1),
        ([60, 10, 80, 30], 0),
    ]
    assert dataset.class_mapping.from_data[1] == -1
    assert [each.path.name for each in TomatoDataset(root, ann_file="val.json").samples] == [
        "val0.png",
        "val1.png",
    ]
    with pytest.raises(TomatodetError, match="no annotations of"):
        TomatoDataset(root, metainfo=dict(classes=("weed",)))


def test_generated_splits_of_several_roots_repeat(tmp_path):
    roots = [write_coco(tmp_path / name, ["green"], [("images", 10)]) for name in "ab"]
    first = TomatoDataset(roots, test_mode=True)
    record = {key: list(paths) for key, paths in first.recorded_split.items()}
    record["1:val"].append(record["1:train"].pop())
    assert (len(first), len(TomatoDataset(roots, test_mode=True, recorded_split=record))) == (4, 5)


def test_lazy_dataset_reads_nothing_and_keys_survive_pickling():
    assert TomatoDataset(None, lazy_init=True, metainfo=dict(classes=STAGES)).metainfo["classes"] == STAGES
    key = pickle.loads(pickle.dumps(SampleKey(3, 4, 5, 6)))
    assert (key, key.epoch, key.seed, key.max_epochs) == (3, 4, 5, 6)
