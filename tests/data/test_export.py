"""Seeded properties: datasets round-trip, and corruption is either harmless or reported."""

import shutil
from collections import Counter

import numpy as np
import pytest
import shapely
from pycocotools.coco import COCO

from tomatodet.apis.datasets.convert_dataset import convert_dataset
from tomatodet.apis.datasets.split_dataset import split_dataset
from tomatodet.data.dataset import Dataset
from tomatodet.data.export import OUTPUT_LAYOUTS, write_dataset
from tomatodet.data.load import load_dataset
from tomatodet.structures.bbox import points_to_boxes, rboxes_to_corners
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.output_directory import lock_directory

CLASSES = ("fully ripe", "<b>ripe</b> & co", "成熟", "no", "1", "unused")


def make_random_dataset(write_files, make_texture, seed, oriented):
    rng, samples = np.random.default_rng(seed), []
    for name, count in (("a.b c.jpg", 9), ("番茄.png", 4), ("empty.JPG", 0)):
        width, height = rng.integers(60, 400, 2).tolist()
        root = write_files({name: make_texture(count, width, height)})
        rboxes = rng.uniform((0, 0, 2, 2, -2), (width, height, 50, 50, 2), (count, 5)) * (
            1,
            1,
            1,
            1,
            oriented,
        )
        corners = rboxes_to_corners(rboxes).astype(np.float32)
        labels, polygons = rng.integers(5, size=count), list(corners) if oriented else None
        samples.append(
            Sample(
                root / name, width, height, labels, points_to_boxes(corners), np.zeros(count, bool), polygons
            )
        )
    splits = {"train": samples[:1], "val": samples[1:]} if seed % 2 else {"all": samples}
    return Dataset(root, "coco", CLASSES, splits)


def assert_same_annotations(actual, expected, *, boxes, polygons):
    assert actual.classes == expected.classes
    assert actual.splits.keys() == expected.splits.keys()
    for split, samples in expected.splits.items():
        by_name = {sample.path.name: sample for sample in actual.splits[split]}
        assert len(by_name) == len(samples)
        for sample in samples:
            other = by_name[sample.path.name]
            assert other.labels.tolist() == sample.labels.tolist()
            if boxes:
                np.testing.assert_allclose(other.boxes, sample.boxes, atol=0.6)
            if polygons:
                # A round fruit's rectangle may rotate freely, so compare areas and centers.
                np.testing.assert_allclose(
                    *(np.sqrt(s.get_rboxes()[:, 2:4].prod(1)) for s in (other, sample)), atol=0.1
                )
                for expected_polygon, actual_polygon in zip(
                    sample.get_polygons(), other.get_polygons(), strict=True
                ):
                    assert (
                        shapely.distance(
                            shapely.points(expected_polygon), shapely.Polygon(actual_polygon)
                        ).max()
                        < 0.1
                    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("format", OUTPUT_LAYOUTS)
def test_round_trip_keeps_every_box(write_files, make_texture, tmp_path, format, seed):
    oriented = seed >= 2
    dataset = make_random_dataset(write_files, make_texture, seed, oriented)
    write_dataset(dataset, format, tmp_path / "out")
    actual = load_dataset(tmp_path / "out")
    assert not actual.problems
    assert_same_annotations(actual, dataset, boxes=True, polygons=oriented and format != "yolo")


@pytest.mark.parametrize("format", OUTPUT_LAYOUTS)
def test_laboro_in_each_format(real_data, tmp_path, format):
    dataset = load_dataset(real_data / "laboro")
    dataset.splits = {split: samples[::6] for split, samples in dataset.splits.items()}
    write_dataset(dataset, format, tmp_path)
    horizontal_only, oriented_only = format in ("voc", "yolo"), format in ("yolo-obb", "dota")
    assert_same_annotations(
        load_dataset(tmp_path), dataset, boxes=not oriented_only, polygons=not horizontal_only
    )


@pytest.mark.parametrize("format", OUTPUT_LAYOUTS)
def test_corrupted_file_is_read_or_refused_in_one_line(write_files, make_texture, tmp_path, format):
    write_dataset(
        make_random_dataset(write_files, make_texture, 3, oriented=True), format, out := tmp_path / "out"
    )
    paths = sorted(path for path in out.rglob("*") if path.is_file() and path.stat().st_size)
    inserts = [
        b"",
        b"-",
        b"\n",
        b"\0",
        b"\xff",
        b"1e999",
        b"nan",
        b"null",
        b"[]",
        b'"',
        b"<",
        b" ",
        b"9" * 30,
        b",",
    ]
    rng, outcomes = np.random.default_rng(0), Counter()
    for _ in range(50):
        original = (path := rng.choice(paths)).read_bytes()
        start = rng.integers(min(len(original), 3000))
        end = start + rng.choice([0, 1, 4, 10**6])
        path.write_bytes(original[:start] + inserts[rng.integers(len(inserts))] + original[end:])
        try:
            samples = load_dataset(out).get_samples()
        except TomatodetError as error:
            assert "\n" not in str(error) and str(out) in str(error)
            outcomes["refused"] += 1
        else:
            assert all(
                np.isfinite(s.boxes).all() and (s.boxes[:, 2:] > s.boxes[:, :2]).all() for s in samples
            )
            outcomes["read"] += 1
        path.write_bytes(original)
    assert len(outcomes) == 2


def test_pycocotools_reads_coco_output(write_files, annotations, tmp_path):
    out = convert_dataset(
        write_files({"val/a.jpg": None, "val/a.xml": annotations.make_voc()}), "coco", tmp_path / "out"
    )
    (annotation,) = COCO(out / "annotations/val.json").anns.values()
    assert (annotation["bbox"], annotation["area"], annotation["category_id"]) == ([20, 10, 40, 30], 1200, 1)


def test_convert_logs_lost_information(write_files, annotations, tmp_path, capsys):
    document = annotations.make_coco(segmentation=[[20, 10, 60, 20, 30, 40]])
    document["annotations"].append({**document["annotations"][0], "iscrowd": 1})
    convert_dataset(write_files({"a.jpg": None, "c.json": document}), "yolo", tmp_path / "out")
    log = capsys.readouterr().err
    assert "1 crowd regions" in log and "1 polygons" in log
    assert (tmp_path / "out/labels/a.txt").read_text() == "0 0.200000 0.250000 0.200000 0.300000\n"


def test_convert_renames_colliding_stems(write_files, annotations, tmp_path, read_boxes):
    root = write_files(
        {
            "x/a.jpg": None,
            "x/a.xml": annotations.make_voc("one"),
            "y/a.jpg": None,
            "y/a.xml": annotations.make_voc("two"),
        }
    )
    actual = read_boxes(convert_dataset(root, "dota", tmp_path / "out"))
    assert {stem: rows[0][0] for stem, rows in actual.items()} == {"x_a": "one", "y_a": "two"}


def test_convert_never_overwrites_or_leaves_partial_output(write_files, annotations, tmp_path, monkeypatch):
    root = write_files({"a.jpg": None, "a.xml": annotations.make_voc()})
    for out, cause in (
        (root / "yolo", "never written to"),
        (write_files({"notes": "mine"}, "taken"), "never overwritten"),
    ):
        with pytest.raises(TomatodetError, match=cause):
            convert_dataset(root, "yolo", out)
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: open(tmp_path / "missing"))  # noqa: SIM115
    with pytest.raises(OSError):
        convert_dataset(root, "yolo", tmp_path / "out")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.jpg", "a.xml", "data", "notes", "taken"]


@pytest.mark.parametrize("format", OUTPUT_LAYOUTS)
def test_difficult_flags_are_kept_or_reported(write_files, tmp_path, capsys, format):
    rows = "".join(f"{x} 10 60 10 60 40 {x} 40 ripe {flag}\n" for x, flag in ((20, 1), (25, 0), (30, 2)))
    converted = convert_dataset(write_files({"a.jpg": None, "a.txt": rows}), format, tmp_path / "out")
    assert ("2 difficult flags" in capsys.readouterr().err) == format.startswith("yolo")
    result = (convert_dataset(converted, "dota", tmp_path / "dota") / "labelTxt/a.txt").read_text()
    assert "".join(row[-1] for row in result.splitlines()) == ("000" if format.startswith("yolo") else "102")


def test_failed_command_leaves_no_default_directory(write_files, annotations, tmp_path, monkeypatch):
    root = write_files({"a.jpg": None, "a.xml": annotations.make_voc()})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TomatodetError, match="add images"):
        split_dataset(root)
    assert not (tmp_path / "runs").exists()


def test_locked_output_directory_is_refused(write_files, annotations):
    root, out = write_files({"a.jpg": None, "a.xml": annotations.make_voc()}), write_files({}, "out")
    with lock_directory(out), pytest.raises(TomatodetError, match="another run"):
        convert_dataset(root, "yolo", out)
