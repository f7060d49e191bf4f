import pytest

from tomatodet import TomatodetError
from tomatodet.structures.class_names import get_class_roles, normalize_class_name, parse_class_roles

NAMES = {
    "green": [
        "Unripe",
        "unripe_tomato",
        "b_green",
        "mature green",
        "GreenTomato",
        "绿熟期",
        "未成熟番茄",
        "青いトマト",
    ],
    "turning": ["breaker", "2-turning", "pink tomatoes", "转色期"],
    "half_ripened": ["l_half_ripened", "Semi-Ripe", "半熟"],
    "ripe": ["ripe cherry tomato", "light red", "成熟"],
    "fully_ripe": ["red", "Fully Ripened", "fully\u00a0ripe", "完熟トマト", "红果"],
    "tomato": ["Tomatoes", "cherry tomato", "fruit", "西红柿", "圣女果", "ミニトマト", "토마토"],
    "cluster": ["bunch", "Trusses", "bunch of tomatoes", "ripe_truss", "tomato-cluster", "果串", "果房"],
}


@pytest.mark.parametrize("expected", NAMES)
def test_common_spellings_normalize(expected):
    assert {normalize_class_name(name) for name in NAMES[expected]} == {expected}
    assert set(get_class_roles(NAMES[expected])) == {"cluster" if expected == "cluster" else "fruit"}


def test_other_classes_keep_their_names():
    names = [
        "leaf",
        "tomato_leaf",
        "stem",
        "weed",
        "green_pepper",
        "cherry",
        "grapefruit",
        "0",
        "b_box",
        "番茄叶",
    ]
    assert list(map(normalize_class_name, names)) == names
    assert set(get_class_roles(names)) == {"other"}


def test_orange_is_a_stage_only_beside_other_stages():
    assert get_class_roles(["green", "orange"]) == ("fruit", "fruit")
    assert get_class_roles(["tomato", "orange"]) == ("fruit", "other")


def test_overrides_take_precedence():
    overrides = parse_class_roles(["Stage A = Fruit", "red=other"])
    assert get_class_roles(["stage_a", "red", "bunch"], overrides) == ("fruit", "other", "cluster")


@pytest.mark.parametrize("assignment", ["leaf", "=fruit", "leaf=plant", "stem=other"])
def test_invalid_override_is_refused(assignment):
    with pytest.raises(TomatodetError, match="`class_roles`"):
        get_class_roles(["leaf"], parse_class_roles([assignment]))
