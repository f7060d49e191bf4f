"""Which classes a model learns from a dataset, and which label each dataset class trains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tomatodet.structures.class_names import (
    CLUSTER,
    FRUIT,
    HALF_RIPENED,
    TOMATO,
    get_class_key,
    get_class_roles,
    normalize_class_name,
)

MIDDLE_STAGES = ("turning", "ripe")
UNUSED = -1


@dataclass(frozen=True)
class ClassSelection:
    """The model's classes and their relation to the dataset's.

    Attributes:
        classes: The model's class names.
        class_unions: For each label from `len(classes)` up, the indices of the classes that it may be.
        labels: For each dataset class, its training label, or `UNUSED`.
    """

    classes: tuple[str, ...]
    class_unions: list[list[int]]
    labels: list[int]


def _find_candidates(name: str, role: str, classes: Sequence[str], roles: Sequence[str]) -> list[int]:
    """The indices of the `classes` that an annotation called `name` can belong to."""
    normalized, targets = normalize_class_name(name), [normalize_class_name(each) for each in classes]
    fruit = [index for index, each in enumerate(roles) if each == FRUIT]
    same_key = [index for index, each in enumerate(classes) if get_class_key(each) == get_class_key(name)]
    if matches := same_key or [index for index, each in enumerate(targets) if each == normalized]:
        return matches
    if role != FRUIT:
        return []
    if normalized == TOMATO or [targets[index] for index in fruit] == [TOMATO]:
        return fruit
    if normalized == HALF_RIPENED and set(MIDDLE_STAGES) <= set(targets):
        return [targets.index(stage) for stage in MIDDLE_STAGES]
    if normalized in MIDDLE_STAGES and HALF_RIPENED in targets:
        return [targets.index(HALF_RIPENED)]
    return []


def _get_default_classes(data_classes: Sequence[str], roles: Sequence[str], merge_fruit: bool) -> list[str]:
    if merge_fruit and FRUIT in roles:
        others = [
            name for name, role in zip(data_classes, roles, strict=True) if role not in (FRUIT, CLUSTER)
        ]
        return [TOMATO, *others]
    normalized = [normalize_class_name(name) for name in data_classes]
    stages = {name for name, role in zip(normalized, roles, strict=True) if role == FRUIT} - {TOMATO}
    # Beside finer classes, these two names state an uncertainty and are not classes.
    unions = {TOMATO} if len(stages) > 1 else set()
    if set(MIDDLE_STAGES) <= stages:
        unions.add(HALF_RIPENED)
    return [name for name, key in zip(data_classes, normalized, strict=True) if key not in unions]


def select_classes(
    data_classes: Sequence[str],
    classes: Sequence[str] | None = None,
    merge_fruit: bool = False,
    class_roles: Mapping[str, str] | None = None,
) -> ClassSelection:
    """Choose the model's classes and map the dataset's classes to them by name.

    Args:
        data_classes: The dataset's class names.
        classes: The model's class names. By default they follow from `data_classes`.
        merge_fruit: By default, merge all fruit into `tomato` and drop clusters. Other classes are kept.
        class_roles: Role overrides by class name.
    """
    roles = get_class_roles(data_classes, class_roles)
    if classes is None:
        classes = _get_default_classes(data_classes, roles, merge_fruit)
    role_by_key = {get_class_key(name): role for name, role in zip(data_classes, roles, strict=True)}
    defaults = zip(classes, get_class_roles(classes), strict=True)
    model_roles = [role_by_key.get(get_class_key(name), role) for name, role in defaults]
    unions: list[list[int]] = []
    labels = []
    for name, role in zip(data_classes, roles, strict=True):
        candidates = _find_candidates(name, role, classes, model_roles)
        if len(candidates) > 1:
            labels.append(len(classes) + len(unions))
            unions.append(candidates)
        else:
            labels.append(candidates[0] if candidates else UNUSED)
    return ClassSelection(tuple(classes), unions, labels)
