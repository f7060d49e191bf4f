"""The one text decoder, shared by every reader of users' files."""

import codecs
import os
from pathlib import Path

from tomatodet.utils.errors import TomatodetError

DEFAULT_MAX_BYTES = 50_000_000
# Tried in this order, after a byte-order mark and before statistical detection, which is unreliable on a
# class name of two characters. GB2312, the core of GBK, has no byte in 0x80-0xA0, where Shift-JIS has its
# kana and common kanji, so it does not accept Japanese text.
PREFERRED_ENCODINGS = ["utf-8", "gb2312", "shift_jis"]
# UnicodeDammit logs an empty result as a decoding failure.
_EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def decode_text(content: bytes, source: object) -> str:
    """Decode UTF-8, UTF-16 with a byte-order mark, GBK, Shift-JIS or another legacy encoding.

    Args:
        content: The encoded text.
        source: What the error message calls the content, usually its path.

    Returns:
        The text without a byte-order mark. Line endings are not translated.

    Raises:
        TomatodetError: If `content` is not text.
    """
    from bs4 import UnicodeDammit  # takes 0.1 s to import

    if content in _EMPTY_FILES:
        return ""
    decoded = UnicodeDammit(content, user_encodings=PREFERRED_ENCODINGS)
    text = decoded.unicode_markup
    if text is None or decoded.contains_replacement_characters or "\0" in text:
        raise TomatodetError(f"{source} is binary, or UTF-16 without a byte-order mark: save it as UTF-8")
    return text


def read_text(path: Path | str, max_bytes: int = DEFAULT_MAX_BYTES) -> str:
    """Read the file `path` and decode it with `decode_text`.

    Raises:
        TomatodetError: If the file is unreadable, larger than `max_bytes`, or not text.
    """
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > max_bytes:
                raise TomatodetError(f"{path} is over the limit of {max_bytes / 1e6:g} MB for its file type")
            content = file.read()
    except OSError as error:
        raise TomatodetError(f"cannot read {path}: {error.strerror}") from error
    return decode_text(content, path)
