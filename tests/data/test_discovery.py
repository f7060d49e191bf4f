import itertools

import pytest

from tomatodet.data.load import load_dataset, read_dataset
from tomatodet.utils.errors import TomatodetError


def get_split_stems(root):
    splits = load_dataset(root).splits
    return {split: "".join(sample.path.stem for sample in samples) for split, samples in splits.items()}


def get_issue_kinds(root):
    return {issue.kind for issue in read_dataset(root).problems}


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("{}/images/a.jpg", "{}/labels/a.txt"),
        ("images/{}/a.jpg", "labels/{}/a.txt"),
        ("{}/a.jpg", "{}/a.txt"),
        ("export/{}2017/a.jpg", "export/labels/{}2017/a.txt"),
        ("{}_images/a.jpg", "{}_labels/A.TXT"),
        ("{}/JPEGImages/a.png", "{}/Annotations/a.png.txt"),
    ],
)
def test_same_stem_matches_within_its_split(write_files, image, label):
    content = {}
    for number, split in enumerate(("train", "Valid", "test")):
        content |= {image.format(split): None, label.format(split): f"{number} 0.2 0.25 0.2 0.3"}
    splits = load_dataset(write_files(content)).splits
    assert {split: [sample.labels.tolist() for sample in samples] for split, samples in splits.items()} == {
        "train": [[0]],
        "val": [[1]],
        "test": [[2]],
    }


@pytest.mark.parametrize(
    "lists",
    [
        {
            "ImageSets/Main/train.txt": "a\nb\n",
            "ImageSets/Main/val.txt": "c",
            "ImageSets/Main/trainval.txt": "a\nb\nc",
        },
        {"ImageSets/Main/trainval.txt": "a\nb\nc", "ImageSets/Main/val.txt": "c"},
        {
            "train.txt": "D:\\set\\images\\a.jpg\r\n./images/b.jpg",
            "val_list.txt": "images/c.jpg labels/c.xml",
        },
        {
            "data.yaml": "path: D:\\set\ntrain: one.txt\nval: [two.txt]",
            "one.txt": "a.jpg\nb.jpg",
            "two.txt": "c.jpg",
        },
    ],
)
def test_split_lists(write_files, annotations, lists):
    images = {f"images/{stem}.jpg": None for stem in "abc"} | {
        f"labels/{stem}.xml": annotations.make_voc() for stem in "abc"
    }
    assert get_split_stems(write_files(images | lists)) == {"train": "ab", "val": "c"}


@pytest.mark.parametrize("prefix", ["", "../", "C:\\Users\\me\\set\\"])
def test_data_yaml_defines_splits(write_files, annotations, prefix):
    data_yaml = f"train: {prefix}may\nval: {prefix}june\ntest: gone\nnames:\n  0: no\n  1: 1\n"
    root = write_files(
        {
            "may/a.jpg": None,
            "may/a.txt": annotations.yolo,
            "june/b.jpg": None,
            "june/b.txt": "",
            "data.yaml": data_yaml,
        }
    )
    assert get_split_stems(root) == get_split_stems(root / "data.yaml") == {"train": "a", "val": "b"}
    assert load_dataset(root).classes == ("no", "1")
    for external_yaml in (f"path: {root}\ntrain: may\nval: june", f"train: {root}/may\nval: ../data/june"):
        assert get_split_stems(write_files({"data.yaml": external_yaml}, "elsewhere")) == {
            "train": "a",
            "val": "b",
        }


def test_image_in_train_and_val_stays_in_train(write_files, annotations):
    root = write_files(
        {"images/a.jpg": None, "labels/a.txt": annotations.yolo, "data.yaml": "train: images\nval: images"}
    )
    assert get_split_stems(root) == {"train": "a"}
    root = write_files(
        {
            "a.jpg": None,
            "val.json": annotations.make_coco(),
            "train.json": annotations.make_coco(),
            "all.json": annotations.make_coco(),
        },
        "c",
    )
    assert get_split_stems(root) == {"train": "a"}
    assert "images in two splits" in get_issue_kinds(root)


def test_roboflow_coco(write_files, annotations):
    document = annotations.make_coco(categories=((0, "my-project"), (1, "ripe")))
    document["categories"][1]["supercategory"] = "my-project"
    content = {"README.roboflow.txt": "Exported on 3 May 2024\n100 images"}
    for split in ("train", "valid"):
        content |= {f"{split}/a.jpg": None, f"{split}/_annotations.coco.json": document}
    dataset = load_dataset(write_files(content))
    assert (dataset.classes, dataset.problems) == (("ripe",), [])
    assert {split: samples[0].path.parent.name for split, samples in dataset.splits.items()} == {
        "train": "train",
        "val": "valid",
    }


def test_renamed_files_zero_sizes_and_system_files(write_files, annotations, read_boxes):
    content = {
        "a.jpg": None,
        "a.xml": annotations.make_voc("one", filename="b.jpg", size=(0, 0)),
        "b.jpg": None,
    }
    content |= {
        "b.xml": annotations.make_voc("two", filename="gone.jpg"),
        "c.jpg": None,
        "c (1).xml": annotations.make_voc("three", filename="c.jpg"),
    }
    system_files = dict.fromkeys(
        (".DS_Store", "._a.xml", "._a.jpg", "__MACOSX/a.xml", "runs/predict/a.jpg"), b"\0\5\26"
    )
    root = write_files(content | system_files)
    assert {stem: rows[0][0] for stem, rows in read_boxes(root).items()} == {
        "a": "one",
        "b": "two",
        "c": "three",
    }
    assert not get_issue_kinds(root)


def test_class_list_per_directory(write_files, annotations, read_boxes):
    content = {"train/a.jpg": None, "train/a.txt": annotations.yolo, "train/classes.txt": "green\nripe"}
    content |= {"val/b.jpg": None, "val/b.txt": annotations.yolo, "val/classes.txt": "ripe\ngreen"}
    assert [rows[0][0] for rows in read_boxes(write_files(content)).values()] == ["green", "ripe"]
    with pytest.raises(TomatodetError, match="number the classes differently"):
        load_dataset(write_files({"data.yaml": "names: [green, ripe]"}))


def test_missing_annotation_file_is_negative_only_in_yolo(write_files, annotations):
    assert get_split_stems(
        write_files({"a.jpg": None, "a.txt": annotations.yolo, "b.jpg": None}, "yolo")
    ) == {"all": "ab"}
    assert get_split_stems(write_files({"c.jpg": None, "d.jpg": None}, "yolo")) == {"all": "a"}
    root = write_files(
        {
            "a.jpg": None,
            "a.xml": annotations.make_voc(),
            "b.jpg": None,
            "c.jpg": None,
            "c.xml": "<annotation/>",
        }
    )
    assert (get_split_stems(root), get_issue_kinds(root)) == ({"all": "ac"}, {"images without annotations"})


def test_image_labelled_in_two_formats_is_read_once(write_files, annotations, read_boxes):
    root = write_files(
        {"images/a.jpg": None, "xml/a.xml": annotations.make_voc(), "labels/a.txt": annotations.yolo}
    )
    assert (read_boxes(root), get_issue_kinds(root)) == (
        {"a": [("ripe", 20, 10, 60, 40)]},
        {"images labelled twice"},
    )


def test_ambiguous_matches_are_refused(write_files, annotations):
    with pytest.raises(TomatodetError, match=r"could label .*a\.jpg or .*a\.png"):
        load_dataset(write_files({"a.jpg": None, "a.png": None, "a.txt": annotations.yolo}, "images"))
    with pytest.raises(TomatodetError, match="labelled in both"):
        load_dataset(
            write_files(
                {
                    "a.jpg": None,
                    "v1.json": annotations.make_coco(),
                    "v2.json": annotations.make_coco(bbox=[1, 1, 5, 5]),
                }
            )
        )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({}, "no images"),
        ({"a.jpg": None}, "no COCO"),
        ({"a.jpg": None, "b.txt": "0 .5 .5 .1 .1"}, "named after"),
    ],
)
def test_empty_dataset_names_the_cause(write_files, content, cause):
    with pytest.raises(TomatodetError, match=cause):
        load_dataset(write_files(content))


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_same_stem_in_many_directories(write_files, annotations, format):
    content = {}
    for row, day in itertools.product(range(4), repeat=2):
        directory, name = f"row{row}/day{day}", f"{row}-{day}"
        content[f"images/{directory}/a.jpg"] = None
        if format == "yolo":
            content |= {
                f"labels/{directory}/a.txt": annotations.yolo,
                f"labels/{directory}/classes.txt": f"c{name}",
            }
        else:
            content[f"{name}.json"] = annotations.make_coco(f"{directory}/a.jpg", ((1, f"c{name}"),))
    dataset = load_dataset(write_files(content))
    actual = [dataset.classes[sample.labels[0]] for sample in dataset.get_samples()]
    assert actual == [f"c{row}-{day}" for row, day in itertools.product(range(4), repeat=2)]


def test_coco_file_name_selects_image_directory(write_files, annotations):
    content = {f"{batch}.json": annotations.make_coco(categories=((1, batch),)) for batch in ("may", "june")}
    dataset = load_dataset(write_files(content | {"may/a.jpg": None, "june/a.jpg": None}))
    assert [dataset.classes[sample.labels[0]] for sample in dataset.get_samples()] == ["june", "may"]


def make_yolo_export(prefix, stems_by_split, row="0 0.2 0.25 0.2 0.3"):
    contents = {}
    for split, stems in stems_by_split.items():
        for stem in stems:
            contents[f"{prefix}{split}/images/{stem}.jpg"] = None
            contents[f"{prefix}{split}/labels/{stem}.txt"] = row
    return contents


@pytest.mark.parametrize("source", ["farm1", "farm1/data.yaml", "."])
@pytest.mark.parametrize("is_absolute", [False, True])
def test_data_yaml_entries_in_a_sibling_directory(write_files, source, is_absolute):
    root = write_files(make_yolo_export("farm1/", {"train": "a", "valid": "b"}))
    write_files(make_yolo_export("farm2/", {"train": "cd", "valid": "e"}))
    farm2 = root / "farm2" if is_absolute else "../farm2"
    data_yaml = f"train: [train/images, {farm2}/train/images]\nval: {farm2}/valid/images\nnames: [tomato]"
    write_files({"farm1/data.yaml": data_yaml})
    assert get_split_stems(root / source) == {"train": "acd", "val": "e"}
    dataset = load_dataset(root / source)
    assert dataset.classes == ("tomato",)
    assert all(len(s.labels) == 1 and s.path.is_relative_to(dataset.root) for s in dataset.get_samples())


@pytest.mark.parametrize("source", [".", "data.yaml"])
@pytest.mark.parametrize("is_absolute", [False, True])
def test_existing_base_path_selects_the_dataset(write_files, source, is_absolute):
    root = write_files(
        make_yolo_export("", {"train": "o", "val": "p"}) | make_yolo_export("v2/", {"train": "ab"})
    )
    write_files({"data.yaml": f"path: {root / 'v2' if is_absolute else 'v2'}\ntrain: train/images"})
    assert get_split_stems(root / source) == {"train": "ab"}


def test_copied_dataset_is_read_in_place_of_its_original(write_files):
    original = write_files(make_yolo_export("", {"train": "a"}), "original")
    copy = write_files(
        make_yolo_export("", {"train": "b"}) | {"data.yaml": f"path: {original}\ntrain: train"}
    )
    assert get_split_stems(copy) == {"train": "b"}
    assert "data.yaml paths that are replaced" in get_issue_kinds(copy)
    assert get_split_stems(copy / "data.yaml") == {"train": "a"}


def test_image_list_with_absolute_paths(write_files):
    images = write_files(make_yolo_export("", {"all": "abc"}), "elsewhere") / "all/images"
    lists = {"one.txt": f"{images}/a.jpg\n{images}/b.jpg", "two.txt": f"{images}/c.jpg"}
    root = write_files({"data.yaml": "train: one.txt\nval: two.txt\nnames: [x]", **lists})
    assert get_split_stems(root) == {"train": "ab", "val": "c"}
    assert not get_issue_kinds(root)


def test_several_exports_and_formats_are_one_dataset(write_files, annotations):
    contents = make_yolo_export("june/", {"train": "a", "valid": "b"}) | make_yolo_export(
        "may/", {"train": "a"}
    )
    contents |= {"june/data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [green, ripe]"}
    contents |= {"may/data.yaml": "train: train/images\nnames: [ripe, green]", "may/train/images/n.jpg": None}
    contents |= {"coco/val/a.jpg": None, "coco/val/x.json": annotations.make_coco(categories=((1, "Green"),))}
    contents |= {"voc/a.jpg": None, "voc/a.xml": annotations.make_voc("leaf"), "voc/unlabelled.jpg": None}
    contents |= {"yolo/a.jpg": None, "yolo/a.txt": annotations.yolo, "yolo/classes.txt": "stem"}
    dataset = load_dataset(write_files(contents))
    assert sorted(
        (split, sample.path.relative_to(dataset.root).parts[0], [dataset.classes[i] for i in sample.labels])
        for split, samples in dataset.splits.items()
        for sample in samples
    ) == [
        ("train", "june", ["green"]),
        ("train", "may", []),
        ("train", "may", ["ripe"]),
        ("train", "voc", ["leaf"]),
        ("train", "yolo", ["stem"]),
        ("val", "coco", ["green"]),
        ("val", "june", ["green"]),
    ]


def test_unsplit_original_beside_its_split_copy_does_not_leak(write_files, annotations, make_texture):
    contents = {}
    for seed, name in ((0, "original/a"), (1, "original/b"), (0, "copy/train/a"), (1, "copy/val/b")):
        contents |= {f"{name}.jpg": make_texture(seed), f"{name}.xml": annotations.make_voc()}
    assert get_split_stems(root := write_files(contents)) == {"train": "a", "val": "b"}
    assert get_issue_kinds(root) == {"images in no split"}


@pytest.mark.parametrize(
    ("image_stem", "annotation_stem"),
    [("2c3d-rangée_3", "2c3d-rang%C3%A9e_3"), ("row%201", "row 1"), ("row1", "0a1b2c3d-row1")],
)
def test_label_studio_file_names(write_files, annotations, read_boxes, image_stem, annotation_stem):
    contents = {f"images/{image_stem}.jpg": None, f"labels/{annotation_stem}.txt": annotations.yolo}
    root = write_files(contents | {"classes.txt": "ripe", "notes.json": {"categories": [], "info": {}}})
    assert (read_boxes(root), get_issue_kinds(root)) == ({image_stem: [("ripe", 20, 10, 60, 40)]}, set())


def test_skipped_files_are_named(write_files, annotations):
    skipped = {"b.dng": b"x", "labels.csv": "a,b", "row.mp4": b"x", "notes.txt": "two words", "x.json": "{}"}
    auxiliary = {"README.txt": "two words", "LICENSE": "x", "labels.cache": b"x", "Thumbs.db": b"x"}
    root = write_files({"a.jpg": None, "a.xml": annotations.make_voc(), **skipped, **auxiliary})
    assert {issue.path.name for issue in load_dataset(root).problems} == skipped.keys()


@pytest.mark.parametrize("ann_file", ["one_val.json", "xml/val", "lists/val.txt"])
def test_ann_file_restricts_the_dataset(write_files, annotations, ann_file):
    contents = {"a.jpg": None, "b.jpg": None, "one_val.json": annotations.make_coco("a.jpg")}
    contents |= {"two.json": annotations.make_coco("b.jpg"), "lists/val.txt": "a"}
    root = write_files(contents | {"xml/val/a.xml": annotations.make_voc()})
    for path in (ann_file, root / ann_file):
        dataset = load_dataset(root, ann_file=path)
        assert [(s.path.name, len(s.labels)) for s in dataset.get_samples()] == [("a.jpg", 1)]
        assert list(dataset.splits) == ["val"]
    with pytest.raises(TomatodetError, match=r"`ann_file`.*does not exist"):
        load_dataset(root, ann_file="missing.json")


def test_unlabelled_images_are_negatives_on_request(write_files):
    dataset = load_dataset(
        write_files({"train/a.jpg": None, "val/b.jpg": None}), unlabelled_as_negatives=True
    )
    assert {split: samples[0].boxes.shape for split, samples in dataset.splits.items()} == {
        "train": (0, 4),
        "val": (0, 4),
    }
    assert not dataset.problems


def test_two_formats_with_different_objects_are_refused(write_files, annotations):
    two_objects = f"{annotations.yolo.strip()}\n0 0.8 0.8 0.1 0.1\n"
    root = write_files(
        {"images/a.jpg": None, "xml/a.xml": annotations.make_voc(), "labels/a.txt": two_objects}
    )
    with pytest.raises(TomatodetError, match=r"labelled in both .*remove one"):
        load_dataset(root)
