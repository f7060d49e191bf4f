"""Class name normalization, and each class's role: a single fruit, a cluster, or another object."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache

from tomatodet.utils.errors import TomatodetError

TOMATO, HALF_RIPENED = "tomato", "half_ripened"
# CLUSTER is both a role and the normalized name of the classes that have it.
FRUIT, CLUSTER, OTHER = "fruit", "cluster", "other"
CLASS_ROLES = (FRUIT, CLUSTER, OTHER)

# The terms below are lowercase and have no separators, as `normalize_class_name` compares them.
_STAGE_TERMS = {
    "green": "green unripe unripened notripe immature unmature maturegreen greenmature raw verde"
    " 绿 绿色 绿熟 綠 綠色 綠熟 緑 緑色 緑熟 青 青色 青熟 青い 生 未熟 未成熟 不成熟 미숙",
    "turning": "turning breaker breakers breaking pink yellow orange"
    " 转色 轉色 变色 變色 破色 催色 着色 黄 黄色 橙 橙色",
    HALF_RIPENED: "halfripened halfripe semiripe semiripened halfmature semimature partiallyripe"
    " partiallyripened partlyripe ripening 半熟 半成熟 半红 半紅",
    "ripe": "ripe ripened mature lightred maduro 熟 成熟 坚熟 適熟",
    "fully_ripe": "fullyripe fullyripened fullripe fullripened fullymature red redripe overripe rojo"
    " 完熟 全熟 完全成熟 红 红色 红熟 紅 紅色 紅熟 赤 赤色 赤い 过熟 過熟 완숙",
}
_STAGE_BY_TERM = {term: stage for stage, terms in _STAGE_TERMS.items() for term in terms.split()}
_TOMATO_TERMS = re.compile("tomat(?:oes|os|o|es|e)|西[红紅]柿|[圣聖]女果|[番蕃]茄|トマト|とまと|토마토")
# A variety qualifies a tomato term only: `cherry` and `grapefruit` are other species.
_VARIETY_TERMS = re.compile("cherry|plum|grape|beefsteak|beef|roma|cocktail|[樱櫻]桃|ミニ|プチ|방울|[中大]玉")
_FRUIT_TERMS = re.compile("fruits?|果[实實実]?")
_CLUSTER_TERMS = re.compile("clusters?|truss(?:es)?|bunch(?:es)?|racemes?|strings?|[串簇穗房]|クラスター?")
_QUALIFIERS = re.compile(r"big|large|small|little|mini|normal|single|stage|of|\d|[大小的の期]")
_LABORO_SIZE_PREFIX = re.compile(r"^[bl]_")


def clean_class_name(name: str) -> str:
    """Return `name` on one line, without non-printable characters."""
    return "".join(filter(str.isprintable, " ".join(name.split()))).strip() or "?"


def get_class_key(name: str) -> str:
    """Return one key, such as `fully_ripe`, for names that differ only in case, width or separators."""
    folded = unicodedata.normalize("NFKC", clean_class_name(name)).casefold()
    return re.sub(r"[\s_\-\u2010-\u2015]+", "_", folded)


@lru_cache(maxsize=4096)
def normalize_class_name(name: str) -> str:
    """Return the canonical name of a ripeness stage, `tomato` or `cluster`; otherwise the name's key.

    `Unripe`, `b_green` and `green cherry tomato` give `green`; `tomato leaf` gives `tomato_leaf`.
    """
    key = get_class_key(name)
    remainder = re.sub(r"[\W_]", "", _LABORO_SIZE_PREFIX.sub("", key))
    remainder, tomato_count = _TOMATO_TERMS.subn("", remainder)
    if tomato_count:
        remainder = _VARIETY_TERMS.sub("", remainder)
    remainder, fruit_count = _FRUIT_TERMS.subn("", remainder)
    remainder, cluster_count = _CLUSTER_TERMS.subn("", remainder)
    remainder = _QUALIFIERS.sub("", remainder)
    if remainder and remainder not in _STAGE_BY_TERM:
        return key
    if cluster_count:
        return CLUSTER
    if remainder:
        return _STAGE_BY_TERM[remainder]
    return TOMATO if tomato_count or fruit_count else key


def is_stage(name: str) -> bool:
    """Return whether `name` is a ripeness stage."""
    return normalize_class_name(name) in _STAGE_TERMS


def is_fruit(name: str) -> bool:
    """Return whether `name` is a ripeness stage or a name of the tomato."""
    return is_stage(name) or normalize_class_name(name) == TOMATO


def is_cluster(name: str) -> bool:
    """Return whether `name` is a name of a cluster (truss, bunch)."""
    return normalize_class_name(name) == CLUSTER


def get_class_roles(classes: Sequence[str], overrides: Mapping[str, str] | None = None) -> tuple[str, ...]:
    """Return the role of each class: `FRUIT`, `CLUSTER` or `OTHER`.

    Args:
        classes: Class names.
        overrides: Roles by class name, which take precedence over the role that the name implies.

    Raises:
        TomatodetError: If `overrides` has an unknown role, or a name that is not in `classes`.
    """
    roles = _infer_class_roles(tuple(classes))
    if not overrides:
        return roles
    keys = [get_class_key(name) for name in classes]
    for name, role in overrides.items():
        if role not in CLASS_ROLES:
            raise TomatodetError(
                f"`class_roles` gives {name!r} the role {role!r}; expected one of {', '.join(CLASS_ROLES)}"
            )
        if get_class_key(name) not in keys:
            raise TomatodetError(f"`class_roles` names {name!r}, but the classes are {', '.join(classes)}")
    role_by_key = {get_class_key(name): role for name, role in overrides.items()}
    return tuple(role_by_key.get(key, role) for key, role in zip(keys, roles, strict=True))


@lru_cache(maxsize=256)
def _infer_class_roles(classes: tuple[str, ...]) -> tuple[str, ...]:
    # `orange` is a stage beside `green` or `red`, and the citrus fruit in a class list such as COCO's.
    has_other_stage = any(is_stage(name) and get_class_key(name) != "orange" for name in classes)

    def infer_role(name: str) -> str:
        if is_cluster(name):
            return CLUSTER
        if is_fruit(name) and (has_other_stage or get_class_key(name) != "orange"):
            return FRUIT
        return OTHER

    return tuple(map(infer_role, classes))


def parse_class_roles(assignments: Sequence[str] | None) -> dict[str, str]:
    """Parse `NAME=ROLE` strings into the `overrides` of `get_class_roles`."""
    overrides = {}
    for assignment in assignments or ():
        name, _, role = (token.strip() for token in assignment.rpartition("="))
        if not name or role.lower() not in CLASS_ROLES:
            raise TomatodetError(
                f"`class_roles` expects NAME=ROLE with a role of {', '.join(CLASS_ROLES)}; got {assignment!r}"
            )
        overrides[name] = role.lower()
    return overrides
