import base64
import json
import math
import shutil
from dataclasses import astuple

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

from tomatodet.apis.datasets.convert_dataset import convert_dataset
from tomatodet.data.image_io import read_image
from tomatodet.data.load import load_dataset, read_dataset
from tomatodet.reports.dataset_report import build_count_table
from tomatodet.utils.errors import TomatodetError

RIPE = {"a": [("ripe", 20, 10, 60, 40)]}


def load_single_sample(root):
    (sample,) = load_dataset(root).get_samples()
    return sample


def have_same_points(actual, expected, tolerance=0.01):
    distances = np.linalg.norm(np.asarray(actual)[:, None] - np.asarray(expected), axis=2)
    return max(distances.min(0).max(), distances.min(1).max()) < tolerance


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("gbk", "\r\n"), ("cp932", "\n")],
)
@pytest.mark.parametrize("format", ["voc", "labelme", "coco", "cvat", "yolo", "dota"])
def test_chinese_names_in_each_format_and_encoding(
    write_files, annotations, read_boxes, format, encoding, newline
):
    texts = {
        "voc": {"a.xml": '<?xml version="1.0" encoding="utf-8"?>\n' + annotations.make_voc()},
        "labelme": {"a.json": json.dumps(annotations.make_labelme(), indent=1)},
        "coco": {"标注.json": json.dumps(annotations.make_coco(), indent=1)},
        "cvat": {"annotations.xml": annotations.make_cvat()},
        "yolo": {"a.txt": annotations.yolo, "data.yaml": "nc: 1\nnames: [ripe]\n"},
        "dota": {"a.txt": "20 10 60 10 60 40 20 40 ripe 0\n"},
    }[format]
    saved = {
        name: text.replace("ripe", "成熟").replace("\n", newline).encode(encoding)
        for name, text in texts.items()
    }
    root = write_files({"a.jpg": None, **saved}, "番茄 数据")
    assert read_boxes(root) == {"a": [("成熟", 20, 10, 60, 40)]}
    assert load_dataset(root).format == format


@pytest.mark.parametrize(
    "line",
    [
        "0\t0.2\t0.25\t0.2\t0.3\t\t",
        "0,0.2,0.25,0.2,0.3,,",
        "0, 0.2, 0.25, 0.2, 0.3",
        "0;0,2;0,25;0,2;0,3",
        "0 0,2 0,25 0,2 0,3",
        '"0","0.2","0.25","0.2","0.3"',
        "class x y w h\n\n0.0 2e-1 .25 0.2 0.3  \n\n",
        "ripe 0.2 0.25 0.2 0.3",
        "0 0.1 0.1 0.3 0.1 0.3 0.4 0.1 0.4",
        "0 0.1 0.1 0.3 0.1 0.3 0.4 0.1 0.4 0.93",
        "0.1 0.1 0.3 0.1 0.3 0.4 0.1 0.4 0",
        "0 0.1 0.1 0.3 0.2 0.2 0.4",
        "20 10 60 10 60 40 20 40 ripe",
        "imagesource:GoogleEarth\ngsd:0.146\n20 10 60 10 60 40 20 40 ripe 1",
        "20,10,60,10,60,40,20,40,ripe,0",
        "ripe 20 10 60 10 60 40 20 40",
        "ripe 20 10 60 10 60 40 20 40 0",
        "0 20 10 60 10 60 40 20 40",
        "20 10 60 10 60 40 20 40 0",
        "20 10 60 10 60 40 20 40 0 1",
    ],
)
def test_text_row_variants(write_files, read_boxes, line):
    assert read_boxes(write_files({"a.jpg": None, "a.txt": line, "classes.txt": "ripe\n\n"})) == RIPE


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 0.2 0.25 0.2", "3 coordinates"),
        ("0 0.2 0.25 0.2 0.3 0.9", "score or an angle"),
        ("0 40 25 40 30", "expected normalized"),
        ("0 0.2 x 0.2 0.3", "found 'x'"),
        ("0 nan 0.25 0.2 0.3", "expected normalized"),
        ("1 0.2 0.25 0.2 0.3", "class 1 is not in the class list"),
        ("#DIV/0! 0.2 0.25 x 0.3", "found '#DIV/0!'"),
        ("-1 0.2 0.25 0.2 0.3", "whole number"),
    ],
)
def test_invalid_text_row_names_line_and_cause(write_files, annotations, line, cause):
    content = annotations.yolo + line
    with pytest.raises(TomatodetError, match=rf"a\.txt, line 2: .*{cause}"):
        load_dataset(write_files({"a.jpg": None, "a.txt": content, "classes.txt": "ripe"}))


def test_dota_with_mixed_suffixes_spaced_names_and_a_corner_outside(write_files, read_boxes):
    texts = {"a": "Fully Ripe 0", "b": "fully-ripe", "c": "fully_ripe 1"}
    labels = {f"labelTxt/{stem}.txt": f"-6 10 60 10 60 40 -6 40 {text}" for stem, text in texts.items()}
    root = write_files({"images/a.jpg": None, "images/b.JPG": None, "images/c.png": None, **labels})
    assert read_boxes(root) == {stem: [("Fully Ripe", -6, 10, 60, 40)] for stem in texts}


def test_yolo_corner_outside_image_is_kept(write_files, read_boxes):
    root = write_files({"a.jpg": None, "a.txt": "0 -0.03 0.5 0.2 0.1 0.3 0.5 0.07 0.9"})
    assert read_boxes(root) == {"a": [("0", -6, 10, 60, 90)]}


def test_coco_classes_match_by_name_across_files(write_files, annotations):
    train = annotations.make_coco("a.jpg", ((7, "Fully Ripe"), (0, "green"), (3, "turning")), category=7)
    val = annotations.make_coco("b.jpg", ((3, "green"), (7, "turning"), (0, "fully_ripe")), category="0")
    dataset = load_dataset(write_files({"a.jpg": None, "b.jpg": None, "train.json": train, "val.json": val}))
    assert dataset.classes == ("green", "turning", "Fully Ripe")
    assert [dataset.splits[split][0].labels.tolist() for split in ("train", "val")] == [[2], [2]]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["packed", "plain", "cvat"])
def test_mask_becomes_convex_hull_of_its_pixels(write_files, annotations, seed, kind):
    rng, mask = np.random.default_rng(seed), np.zeros((100, 200), np.uint8)
    for _ in range(2):
        center, axes = rng.integers((200, 100)).tolist(), rng.integers(3, 130, 2).tolist()
        cv2.ellipse(mask, center, axes, rng.uniform(0, 180), 0, 360, 1, -1)
    flat = mask.ravel("C" if kind == "cvat" else "F")
    runs = np.diff([0, *np.flatnonzero(np.diff(flat, prepend=0)), flat.size]).tolist()
    if kind == "cvat":
        shape = f'<mask label="x" rle="{str(runs)[1:-1]}" left="0" top="0" width="200" height="100"/>'
        labels = {"labels.xml": annotations.make_cvat(shape)}
    else:
        counts = runs if kind == "plain" else coco_masks.encode(np.asfortranarray(mask))["counts"].decode()
        labels = {
            "labels.json": annotations.make_coco(bbox=[], segmentation={"size": [100, 200], "counts": counts})
        }
    sample = load_single_sample(write_files({"a.jpg": None, **labels}))
    pixels = np.argwhere(mask)[:, ::-1]
    corners = np.concatenate([pixels + step for step in np.ndindex(2, 2)]).astype(np.float32)
    assert sample.boxes[0].tolist() == [*corners.min(0), *corners.max(0)]
    assert have_same_points(sample.get_polygons()[0], cv2.convexHull(corners)[:, 0])


def test_coco_polygons_in_parts_and_crowds(write_files, annotations):
    parts = [[20, 10, 30, 10, 30, 20], [50, 30, 60, 30, 60, 40, 50, 40]]
    sample = load_single_sample(
        write_files(
            {"a.jpg": None, "c.json": annotations.make_coco(bbox=None, segmentation=parts, iscrowd=1)}
        )
    )
    assert (sample.boxes.tolist(), sample.crowd.tolist()) == ([[20, 10, 60, 40]], [True])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"category": 9}, "category_id 9"),
        ({"image_id": 6}, "image_id 6"),
        ({"bbox": [1, 2, 3, 4, 5]}, "5 numbers"),
        ({"bbox": [1, 2, "x", 4]}, r"annotations\[0\]\.bbox"),
        ({"bbox": [1, 2, 3, 1e300]}, "huge"),
        ({"segmentation": [[1, 2, 3, 4, 5]]}, "damaged"),
        ({"segmentation": {"size": [2, 2], "counts": [1, 9]}}, "do not fit"),
        ({"categories": ((1, "ripe"), (1, "green"))}, "two entries"),
    ],
)
def test_invalid_coco_entry_names_cause(write_files, annotations, fields, cause):
    with pytest.raises(TomatodetError, match=rf"c\.json.*{cause}"):
        load_dataset(write_files({"a.jpg": None, "c.json": annotations.make_coco(**fields)}))


@pytest.mark.parametrize(
    ("kind", "points", "box"),
    [
        ("rectangle", [(60, 40), (20, 10)], (20, 10, 60, 40)),
        ("rectangle", [(60, 10), (20, 40)], (20, 10, 60, 40)),
        ("rectangle", [(60, 40), (20, 40), (20, 10), (60, 10)], (20, 10, 60, 40)),
        (" Rectangle", [(20, 10), (60, 40)], (20, 10, 60, 40)),
        ("circle", [(50, 50), (44, 58)], (40, 40, 60, 60)),
        ("rotation", [(20, 20), (40, 10), (60, 30), (40, 40)], (20, 10, 60, 40)),
    ],
)
def test_labelme_shape_boxes(write_files, annotations, read_boxes, kind, points, box):
    document = annotations.make_labelme(points=points, shape_type=kind, path="..\\images\\a.jpg")
    assert read_boxes(write_files({"images/a.jpg": None, "json/a.json": document})) == {"a": [("ripe", *box)]}


@pytest.mark.parametrize("angle", [0, 0.5, 1.57, 3.1])
@pytest.mark.parametrize("tool", ["rolabelimg", "short side first", "cvat", "cvat as coco", "cvat as voc"])
def test_rotated_box_corners(write_files, annotations, angle, tool):
    w, h, stated = (20, 60, (angle + math.pi / 2) % math.pi) if "short" in tool else (60, 20, angle)
    robndbox = f"<robndbox><cx>100</cx><cy>50</cy><w>{w}</w><h>{h}</h><angle>{stated}</angle></robndbox>"
    degrees = math.degrees(angle)
    attribute = (
        f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
    )
    horizontal = annotations.make_voc(box=(70, 40, 130, 60))
    labels = {
        "cvat": annotations.make_cvat(
            f'<box label="x" xtl="70" ytl="40" xbr="130" ybr="60" rotation="{degrees}"/>'
        ),
        "cvat as coco": annotations.make_coco(
            bbox=[70, 40, 60, 20], attributes={"rotation": degrees}, iscrowd=0.0
        ),
        "cvat as voc": horizontal.replace("</object>", f"{attribute}</object>"),
    }.get(tool, annotations.make_voc(shape=robndbox))
    sample = load_single_sample(write_files({"a.jpg": None, "a.json" if "coco" in tool else "a.xml": labels}))
    corners = 100 + 50j + np.array([30 + 10j, 30 - 10j, -30 + 10j, -30 - 10j]) * np.exp(1j * angle)
    assert have_same_points(sample.get_polygons()[0], np.stack([corners.real, corners.imag], 1))
    np.testing.assert_allclose(
        sample.get_rboxes()[0], [100, 50, 60, 20, angle - math.pi * (angle > 2)], atol=1e-3
    )


def test_cvat_areas_are_read_and_other_shapes_counted(write_files, annotations, read_boxes):
    shapes = (
        '<ellipse label="ripe" cx="40" cy="25" rx="20" ry="15"/>'
        '<polygon label="ripe" points="20,10;60,20;30,40"/>'
        '<points label="stem" points="1,2"/><tag label="day"/>'
        '<box label="ripe" xtl="5" ytl="5" xbr="5" ybr="9"/>'
    )
    root = write_files({"a.jpg": None, "annotations.xml": annotations.make_cvat(shapes, subset="Train")})
    assert read_boxes(root) == {"a": RIPE["a"] * 2}
    dataset = load_dataset(root)
    assert ([issue.count for issue in dataset.problems], list(dataset.splits)) == ([3], ["train"])


@pytest.mark.parametrize("tool_applies_exif", [True, False])
def test_boxes_follow_exif_orientation(write_files, annotations, tool_applies_exif):
    transposed = np.zeros((100, 200, 3), np.uint8)
    transposed[10:40, 20:60] = 255
    root = write_files({})
    for orientation, rotation_count in {1: 0, 3: 2, 6: 1, 8: 3}.items():
        stored, exif = np.rot90(transposed, rotation_count), Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(stored).save(root / f"{orientation}.jpg", exif=exif)
        displayed = transposed if tool_applies_exif else stored
        x, y, w, h = cv2.boundingRect(np.ascontiguousarray(displayed[..., 0]))
        write_files(
            {
                f"{orientation}.xml": annotations.make_voc(
                    box=(x, y, x + w, y + h), size=displayed.shape[1::-1]
                )
            }
        )
    actual = [(sample.width, sample.height, *sample.boxes[0]) for sample in load_dataset(root).get_samples()]
    assert actual == [(200, 100, 20, 10, 60, 40)] * 4


def test_resized_image_scales_boxes_and_cropped_image_is_refused(write_files, annotations, read_boxes):
    assert (
        read_boxes(
            write_files(
                {"a.jpg": None, "a.xml": annotations.make_voc(box=(200, 100, 600, 400), size=(2000, 1000))}
            )
        )
        == RIPE
    )
    with pytest.raises(TomatodetError, match="300 x 300, not 200 x 100"):
        load_dataset(write_files({"a.xml": annotations.make_voc(size=(300, 300))}))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xml", '<!DOCTYPE a [<!ENTITY e SYSTEM "b.txt">]><annotation>&e;</annotation>', "entities"),
        ("a.xml", "<annotation>" + "<a>" * 300 + "</a>" * 300 + "</annotation>", "depth"),
        ("a.xml", "<annotation>\n<object>\n</annotation>", "line 3"),
        ("a.xml", "<annotation>\n<object><name>x</name><bndbox/></object></annotation>", "line 2.*xmin"),
        ("a.json", '{"shapes": [], "flags": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested"),
        ("a.json", '{"shapes":\n[,]}', "line 2"),
        ("a.json", '{"shapes": [{"label": "x", "shape_type": "box", "points": [[1, 1], [5, 5]]}]}', "'box'"),
        ("data.yaml", "names: " + "[" * 5000, "nested"),
        ("data.yaml", "names: !!python/object/apply:os.getcwd [[]]", "list of class names"),
        ("classes.txt", "green\n\nripe", "line 2"),
    ],
    ids=lambda value: value[:20],
)
def test_damaged_and_deeply_nested_files_are_refused(write_files, annotations, name, content, cause):
    with pytest.raises(TomatodetError, match=rf"{name}.*{cause}"):
        load_dataset(write_files({"a.jpg": None, "b.jpg": None, "b.txt": annotations.yolo, name: content}))


def test_oversized_file_is_refused(write_files):
    root = write_files({"a.jpg": None})
    with (root / "c.json").open("wb") as sparse:
        sparse.truncate(3 * 10**9)
    with pytest.raises(TomatodetError, match="limit of 2000 MB"):
        load_dataset(root)


@pytest.mark.parametrize(
    ("name", "format", "images", "boxes", "first"),
    [
        ("formats/voc", "voc", 1, 21, ("green", 117, 205, 669, 620)),
        ("formats/rolabelimg", "voc", 2, 8, ("dog", 241, 52, 383, 107)),
        ("formats/labelme", "labelme", 1, 5, ("rectangle", 32, 35, 132, 135)),
        ("formats/cvat", "cvat", 12, 125, ("Car", 4, 64, 25, 78)),
        ("laboro", "coco", 442, 3714, None),
        ("laboro-full", "coco", 804, 9777, None),
        ("makeml", "coco", 805, 4295, None),
        ("negatives", "coco", 807, 0, None),
        ("tomatod", "yolo", 223, 1875, None),
    ],
)
def test_real_datasets(real_data, read_boxes, name, format, images, boxes, first):
    actual = list(read_boxes(real_data / name).values())
    assert (load_dataset(real_data / name).format, len(actual), sum(map(len, actual))) == (
        format,
        images,
        boxes,
    )
    assert first is None or actual[0][0] == first


def test_real_labelme_mask_and_shapes_that_are_not_areas(real_data, read_boxes):
    assert read_boxes(real_data / "formats/labelme")["primitives"][-1] == ("octagon", 417, 305, 517, 405)
    (issue,) = load_dataset(real_data / "formats/labelme").problems
    assert "1 line, 1 point, 1 linestrip" in issue.message


def test_real_yolo_obb_with_and_without_images(real_data, write_files, read_boxes):
    source = real_data / "formats/yolo-obb"
    assert sum(issue.kind == "annotations without an image" for issue in read_dataset(source).problems) == 4
    root = write_files({f"test/images/{path.stem}.jpg": None for path in source.glob("test/labels/*")})
    shutil.copytree(source / "test/labels", root / "labels", copy_function=shutil.copyfile)
    (root / "labels").chmod(0o755)
    shutil.copyfile(source / "data.yaml", root / "data.yaml")
    actual = list(read_boxes(root).values())
    assert (sum(map(len, actual)), actual[0][0]) == (38, ("dent", 168, 34, 179, 55))


@pytest.mark.parametrize(
    ("kpt_shape", "keypoints"),
    [
        ("[1, 3]", "0.2 0.2 2"),
        ("[2, 2]", "0.2 0.2 0.25 0.3"),
        ("[1, 2]", "0.2 0.2"),
        ("[2, 3]", "0.2 0.2 1 0 0 0"),
        ("[2, 3]", ""),
        ("null", "0.2 0.2 2 0.25 0.3 1"),
    ],
)
def test_yolo_pose_rows_give_their_box(write_files, read_boxes, kpt_shape, keypoints):
    data_yaml = f"kpt_shape: {kpt_shape}\nnames: [ripe]"
    root = write_files({"a.jpg": None, "a.txt": f"0 0.2 0.25 0.2 0.3 {keypoints}", "data.yaml": data_yaml})
    assert read_boxes(root) == RIPE
    assert load_single_sample(root).polygons is None


def test_yolo_pose_row_of_another_length_is_refused(write_files):
    contents = {"a.txt": "0 0.2 0.25 0.2 0.3 0.1 0.1", "data.yaml": "kpt_shape: [2, 3]\nnames: [ripe]"}
    with pytest.raises(TomatodetError, match="line 1: kpt_shape gives 11 columns, found 7"):
        load_dataset(write_files({"a.jpg": None, **contents}))


def test_text_rows_of_mixed_layouts_keep_their_order(write_files, read_boxes):
    rows = "1 0.1 0.1 0.3 0.2 0.2 0.4\n0 0.5 0.5 0.2 0.2\nc 0.2 0.25 0.2 0.3\n0 0.1 0.1 0.2 0.2 0.1 0.3"
    assert read_boxes(write_files({"a.jpg": None, "a.txt": rows, "classes.txt": "a\nb"}))["a"] == [
        ("b", 20, 10, 60, 40),
        ("a", 80, 40, 120, 60),
        ("c", 20, 10, 60, 40),
        ("a", 20, 10, 40, 30),
    ]


@pytest.mark.parametrize(("attributes", "is_crowd"), [({"occluded": False}, False), (None, True), ({}, True)])
def test_iscrowd_of_a_cvat_mask_is_not_a_crowd(write_files, annotations, attributes, is_crowd):
    mask = {"size": [100, 200], "counts": [2010, 30, 70, 30]}
    document = annotations.make_coco(segmentation=mask, iscrowd=1, attributes=attributes)
    assert load_single_sample(write_files({"a.jpg": None, "c.json": document})).crowd.tolist() == [is_crowd]


@pytest.mark.parametrize("shape_type", ["polygon", "rectangle"])
def test_labelme_group_of_one_label_is_one_instance(write_files, read_boxes, shape_type):
    def make_shape(label, group_id, x1, x2):
        points = [(x1, 10), (x2, 40), (x1, 40)][: 3 if shape_type == "polygon" else 2]
        return {"label": label, "group_id": group_id, "shape_type": shape_type, "points": points}

    parts = [("ripe", 0, 20, 30), ("green", 0, 70, 80), ("ripe", 0, 45, 60), ("ripe", 1, 90, 99)]
    parts += [("ripe", None, 100, 110), ("ripe", None, 120, 130)]
    root = write_files({"a.jpg": None, "a.json": {"shapes": [make_shape(*part) for part in parts]}})
    assert [(name, x1, x2) for name, x1, _, x2, _ in read_boxes(root)["a"]] == [
        ("ripe", 20, 60),
        ("green", 70, 80),
        ("ripe", 90, 99),
        ("ripe", 100, 110),
        ("ripe", 120, 130),
    ]


def test_cvat_group_of_polygons_is_one_instance(write_files, annotations, read_boxes):
    shapes = "".join(
        f'<polygon label="ripe" group_id="3" points="{points}"/>'
        for points in ("20,10;30,10;30,20", "50,30;60,30;60,40")
    )
    assert read_boxes(write_files({"a.jpg": None, "annotations.xml": annotations.make_cvat(shapes)})) == RIPE


def test_labelme_reserved_names_are_not_classes(write_files, annotations):
    names = ("ripe", "__ignore__", "green", "_background_")
    shapes = [annotations.make_labelme(name)["shapes"][0] for name in names]
    dataset = load_dataset(write_files({"a.jpg": None, "a.json": {"shapes": shapes}}))
    (sample,) = dataset.get_samples()
    assert dataset.classes == ("green", "ripe")
    assert (sample.labels.tolist(), sample.crowd.tolist()) == ([1, 0, 1, 0], [False, True, True, False])
    assert ["crowd or ignore regions", "1"] in build_count_table(dataset)[1]


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_labelme_with_only_image_data(write_files, annotations, make_texture, read_boxes, tmp_path, suffix):
    encoded = cv2.imencode(suffix, make_texture(1))[1]
    document = annotations.make_labelme() | {"imageData": base64.b64encode(encoded).decode()}
    # The image of the same name in train is another one.
    root = write_files({"val/a.json": document, "train/a.jpg": None, "train/a.json": document})
    splits = load_dataset(root).splits
    assert [splits[name][0].path.name for name in ("train", "val")] == ["a.jpg", "a.json"]
    np.testing.assert_array_equal(read_image(splits["val"][0].path), cv2.imdecode(encoded, cv2.IMREAD_COLOR))
    out = convert_dataset(root, "yolo", tmp_path / "out")
    assert (out / f"images/val/a{suffix}").read_bytes() == encoded.tobytes()
    assert read_boxes(out) == RIPE


def test_cvat_video_tracks(write_files, read_boxes):
    boxes = "".join(
        f'<box frame="{frame}" outside="{int(frame == 4)}" xtl="{20 + frame}" ytl="10" xbr="60" ybr="40"/>'
        for frame in (0, 2, 4)
    )
    meta = "<start_frame>0</start_frame><stop_frame>8</stop_frame><frame_filter>step=2</frame_filter>"
    document = (
        f'<annotations><meta><task>{meta}</task></meta><track label="ripe">{boxes}</track></annotations>'
    )
    root = write_files({"annotations.xml": document})
    with pytest.raises(TomatodetError, match="Save images"):
        load_dataset(root)
    write_files({f"images/frame_{frame:06d}.PNG": None for frame in (0, 2, 4, 6)})
    assert list(read_boxes(root).values()) == [RIPE["a"], [("ripe", 22, 10, 60, 40)], [], []]
    assert not load_dataset(root).problems


@pytest.mark.parametrize("coordinate_count", [4, 8])
def test_comment_line_does_not_change_yolo_rows(write_files, coordinate_count):
    rng = np.random.default_rng(0)
    rows = "".join(
        f"{rng.integers(3)} {' '.join(map(str, rng.random(coordinate_count)))}\n" for _ in range(20)
    )
    contents = {"a.jpg": None, "a.txt": rows, "b.jpg": None, "b.txt": f"# comment\n{rows}"}
    plain, commented = load_dataset(write_files(contents | {"classes.txt": "x\ny\nz"})).get_samples()
    assert len(plain.labels) == 20
    np.testing.assert_equal(astuple(plain)[1:], astuple(commented)[1:])
