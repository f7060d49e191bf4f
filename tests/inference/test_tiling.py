import cv2
import numpy as np
import pytest

from tomatodet.inference.tile_merge import merge_tiles
from tomatodet.inference.tiling import Tiler, get_tile_windows
from tomatodet.structures.bbox import polygons_to_rboxes
from tomatodet.structures.detections import Detections
from tomatodet.structures.iou import box_iou, rbox_iou


class BlobDetector:
    """Like a network, detects what is in its view, truncated or not, from about 10 input pixels."""

    def __init__(self, oriented=False, min_scale=0):
        self.oriented, self.min_scale, self.pass_count = oriented, min_scale, 0

    def __call__(self, views):
        return [self.detect(*view) for view in views]

    def detect(self, image, imgsz):
        self.pass_count += 1
        height, width = image.shape
        contours, _ = cv2.findContours(image, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        scale = imgsz / max(image.shape)
        polygons = [contour[:, 0] for contour in contours if cv2.contourArea(contour) ** 0.5 * scale >= 9]
        if scale < self.min_scale:
            polygons = []
        boxes = [(*points.min(0), *points.max(0) + 1) for points in polygons]
        rboxes = polygons_to_rboxes(polygons) if self.oriented else None
        return Detections(("tomato",), width, height, [0] * len(boxes), [0.95] * len(boxes), boxes, rboxes)


def draw_ellipses(seed, sizes, width=1000, height=750):
    """Return a mask of disjoint ellipses, whose major axes are drawn from `sizes`."""
    rng, image, placed = np.random.default_rng(seed), np.zeros((height, width), np.uint8), []
    for _ in range(150):
        size = rng.choice(sizes)
        center = rng.uniform(size / 2, (width - size / 2, height - size / 2))
        if all(np.linalg.norm(center - other) > (size + other_size) / 2 + 3 for other, other_size in placed):
            placed.append((center, size))
            cv2.ellipse(image, (center.tolist(), (float(size), size * 0.7), rng.uniform(0, 180)), 255, -1)
    return image


def assert_each_detected_once(detections, image, min_iou=0.9):
    expected = BlobDetector(detections.oriented).detect(image, max(image.shape))
    ious = (rbox_iou if detections.oriented else box_iou)(expected.native_boxes, detections.native_boxes)
    assert len(detections) == len(expected) > 0 and ious.max(1).min() > min_iou


def detect_with_tiles(image, detector):
    return Tiler(detector, 160).add_tiles(detector.detect(image, 160), image, 160)


def detect_automatically(image):
    """Return the detections of a 640 px model, and its number of passes."""
    detector = BlobDetector()
    return Tiler(detector, 640).add_tiles_if_needed(detector.detect(image, 640), image), detector.pass_count


def create_detections(size, boxes, scores):
    return Detections(("tomato",), size, size, [0] * len(boxes), scores, boxes)


@pytest.mark.parametrize("size", [(4032, 3024), (641, 640), (640, 100), (5000, 700)])
def test_windows_have_one_size_cover_the_image_and_overlap(size):
    windows = get_tile_windows(*size, 640)
    assert (windows[:, 2:] - windows[:, :2] == np.minimum(size, 640)).all()
    assert windows[:, :2].min(0).tolist() == [0, 0] and tuple(windows[:, 2:].max(0)) == size
    assert all(np.diff(np.unique(windows[:, axis])).max(initial=0) <= 512 for axis in (0, 1))


@pytest.mark.parametrize("oriented", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_objects_of_any_size_on_seams_are_detected_once(seed, oriented):
    image = draw_ellipses(seed, [16, 28, 45, 60, 110, 260])
    assert_each_detected_once(
        detect_with_tiles(image, BlobDetector(oriented)), image, 0.6 if oriented else 0.9
    )


def test_object_larger_than_a_tile_is_stitched_when_the_full_image_misses_it():
    image = cv2.circle(np.zeros((750, 1000), np.uint8), (480, 370), 170, 255, -1)
    assert_each_detected_once(detect_with_tiles(image, BlobDetector(min_scale=0.5)), image)


@pytest.mark.parametrize(
    ("all_classes", "expected"), [(False, ["cluster", "ripe"]), (True, ["cluster", "ripe", "green"])]
)
def test_disagreeing_tiles_give_one_stage_and_keep_the_cluster(all_classes, expected):
    classes = ("cluster", "green", "ripe")
    left = Detections(classes, 100, 100, [0, 2], [0.9, 0.8], [[70, 40, 90, 60]] * 2)
    right = Detections(classes, 100, 100, [1], [0.7], [[10, 40, 30, 60]])
    windows = np.array([[0, 0, 100, 100], [60, 0, 160, 100]])
    full_image = Detections(classes, 160, 100, [], [], [])
    assert merge_tiles(full_image, 1, [left, right], windows, all_classes).names == expected


@pytest.mark.parametrize(
    ("sizes", "width", "height"),
    [
        ([30, 40], 4032, 3024),
        ([30, 90], 4032, 3024),
        ([40, 70, 110], 4032, 3024),
        ([18], 1920, 1080),
        ([16], 1281, 900),
    ],
)
def test_automatic_tiling_finds_objects_that_downscaling_loses(sizes, width, height):
    image = draw_ellipses(0, sizes, width, height)
    assert_each_detected_once(detect_automatically(image)[0], image, 0.85)


@pytest.mark.parametrize(
    ("sizes", "width", "height"), [([300, 900], 4032, 3024), ([20, 40], 1280, 720)], ids=["close-up", "small"]
)
def test_other_images_take_one_pass(sizes, width, height):
    assert detect_automatically(draw_ellipses(0, sizes, width, height))[1] == 1


def test_search_of_a_large_empty_image_is_bounded():
    detections, pass_count = detect_automatically(np.zeros((3024, 4032), np.uint8))
    assert (len(detections), pass_count) == (0, 1 + 12)


@pytest.mark.parametrize(
    ("distant_count", "expected_count"), [(0, 3), (6, 10)], ids=["close-up", "deep scene"]
)
def test_tiles_add_only_certain_detections_to_a_close_up(distant_count, expected_count):
    near_fruit = [[20, 20, 380, 380], [1000, 1000, 1400, 1400]]
    highlight, petal, leaf = [180, 150, 220, 190], [420, 20, 460, 60], [420, 100, 620, 300]
    distant_fruit = [[20 + 60 * index, 500, 60 + 60 * index, 540] for index in range(1 + distant_count)]
    tile = create_detections(
        640, [*distant_fruit, highlight, petal, leaf], [0.95, *[0.85] * distant_count, 0.7, 0.7, 0.7]
    )
    full_image = create_detections(2560, near_fruit, [0.9, 0.9])
    merged = merge_tiles(full_image, 4, [tile], np.array([[0, 0, 640, 640]])).boxes.tolist()
    assert len(merged) == expected_count and all(box in merged for box in near_fruit + distant_fruit)
    assert highlight not in merged and leaf not in merged
