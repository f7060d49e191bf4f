"""Validation issues, and reporting them."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger

# The kinds that more than one module uses.
AMBIGUOUS_NAMES = "ambiguous image names"
DAMAGED_IMAGES = "damaged images"
IN_TWO_SPLITS = "images in two splits"
SKIPPED_FILES = "skipped files"
UNREADABLE_FILES = "unreadable annotation files"


@dataclass(frozen=True)
class ValidationIssue:
    """One error or warning about a dataset."""

    kind: str  # a heading that similar issues share
    path: Path
    message: str  # one line that names the file
    is_error: bool = False
    count: int = 1  # the number of affected items, such as boxes


def group_issues(issues: Iterable[ValidationIssue]) -> dict[str, list[ValidationIssue]]:
    """Group `issues` by kind, errors first."""
    groups: dict[str, list[ValidationIssue]] = {}
    for issue in sorted(issues, key=lambda issue: not issue.is_error):
        groups.setdefault(issue.kind, []).append(issue)
    return groups


def log_issues(issues: Iterable[ValidationIssue], example_count: int = 1) -> None:
    """Log each kind of issue with its count and its first `example_count` messages."""
    for kind, group in group_issues(issues).items():
        level = logging.ERROR if group[0].is_error else logging.WARNING
        examples = "\n    ".join(issue.message for issue in group[:example_count])
        total = sum(issue.count for issue in group)
        logger.log(level, f"{logging.getLevelName(level).lower()}: {kind} ({total}): {examples}")


def raise_on_errors(issues: list[ValidationIssue]) -> None:
    """Raise the first error among `issues` as a `TomatodetError`, or else log the warnings."""
    errors = [issue.message for issue in issues if issue.is_error]
    if len(errors) > 1:
        raise TomatodetError(f"{errors[0]} (and {len(errors) - 1} more: `tomatodet data check` lists them)")
    if errors:
        raise TomatodetError(errors[0])
    log_issues(issues)
