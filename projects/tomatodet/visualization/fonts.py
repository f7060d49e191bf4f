"""Fonts: Pillow's built-in one for ASCII, and the system's for other text."""

import os
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from PIL import ImageFont

from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger

# File names, which Pillow looks up in the system's font directories: Linux, then Windows, then macOS.
_SYSTEM_FONTS = (
    "DejaVuSans.ttf",
    "NotoSans-Regular.ttf",
    "NotoSansCJK-Regular.ttc",
    "NotoSansCJK-VF.ttc",
    "SourceHanSans-Regular.ttc",
    "wqy-microhei.ttc",
    "wqy-zenhei.ttc",
    "DroidSansFallbackFull.ttf",
    "ipagp.ttf",
    "NanumGothic.ttf",
    "arial.ttf",
    "msyh.ttc",
    "YuGothR.ttc",
    "malgun.ttf",
    "Arial Unicode.ttf",
    "Hiragino Sans GB.ttc",
)
_UNASSIGNED_CHARACTER = "\U0010ffff"
_PROBE_SIZE = 16


def get_font_path(text: str) -> Path | None:
    """Return a font file with a glyph for every character of `text`: `TOMATODET_FONT`, or a system font.

    Without one, logs once how to install a font and returns None.
    """
    override = os.environ.get("TOMATODET_FONT")
    if override and _open_font(override) is None:
        raise TomatodetError(f"TOMATODET_FONT is {override}, which is not a readable font file")
    for name in (override, *_SYSTEM_FONTS) if override else _SYSTEM_FONTS:
        font = _open_font(name)
        if font and all(_has_glyph(font, character) for character in set(text) if not character.isspace()):
            return Path(os.fsdecode(font.path))  # type: ignore[arg-type]
    _warn_missing_font()
    return None


def get_font(text: str, size: int) -> ImageFont.FreeTypeFont:
    """Return a font of `size` pixels for `text`."""
    return _load_font(None if text.isascii() else get_font_path(text), size)


@lru_cache(maxsize=128)
def _load_font(path: Path | None, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)  # type: ignore[return-value]


@cache
def _open_font(name: str) -> ImageFont.FreeTypeFont | None:
    with suppress(OSError):
        return ImageFont.truetype(name, _PROBE_SIZE, layout_engine=ImageFont.Layout.BASIC)
    return None


@lru_cache(maxsize=4096)
def _has_glyph(font: ImageFont.FreeTypeFont, character: str) -> bool:
    """A font draws every character that it lacks with one placeholder glyph."""
    return bytes(font.getmask(character)) != bytes(font.getmask(_UNASSIGNED_CHARACTER))


@cache
def _warn_missing_font() -> None:
    logger.warning(
        "No installed font has all the characters of the labels, so images and plots cannot show them."
        " Install one (for Chinese, Japanese and Korean: apt install fonts-noto-cjk), or set TOMATODET_FONT"
        " to a font file."
    )
