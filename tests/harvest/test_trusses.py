import json

import numpy as np
import pytest
from tests.simulators.detections import simulate_detections

from tomatodet import Detections, TomatodetError
from tomatodet.data.synthetic import CLASSES, render_scene
from tomatodet.harvest import Intrinsics, assess, draw_harvest
from tomatodet.harvest.trusses import assign_trusses


def build_detections(*objects, classes=CLASSES, z=None):
    labels, boxes = [classes.index(name) for name, _ in objects], [box for _, box in objects]
    positions = None if z is None else [(0, 0, distance) for distance in z]
    return Detections(classes, 400, 400, labels, [0.9] * len(objects), boxes, positions=positions)


def build_truss(*stages, classes=CLASSES):
    fruit = [(stage, (50, 50 + 30 * index, 80, 80 + 30 * index)) for index, stage in enumerate(stages)]
    return build_detections(
        (classes[0], (50, 50, 80, 50 + 30 * max(len(stages), 1))), *fruit, classes=classes
    )


def test_truss_record():
    record = json.loads(json.dumps(assess(build_truss("fully_ripe", "ripe", "turning", "ripe")).to_json()))
    stages = {"green": 0, "turning": 1, "ripe": 2, "fully_ripe": 1}
    assert record["trusses"] == [
        {
            "row": 0,
            "box": [50, 50, 80, 170],
            "fruit": [1, 2, 3, 4],
            "stages": stages,
            "ripe_share": 0.75,
            "complete": True,
            "ready": False,
        }
    ]


@pytest.mark.parametrize(
    ("rule", "ready"),
    [
        (None, True),
        ("ripe=81%", False),
        ("Fully Ripe = 40%", True),
        ("fully_ripe>=41%", False),
        ("turning=100%", True),
        ("ripe=80%,fruit=5", True),
        ("ripe=80%, fruit=6", False),
    ],
)
def test_ready_rule(rule, ready):
    truss = build_truss("fully_ripe", "fully_ripe", "ripe", "ripe", "turning")
    assert assess(truss, ready=rule).trusses[0]["ready"] is ready


@pytest.mark.parametrize("rule", ["ripe", "ripe=0.8", "ripe=120%", "rip=80%", ""])
def test_invalid_rule_is_refused(rule):
    with pytest.raises(TomatodetError):
        assess(build_truss("ripe"), ready=rule)


def test_synonyms_of_stages_and_clusters():
    classes = ("Bunch", "unripe", "semi-ripe", "Fully Ripened")
    assert assess(build_truss("semi-ripe", "Fully Ripened", classes=classes)).trusses[0]["ripe_share"] == 0.5


def test_empty_truss_is_never_ready_and_only_cluster_models_have_trusses():
    assert not assess(build_truss(), ready="ripe=0%").trusses[0]["ready"]
    assert assess(build_detections()).trusses == []
    assert assess(build_detections(("tomato", (0, 0, 9, 9)), classes=("tomato",))).trusses is None


def test_fruit_is_assigned_to_the_smaller_box_or_to_none():
    objects = [("cluster", (0, 0, 200, 200)), ("cluster", (80, 80, 120, 120)), ("ripe", (81, 81, 119, 119))]
    loose = ("ripe", (190, 100, 230, 140))
    assert assign_trusses(build_detections(*objects, ("ripe", (0, 0, 40, 40)), loose)).tolist() == [
        -1,
        -1,
        1,
        0,
        -1,
    ]


@pytest.mark.parametrize(("z", "expected"), [(0.51, 0), (0.59, 1), (1.2, -1)])
def test_depth_disambiguates_a_fruit_inside_two_trusses(z, expected):
    trusses = [("cluster", (0, 0, 100, 40)), ("cluster", (60, 0, 160, 40))]
    fruit = [("ripe", (left, 0, left + 40, 40)) for left in (0, 120, 60)]
    assert assign_trusses(build_detections(*trusses, *fruit, z=[np.nan, np.nan, 0.5, 0.6, z])).tolist()[
        2:
    ] == [
        0,
        1,
        expected,
    ]


def test_assignment_matches_generated_scenes():
    is_correct = []
    for seed in range(4):
        scene = render_scene(seed)
        exact = simulate_detections(scene, np.random.default_rng(0), error_scale=0)
        truss_indices = assign_trusses(assess(exact, scene.depth, Intrinsics(**scene.intrinsics)))
        is_correct += ((truss_indices >= 0) & (scene.ids[truss_indices] == scene.truss_ids))[
            scene.labels > 0
        ].tolist()
    assert np.mean(is_correct) > 0.98


def test_ready_truss_is_drawn_in_white():
    image = np.zeros((400, 400, 3), np.uint8)
    ready, unready = (draw_harvest(image, assess(build_truss(stage))) for stage in ("ripe", "green"))
    assert ready[70, 49].tolist() == [255, 255, 255] != unready[70, 49].tolist()


@pytest.mark.parametrize(("top_z", "ready"), [(None, [False]), (0.51, [False]), (0.6, [False, True])])
def test_nested_cluster_is_suppressed_unless_its_depth_differs(top_z, ready):
    trusses = [("cluster", (10, 10, 50, 170)), ("cluster", (10, 10, 50, 90))]
    stages = ("ripe", "ripe", "green", "green")
    fruit = [(stage, (10, 40 * index + 10, 50, 40 * index + 50)) for index, stage in enumerate(stages)]
    z = top_z and [np.nan, np.nan, top_z, top_z, 0.5, 0.5]
    assert [truss["ready"] for truss in assess(build_detections(*trusses, *fruit, z=z)).trusses] == ready


@pytest.mark.parametrize(
    ("truss_box", "fruit_tops", "complete"),
    [
        pytest.param((50, 50, 80, 140), (50, 80, 110), True, id="all detected"),
        pytest.param((50, 50, 80, 80), (50,), True, id="one-fruit truss"),
        pytest.param((47, 35, 83, 143), (50, 80, 110), True, id="loose box with a stalk"),
        pytest.param((50, 50, 80, 140), (50,), False, id="one of three"),
        pytest.param((50, 50, 80, 140), (50, 80), False, id="last missed"),
        pytest.param((50, 50, 80, 140), (80, 110), False, id="first missed"),
        pytest.param((50, 50, 80, 140), (50, 110), False, id="middle missed"),
        pytest.param((50, 50, 95, 110), (50, 80), False, id="half-occluded neighbor missed"),
        pytest.param((50, 50, 80, 110), (50, 80, 102), False, id="box omits the last fruit"),
        pytest.param((50, 50, 80, 110), (50, 80, 113), False, id="loose fruit just below the box"),
        pytest.param((50, 50, 80, 110), (50, 80, 125), True, id="loose fruit further away"),
        pytest.param((50, 340, 80, 400), (340, 370), False, id="truncated by the border"),
    ],
)
def test_readiness_needs_the_fruit_to_account_for_the_truss(truss_box, fruit_tops, complete):
    fruit = [("ripe", (50, top, 80, top + 30)) for top in fruit_tops]
    neighbor = [("cluster", (200, 10, 230, 40)), ("ripe", (200, 10, 230, 40))]
    trusses = assess(build_detections(("cluster", truss_box), *fruit, *neighbor)).trusses
    assert [(truss["complete"], truss["ready"]) for truss in trusses] == [(complete, complete), (True, True)]


def test_other_classes_are_neither_trusses_nor_their_fruit():
    classes, box = ("bunch", "ripe", "leaf"), (50, 50, 80, 80)
    detections = assess(build_detections(("bunch", box), ("leaf", box), ("ripe", box), classes=classes))
    assert detections.names == ["bunch", "leaf", "ripe"]
    assert [(truss["fruit"], truss["stages"]) for truss in detections.trusses] == [([2], {"ripe": 1})]
    assert assess(build_detections(("leaf", box), ("ripe", box), classes=classes[1:])).trusses is None
