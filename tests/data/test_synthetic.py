import json

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO

from tomatodet.data.synthetic import CLASSES, Row, generate_dataset, generate_pan, render_scene
from tomatodet.data.synthetic.row import compute_pan_path
from tomatodet.inference.video import VideoReader
from tomatodet.structures.bbox import polygons_to_rboxes
from tomatodet.utils.errors import TomatodetError


@pytest.fixture(scope="module")
def scenes():
    return [render_scene(seed) for seed in range(4)]


def test_seed_determines_scene(scenes):
    again = render_scene(0)
    assert np.array_equal(again.image, scenes[0].image) and np.array_equal(again.boxes, scenes[0].boxes)
    assert not np.array_equal(scenes[1].image, scenes[0].image)


def test_redness_increases_with_stage(scenes):
    redness = {label: [] for label in range(len(CLASSES))}
    for scene in scenes:
        for label, polygon in zip(scene.labels, scene.polygons, strict=True):
            mask = cv2.fillPoly(np.zeros(scene.depth.shape, np.uint8), [polygon.astype(np.int32)], 1)
            _, green, red = np.median(scene.image[mask > 0], axis=0)
            redness[label].append(red / green)
    medians = [np.median(redness[label]) for label in range(1, len(CLASSES))]
    assert medians == sorted(medians) and medians[0] < 1 and medians[-1] > 2.5


def test_truss_box_bounds_its_fruit(scenes):
    for scene in scenes:
        for index in np.flatnonzero(scene.labels == 0):
            fruit = scene.boxes[(scene.labels > 0) & (scene.truss_ids == scene.ids[index])]
            assert scene.boxes[index].tolist() == [*fruit[:, :2].min(0), *fruit[:, 2:].max(0)]


def test_some_fruit_are_elongated_and_rotated(scenes):
    rboxes = polygons_to_rboxes(s.polygons[i] for s in scenes for i in np.flatnonzero(s.labels))
    assert ((rboxes[:, 2] > 1.2 * rboxes[:, 3]) & (np.abs(np.sin(2 * rboxes[:, 4])) > 0.5)).sum() >= 5


def test_parallax_matches_depth():
    row = Row(0, length=0.05)
    before, after = row.render_view(0), row.render_view(0.05)
    errors = []
    for before_index in np.flatnonzero(before.labels):
        for after_index in np.flatnonzero((after.labels > 0) & (after.ids == before.ids[before_index])):
            x, y = before.boxes[before_index].reshape(2, 2).mean(0).astype(int)
            shift = before.boxes[before_index, 2] - after.boxes[after_index, 2]
            errors.append(shift / (0.05 * before.intrinsics["fx"] / before.depth[y, x]) - 1)
    assert len(errors) > 10 and np.median(np.abs(errors)) < 0.08


def test_pan_pauses_and_reverses():
    path = compute_pan_path(100)
    assert (path[0], path[-1]) == (0, 1) and (np.diff(path) == 0).sum() > 4 and (np.diff(path) < 0).sum() > 4


@pytest.mark.parametrize("size", [(32, 32), (97, 33), (48, 200)])
def test_any_size_renders(size):
    scene = render_scene(1, *size)
    assert scene.image.shape == (size[1], size[0], 3) and scene.depth.min() > 0.3
    assert (scene.boxes >= 0).all() and (scene.boxes <= size * 2).all()


def test_generated_dataset_is_coco_with_depth_and_never_overwritten(tmp_path):
    generate_dataset(tmp_path, 4, width=160, height=120, depth=True)
    for split, image_count in (("train", 3), ("val", 1)):
        coco = COCO(tmp_path / "annotations" / f"{split}.json")
        assert len(coco.imgs) == image_count == len(list((tmp_path / "depth" / split).iterdir()))
        assert all(
            (tmp_path / "images" / split / image["file_name"]).exists() for image in coco.imgs.values()
        )
        for label in coco.anns.values():
            assert list(cv2.boundingRect(coco.annToMask(label))) == pytest.approx(label["bbox"], abs=1)
    assert json.loads((tmp_path / "intrinsics.json").read_text())["width"] == 160
    with pytest.raises(TomatodetError, match="never overwritten"):
        generate_dataset(tmp_path, 4)


def test_generated_pan_has_frames_and_counts(tmp_path):
    counts = generate_pan(tmp_path / "pan.mp4", frames=10, width=160, height=120, length=0.2)
    assert len(list(VideoReader(tmp_path / "pan.mp4"))) == 10
    assert counts["fruit"] == sum(counts["stages"].values()) > counts["trusses"] > 0
