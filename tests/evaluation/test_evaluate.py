import json
import re
from dataclasses import replace

import cv2
import numpy as np
import pytest

from tomatodet.apis.evaluate import evaluate
from tomatodet.cli.main import main
from tomatodet.data.image_hash import compute_image_hash
from tomatodet.data.image_io import read_image, write_image
from tomatodet.data.load import load_dataset
from tomatodet.data.split import select_split
from tomatodet.evaluation.corruptions import CORRUPTIONS
from tomatodet.evaluation.fruit_metrics import compute_fruit_metrics
from tomatodet.evaluation.leakage import exclude_training_images
from tomatodet.evaluation.metrics import EVALUATION_CONF, compute_metrics
from tomatodet.evaluation.robustness import RECALL_CONDITIONS
from tomatodet.inference.detector import Detector
from tomatodet.reports.evaluation_report import format_metrics, write_report
from tomatodet.structures.letterbox import letterbox
from tomatodet.structures.model_card import ModelCard
from tomatodet.utils.errors import TomatodetError


def test_command_scores_a_result_file(dataset, save_predictions, tmp_path, capsys, without_figures):
    options = [f"--data={dataset.root}", f"--out={tmp_path / 'out'}", "--map=cluster=", "--map=data:cluster="]
    with pytest.raises(SystemExit, match="0"):
        main(["test", str(save_predictions(step=2)), *options])
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert metrics["precision"] == 1
    assert 0.3 < metrics["map50"] == metrics["map75"] < 0.7
    assert set(metrics["per_class"]) == set(dataset.classes) - {"cluster"}
    gt_count = sum(entry["labels"] for entry in metrics["per_class"].values())
    assert np.sum(metrics["confusion"]["counts"]) == metrics["fruit"]["labels"] == gt_count
    for bins in (metrics["by_size"], metrics["by_brightness"]):
        assert sum(entry["labels"] for entry in bins) == gt_count
    printed = capsys.readouterr()
    assert f"{metrics['map50']:.3f}" in printed.out
    assert "excluded from the data: cluster" in printed.err


def test_total_scores_of_predict_are_not_summed_again(dataset, save_predictions, tmp_path, without_figures):
    def add_ambiguous_false_positives(records):
        for record in records:
            class_probs = {"green": 0.5, "turning": 0.5}
            false_positive = {
                "label": "green",
                "score": 0.55,
                "box": [0, 0, 3, 3],
                "class_probs": class_probs,
            }
            certain = [{**entry, "class_probs": {entry["label"]: 1}} for entry in record["detections"]]
            record["detections"] = [*certain, false_positive]
        return records

    metrics = evaluate(
        save_predictions(edit=add_ambiguous_false_positives), dataset.root, out=tmp_path / "out"
    )
    assert metrics["fruit"]["ap50"] == 1


def test_report_is_self_contained_and_escapes_class_names(dataset, detect_annotations, tmp_path):
    classes = ("<script>x</script>", r"$\bad{$", "_hidden", "青果", "=1+1")
    samples = dataset.splits["val"][:3]
    detections = [replace(detect_annotations(sample, 2), classes=classes, roles=()) for sample in samples]
    (tmp_path / "history.csv").write_text("epoch,loss_cls,map50\n1,3.0,\n2,2.0,0.4\n")
    write_report(tmp_path, samples, classes, detections, title="<b>")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert not re.search("<script|<h1><b>", page)
    assert "&lt;script&gt;" in page
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    expected = {"losses", "metrics", "precision_recall", "f1", "confusion_matrix", "by_size", "by_brightness"}
    assert {path.stem for path in (tmp_path / "plots").glob("*.png")} == expected


class MockBackend:
    """Detects the annotations of the dataset's unchanged images, and nothing in any other image."""

    name, batch_size, nms = "mock", 1, None

    def __init__(self, dataset, trained_on):
        self.card = ModelCard("mock", dataset.classes, 192, False, {}, trained_on=trained_on)
        self.samples = {
            letterbox(read_image(sample.path), 192)[0].tobytes(): sample for sample in dataset.get_samples()
        }
        self.call_count = 0

    def __call__(self, image, min_score):
        self.call_count += 1
        scores = 0.9 * np.eye(len(self.card.classes), dtype=np.float32)
        if (sample := self.samples.get(image.tobytes())) is None:
            return np.zeros((0, 4), np.float32), scores[:0]
        return sample.boxes.copy(), scores[sample.labels]

    def run_batch(self, images, min_score):
        return [self(image, min_score) for image in images]


@pytest.fixture
def mock_backend(dataset, monkeypatch):
    """The back end of any weights; it trained on two val images."""
    backend = MockBackend(dataset, [compute_image_hash(sample.path) for sample in dataset.splits["val"][:2]])
    monkeypatch.setattr("tomatodet.inference.detector.open_backend", lambda *args: backend)
    return backend


def test_training_images_stay_excluded_when_rescored(
    dataset, mock_backend, tmp_path, capsys, without_figures
):
    metrics = evaluate("mock", dataset.root, out=tmp_path / "a")
    assert (metrics["photos"], metrics["map50"], mock_backend.call_count) == (10, 1, 10)
    assert metrics["left_out"] == [str(sample.path) for sample in dataset.splits["val"][:2]]
    assert "Excluded 2 of 12 images" in capsys.readouterr().err
    assert "Excluded: 2 images" in (tmp_path / "a" / "report.html").read_text()
    rescored = evaluate(tmp_path / "a" / "predictions.jsonl", dataset.root, out=tmp_path / "b")
    assert (rescored["photos"], rescored["map50"], rescored["fruit"]) == (10, 1, metrics["fruit"])
    with pytest.raises(TomatodetError, match="overwrite"):
        evaluate(tmp_path / "a" / "predictions.jsonl", dataset.root, out=tmp_path / "a")


def test_corruptions_score_the_transformed_images(dataset, mock_backend, tmp_path, without_figures):
    metrics = evaluate("mock", dataset.root, out=tmp_path, corruptions=True)
    assert metrics["map50"] == 1
    assert metrics["recall_by_condition"] == dict.fromkeys(RECALL_CONDITIONS, 0) | {"original": 1}
    maps = {name: [entry["map50"] for entry in entries] for name, entries in metrics["corruptions"].items()}
    assert maps == {name: [0, 0, 0] for name in CORRUPTIONS}
    assert "under magenta LEDs" in format_metrics(metrics)


def test_one_stage_and_fruit_metrics_equal_those_of_predict(real_data, tmp_path, without_figures):
    full = json.loads((real_data / "laboro-full" / "annotations" / "val.json").read_text())
    images = full["images"][:10]
    annotations = [
        entry for entry in full["annotations"] if entry["image_id"] in {image["id"] for image in images}
    ]
    for image in images:
        source = next((real_data / "laboro-full").rglob(image["file_name"].rpartition("/")[2]))
        image["file_name"] = source.name
        write_image(tmp_path / "data" / source.name, read_image(source))
    (tmp_path / "data" / "coco.json").write_text(
        json.dumps({**full, "images": images, "annotations": annotations})
    )
    subset = load_dataset(tmp_path / "data")
    samples = subset.get_samples()

    metrics = evaluate("afbf-yolo-edge", subset.root, split="all", out=tmp_path / "out")
    detector = Detector("afbf-yolo-edge", EVALUATION_CONF)
    expected = compute_metrics(samples, subset.classes, [detector(sample.path) for sample in samples])
    assert metrics["one_stage_per_fruit"]["map50"] == expected.map50
    detector = Detector(detector.backend)
    fruit = compute_fruit_metrics(
        samples, [detector(sample.path) for sample in samples], expected.matches.mapping
    )
    assert fruit["recall"] > 0.5
    assert (metrics["fruit"]["recall"], metrics["fruit"]["precision"]) == (
        fruit["recall"],
        fruit["precision"],
    )


def test_dataset_of_only_negative_images_reports_the_false_positive_rate(
    dataset, monkeypatch, tmp_path, mock_backend
):
    empty = {
        "labels": np.zeros(0, int),
        "boxes": np.zeros((0, 4)),
        "crowd": np.zeros(0, bool),
        "polygons": None,
    }
    negatives = [replace(sample, **empty) for sample in dataset.splits["val"][2:6]]
    negative_dataset = replace(dataset, classes=("person",), splits={"val": negatives})
    monkeypatch.setattr("tomatodet.apis.evaluate.load_dataset", lambda root: negative_dataset)
    metrics = evaluate("mock", dataset.root, out=tmp_path / "out")
    assert (metrics["map50"], metrics["fruit"]["ap50"], metrics["negatives"]["fraction"]) == (None, None, 1)
    assert format_metrics(metrics).endswith("4 of 4 (100.0%).")
    assert "False positives" in (tmp_path / "out" / "report.html").read_text()
    with pytest.raises(TomatodetError, match="needs annotations"):
        evaluate("mock", dataset.root, out=tmp_path / "other", corruptions=True)


def test_failed_run_leaves_no_directory_and_user_files_are_kept(
    dataset, save_predictions, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    path = save_predictions()
    with pytest.raises(TomatodetError, match="test"):
        evaluate(path, dataset.root, split="test")
    assert list(tmp_path.iterdir()) == [path]
    (tmp_path / "report.html").write_text("the user's")
    with pytest.raises(TomatodetError, match="overwrite"):
        evaluate(path, dataset.root, out=tmp_path)
    assert (tmp_path / "report.html").read_text() == "the user's"


def test_rotated_and_resized_copy_counts_as_a_training_image(dataset, tmp_path):
    leaked, *others = dataset.splits["val"]
    write_image(tmp_path / "copy.jpg", cv2.resize(np.rot90(read_image(leaked.path)), None, fx=2, fy=2))
    hashes = [compute_image_hash(tmp_path / "copy.jpg")]
    remaining = exclude_training_images([leaked, *others], hashes)
    assert [sample.path for sample in remaining] == [sample.path for sample in others]
    with pytest.raises(TomatodetError, match="trained on all 1 images"):
        exclude_training_images([leaked], hashes)


def test_unsplit_dataset_uses_the_recorded_split_or_all_images(dataset):
    unsplit = replace(dataset, splits={"all": dataset.get_samples()})
    names = [sample.path.relative_to(dataset.root).as_posix() for sample in dataset.get_samples()]
    _, recorded = select_split(unsplit, "val", {"train": names[3:], "val": names[:3]})
    assert [sample.path for sample in recorded] == [dataset.root / name for name in names[:3]]
    assert len(select_split(unsplit, "val")[1]) == 16
    with pytest.raises(TomatodetError, match="train, val, all"):
        select_split(dataset, "test")
