"""The files of a dataset by type, and the lookup of an image by name."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tomatodet.data.discovery.listing import YAML_SUFFIXES, Listing, ResolvedDataYaml, rebase_path
from tomatodet.data.discovery.path_names import (
    Parts,
    find_directory_split,
    find_split_word,
    get_common_prefix,
    get_keywords,
    get_stem_key,
    parse_split_name,
    remove_image_suffix,
    split_path,
)
from tomatodet.data.formats.data_yaml import CLASS_LIST_NAMES, DataYaml
from tomatodet.data.image_io import IMAGE_SUFFIXES, natural_sort_key
from tomatodet.data.validation.issues import SKIPPED_FILES, ValidationIssue

# Files that accompany datasets and hold neither images nor annotations. Any other skipped file is reported.
_AUXILIARY_FILE = re.compile(
    r"(readme|licen[cs]e|copying|citation|requirements)\b.*|thumbs\.db|desktop\.ini"
    r"|.*\.(md|pdf|html|cache|data|cfg|py|ipynb|sh|bat|log)",
    re.IGNORECASE,
)
_MAX_SCORED_CANDIDATES = 8


@dataclass
class Layout:
    """The classified files of a `Listing`."""

    root: Path
    data_yamls: list[ResolvedDataYaml]
    issues: list[ValidationIssue]
    images: list[Path] = field(default_factory=list)
    annotation_files: list[Path] = field(default_factory=list)
    class_lists: list[Path] = field(default_factory=list)
    split_lists: list[Path] = field(default_factory=list)
    images_by_stem: dict[str, list[Path]] = field(default_factory=dict)

    def add_image(self, path: Path, name: str) -> None:
        """Register the image at `path`, which annotations and lists call `name`."""
        self.images.append(path)
        self.images_by_stem.setdefault(get_stem_key(name), []).append(path)

    def get_namesakes(self, image: Path) -> list[Path]:
        """Return the images with the same stem as `image`."""
        return self.images_by_stem.get(get_stem_key(image.name), [])

    def get_parts(self, path: Path) -> Parts:
        """Return the directories between the root and the file `path`."""
        return path.parts[len(self.root.parts) : -1]

    def get_scope(self, data_yaml: DataYaml) -> Parts:
        """Return the directory that a `data.yaml` describes: its own, or the root if it lies outside."""
        source = rebase_path(data_yaml.source, self.root)
        return self.get_parts(source) if source else ()

    def get_directory_split(self, path: Path) -> str | None:
        """Return the split that the directories of the file `path` name."""
        return find_directory_split(self.get_parts(path))[0]

    def score_match(self, image: Path, source: Path, name: str, hint: str = "") -> tuple[int, ...]:
        """Return how well `image` matches the `name` in the file `source`; `hint` may name its directory."""
        *stated_directories, base_name = split_path(name)
        source_parts, image_parts = self.get_parts(source), self.get_parts(image)
        expected_parts = (*source_parts, *stated_directories)
        expected, actual = set(get_keywords(*expected_parts, hint)), set(get_keywords(*image_parts))
        return (
            len(expected & actual),
            -len(actual - expected),
            get_keywords(*image_parts) == get_keywords(*expected_parts),
            image_parts == expected_parts,
            len(get_common_prefix(source_parts, image_parts)),
            image.name == base_name,
            image.stem == remove_image_suffix(base_name),
        )

    @cached_property
    def _images_by_stem_and_keywords(self) -> dict[tuple[str, frozenset[str]], list[Path]]:
        index = defaultdict(list)
        for image in self.images:
            index[get_stem_key(image.name), frozenset(get_keywords(*self.get_parts(image)))].append(image)
        return dict(index)

    def find_images(self, source: Path, name: str, hint: str = "") -> list[Path]:
        """Return the images with the best `score_match`: more than one if `name` is ambiguous."""
        *stated_directories, base_name = split_path(name)
        candidates = self.images_by_stem.get(key := get_stem_key(base_name), [])
        if len(candidates) < 2:
            return candidates
        if len(candidates) > _MAX_SCORED_CANDIDATES:  # frames of many videos: scoring all would be quadratic
            for extra in (hint, find_split_word(hint) or "", ""):
                keywords = frozenset(get_keywords(*self.get_parts(source), *stated_directories, extra))
                if exact_matches := self._images_by_stem_and_keywords.get((key, keywords)):
                    candidates = exact_matches
                    break
        scores = [self.score_match(image, source, name, hint) for image in candidates]
        best_score = max(scores)
        return [image for image, score in zip(candidates, scores, strict=True) if score == best_score]

    @cached_property
    def class_lists_by_directory(self) -> dict[Path, Path]:
        """The first class list in each directory that has one."""
        return {path.parent: path for path in reversed(self.class_lists)}

    def compute_distance(self, first: Path, second: Path) -> int:
        """Return the number of keywords by which the directories of two files differ."""
        return len(set(get_keywords(*self.get_parts(first))) ^ set(get_keywords(*self.get_parts(second))))


def is_auxiliary_file(name: str) -> bool:
    """Return whether `name` is a README, a license or a similar file that is skipped without a warning."""
    return bool(_AUXILIARY_FILE.fullmatch(name))


def classify_files(listing: Listing) -> Layout:
    """Sort the listed files by type, in natural order."""
    layout = Layout(listing.root, listing.data_yamls, list(listing.issues))
    text_files = []
    for directory, names in listing.file_names.items():
        for name in sorted(names, key=natural_sort_key):
            stem, dot, extension = name.rpartition(".")
            suffix, path = dot + extension.lower(), directory / name
            if suffix in IMAGE_SUFFIXES:
                layout.add_image(path, name)
            elif name.lower() in CLASS_LIST_NAMES or suffix == ".names":
                layout.class_lists.append(path)
            elif suffix == ".txt":
                text_files.append((path, stem))
            elif suffix in (".json", ".xml"):
                layout.annotation_files.append(path)
            elif suffix not in YAML_SUFFIXES and not is_auxiliary_file(name):
                message = f"{path} is not in a supported image or annotation format"
                layout.issues.append(ValidationIssue(SKIPPED_FILES, path, message))
    for path, stem in text_files:
        has_image = get_stem_key(stem) in layout.images_by_stem
        if not has_image and (parse_split_name(stem) or stem.lower() == "trainval"):
            layout.split_lists.append(path)
        else:
            layout.annotation_files.append(path)
    return layout
