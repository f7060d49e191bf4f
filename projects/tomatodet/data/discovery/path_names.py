"""What the names of a dataset's files and directories say about splits and images."""

import re
import unicodedata
from functools import lru_cache
from itertools import takewhile
from urllib.parse import unquote

from tomatodet.data.image_io import IMAGE_SUFFIXES

Parts = tuple[str, ...]  # the directories between a dataset's root and a file

SPLITS = ("train", "val", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset", "训练集"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "验证集"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "测试集"), "test"),
}
_IMAGE_WORD = re.compile(r"(jpeg)?images?|imgs?|photos?|pictures")
_ANNOTATION_WORD = re.compile(r"label(s|txt)?|ann(s|files|otations?)?|(xml|json|txt)s?")
# Words that say what type of file a directory holds, and not which images.
_GENERIC_WORD = re.compile(
    rf"{_IMAGE_WORD.pattern}|{_ANNOTATION_WORD.pattern}|set|list|split|obj|data|instances|coco"
)


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def parse_split_name(name: str) -> str | None:
    """Return the split that a whole name, such as `valid`, `train2017` or `test_images`, stands for."""
    words = [word for word in _split_words(name) if not _GENERIC_WORD.fullmatch(word)]
    return _SPLIT_WORDS.get(words[0]) if len(words) == 1 else None


def find_split_word(name: str) -> str | None:
    """Return the only split that a file name such as `tomatOD_train` mentions."""
    splits = {_SPLIT_WORDS[word] for word in _split_words(name) if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def is_image_directory(name: str) -> bool:
    """Return whether `name` has a word such as `images`."""
    return any(map(_IMAGE_WORD.fullmatch, _split_words(name)))


def is_annotation_directory(name: str) -> bool:
    """Return whether `name` has a word such as `labels` or `annotations`."""
    return any(map(_ANNOTATION_WORD.fullmatch, _split_words(name)))


def split_path(name: str) -> list[str]:
    """Return the components of a path written on any system, without `.` and `..`; at least one."""
    parts = name.strip().replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".", "..")] or [""]


def remove_image_suffix(name: str) -> str:
    """Return the file name without its image suffix, if it has one."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in IMAGE_SUFFIXES else name


def get_stem_key(name: str) -> str:
    """Return a key that ignores the image suffix, case, Unicode normalization and percent-encoding."""
    return unicodedata.normalize("NFC", unquote(remove_image_suffix(name))).casefold()


@lru_cache(maxsize=4096)
def get_keywords(*directories: str) -> tuple[str, ...]:
    """Return the words that identify a directory, if `images` equals `labels` and `valid` equals `val`."""
    words = (word for name in directories for word in re.findall(r"[^\W\d_]+|\d+", name.lower()))
    return tuple(_SPLIT_WORDS.get(word, word) for word in words if not _GENERIC_WORD.fullmatch(word))


def get_common_prefix(first: Parts, second: Parts) -> Parts:
    """Return the deepest directory that contains both."""
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return tuple(name for name, _ in pairs)


def is_inside(parts: Parts, ancestor: Parts) -> bool:
    """Return whether the directory `parts` is `ancestor` or lies below it."""
    return parts[: len(ancestor)] == ancestor


@lru_cache(maxsize=4096)
def find_directory_split(parts: Parts) -> tuple[str | None, Parts]:
    """Return the split of the innermost directory that names one, and that directory's parent."""
    for depth in reversed(range(len(parts))):
        if split := parse_split_name(parts[depth]):
            return split, parts[:depth]
    return None, parts


@lru_cache(maxsize=4096)
def get_export_directory(parts: Parts) -> Parts:
    """Return `parts` without trailing directories such as `images` or `train`, which any export has."""
    while parts and (
        parse_split_name(parts[-1])
        or (
            not get_keywords(parts[-1])
            and (is_image_directory(parts[-1]) or is_annotation_directory(parts[-1]))
        )
    ):
        parts = parts[:-1]
    return parts
