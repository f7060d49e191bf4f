"""Mapping a model's classes and a dataset's classes, by name and role, to the classes that are scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tomatodet.structures.class_names import (
    CLUSTER,
    FRUIT,
    HALF_RIPENED,
    TOMATO,
    get_class_key,
    get_class_roles,
    is_fruit,
    normalize_class_name,
)
from tomatodet.utils.errors import TomatodetError

EXCLUDED = -1
_EXCLUDED_GROUP = ""
_MIDDLE_STAGES = {"turning", "ripe"}
_DATA_PREFIX = "data:"


@dataclass(frozen=True)
class ClassMapping:
    """The scored class of each class of a model and of a dataset.

    Attributes:
        classes: The names of the scored classes.
        roles: The role of each scored class.
        from_model: For each of `model_classes`, an index into `classes`, or `EXCLUDED`.
        from_data: The same for each of `data_classes`.
        overrides: The renames that the mapping was built with.
        role_overrides: The roles, by class name, that it was built with.
    """

    classes: tuple[str, ...]
    roles: tuple[str, ...]
    model_classes: tuple[str, ...]
    data_classes: tuple[str, ...]
    from_model: tuple[int, ...]
    from_data: tuple[int, ...]
    overrides: dict[str, str]
    role_overrides: dict[str, str]

    def get_model_roles(self) -> tuple[str, ...]:
        """Return the role of each of `model_classes`."""
        return get_class_roles(
            self.model_classes, select_role_overrides(self.role_overrides, self.model_classes)
        )

    def get_members(self, class_id: int) -> tuple[list[str], list[str]]:
        """Return the model's and the dataset's class names that map to `class_id`, or to `EXCLUDED`."""
        model_pairs = zip(self.model_classes, self.from_model, strict=True)
        data_pairs = zip(self.data_classes, self.from_data, strict=True)
        return (
            [name for name, target in model_pairs if target == class_id],
            [name for name, target in data_pairs if target == class_id],
        )

    def merge_fruit_classes(self) -> "ClassMapping":
        """Return the class-agnostic mapping: every fruit class is `tomato`, and the rest are excluded."""
        fruit_ids = {class_id for class_id, role in enumerate(self.roles) if role == FRUIT}
        return replace(
            self,
            classes=(TOMATO,),
            roles=(FRUIT,),
            from_model=tuple(0 if target in fruit_ids else EXCLUDED for target in self.from_model),
            from_data=tuple(0 if target in fruit_ids else EXCLUDED for target in self.from_data),
        )

    def describe(self) -> str:
        """Return the mapping as one line of text."""
        if not self.data_classes:
            return f"Classes: {', '.join(self.classes)}. The data has no annotations."
        entries = []
        for model_names, data_names in map(self.get_members, range(len(self.classes))):
            source = " + ".join(model_names) or "(never predicted)"
            entries.append(f"{source} -> {' + '.join(data_names)}")
        for side, names in zip(("model", "data"), self.get_members(EXCLUDED), strict=True):
            if names:
                entries.append(f"excluded from the {side}: {', '.join(names)}")
        return "Classes, model -> data: " + "; ".join(entries)


def parse_class_overrides(pairs: Sequence[str]) -> dict[str, str]:
    """Parse `NAME=OTHER` strings into the `overrides` of `build_class_mapping`."""
    overrides = {}
    for pair in pairs:
        name, separator, new_name = pair.partition("=")
        if not separator:
            raise TomatodetError(f"`class_map` takes NAME=OTHER, or NAME= to exclude a class, not {pair!r}")
        overrides[name.strip()] = new_name.strip()
    return overrides


def select_role_overrides(class_roles: Mapping[str, str] | None, classes: Sequence[str]) -> dict[str, str]:
    """Return the entries of `class_roles` that name one of `classes`."""
    keys = set(map(get_class_key, classes))
    return {name: role for name, role in (class_roles or {}).items() if get_class_key(name) in keys}


def _format_class_lists(model_classes: Sequence[str], data_classes: Sequence[str]) -> str:
    return f"the model has [{', '.join(model_classes)}] and the data has [{', '.join(data_classes)}]"


def _apply_overrides(
    model_classes: Sequence[str], data_classes: Sequence[str], overrides: Mapping[str, str], partial: bool
) -> tuple[list[str], list[str]]:
    """Return both lists after renaming; an empty name marks an excluded class."""
    model_names, data_names = list(model_classes), list(data_classes)
    for name, new_name in overrides.items():
        key = get_class_key(name.removeprefix(_DATA_PREFIX))
        in_model = not name.startswith(_DATA_PREFIX) and key in map(get_class_key, model_classes)
        original, renamed = (model_classes, model_names) if in_model else (data_classes, data_names)
        indices = [index for index, known in enumerate(original) if get_class_key(known) == key]
        if not indices and not partial:
            raise TomatodetError(
                f"`class_map` names the unknown class {name!r}: "
                + _format_class_lists(model_classes, data_classes)
            )
        for index in indices:
            renamed[index] = new_name
    return model_names, data_names


def _group_classes(
    model_names: Sequence[str], data_names: Sequence[str], roles: Mapping[str, str], partial: bool
) -> dict[str, str]:
    """Return, for each name, the finest group that both sides distinguish, or `_EXCLUDED_GROUP`."""
    model_keys, data_keys = set(map(get_class_key, model_names)), set(map(get_class_key, data_names))
    if model_keys == data_keys or (partial and model_keys <= data_keys):
        # Synonyms that both sides distinguish, such as Laboro's b_green and l_green, stay distinct.
        return {name: get_class_key(name) for name in roles}

    groups = {name: normalize_class_name(name) for name in roles}
    model_fruit = {groups[name] for name in model_names if roles[name] == FRUIT}
    data_fruit = {groups[name] for name in data_names if roles[name] == FRUIT}

    def is_single_class(fruit: set[str], other_fruit: set[str]) -> bool:
        """Whether a side's only fruit class is `tomato`, or a name of its own that was declared a fruit."""
        if len(fruit) != 1:
            return False
        return TOMATO in fruit or not (fruit & other_fruit or is_fruit(*fruit))

    if is_single_class(model_fruit, data_fruit) or is_single_class(data_fruit, model_fruit):
        groups |= {name: TOMATO for name in roles if roles[name] == FRUIT}
    elif any(HALF_RIPENED in side and len(side & _MIDDLE_STAGES) != 1 for side in (model_fruit, data_fruit)):
        # Beside only one middle stage, as in (unripe, semi-ripe, ripe), `ripe` may mean fully ripe.
        groups |= {
            name: HALF_RIPENED for name in roles if groups[name] in _MIDDLE_STAGES and roles[name] == FRUIT
        }

    model_roles, data_roles = {roles[name] for name in model_names}, {roles[name] for name in data_names}
    may_predict_clusters = CLUSTER in model_roles or (partial and model_fruit != {TOMATO})
    cluster_group = CLUSTER if may_predict_clusters and CLUSTER in data_roles else _EXCLUDED_GROUP
    return groups | {name: cluster_group for name in roles if roles[name] == CLUSTER}


def build_class_mapping(
    model_classes: Sequence[str],
    data_classes: Sequence[str],
    overrides: Mapping[str, str] | None = None,
    *,
    partial: bool = False,
    class_roles: Mapping[str, str] | None = None,
) -> ClassMapping:
    """Match a model's classes to a dataset's by name, synonym and ripeness stage.

    Only fruit classes merge with one another. A class such as `leaf` must exist on both sides.

    Args:
        model_classes: The model's class names.
        data_classes: The dataset's class names. Without any, as in a dataset of only negative images, the
            model's classes are scored as they are.
        overrides: Renames that apply first, to the model's class if it has that name, and otherwise (or
            given `data:NAME`) to the dataset's. An empty new name excludes the class.
        partial: `model_classes` holds only the classes that occur in a result file, so a dataset class that
            it lacks is scored as never detected.
        class_roles: Roles by class name, for names that do not imply theirs.

    Raises:
        TomatodetError: A class has no counterpart. The message shows both lists.
    """
    model_names, data_names = _apply_overrides(model_classes, data_classes, overrides or {}, partial)
    names = [name for name in dict.fromkeys([*model_names, *data_names]) if name]
    known_names = list(dict.fromkeys([*names, *model_classes, *data_classes]))
    if partial:
        class_roles = select_role_overrides(class_roles, known_names)
    roles = dict(zip(known_names, get_class_roles(known_names, class_roles), strict=True))
    reference_classes, reference_names = (
        (data_classes, data_names) if data_classes else (model_classes, model_names)
    )
    groups = _group_classes([*filter(None, model_names)], [*filter(None, reference_names)], roles, partial)
    groups[""] = _EXCLUDED_GROUP

    predicted = {groups[name] for name in model_names} - {_EXCLUDED_GROUP}
    annotated = {groups[name] for name in reference_names} - {_EXCLUDED_GROUP}
    unmatched = predicted - annotated if partial else predicted ^ annotated
    if unmatched or (data_classes and not annotated):
        unmatched_names = ", ".join(name for name in names if groups[name] in unmatched)
        raise TomatodetError(
            f"cannot match {unmatched_names or 'any class'}: "
            f"{_format_class_lists(model_classes, data_classes)}; pair names with `class_map` NAME=OTHER, "
            "exclude one with NAME=, or declare a fruit class with `class_roles` NAME=fruit"
        )

    members: dict[str, list[str]] = {}
    group_roles = {}
    for original_name, name in zip(reference_classes, reference_names, strict=True):
        if groups[name] != _EXCLUDED_GROUP:
            members.setdefault(groups[name], []).append(original_name)
            group_roles[groups[name]] = roles[name]
    class_ids = {_EXCLUDED_GROUP: EXCLUDED} | {group: class_id for class_id, group in enumerate(members)}
    return ClassMapping(
        classes=tuple(names[0] if len(names) == 1 else group for group, names in members.items()),
        roles=tuple(group_roles.values()),
        model_classes=tuple(model_classes),
        data_classes=tuple(data_classes),
        from_model=tuple(class_ids[groups[name]] for name in model_names),
        from_data=tuple(class_ids[groups[name]] for name in data_names),
        overrides=dict(overrides or {}),
        role_overrides=dict(class_roles or {}),
    )
