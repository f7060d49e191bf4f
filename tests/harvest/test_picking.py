import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from tests.simulators.spheres import CAMERA, render_sphere

from tomatodet import Detections, TomatodetError
from tomatodet.harvest import Intrinsics, assess, pick_targets
from tomatodet.structures.bbox import polygons_to_rboxes

PINHOLE = Intrinsics(**CAMERA)
PIXELS = np.dstack(np.meshgrid(np.arange(640.0), np.arange(480.0)))
RAYS = np.dstack([(PIXELS - (319.5, 239.5)) / 615, np.ones((480, 640))])


def build_detections(*boxes, rboxes=None, labels=None):
    labels = labels or [2] * len(boxes)
    return Detections(("cluster", "green", "ripe"), 640, 480, labels, [0.9] * len(boxes), boxes, rboxes)


def trace_sphere(center, radius, rays=RAYS):
    """Return a sphere's depth in meters before a wall at 2 m, its box and its mask."""
    projections, squared_norms = rays @ center, (rays**2).sum(2)
    discriminant = projections**2 - squared_norms * (np.dot(center, center) - radius**2)
    mask = discriminant > 0
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    depth = np.where(mask, (projections - np.sqrt(np.abs(discriminant))) / squared_norms, 2)
    return depth, (left, top, left + width, top + height), mask


@pytest.mark.parametrize("box", ["box", "visible_box"])
def test_accuracy_with_noise_holes_and_occlusion(box):
    rng, errors = np.random.default_rng(0), []
    for view in map(render_sphere, range(80)):
        exact = getattr(view, box)
        detections = assess(
            build_detections(exact + rng.normal(0, 0.03, 4) * (exact[2] - exact[0])), view.depth, PINHOLE
        )
        errors.append(
            (
                np.linalg.norm(detections.positions[0] - view.center),
                detections.diameters[0] / view.diameter - 1,
            )
        )
    assert (np.median(np.abs(errors), axis=0) < (0.003, 0.05)).all()
    assert (np.abs(errors).max(0) < (0.01, 0.25)).all()


@pytest.mark.parametrize("hole", [0, np.nan, np.inf, -1])
def test_center_is_robust_to_a_central_occluder_and_holes(hole):
    depth, box, _ = trace_sphere((0, 0, 0.5), 0.03)
    cv2.circle(depth, (320, 240), 24, 0.3, -1)
    depth[np.random.default_rng(0).random(depth.shape) < 0.3] = hole
    detections = assess(build_detections(box), depth, PINHOLE)
    assert detections.positions[0] == pytest.approx((0, 0, 0.5), abs=0.001)
    assert detections.diameters[0] == pytest.approx(0.06, rel=0.02)


def test_flat_depth_gives_the_surface_plus_the_radius_of_the_box():
    _, box, mask = trace_sphere((0, 0, 0.5), 0.03)
    detections = assess(build_detections(box), np.where(mask, 470, 2000).astype(np.uint16), PINHOLE)
    assert detections.positions[0] == pytest.approx((0, 0, 0.5), abs=0.0005)
    assert detections.diameters[0] == pytest.approx(0.06, rel=0.01)


@pytest.mark.parametrize("valid_fraction", [0, 0.03])
def test_too_little_depth_gives_no_position(valid_fraction):
    depth, box, _ = trace_sphere((0, 0, 0.5), 0.03)
    depth[np.random.default_rng(0).random(depth.shape) >= valid_fraction] = 0
    detections = assess(build_detections(box), depth, PINHOLE)
    assert detections.to_json()["detections"][0]["position"] is None and pick_targets(detections) == []


def test_center_of_a_fruit_truncated_by_the_border():
    depth, box, _ = trace_sphere((0.25, 0, 0.5), 0.03)
    assert box[2] == 640
    assert assess(build_detections(box), depth, PINHOLE).positions[0] == pytest.approx(
        (0.25, 0, 0.5), abs=0.002
    )


def test_any_box_gives_a_position_in_front_or_none():
    rng = np.random.default_rng(0)
    corners = rng.uniform(-50, 700, (2000, 2))
    boxes = np.hstack([corners, corners + rng.choice([0, 1e-3, 1, 3, 40, 600], (2000, 2))])
    for depth in (
        np.full((480, 640), 0.5),
        rng.uniform(0.49, 0.51, (480, 640)),
        rng.uniform(0, 2, (480, 640)),
    ):
        detections = assess(build_detections(*boxes), depth, PINHOLE, diameter_range=(0, 10))
        is_located = ~np.isnan(detections.diameters)
        assert (
            is_located.any()
            and np.isfinite(detections.positions[is_located]).all()
            and np.isnan(detections.positions[~is_located]).all()
        )
        assert (detections.positions[is_located, 2] > 0).all() and (
            detections.diameters[is_located] > 0
        ).all()
    assert len(assess(build_detections(), depth, PINHOLE, max_distance=1)) == 0


@pytest.mark.parametrize("fisheye", [False, True])
def test_lens_distortion_is_undone(fisheye):
    distorted_radii = np.linalg.norm(RAYS[..., :2], axis=2, keepdims=True)
    undistorted = np.linspace(0, 1, 2000)
    distorted = np.arctan(undistorted) if fisheye else undistorted * (1 - 0.25 * undistorted**2)
    rays = np.dstack(
        [RAYS[..., :2] * np.interp(distorted_radii, distorted, undistorted) / distorted_radii, RAYS[..., 2]]
    )
    depth, box, _ = trace_sphere((0.2, 0.12, 0.5), 0.03, rays)
    lens = Intrinsics(**CAMERA, distortion=(0 if fisheye else -0.25, 0, 0, 0), fisheye=fisheye)
    assert assess(build_detections(box), depth, lens).positions[0] == pytest.approx(
        (0.2, 0.12, 0.5), abs=0.001
    )
    assert assess(build_detections(box), depth, PINHOLE).positions[0, 0] < 0.195


def test_oriented_box_gives_the_same_center_and_an_axis_only_if_long():
    depth, box, mask = trace_sphere((0, 0, 0.5), 0.03)
    square = polygons_to_rboxes([cv2.findNonZero(mask.view(np.uint8)).reshape(-1, 2) + 0.5])[0]
    rboxes = [(*square[:4], 0.7), (320, 240, 80, 60, 0.5)]
    targets = {
        target.row: target
        for target in pick_targets(assess(build_detections(box, box, rboxes=rboxes), depth, PINHOLE))
    }
    assert targets[0].axis is None and targets[0].position == pytest.approx((0, 0, 0.5), abs=0.001)
    assert targets[1].axis == pytest.approx((np.cos(0.5), np.sin(0.5), 0), abs=0.01)


def test_max_distance_drops_the_row_behind_with_its_trusses():
    (near, near_box, _), (far, far_box, _) = (
        trace_sphere((-0.1, 0, 0.5), 0.03),
        trace_sphere((0.2, 0, 1.4), 0.03),
    )
    depth = np.minimum(near, far)
    depth[:100] = 0
    detections = build_detections(
        far_box, far_box, near_box, near_box, (10, 10, 50, 50), labels=[0, 2, 0, 2, 2]
    )
    kept = assess(detections, depth, PINHOLE, max_distance=1)
    assert kept.boxes.tolist() == detections.boxes[2:].tolist()
    assert [(truss["row"], truss["fruit"]) for truss in kept.trusses] == [(0, [1])]
    with pytest.raises(TomatodetError, match="needs `depth`"):
        assess(detections, max_distance=1)


def test_robot_loop_in_the_docs_gives_pick_targets(red_blob_weights):
    centers = [(0.1, 0.05, 0.6), (-0.1, 0, 0.45), (0, -0.2, 1.2)]
    depths, _, masks = zip(*(trace_sphere(center, 0.03) for center in centers), strict=True)
    image = np.zeros((480, 640, 3), np.uint8)
    image[np.any(masks, axis=0)] = (255, 0, 0)
    markdown = (Path(__file__).parents[2] / "docs" / "harvest.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(r"## A robot loop.*?```python\n(.*?)```", markdown, re.DOTALL)[1], namespace)

    millimeters = (np.min(depths, axis=0) * 1000).round().astype(np.uint16)
    (targets,) = namespace["stream_targets"]([(image, millimeters)], PINHOLE)
    assert np.array([target.position for target in targets]) == pytest.approx(
        np.array(centers[1::-1]), abs=0.003
    )


FLAT_DEPTH = np.full((480, 640), 700, np.uint16)


def build_squares(*diameters):
    """Boxes at the image center, of spheres that have about these diameters in meters at 0.7 m."""
    half_extents = [615 * diameter / (1.4 + diameter) for diameter in diameters]
    return build_detections(*[(320 - half, 240 - half, 320 + half, 240 + half) for half in half_extents])


def test_only_tomato_sized_detections_are_targets():
    detections = assess(build_squares(0.18, 0.06, 0.135, 0.025, 0.008), FLAT_DEPTH, PINHOLE)
    assert {target.row for target in pick_targets(detections)} == {1, 3}
    assert {target.row for target in pick_targets(detections, diameter_range=(0.05, 0.15))} == {1, 2}
    for invalid_range in ((0.1, 0.05), (15, 120), (np.nan, 0.1)):
        with pytest.raises(TomatodetError, match="`diameter_range`"):
            pick_targets(detections, diameter_range=invalid_range)


@pytest.mark.parametrize("diameters", [(0.21,), (0.18, 0.157, 0.18, 0.138, 0.2)])
def test_false_positives_on_a_person_give_no_target_and_no_error(diameters):
    assert pick_targets(assess(build_squares(*diameters), FLAT_DEPTH, PINHOLE)) == []


@pytest.mark.parametrize(
    ("diameters", "factor"), [((0.07,), 10), ((0.025,) * 8, 10), ((0.06,) * 5, 4), ((0.06,) * 5, 0.1)]
)
def test_wrong_depth_unit_is_an_error_that_names_the_scale(diameters, factor):
    with pytest.raises(TomatodetError, match=r"0\.001 m per depth unit.*`depth_scale`"):
        assess(build_squares(*diameters), (FLAT_DEPTH * factor).astype(np.uint16), PINHOLE)


def test_other_classes_are_never_targets():
    boxes = [(300, 200, 350, 250)] * 3
    detections = Detections(
        ("leaf", "red", "ripe"), 640, 480, [0, 1, 2], [0.9] * 3, boxes, roles=("other", "other", "fruit")
    )
    for stage in ("ripe", None):
        assert [target.row for target in pick_targets(assess(detections, FLAT_DEPTH, PINHOLE), stage)] == [2]
    with pytest.raises(TomatodetError, match="not a ripeness stage"):
        pick_targets(assess(detections, FLAT_DEPTH, PINHOLE), "leaf")
