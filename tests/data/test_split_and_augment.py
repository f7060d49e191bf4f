import cv2
import numpy as np
import pytest
import shapely

from tomatodet.apis.datasets.augment_dataset import augment_dataset
from tomatodet.apis.datasets.split_dataset import split_dataset
from tomatodet.data.formats.geometry import ellipse_to_polygon, polygon_to_box, rbox_to_polygon
from tomatodet.data.grouping import group_images
from tomatodet.data.image_io import find_images
from tomatodet.data.load import load_dataset
from tomatodet.data.offline_augment import generate_augmentations
from tomatodet.data.split import ensure_val_split, parse_ratio
from tomatodet.data.validation.checks import count_classes, validate_for_training
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError


def make_yolo_files(names, get_label=lambda index: 0):
    content = {f"{name}.jpg": None for name in names}
    return content | {
        f"{name}.txt": f"{get_label(index)} 0.5 0.5 0.2 0.3" for index, name in enumerate(names)
    }


def get_split_stems(dataset):
    return {split: {sample.path.stem for sample in samples} for split, samples in dataset.splits.items()}


def test_split_is_seeded_exact_and_balanced(write_files, tmp_path):
    root = write_files(make_yolo_files(range(50), lambda index: int(index >= 40)))
    first, again, other = (
        load_dataset(split_dataset(root, tmp_path / str(run), ratio="7:2:1", seed=seed))
        for run, seed in enumerate((0, 0, 1))
    )
    assert get_split_stems(first) == get_split_stems(again) != get_split_stems(other)
    assert [count_classes(samples, 2).tolist() for samples in first.splits.values()] == [
        [28, 7],
        [8, 2],
        [4, 1],
    ]
    assert first.format == "yolo"


def test_parse_ratio():
    assert (
        parse_ratio("0.8/0.2")
        == parse_ratio("80%, 20%")
        == parse_ratio("8:2:0")
        == {"train": 0.8, "val": 0.2}
    )
    for ratio in ("8", "0:2", "8:0", "8:-2", "nan:1", "1:1:1:1"):
        with pytest.raises(TomatodetError, match="not a ratio"):
            parse_ratio(ratio)


def test_copies_and_bursts_are_grouped(write_files, make_texture):
    expected_groups = [
        {"a.jpg": make_texture(1), "renamed.png": cv2.resize(make_texture(1), (120, 60))},
        dict.fromkeys(("b.jpg", "b_rotated_15.jpg", "flip_b.jpg")),
        dict.fromkeys(("c_jpg.rf.1f3a.jpg", "c_jpg.rf.99e0.jpg")),
        dict.fromkeys(("IMG_20240501_095959.jpg", "IMG_20240501_100001.jpg")),
        *(
            {name: None}
            for name in ("IMG_20240501_100030.jpg", "row_blur_1.jpg", "row_blur_2.jpg", "x/d.jpg", "y/d.jpg")
        ),
    ]
    root = write_files({name: content for members in expected_groups for name, content in members.items()})
    paths = find_images(root)
    groups = dict(zip(paths, group_images(paths), strict=True))
    assert sorted(
        group for members in expected_groups for group in {groups[root / name] for name in members}
    ) == list(range(9))


def test_augment_changes_only_train_and_copies_share_a_split(write_files, tmp_path):
    augmented = load_dataset(
        augment_dataset(write_files(make_yolo_files("abcdefghij")), tmp_path / "augmented")
    )
    assert {split: len(samples) for split, samples in augmented.splits.items()} == {"train": 48, "val": 2}
    for dataset in (augmented, load_dataset(split_dataset(augmented.root, tmp_path / "split", ratio="1:1"))):
        train, val = ({stem[0] for stem in names} for names in get_split_stems(dataset).values())
        assert not train & val and len(train | val) == 10


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shape", ["box", "oriented box", "polygon at the edge"])
def test_augmented_annotations_match_pixels(tmp_path, seed, shape):
    polygon = {
        "box": ellipse_to_polygon(130, 90, 30, 20),
        "oriented box": rbox_to_polygon(130, 90, 60, 20, 0.5),
        "polygon at the edge": ellipse_to_polygon(50, 120, 48, 30),
    }[shape]
    image = np.zeros((240, 320, 3), np.uint8)
    image[shapely.contains_xy(shapely.Polygon(polygon), *np.mgrid[:240, :320][::-1] + 0.5)] = 255
    polygons = None if shape == "box" else [polygon]
    sample = Sample(
        tmp_path, 320, 240, np.array([0]), np.array([polygon_to_box(polygon)]), np.array([False]), polygons
    )
    copies = list(generate_augmentations(image, sample, np.random.default_rng(seed)))
    assert [name for name, _, _ in copies] == ["flip", "blur", "noise", "rotation", "scaling"]
    for _, augmented, labels in copies:
        assert not np.array_equal(augmented, image)
        x, y, w, h = cv2.boundingRect((augmented.min(2) > 125).astype(np.uint8))
        np.testing.assert_allclose(labels.boxes[0], (x, y, x + w, y + h), atol=1.6)


def test_val_comes_from_train_and_never_from_test(write_files, tmp_path):
    dataset = load_dataset(
        write_files(make_yolo_files([f"train/{index}" for index in range(10)] + ["test/x", "test/y"]))
    )
    split, record = ensure_val_split(dataset)
    assert {name: len(samples) for name, samples in split.splits.items()} == {"train": 8, "val": 2, "test": 2}
    assert get_split_stems(split)["test"] == {"x", "y"} and record.keys() == {"train", "val"}
    assert get_split_stems(split) == get_split_stems(
        load_dataset(split_dataset(dataset.root, tmp_path / "out"))
    )
    assert ensure_val_split(split) == (split, None)


def test_recorded_split_survives_added_and_moved_images(write_files):
    first, record = ensure_val_split(load_dataset(write_files(make_yolo_files(range(10)))))
    assert get_split_stems(
        ensure_val_split(load_dataset(write_files(make_yolo_files(range(20)))), record)[0]
    ) == get_split_stems(first)
    moved = load_dataset(write_files(make_yolo_files([f"images/{index}" for index in range(10)]), "moved"))
    assert get_split_stems(ensure_val_split(moved, record)[0]) == get_split_stems(first)
    assert get_split_stems(
        ensure_val_split(load_dataset(write_files(make_yolo_files("xy"), "other")), record)[0]
    ) == {"val": {"x", "y"}}


def test_untrainable_datasets_are_refused(write_files):
    with pytest.raises(TomatodetError, match="add images"):
        ensure_val_split(load_dataset(write_files(make_yolo_files("a"), "single")))
    with pytest.raises(TomatodetError, match="no training images"):
        validate_for_training(
            ensure_val_split(load_dataset(write_files(make_yolo_files(["test/a", "test/b"]))))[0]
        )


def test_augment_keeps_train_and_test_splits(write_files, tmp_path):
    root = write_files(make_yolo_files(["train/a", "train/b", "test/c"]))
    dataset = load_dataset(augment_dataset(root, tmp_path / "out"))
    assert {split: len(samples) for split, samples in dataset.splits.items()} == {"train": 12, "test": 1}
    assert [
        len({stem[0] for stem in names}) for names in get_split_stems(ensure_val_split(dataset)[0]).values()
    ] == [
        1,
        1,
        1,
    ]
