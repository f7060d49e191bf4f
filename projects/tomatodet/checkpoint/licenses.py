"""Which license weights may be published under, given those of their ancestors."""

import re
from collections.abc import Sequence

from tomatodet.utils.errors import TomatodetError

# Licenses that let derived works take other terms, as `_normalize_license` spells them.
_PERMISSIVE = re.compile(r"cc0(10)?|ccby\d*|mit|apache(20?)?|bsd(\dclause)?|unlicense|publicdomain")


def _normalize_license(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def resolve_licenses(requested: str, inherited: Sequence[str]) -> list[str]:
    """Return the licenses of published weights: the requested one first, then every other inherited one.

    Args:
        requested: The license that the publisher names.
        inherited: The `licenses` of the checkpoint's card.

    Raises:
        TomatodetError: An inherited license is not permissive, and `requested` names none of those.
    """
    if not requested.strip():
        raise TomatodetError("`licence` must name the weights' license")
    key = _normalize_license(requested)
    binding = [name for name in inherited if not _PERMISSIVE.fullmatch(_normalize_license(name))]
    if binding and key not in map(_normalize_license, binding):
        raise TomatodetError(
            f"these weights descend from weights under {' and '.join(binding)}, so `licence` cannot be "
            f"{requested}: name that license, or train from scratch"
        )
    return [requested, *(name for name in inherited if _normalize_license(name) != key)]
