"""Finding the images and videos that `predict` reads, and naming the visualization of each."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from tomatodet.data.image_io import IMAGE_SUFFIXES, read_image_size, walk_directory
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger
from tomatodet.utils.output_directory import MANIFEST_NAME, read_manifest

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".avi", ".mkv", ".webm", ".wmv", ".asf", ".flv", ".ogv", ".mxf"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".vob"}
    | {".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".y4m", ".ivf"}
)
# The subdirectory for label files and their copies of the images.
LABELS_DIRECTORY = "labels"

# An input with any other suffix is visualized as JPEG or MP4.
_WRITABLE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".mp4"})
_SKIPPED_EXAMPLE_COUNT = 3


def is_video(path: Path) -> bool:
    """Return whether to read `path` as a video: by its suffix, or for an unknown suffix if it is no image."""
    suffix = path.suffix.lower()
    if suffix in VIDEO_SUFFIXES or suffix in IMAGE_SUFFIXES:
        return suffix in VIDEO_SUFFIXES
    try:
        read_image_size(path)
    except TomatodetError:
        return True
    return False


def find_inputs(sources: Sequence[Path], exclude: Path | None = None) -> dict[Path, Path]:
    """Find each image and video once.

    Args:
        sources: Files, and directories to search recursively.
        exclude: A file or subdirectory to leave out of the search, such as the depth maps.

    Returns:
        For each input, the unique name of its visualization: its path from the sources' common directory.
    """
    if not sources:
        raise TomatodetError("`sources` must name at least one image, video or directory")
    for source in sources:
        if not source.exists():
            raise TomatodetError(f"{source} does not exist")
    directories = [os.path.abspath(source if source.is_dir() else source.parent) for source in sources]
    # Directories on different Windows drives have no common path.
    root = os.path.commonpath(directories) if len({Path(path).drive for path in directories}) == 1 else None

    paths: dict[str, Path] = {}
    for source in sources:
        for path in _find_media_files(source, exclude) if source.is_dir() else [source]:
            paths.setdefault(os.path.abspath(path), path)
    output_names: dict[Path, Path] = {}
    used_names = set()
    for absolute, path in paths.items():
        name = Path(os.path.relpath(absolute, root) if root else absolute.replace(":", "").lstrip("\\"))
        if name.suffix.lower() not in _WRITABLE_SUFFIXES:
            name = name.with_name(name.name + (".mp4" if is_video(path) else ".jpg"))
        while str(name).casefold() in used_names:
            name = name.with_stem(f"{name.stem}-2")
        used_names.add(str(name).casefold())
        output_names[path] = name
    return output_names


def _find_media_files(directory: Path, exclude: Path | None) -> list[Path]:
    """Return the images and videos below `directory`, except earlier outputs, and log skipped files."""
    excluded = exclude.resolve() if exclude and exclude.resolve() != directory.resolve() else None
    files, previous_outputs = [], set[Path]()
    for parent, names in walk_directory(directory):
        if parent != directory:
            previous_outputs.update(parent / name for name in read_manifest(parent))
            if parent.name == LABELS_DIRECTORY and (parent.parent / MANIFEST_NAME).exists():
                continue
        if excluded and parent.resolve().is_relative_to(excluded):
            continue
        if excluded and parent.resolve() == excluded.parent:
            names = [name for name in names if name != excluded.name]
        files += [path for name in names if (path := parent / name) not in previous_outputs]

    media_files, skipped_by_suffix = [], defaultdict(list)
    for path in files:
        if (suffix := path.suffix.lower()) in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES:
            media_files.append(path)
        else:
            skipped_by_suffix[suffix].append(str(path))
    for skipped in skipped_by_suffix.values():
        remainder = len(skipped) - _SKIPPED_EXAMPLE_COUNT
        examples = ", ".join(skipped[:_SKIPPED_EXAMPLE_COUNT]) + (
            f" and {remainder} more" if remainder > 0 else ""
        )
        logger.warning(f"Skipped, not a supported image or video type: {examples}")
    if not media_files:
        raise TomatodetError(f"{directory} has no images or videos")
    return media_files
