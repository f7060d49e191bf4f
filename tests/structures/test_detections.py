import json

import numpy as np
import pytest

from tomatodet import Detections, TomatodetError


@pytest.fixture
def detections():
    return Detections(
        ("green", "成熟", "bunch"),
        200,
        150,
        labels=[1, 0],
        scores=[0.9, 0.4],
        boxes=[[40, 20, 60, 80], [125, 65, 175, 115]],
        rboxes=[[50, 50, 60, 20, -np.pi / 2 + 1e-6], [150, 90, 41, 40, 0.3]],
        positions=[[0.1, 0.2, 0.5], [np.nan] * 3],
        diameters=[0.05, np.nan],
        class_probs=[[0.25, 0.75, 0], [1, 0, 0]],
    )


def test_json_round_trips_and_flags_round_fruit(detections):
    record = json.loads(json.dumps(detections.to_json("a.jpg"), allow_nan=False))
    assert [entry["angle_reliable"] for entry in record["detections"]] == [True, False]
    assert record["detections"][1]["position"] is None and record["detections"][0]["rbox"][4] >= -np.pi / 2
    parsed = Detections.from_json(record, detections.classes)
    for name in ("labels", "scores", "boxes", "rboxes", "positions", "diameters", "class_probs"):
        np.testing.assert_allclose(getattr(parsed, name), getattr(detections, name), atol=1e-4)
    assert Detections.from_json(detections[0].to_json()).label_scores == pytest.approx([0.9 * 0.75])


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"box": [1, 2, 3]},
        {"box": [1, 2, 3, None]},
        {"box": "1234"},
        {"box": [1, 2, 3, 4], "class_probs": ["a"]},
    ],
)
def test_malformed_record_is_refused(fields):
    with pytest.raises(TomatodetError, match="a prediction"):
        Detections.from_json({"width": 9, "height": 9, "detections": [{"label": "a", "score": 1, **fields}]})


def test_indexing_keeps_every_field(detections):
    assert detections[1].names == detections[detections.scores < 0.5].names == ["green"]
    assert detections[1].class_probs.tolist() == [[1, 0, 0]] and detections[1].oriented
    assert detections[:0].to_json()["detections"] == [] and detections[[]].rboxes.shape == (0, 5)
    assert detections.roles == ("fruit", "fruit", "cluster") and detections.has_role("fruit").all()


def test_supervision_gets_the_class_names(detections):
    assert detections.to_supervision().data["class_name"].tolist() == ["成熟", "green"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("boxes", np.zeros((2, 4))), ("labels", [1]), ("class_probs", [[1, 0]]), ("roles", "ab")],
)
def test_inconsistent_field_is_refused(name, value):
    with pytest.raises(ValueError, match=name):
        Detections(("a",), 9, 9, **{"labels": [0], "scores": [1], "boxes": np.zeros((1, 4)), name: value})
