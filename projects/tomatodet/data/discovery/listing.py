"""The names of a dataset's files, before they are classified. A cached load needs no more than this."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tomatodet.data.formats.data_yaml import DataYaml
from tomatodet.data.image_io import IMAGE_SUFFIXES, walk_directory
from tomatodet.data.validation.issues import ValidationIssue

YAML_SUFFIXES = (".yaml", ".yml")
_EXCLUDED_DIRECTORIES = frozenset({"depth", "masks", "segmentationclass", "segmentationobject"})
_RUN_DIRECTORY = re.compile(
    r"(^|/)runs/(train|test|predict|check|count|compare|explain|demo|detect|obb)(-?\d+)?(/|$)"
)


class SplitEntry(NamedTuple):
    """One split entry of a `data.yaml`."""

    split: str
    text: str  # as the file states it
    path: Path | None  # the absolute path of the directory or image list; None if it does not exist


class ResolvedDataYaml(NamedTuple):
    """A `data.yaml` whose entries have been located."""

    data_yaml: DataYaml
    entries: list[SplitEntry]


@dataclass
class Listing:
    """The files in and below `directories`, all of which lie in or below `root`."""

    root: Path
    directories: tuple[Path, ...]
    file_names: dict[Path, list[str]]  # of each directory and subdirectory
    data_yamls: list[ResolvedDataYaml] = field(default_factory=list)
    issues: list[ValidationIssue] = field(default_factory=list)

    def has_images(self) -> bool:
        """Return whether any file has an image suffix."""
        suffixes = tuple(IMAGE_SUFFIXES)
        return any(name.lower().endswith(suffixes) for names in self.file_names.values() for name in names)

    def find_yaml_files(self) -> list[Path]:
        """Return the files with a YAML suffix."""
        return [
            directory / name
            for directory, names in self.file_names.items()
            for name in names
            if name.lower().endswith(YAML_SUFFIXES)
        ]


def rebase_path(path: Path, root: Path) -> Path | None:
    """Return `path` spelled from `root`, as listed files are, or None if it lies outside `root`."""
    absolute_path, absolute_root = Path(os.path.abspath(path)), os.path.abspath(root)
    if absolute_path.is_relative_to(absolute_root):
        return root / absolute_path.relative_to(absolute_root)
    return None


def list_directories(root: Path, directories: Sequence[Path]) -> Listing:
    """List `directories`, which lie in or below `root`, without depth maps, masks and earlier runs."""
    file_names = {
        directory: names
        for top in directories
        for directory, names in walk_directory(top, _EXCLUDED_DIRECTORIES, sort_key=str)
        if not _RUN_DIRECTORY.search(directory.relative_to(root).as_posix())
    }
    return Listing(root, tuple(directories), file_names)
