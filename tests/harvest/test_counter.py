from dataclasses import replace
from itertools import pairwise

import cv2
import numpy as np
import pytest
from tests.simulators.detections import simulate_detections

from tomatodet import Detections
from tomatodet.data.synthetic import CLASSES, render_pan
from tomatodet.harvest.counter import FruitCounter
from tomatodet.harvest.tracking.segments import SegmentLog

COVERED = None  # an offset that stands for a frame with the lens covered


def build_path(*stops, speed=16):
    """The frame's x offset on the wall, for a camera that moves from each stop to the next."""
    return [x for start, end in pairwise(stops) for x in range(start, end, speed if end > start else -speed)]


def render_frames(wall, offsets, is_hidden=lambda frame_index, x: False, score=0.9):
    image, centers = wall
    for frame_index, offset in enumerate(offsets):
        if offset is COVERED:
            yield np.full((240, 320, 3), 20, np.uint8), Detections(CLASSES, 320, 240, [], [], [])
            continue
        visible = [
            (x - offset, y) for x, y in centers if -8 < x - offset < 328 and not is_hidden(frame_index, x)
        ]
        boxes = np.clip([(x - 16, y - 16, x + 16, y + 16) for x, y in visible], 0, 320)
        detections = Detections(CLASSES, 320, 240, [3] * len(visible), [score] * len(visible), boxes)
        yield image[:, offset : offset + 320], detections


def run_counter(frames, classes=CLASSES):
    counter = FruitCounter(classes)
    for frame, detections in frames:
        counter.update(frame, detections)
    return counter


def count_discs(wall, start, end):
    return np.count_nonzero((wall[1][:, 0] > start) & (wall[1][:, 0] < end))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_generated_pan_with_detector_errors_is_within_five_percent(seed):
    rng, scenes = np.random.default_rng(seed), list(render_pan(seed, 160, 320, 240))
    counts = run_counter((scene.image, simulate_detections(scene, rng)) for scene in scenes).counts()
    objects = {
        pair for scene in scenes for pair in zip(scene.labels.tolist(), scene.ids.tolist(), strict=True)
    }
    truss_count, *stage_counts = np.bincount([label for label, _ in objects])
    assert counts["fruit"] == pytest.approx(sum(stage_counts), rel=0.05)
    assert counts["trusses"] == pytest.approx(truss_count, abs=1)
    assert list(counts["stages"].values()) == pytest.approx(stage_counts, abs=2)
    assert counts["position_lost"] == []


@pytest.mark.parametrize(
    "offsets",
    [
        pytest.param(build_path(0, 600, 100, 1560, speed=20), id="short return"),
        pytest.param(build_path(0, 1540, 0, 1540, speed=28), id="three passes", marks=pytest.mark.slow),
        pytest.param(build_path(1520, 0, 1540, speed=20), id="right to left and back"),
        pytest.param(build_path(0, 1540, speed=95), id="fast"),
        pytest.param(build_path(0, 700) + [COVERED] * 15 + build_path(700, 1540), id="covered, standing"),
        pytest.param(build_path(0, 700) + [COVERED] * 15 + build_path(880, 1540), id="covered, moving on"),
        pytest.param(build_path(0, 1200) + [COVERED] * 15 + build_path(90, 1540), id="covered, going back"),
        pytest.param(build_path(0, 1540) + build_path(7, 900), id="cut to the start"),
    ],
)
def test_each_fruit_is_counted_once(wall, offsets):
    counter = run_counter(render_frames(wall, offsets))
    assert counter.total == len(counter.list_fruit()) == count_discs(wall, 0, 1830)
    assert counter.counts()["position_lost"] == []


def test_return_with_another_zoom_roll_and_exposure_is_recognized(wall):
    transform = cv2.getRotationMatrix2D((160, 120), 4, 0.9)

    def change_view(frame, detections):
        centers = (detections.boxes[:, :2] + detections.boxes[:, 2:]) / 2 @ transform[:, :2].T + transform[
            :, 2
        ]
        half_extents = 0.45 * (detections.boxes[:, 2:] - detections.boxes[:, :2])
        boxes = np.hstack([centers - half_extents, centers + half_extents])
        return cv2.warpAffine(frame, transform, (320, 240)) // 2, replace(detections, boxes=boxes)

    frames = list(render_frames(wall, build_path(0, 1540, speed=20)))
    assert run_counter(frames + [change_view(*pair) for pair in frames]).total == count_discs(wall, 0, 1830)


def test_static_overlay_does_not_make_two_places_one(wall):
    overlay = np.random.default_rng(0).integers(0, 255, (8, 64, 3), np.uint8).repeat(5, 0).repeat(5, 1)
    frames = render_frames(wall, build_path(0, 1540))
    counter = run_counter(
        (np.vstack([frame[:216], overlay[:24]]), detections) for frame, detections in frames
    )
    assert counter.total == count_discs(wall, 0, 1830)


@pytest.mark.parametrize("covered_count", [0, 10])
def test_jump_to_an_unseen_stretch_is_reported(wall, covered_count):
    offsets = build_path(0, 320) + [COVERED] * covered_count + build_path(1200, 1540)
    counts = run_counter(render_frames(wall, offsets)).counts()
    assert counts["position_lost"] == [{"first_frame": 20, "last_frame": 20 + covered_count}]
    assert counts["fruit"] == count_discs(wall, 0, 600) + count_discs(wall, 1220, 1830)


def test_jump_is_resolved_once_the_stretches_join(wall):
    counts = run_counter(render_frames(wall, build_path(0, 320) + build_path(1520, 0))).counts()
    assert (counts["fruit"], counts["position_lost"]) == (count_discs(wall, 0, 1830), [])


def test_blank_video_and_blank_ending_are_reported(wall):
    for offsets, first_frame in (([COVERED] * 9, 0), ([0] * 4 + [COVERED] * 5, 4)):
        counts = run_counter(render_frames(wall, offsets)).counts()
        assert counts["position_lost"] == [{"first_frame": first_frame, "last_frame": 8}]


@pytest.mark.parametrize(
    ("has_fruit", "expected"), [(False, []), (True, [{"first_frame": 1, "last_frame": 3}])]
)
def test_unlinked_frames_between_linked_segments_matter_only_with_fruit(has_fruit, expected):
    log = SegmentLog()
    for frame_index in range(4):
        log.start_segment(frame_index)
    log.segments[2].has_counted_fruit = has_fruit
    log.link_segment(0)
    assert log.get_lost_ranges(4) == expected


def test_textureless_background_is_tracked_by_the_detections(wall):
    frames = render_frames(wall, build_path(0, 330, speed=6))
    gradient = np.tile(np.linspace(0, 255, 240).astype(np.uint8)[:, None, None], (1, 320, 3))
    counts = run_counter((gradient, detections) for _, detections in frames).counts()
    assert (counts["fruit"], counts["position_lost"]) == (count_discs(wall, 0, 630), [])


def test_fruit_occluded_during_a_pause_is_counted_once(wall):
    offsets = build_path(0, 100, speed=8) + [100] * 100 + build_path(100, 280, speed=8)
    frames = render_frames(
        wall, offsets, is_hidden=lambda frame_index, x: x == 340 and 10 < frame_index < 120
    )
    assert run_counter(frames).total == count_discs(wall, 0, 580)


def test_static_camera_does_not_count_a_flickering_detection(wall):
    frames = render_frames(wall, [0] * 60, lambda frame_index, x: x == 130 and not 20 < frame_index < 26, 0.3)
    assert run_counter(frames).total == count_discs(wall, 0, 320) - 1


def test_duplicate_box_does_not_leave_a_second_fruit(wall):
    counter, boxes = FruitCounter(CLASSES), [(100, 100, 140, 140), (104, 104, 142, 142)]
    for frame_index in range(40):
        visible = boxes if frame_index < 6 else [boxes[frame_index // 8 % 2]]
        detections = Detections(CLASSES, 320, 240, [3] * len(visible), [0.9] * len(visible), visible)
        counter.update(wall[0][:, :320], detections)
    assert counter.total == 1


@pytest.mark.parametrize(("left", "expected"), [(105, 1), (200, 2)])
def test_rare_detection_counts_unless_it_lies_inside_another_fruit(wall, left, expected):
    counter = FruitCounter(CLASSES)
    for frame_index in range(20):
        boxes = [(100, 100, 180, 180), (left, 110, left + 30, 150)][: 2 if frame_index < 4 else 1]
        counter.update(
            wall[0][:, :320], Detections(CLASSES, 320, 240, [3] * len(boxes), [0.9] * len(boxes), boxes)
        )
    assert counter.total == expected


def test_stage_is_a_vote_of_the_class_probabilities(wall):
    # `turning` is the best class of two frames in three, but `ripe` has the larger total.
    probs = [(0, 0, 0.55, 0.45, 0), (0, 0, 0.55, 0.45, 0), (0, 0, 0.1, 0.9, 0)]
    (fruit,) = run_counter(
        (
            wall[0][:, :320],
            Detections(CLASSES, 320, 240, [np.argmax(row)], [0.9], [(9, 9, 50, 50)], class_probs=[row]),
        )
        for row in probs
    ).list_fruit()
    assert (fruit.stage, fruit.stage_share) == ("ripe", 0.6)


def test_other_classes_are_neither_fruit_nor_trusses(wall):
    classes = ("bunch", "leaf", "stem", "tomato")
    boxes = [(50, 50, 150, 100), (200, 50, 300, 150), (200, 160, 210, 230)]
    boxes += [(50, 50, 100, 100), (100, 50, 150, 100), (220, 70, 260, 110)]
    detections = Detections(classes, 320, 240, [0, 1, 2, 3, 3, 3], [0.9] * 6, boxes)
    counter = run_counter([(wall[0][:, :320], detections)] * 4, classes)
    assert counter.counts() == {"fruit": 3, "stages": {"tomato": 3}, "trusses": 1, "position_lost": []}
    assert [fruit.truss for fruit in counter.list_fruit()] == [1, 1, None]


@pytest.mark.parametrize(("speed_ratio", "expected"), [(1, 1), (1.25, 2)])
def test_parallax_separates_trusses_that_share_a_cluster_box(wall, speed_ratio, expected):
    counter = FruitCounter(CLASSES)
    for offset in range(0, 200, 4):
        upper_x, lower_x = 250 - offset, 150 - (offset - 100) * speed_ratio
        corners = np.array([(upper_x, 40), (upper_x, 70), (lower_x, 100), (lower_x, 130)])
        boxes = np.hstack([corners, corners + 30])
        boxes = np.vstack([[*boxes[:, :2].min(0), *boxes[:, 2:].max(0)], boxes])
        detections = Detections(CLASSES, 320, 240, [0, 3, 3, 3, 3], [0.9] * 5, boxes)
        counter.update(wall[0][:, offset : offset + 320], detections)
    assert (counter.total, counter.counts()["trusses"]) == (4, expected)


def test_active_tracks_and_keyframes_are_bounded(wall, monkeypatch):
    monkeypatch.setattr("tomatodet.harvest.tracking.keyframes.MAX_KEYFRAMES", 8)
    counter = run_counter(render_frames(wall, build_path(0, 2080, speed=24)))
    assert counter.total == len(wall[1])
    assert len(counter._tracker.active) <= 2 * 320 / 70 + 1
    assert len(counter._keyframes._keyframes) == 8
