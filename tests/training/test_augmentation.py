import json

import cv2
import numpy as np
import pytest
import shapely
from scipy import ndimage

from tomatodet import TomatodetError
from tomatodet.stack.config_files import read_config
from tomatodet.structures.bbox import polygons_to_rboxes, rboxes_to_corners
from tomatodet.training.datasets import SampleKey, TomatoDataset
from tomatodet.training.datasets.image_store import Instances
from tomatodet.training.transforms import RandomLighting
from tomatodet.training.transforms.warp import Tile, warp_image, warp_instances

PACK = dict(type="mmyolo.PackHulls")
WINDOW = dict(type="mmyolo.WindowMosaic", min_visible=0)
MAX_EPOCHS = 20


@pytest.fixture(scope="module")
def ellipses(tmp_path_factory):
    """Three black images with a red ellipse each, and a blue one without annotations."""
    root, images, annotations = tmp_path_factory.mktemp("ellipses"), [], []
    for index, (width, height) in enumerate([(320, 240), (240, 320), (500, 200), (320, 320)]):
        image = np.full((height, width, 3), (255 * (index == 3), 0, 0), np.uint8)
        if index < 3:
            polygon = cv2.ellipse2Poly((100 + 30 * index, 100), (50, 28), 40 * index, 0, 360, 10)
            cv2.fillPoly(image, [polygon], (0, 0, 255))
            annotations.append(
                dict(image_id=index, category_id=1, segmentation=[(polygon + 0.5).ravel().tolist()])
            )
        cv2.imwrite(str(root / f"{index}.png"), image)
        images.append(dict(id=index, file_name=f"{index}.png", width=width, height=height))
    categories = [dict(id=1, name="fully_ripe"), dict(id=2, name="cluster")]
    (root / "all.json").write_text(
        json.dumps(dict(images=images, annotations=annotations, categories=categories))
    )
    return root


def build_dataset(root, pipeline, **options):
    return TomatoDataset(root, ann_file="all.json", imgsz=160, pipeline=[*pipeline, PACK], **options)


def get_boxes(packed, label=0):
    instances = packed["data_samples"].gt_instances
    return instances.bboxes[instances.labels == label]


@pytest.mark.parametrize("oriented", [False, True])
@pytest.mark.parametrize(
    "pipeline",
    [
        [dict(type="mmyolo.CornerMosaic", min_visible=0)],
        [dict(WINDOW, degrees=40, single_epochs=1), dict(type="mmyolo.PasteFruit")],
        [
            dict(WINDOW, degrees=40, stretch=0.5, scale=(0.3, 1.5)),
            dict(type="mmyolo.PasteFruit", degrees=180, stretch=0.5, min_size=7, decoy=0.5),
        ],
        [
            WINDOW,
            dict(type="mmdet.RandomFlip", prob=1.0, direction="diagonal"),
            dict(type="mmyolo.PasteFruit"),
            dict(type="mmdet.RandomFlip", prob=1.0),
        ],
        [WINDOW, dict(type="mmdet.Resize", scale=(200, 240))],
        [
            dict(type="mmdet.LoadImageFromFile"),
            dict(type="mmdet.LoadAnnotations", with_mask=True, poly2mask=False),
            dict(type="mmdet.RandomFlip", prob=0.5),
        ],
    ],
)
def test_boxes_stay_tight_around_their_pixels(ellipses, oriented, pipeline):
    if oriented and "Load" in pipeline[0]["type"]:
        pipeline = [pipeline[0], dict(pipeline[1], box_type="qbox"), pipeline[2]]
    dataset, box_count = build_dataset(ellipses, pipeline, oriented=oriented), 0
    for seed in range(24):
        packed = dataset[SampleKey(seed % 3, 19 * (seed % 2), seed, MAX_EPOCHS)]
        blue, _, red = packed["inputs"].numpy().astype(int)
        # Slivers get no annotation, and a close-up magnifies the polygon's half pixel of error.
        solid = ndimage.binary_opening(red - blue > 127, np.ones((4, 4)))
        pixels, boxes = shapely.multipoints(np.argwhere(solid)[:, ::-1] + 0.5), get_boxes(packed)
        shapes = shapely.polygons(rboxes_to_corners(boxes)) if oriented else shapely.box(*boxes.T)
        assert pixels.difference(shapely.union_all(shapes).buffer(1.5)).is_empty
        for shape in shapes[shapely.area(shapes) > 200]:
            assert pixels.intersection(shape).convex_hull.area > 0.4 * shape.area
        box_count += len(boxes)
    assert box_count >= 18


def test_transform_that_moves_only_boxes_is_refused_for_oriented_boxes(ellipses):
    shift = dict(type="mmdet.RandomShift", prob=1, max_shift_px=40)
    dataset = build_dataset(ellipses, [WINDOW, shift], oriented=True)
    with pytest.raises(TomatodetError, match="gt_masks do not match gt_bboxes"):
        [dataset[SampleKey(0, 0, seed)] for seed in range(10)]


def test_mosaic_after_a_loader_is_refused(ellipses):
    with pytest.raises(TomatodetError, match="first step"):
        build_dataset(ellipses, [dict(type="mmdet.LoadImageFromFile"), WINDOW])[0]


def test_sample_key_fixes_the_image_whatever_the_cache(ellipses):
    pipeline = [WINDOW, dict(type="mmyolo.RandomLighting", noise=1)]
    cached, uncached = (build_dataset(ellipses, pipeline, cache_mb=size) for size in (16, 0))
    assert cached[SampleKey(1, 2, 3)]["inputs"].equal(uncached[SampleKey(1, 2, 3)]["inputs"])
    assert not cached[SampleKey(1, 2, 3)]["inputs"].equal(cached[SampleKey(1, 3, 3)]["inputs"])


def test_default_recipe_shows_whole_fruit_that_span_most_of_the_image(ellipses):
    dataset = build_dataset(ellipses, read_config("afbf-yolo").train_dataloader.dataset.pipeline[:1])
    boxes = np.concatenate([get_boxes(dataset[SampleKey(seed % 3, 0, seed)]) for seed in range(900)])
    whole = (boxes > 0).all(1) & (boxes < 160).all(1)
    assert ((boxes[whole, 2:] - boxes[whole, :2]).max(1) > 0.7 * 160).sum() >= 3


def test_pile_gets_a_cluster_around_overlapping_fruit(ellipses):
    paste = dict(type="mmyolo.PasteFruit", count=1, pile=1, scale=(0.4, 0.5))
    dataset, pile_count = build_dataset(ellipses, [dict(WINDOW, mosaic=0), paste]), 0
    for seed in range(20):
        packed = dataset[SampleKey(3, 0, seed)]
        fruit, clusters = get_boxes(packed), get_boxes(packed, label=1)
        if len(fruit) > 1:
            assert shapely.box(*clusters[0]).buffer(0.01).contains(shapely.union_all(shapely.box(*fruit.T)))
            pile_count += 1
    assert pile_count >= 5


def test_decoys_are_pasted_without_annotations(ellipses):
    mosaic = dict(WINDOW, mosaic=0)
    plain, changed = (
        build_dataset(ellipses, [mosaic, *rest])
        for rest in ([], [dict(type="mmyolo.PasteFruit", count=20, decoy=1)])
    )
    before, after = plain[SampleKey(0)], changed[SampleKey(0)]
    np.testing.assert_allclose(get_boxes(before), get_boxes(after))
    assert (before["inputs"][0] == 255).sum() == 0 and (after["inputs"][0] == 255).sum() > 200


def test_stalks_cover_only_a_part_of_the_fruit(ellipses):
    mosaic = dict(WINDOW, mosaic=0, scale=(1, 1.3), focus=1)
    plain, changed = (
        build_dataset(ellipses, [mosaic, *rest]) for rest in ([], [dict(type="mmyolo.RandomStalks", prob=1)])
    )
    covered = []
    for key in (SampleKey(seed % 3, 0, seed) for seed in range(30)):
        before, after = plain[key], changed[key]
        np.testing.assert_array_equal(get_boxes(before), get_boxes(after))
        differs = (before["inputs"] != after["inputs"]).any(0)
        covered.append(differs[before["inputs"][2] == 255].float().mean())
    assert 0.05 < np.mean(covered) < 0.4


def test_mosaic_is_off_in_the_last_epochs(ellipses):
    dataset = build_dataset(ellipses, [dict(type="mmyolo.CornerMosaic")])

    def count_max_fruit(epoch):
        return max(len(get_boxes(dataset[SampleKey(0, epoch, seed, MAX_EPOCHS)])) for seed in range(20))

    assert count_max_fruit(9) > 1 and count_max_fruit(10) == 1


def test_stretched_box_takes_the_stretched_angle():
    needle = rboxes_to_corners(np.array([[50, 50, 60, 0.1, np.radians(30)]])).astype(np.float32)
    tile = Tile(0, np.diag([2.0, 1]), np.zeros(2), np.zeros(2), np.full(2, 200))
    polygons = warp_instances(Instances(list(needle), np.zeros(1), np.zeros(1, bool)), tile, 0).polygons
    assert np.degrees(polygons_to_rboxes(polygons)[0, 4]) == pytest.approx(16.1, abs=0.1)


def test_strong_reduction_does_not_alias():
    stripes = np.tile(np.uint8([0, 255])[None, :, None], (200, 100, 3))
    tile = Tile(0, np.eye(2) * 0.21, np.zeros(2), np.full(2, 2), np.full(2, 38))
    assert np.abs(warp_image(stripes, tile).astype(int) - 127.5).max() < 2


def test_default_recipe_keeps_the_hue_order_of_the_stages():
    pipeline = read_config("afbf-yolo").train_dataloader.dataset.pipeline
    (options,) = (dict(step) for step in pipeline if step.type == "mmyolo.RandomLighting")
    del options["type"]
    green_to_fully_ripe = np.uint8([[[70, 160, 130], [50, 160, 190], [45, 110, 210], [35, 40, 190]]])
    np.random.seed(0)
    colors = np.concatenate(
        [RandomLighting(**options)({"img": green_to_fully_ripe})["img"] for _ in range(1000)]
    )
    hues = (cv2.cvtColor(colors / np.float32(255), cv2.COLOR_BGR2HSV)[..., 0] + 180) % 360
    assert (np.diff(hues) < 0).all()
    assert (np.diff(np.median(hues, 0)) < -10).all() and len(np.unique(colors[:, 0], axis=0)) > 500


def test_separate_negatives_never_share_a_mosaic_with_fruit(ellipses):
    dataset = build_dataset(ellipses, [dict(WINDOW, close_up=0, separate_negatives=True)])
    for seed in range(10):
        positive, negative = (dataset[SampleKey(index, 0, seed)] for index in (seed % 3, 3))
        assert not (positive["inputs"][0] == 255).any() and not len(get_boxes(negative))


@pytest.mark.parametrize(("prob", "negative_prob"), [(1, 0), (0, 1)])
def test_paste_probability_depends_on_the_annotations(ellipses, prob, negative_prob):
    mosaic = dict(WINDOW, mosaic=0, focus=1)
    paste = dict(type="mmyolo.PasteFruit", count=30, scale=(0.2, 0.3), prob=prob, negative_prob=negative_prob)
    plain, pasted = (build_dataset(ellipses, [mosaic, *rest]) for rest in ([], [paste]))
    for key, expected in ((SampleKey(0), prob), (SampleKey(3), negative_prob)):
        assert (len(get_boxes(pasted[key])) > len(get_boxes(plain[key]))) == expected
