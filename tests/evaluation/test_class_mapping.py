import pytest

from tomatodet.evaluation.class_mapping import build_class_mapping, parse_class_overrides
from tomatodet.utils.errors import TomatodetError

PAPER = ("cluster", "green", "turning", "ripe", "fully_ripe")
LABORO = ("green", "half_ripened", "fully_ripened")
LABORO_ORIGINAL = tuple(f"{size}_{stage}" for size in "bl" for stage in LABORO)
TOMATOD = ("unripe", "semi-ripe", "fully-ripe")


@pytest.mark.parametrize(
    ("model", "data", "from_model", "from_data"),
    [
        (PAPER, ("Fully Ripe", "RIPE", "turning", "Green", "cluster"), (4, 3, 2, 1, 0), (0, 1, 2, 3, 4)),
        (PAPER, LABORO, (-1, 0, 1, 1, 2), (0, 1, 2)),
        (PAPER, TOMATOD, (-1, 0, 1, 1, 2), (0, 1, 2)),
        (PAPER, LABORO_ORIGINAL, (-1, 0, 1, 1, 2), (0, 1, 2, 0, 1, 2)),
        (LABORO_ORIGINAL, LABORO_ORIGINAL, (0, 1, 2, 3, 4, 5), (0, 1, 2, 3, 4, 5)),
        (LABORO_ORIGINAL, TOMATOD, (0, 1, 2, 0, 1, 2), (0, 1, 2)),
        (LABORO, PAPER, (0, 1, 2), (-1, 0, 1, 1, 2)),
        (("tomato",), PAPER, (0,), (-1, 0, 0, 0, 0)),
        (("tomato", "leaf"), ("Leaf", "green", "ripe", "bunch"), (1, 0), (0, 1, 1, -1)),
        (("tomato", "truss"), ("bunch", "green", "ripe"), (1, 0), (0, 1, 1)),
        (("weed", "crop"), ("crop", "weed"), (1, 0), (0, 1)),
        (("tomato",), ("青", "红"), (0,), (0, 0)),
        (PAPER, ("Tomato",), (-1, 0, 0, 0, 0), (0,)),
        (("青", "红"), ("红", "青"), (1, 0), (0, 1)),
    ],
)
def test_classes_match_by_name_and_role(model, data, from_model, from_data):
    mapping = build_class_mapping(model, data)
    assert (mapping.from_model, mapping.from_data) == (from_model, from_data)


@pytest.mark.parametrize(
    "data", [("green", "red"), ("unripe", "semi-ripe", "ripe"), (*LABORO, "leaf"), ("green",)]
)
def test_unmatched_classes_are_refused_with_both_lists(data):
    with pytest.raises(TomatodetError) as error:
        build_class_mapping(PAPER, data)
    assert ", ".join(PAPER) in str(error.value)
    assert ", ".join(data) in str(error.value)


def test_overrides_rename_and_exclude():
    mapping = build_class_mapping(
        PAPER,
        ("unripe", "semi-ripe", "ripe", "leaf"),
        parse_class_overrides(["data:ripe=fully ripe", "leaf="]),
    )
    assert mapping.describe() == (
        "Classes, model -> data: green -> unripe; turning + ripe -> semi-ripe; fully_ripe -> ripe; "
        "excluded from the model: cluster; excluded from the data: leaf"
    )
    two_stages = build_class_mapping(
        PAPER, ("green", "red"), {"turning": "green", "ripe": "red", "fully_ripe": "red"}
    )
    assert two_stages.from_model == (-1, 0, 0, 1, 1)
    with pytest.raises(TomatodetError, match="unknown class"):
        build_class_mapping(PAPER, LABORO, {"typo": "green"})
    with pytest.raises(TomatodetError, match="NAME=OTHER"):
        parse_class_overrides(["green"])


def test_partial_mapping_scores_classes_that_are_never_predicted():
    assert build_class_mapping(("turning",), LABORO, partial=True).classes == LABORO
    assert build_class_mapping(("green",), PAPER[1:], partial=True).classes == PAPER[1:]
    assert build_class_mapping((), LABORO, partial=True).classes == LABORO
    assert (
        build_class_mapping(
            ("b_green", "l_half_ripened", "b_fully_ripened"), LABORO_ORIGINAL, partial=True
        ).classes
        == LABORO_ORIGINAL
    )
    with pytest.raises(TomatodetError, match="banana"):
        build_class_mapping(("banana",), LABORO, partial=True)


@pytest.mark.parametrize("data_classes", [("green", "ripe", "leaf"), ("green", "stem"), ("crop", "weed")])
def test_other_classes_never_merge_into_tomato(data_classes):
    with pytest.raises(TomatodetError, match=f"cannot match .*{data_classes[-1]}:"):
        build_class_mapping(("tomato",), data_classes)


def test_class_roles_declare_fruit_and_clusters():
    roles = {"A": "fruit", "B": "fruit", "grappolo": "cluster"}
    mapping = build_class_mapping(("tomato", "cluster"), ("a", "b", "grappolo"), class_roles=roles)
    assert (mapping.from_data, mapping.roles) == ((0, 0, 1), ("fruit", "cluster"))
    mapping = build_class_mapping(PAPER, ("pomodoro",), class_roles={"pomodoro": "fruit"})
    assert mapping.from_model == (-1, 0, 0, 0, 0)
    with pytest.raises(TomatodetError, match="typo"):
        build_class_mapping(PAPER, LABORO, class_roles={"typo": "fruit"})


def test_merge_fruit_classes_excludes_clusters_and_other_classes():
    classes = ("leaf", "green", "cluster", "ripe")
    mapping = build_class_mapping(classes, classes[::-1]).merge_fruit_classes()
    assert (mapping.from_model, mapping.from_data) == ((-1, 0, -1, 0), (0, -1, 0, -1))
