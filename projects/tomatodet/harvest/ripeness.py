"""The order of ripeness stages, and the rule that decides whether a truss is ready."""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np

from tomatodet.structures.class_names import FRUIT, normalize_class_name
from tomatodet.utils.errors import TomatodetError

RIPENING_ORDER = ("green", "turning", "half_ripened", "ripe", "fully_ripe")
_RULE_PATTERN = re.compile(
    r"\s*([^=>]+?)\s*>?=\s*(\d{1,3}(?:\.\d+)?)\s*%\s*(?:,\s*fruit\s*>?=\s*(\d{1,6})\s*)?"
)
_MAX_RULE_LENGTH = 200


@cache
def get_ripe_class_mask(classes: tuple[str, ...], roles: tuple[str, ...], stage: str) -> np.ndarray:
    """Find the fruit classes that are at `stage` or riper.

    Args:
        classes: C class names.
        roles: Each class's role.
        stage: A name in `RIPENING_ORDER` or a synonym; or one of `classes`, which then matches only itself.

    Returns:
        A (C,) boolean mask.
    """
    stage_key, class_keys = normalize_class_name(stage), list(map(normalize_class_name, classes))
    if stage_key in RIPENING_ORDER:
        ripe_keys = RIPENING_ORDER[RIPENING_ORDER.index(stage_key) :]
    elif (stage_key, FRUIT) in zip(class_keys, roles, strict=True):
        ripe_keys = (stage_key,)
    else:
        raise TomatodetError(f"{stage!r} is not a ripeness stage: the model has {', '.join(classes)}")
    return np.isin(class_keys, ripe_keys) & np.isin(roles, [FRUIT])


@dataclass(frozen=True)
class ReadyRule:
    """The condition that a truss's detected fruit must meet for it to be ready.

    Args:
        stage: The least ripe stage that counts as ripe.
        share: The minimum fraction of ripe fruit, from 0 to 1.
        min_fruit: The minimum number of fruit.
    """

    stage: str = "ripe"
    share: float = 0.8
    min_fruit: int = 1

    @classmethod
    def parse(cls, rule: "ReadyRule | str | None") -> "ReadyRule":
        """Parse `ripe=80%` or `fully_ripe=100%,fruit=4`. None gives the default rule."""
        if not isinstance(rule, str):
            return rule or cls()
        if not (match := _RULE_PATTERN.fullmatch(rule[:_MAX_RULE_LENGTH])) or float(match[2]) > 100:
            raise TomatodetError(
                f"`ready` is {rule!r}; expected a rule like ripe=80% or fully_ripe=100%,fruit=4"
            )
        return cls(match[1], float(match[2]) / 100, int(match[3] or 1))

    def is_satisfied(self, ripe_count: int, fruit_count: int) -> bool:
        """Return whether `ripe_count` ripe fruit among `fruit_count` meet the rule."""
        return fruit_count >= max(self.min_fruit, 1) and ripe_count / fruit_count >= self.share - 1e-9
