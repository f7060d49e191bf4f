import gzip
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tomatodet.data.load import load_dataset
from tomatodet.evaluation.class_mapping import build_class_mapping
from tomatodet.evaluation.image_index import ImageIndex
from tomatodet.evaluation.metrics import compute_metrics
from tomatodet.evaluation.result_files import read_predictions
from tomatodet.evaluation.result_writers import write_coco_results, write_dota_results
from tomatodet.structures.detections import Detections
from tomatodet.utils.errors import TomatodetError


def score_result_file(path, dataset):
    saved = read_predictions(path, dataset, dataset.splits["val"], "val")
    mapping = saved.build_class_mapping(dataset.classes)
    return compute_metrics(saved.samples, dataset.classes, saved.detections, mapping)


@pytest.mark.parametrize(("peer", "expected"), [("yolo11n", (0.729, 0.520)), ("yolov8n-obb", (0.792, 0.371))])
def test_ultralytics_predictions_score_as_in_pycocotools(real_data, peer, expected):
    path = real_data.parent / "peer" / f"{peer}.val.jsonl.gz"
    if not path.exists():
        pytest.skip(f"{path} is missing")
    result = score_result_file(path, load_dataset(real_data / "laboro"))
    assert (result.map50, result.map50_95) == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("first_category_id", [None, 0, 1])
def test_coco_results_are_read_with_the_datasets_ids_or_with_stems(dataset, tmp_path, first_category_id):
    coco = json.loads((dataset.root / "annotations" / "val.json").read_text())
    stems = {image["id"]: Path(image["file_name"]).stem for image in coco["images"]}
    results = [
        {key: annotation[key] for key in ("image_id", "category_id", "bbox")} | {"score": 0.5}
        for annotation in coco["annotations"]
    ]
    if first_category_id is not None:
        for result in results:
            result["image_id"] = stems[result["image_id"]]
            result["category_id"] += first_category_id - 1
    (tmp_path / "results.json").write_text(json.dumps(results, indent=1))
    assert score_result_file(tmp_path / "results.json", dataset).map50_95 == pytest.approx(1)


@pytest.mark.parametrize(
    ("encoding", "compressed"), [("utf-8-sig", False), ("utf-16", False), ("utf-16", True)]
)
def test_file_saved_on_windows_scores_the_same(dataset, save_predictions, encoding, compressed):
    path = save_predictions(
        edit=lambda records: [{**record, "image": f"D:\\val\\{record['image']}"} for record in records[::-1]]
    )
    content = path.read_text().replace("\n", "\r\n\r\n").encode(encoding)
    if compressed:
        path, content = path.with_suffix(".jsonl.gz"), gzip.compress(content)
    path.write_bytes(content)
    assert score_result_file(path, dataset).map50_95 == pytest.approx(1)


def test_omitted_images_count_as_false_negatives(dataset, save_predictions, capsys):
    assert score_result_file(save_predictions(edit=lambda records: records[:6]), dataset).map50 < 0.8
    assert "omits 6 of 12 images" in capsys.readouterr().err


def test_images_with_one_name_are_distinguished_by_directory(dataset):
    train, first, second = (
        replace(dataset.splits["val"][0], path=Path(directory, "007.jpg"))
        for directory in ("train", "val/a", "val/b")
    )
    index = ImageIndex(replace(dataset, splits={"train": [train], "val": [first, second]}), [first, second])
    assert list(map(index.find_sample, ("/other/val/b/007.jpg", "train/007.jpg", "8.jpg"))) == [1, None, None]
    assert ImageIndex(replace(dataset, splits={"val": [first]}), [first]).find_sample(7) == 0
    with pytest.raises(TomatodetError, match="any of 2 images"):
        index.find_sample("007.jpg")


def edit_first_detection(**changes):
    return lambda records: [{**records[0], "detections": [{**records[0]["detections"][0], **changes}]}]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda records: [], "names none"),
        (lambda records: records + records, "two results"),
        (lambda records: [{**records[0], "width": 999}], "image is 192x144"),
        (lambda records: [{"images": []}], "lacks 'image'"),
        (lambda records: [3], "neither"),
        (edit_first_detection(score=87), "between 0 and 1"),
        (edit_first_detection(box=[50, 50, 10, 10]), "x1, y1, x2, y2"),
        (edit_first_detection(box=[1, 2, 3]), "malformed"),
        (edit_first_detection(score="0.5"), "not numeric"),
        (edit_first_detection(score=float("nan")), "not finite"),
        (edit_first_detection(label=""), "not a class name"),
        (edit_first_detection(label=0), "not a class name"),
        (edit_first_detection(label="banana"), "cannot match banana"),
    ],
)
def test_invalid_file_is_refused_with_its_cause(dataset, save_predictions, edit, message):
    with pytest.raises(TomatodetError, match=message):
        score_result_file(save_predictions(edit=edit), dataset)


def test_coco_results_of_another_split_are_refused(dataset, tmp_path):
    known_id = json.loads((dataset.root / "annotations" / "val.json").read_text())["images"][0]["id"]
    results = [
        {"image_id": image_id, "category_id": 1, "bbox": [1, 1, 9, 9], "score": 1}
        for image_id in (known_id, 999)
    ]
    (tmp_path / "results.json").write_text(json.dumps(results))
    with pytest.raises(TomatodetError, match="999 is not a val image"):
        score_result_file(tmp_path / "results.json", dataset)


def test_written_coco_results_score_the_same_in_pycocotools(dataset, detect_annotations, tmp_path):
    samples, path = dataset.splits["val"][::-1], tmp_path / "results.json"
    exact = [detect_annotations(sample, 2) for sample in samples]
    rng = np.random.default_rng(0)
    # The model numbers its classes in another order than the dataset.
    detections = [
        Detections(
            dataset.classes[::-1],
            result.width,
            result.height,
            len(dataset.classes) - 1 - result.labels,
            rng.random(len(result)),
            result.boxes + rng.integers(0, 3, (len(result), 1)),
        )
        for result in exact
    ]
    expected = compute_metrics(samples, dataset.classes, detections)
    write_coco_results(path, samples, detections, expected.matches.mapping, dataset)

    coco = COCO(dataset.root / "annotations" / "val.json")
    coco.dataset.setdefault("info", {})
    evaluator = COCOeval(coco, coco.loadRes(str(path)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert 0.1 < expected.map50_95 < expected.map50 < 0.9
    assert evaluator.stats[:3] == pytest.approx([expected.map50_95, expected.map50, expected.map75], abs=1e-3)
    assert score_result_file(path, dataset).map50_95 == pytest.approx(expected.map50_95, abs=1e-3)


def test_dota_results_have_one_file_per_class_with_corners(dataset, tmp_path):
    sample, classes = replace(dataset.splits["val"][0], path=Path("P1.jpg")), ("fully ripe", "../leaf")
    detections = Detections(classes, 192, 144, [0], [0.5], [[40, 30, 60, 70]], [[50, 50, 40, 20, np.pi / 2]])
    mapping = build_class_mapping(classes, classes)
    write_dota_results(tmp_path, [sample], [detections], mapping)
    assert (tmp_path / "Task1____leaf.txt").read_text() == ""
    stem, score, *coordinates = (tmp_path / "Task1_fully_ripe.txt").read_text().split()
    assert (stem, float(score)) == ("P1", 0.5)
    assert sorted(np.array(coordinates, float).reshape(4, 2).tolist()) == [
        [40, 30],
        [40, 70],
        [60, 30],
        [60, 70],
    ]
    with pytest.raises(TomatodetError, match="unique stem without whitespace"):
        write_dota_results(tmp_path, [replace(sample, path=Path("row 1.jpg"))], [detections], mapping)
