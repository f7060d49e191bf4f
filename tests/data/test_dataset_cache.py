import os
from dataclasses import asdict

import numpy as np
import pytest

from tomatodet.data import dataset_cache, load
from tomatodet.data.load import load_dataset, read_dataset


@pytest.fixture
def root(write_files, annotations, monkeypatch):
    """A dataset with every kind of field, whose files are old enough to be cached."""
    monkeypatch.setattr(dataset_cache, "MIN_FILE_COUNT", 0)
    document = annotations.make_coco("c.jpg", segmentation=[[20, 10, 60, 20, 30, 40]], difficult=1)
    document["annotations"].insert(0, {"image_id": 5, "category_id": 1, "bbox": [1, 2, 3, 4], "iscrowd": 1})
    contents = dict.fromkeys(("train/a.jpg", "train/b.jpg", "val/c.jpg"))
    root = write_files(contents | {"train/a.txt": annotations.yolo, "classes.txt": "a", "val.json": document})
    for path in root.rglob("*"):
        os.utime(path, (1000, 1000))
    return root


@pytest.fixture
def parse_calls(monkeypatch):
    calls, read = [], load.read_annotation_files
    monkeypatch.setattr(load, "read_annotation_files", lambda *args: calls.append(args) or read(*args))
    return calls


def test_reload_is_equal_and_parses_nothing(root, parse_calls, cache_directory):
    files_before = set(root.rglob("*"))
    first, second = load_dataset(root), load_dataset(root)
    assert len(parse_calls) == 1 and first.problems
    np.testing.assert_equal(asdict(second), asdict(first))
    assert second.splits["val"][0].boxes.flags.writeable
    assert set(root.rglob("*")) == files_before and any(cache_directory.iterdir())


@pytest.mark.parametrize("change", ["annotation", "class list", "image", "removal", "code", "option"])
def test_any_change_invalidates_the_entry(root, parse_calls, write_files, make_texture, monkeypatch, change):
    load_dataset(root)
    edits = {
        "annotation": {"train/a.txt": "0 0.5 0.55 0.2 0.3\n"},  # of the same size
        "class list": {"classes.txt": "b"},
        "image": {"train/a.jpg": make_texture(0, 400, 200)},
    }.get(change, {})
    write_files(edits)
    for name in edits:
        os.utime(root / name, (1000, 1000))  # as `cp -p` and archive tools do
    if change == "removal":
        (root / "train/b.jpg").unlink()
    if change == "code":
        monkeypatch.setattr(dataset_cache, "_hash_source_code", lambda: "another version")
    load_dataset(root, unlabelled_as_negatives=change == "option")
    assert len(parse_calls) == 2


def test_cache_file_of_another_tool_keeps_the_entry(root, parse_calls):
    load_dataset(root)
    (root / "labels.cache").write_bytes(b"x")
    load_dataset(root)
    assert len(parse_calls) == 1


def test_recently_modified_files_are_not_cached(root, cache_directory, monkeypatch):
    monkeypatch.setattr(dataset_cache, "MIN_FILE_AGE_SECONDS", 3600)
    (root / "classes.txt").touch()
    load_dataset(root)
    assert not any(cache_directory.iterdir())


def test_errors_are_not_cached(root, parse_calls):
    (root / "train/a.txt").write_text("0 0.5")
    os.utime(root / "train/a.txt", (1000, 1000))
    assert read_dataset(root).problems == read_dataset(root).problems
    assert len(parse_calls) == 2


def test_corrupt_entry_is_a_miss(root, cache_directory):
    expected = asdict(load_dataset(root))
    (entry,) = (path for path in cache_directory.rglob("*") if path.is_file())
    entry.write_bytes(entry.read_bytes()[:-9])
    np.testing.assert_equal(asdict(load_dataset(root)), expected)
