"""Finding, reading and writing images. Every image is read with its EXIF orientation applied."""

import io
import os
import re
import shutil
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import cv2
import msgspec
import numpy as np
from PIL import ExifTags, Image

from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.text import read_text

HEIF_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
IMAGE_SUFFIXES = HEIF_SUFFIXES | {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif"}
MAX_PIXELS = 256_000_000
MAX_JSON_BYTES = 2_000_000_000
IGNORED_NAMES = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})

# libheif and libavif report corrupt data as RuntimeError.
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error, cv2.error)
_DIGITS = re.compile("[0-9]+")
_JPEG_SIGNATURE = b"\xff\xd8"
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_EXIF_MARKER, _JPEG_SCAN_MARKER = 0xE1, 0xDA
_MAX_JPEG_HEADER_STEPS = 100_000
_REDUCED_DECODE_FLAGS = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}


class ImageHeader(NamedTuple):
    """An image's size after EXIF transposition, and the steps of that transposition in their order."""

    width: int
    height: int
    transpose: bool
    flip_x: bool
    flip_y: bool


class _StoredImage(NamedTuple):
    file: BinaryIO
    size: tuple[int, int]  # width and height before EXIF transposition
    exif: bytes | None
    pillow_image: Image.Image | None  # None for a JPEG, which OpenCV decodes


class _LabelMeImage(msgspec.Struct, rename="camel"):
    image_data: bytes  # base64 in the file


def _is_embedded(path: Path | str) -> bool:
    return os.fspath(path).lower().endswith(".json")


def _read_embedded_image(path: Path | str) -> bytes:
    """Return the encoded image in the `imageData` of the LabelMe file `path`."""
    try:
        return msgspec.json.decode(read_text(path, MAX_JSON_BYTES), type=_LabelMeImage).image_data
    except (msgspec.DecodeError, RecursionError) as error:
        raise TomatodetError(f"cannot read the image in {path}: {error}") from error


def _open_jpeg(file: BinaryIO) -> _StoredImage:
    """Read the segments up to the frame header.

    Pillow's JPEG parser applies the process-wide `Image.MAX_IMAGE_PIXELS`, which warns at a phone's 108
    megapixels and refuses its 200, and which a library must not change.
    """
    exif = None
    previous_byte = b""
    for _ in range(_MAX_JPEG_HEADER_STEPS):
        byte = file.read(1)
        if previous_byte == b"\xff" and byte not in b"\xff\0":  # fill bytes may precede a marker
            marker, (length,) = ord(byte), struct.unpack(">H", file.read(2))
            if marker == _JPEG_SCAN_MARKER or length < 2:
                break
            segment = file.read(length - 2)
            if marker in _JPEG_FRAME_MARKERS:
                height, width = struct.unpack_from(">HH", segment, 1)
                return _StoredImage(file, (width, height), exif, None)
            if marker == _JPEG_EXIF_MARKER and segment.startswith(b"Exif\0\0"):
                exif = exif or segment
        previous_byte = byte
    raise ValueError("no JPEG frame header")


def _open_with_pillow(file: BinaryIO) -> _StoredImage:
    """Use the format classes directly: `Image.open` would need HEIF registered in the host's Pillow."""
    for image_class in _iter_image_classes():
        file.seek(0)
        with suppress(SyntaxError):  # how a format class rejects another format
            image = image_class(file)
            # Not `getexif`: Pillow transposes TIFF itself, and would decode a whole PNG in search of EXIF.
            return _StoredImage(file, image.size, image.info.get("exif"), image)
    raise ValueError("unknown image format")


def _iter_image_classes() -> Iterator[type]:
    """Yield Pillow's format classes, importing each codec only if the previous ones do not fit."""
    from PIL import BmpImagePlugin, PngImagePlugin, TiffImagePlugin, WebPImagePlugin

    yield PngImagePlugin.PngImageFile
    yield BmpImagePlugin.BmpImageFile
    yield TiffImagePlugin.TiffImageFile
    yield WebPImagePlugin.WebPImageFile
    from PIL.AvifImagePlugin import AvifImageFile

    yield AvifImageFile
    from pillow_heif import HeifImageFile

    yield HeifImageFile


@contextmanager
def _open_image(path: Path | str) -> Iterator[_StoredImage]:
    """Yield the parsed header, and turn any decoding error into a `TomatodetError`."""
    try:
        with io.BytesIO(_read_embedded_image(path)) if _is_embedded(path) else open(path, "rb", 4096) as file:
            stored = _open_jpeg(file) if file.read(2) == _JPEG_SIGNATURE else _open_with_pillow(file)
            if stored.size[0] * stored.size[1] > MAX_PIXELS:
                raise TomatodetError(f"{path} has over {MAX_PIXELS:,} pixels: downscale or tile it")
            if not min(stored.size):
                raise ValueError("empty image")
            yield stored
    except Image.DecompressionBombError as error:
        raise TomatodetError(f"{path} has too many pixels for its format: save it as JPEG or PNG") from error
    except _DECODE_ERRORS as error:
        cause = getattr(error, "strerror", None)
        cause = cause or "it is damaged, or not a JPEG, PNG, BMP, WebP, TIFF, HEIC or AVIF image"
        raise TomatodetError(f"cannot read {path}: {cause}") from error


def _parse_exif(content: bytes) -> Image.Exif:
    exif = Image.Exif()
    exif.load(content)
    return exif


def _get_header(stored: _StoredImage) -> ImageHeader:
    orientation = 1
    if stored.exif:
        with suppress(*_DECODE_ERRORS):  # viewers show an image with corrupt EXIF data as it is stored
            orientation = _parse_exif(stored.exif).get(ExifTags.Base.Orientation, 1)
    transpose = orientation in (5, 6, 7, 8)
    width, height = stored.size[::-1] if transpose else stored.size
    return ImageHeader(width, height, transpose, orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8))


def read_header(path: Path | str) -> ImageHeader:
    """Return the image's size and orientation, without decoding its pixels."""
    with _open_image(path) as stored:
        return _get_header(stored)


def read_image_size(path: Path | str) -> tuple[int, int]:
    """Return the (width, height) of the EXIF-transposed image, without decoding its pixels."""
    return read_header(path)[:2]


def read_capture_time(path: Path | str) -> str:
    """Return the image's EXIF capture time, such as `2024:05:17 09:30:00`, or an empty string."""
    with _open_image(path) as stored, suppress(*_DECODE_ERRORS):
        tags = _parse_exif(stored.exif).get_ifd(ExifTags.IFD.Exif) if stored.exif else {}
        return str(tags.get(ExifTags.Base.DateTimeOriginal, ""))
    return ""


def _decode_jpeg(stored: _StoredImage, min_side: int | None) -> np.ndarray:
    flags = cv2.IMREAD_COLOR
    for factor, reduced_flags in _REDUCED_DECODE_FLAGS.items():
        if min_side and max(stored.size) >= factor * min_side:
            flags = reduced_flags
            break
    stored.file.seek(0)
    pixels = cv2.imdecode(np.frombuffer(stored.file.read(), np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels is None:
        raise ValueError("undecodable JPEG")
    return pixels


def read_image(path: Path | str, min_side: int | None = None) -> np.ndarray:
    """Decode an image and apply its EXIF orientation.

    Args:
        path: An image file, or a LabelMe file with `imageData`.
        min_side: If given, a JPEG is decoded at 1/2, 1/4 or 1/8 scale, provided that its long side keeps at
            least this many pixels.

    Returns:
        (H, W, 3) BGR uint8.
    """
    with _open_image(path) as stored:
        header, image = _get_header(stored), stored.pillow_image
        if image is None:
            pixels = _decode_jpeg(stored, min_side)
        elif image.mode.startswith("I"):
            pixels = cv2.cvtColor((np.asarray(image) >> 8).astype(np.uint8), cv2.COLOR_GRAY2BGR)
        else:
            pixels = cv2.cvtColor(np.asarray(image.convert("RGBA")), cv2.COLOR_RGBA2BGR)
    if header.transpose:
        pixels = cv2.transpose(pixels)
    if header.flip_x:
        pixels = cv2.flip(pixels, 1)
    return cv2.flip(pixels, 0) if header.flip_y else pixels


def write_image(path: Path | str, bgr: np.ndarray) -> None:
    """Save an (H, W, 3) BGR or (H, W) image in the format of the suffix, creating the directory."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    suffix = path.suffix.lower().replace(".jfif", ".jpg")
    if suffix in HEIF_SUFFIXES:
        import pillow_heif

        pillow_heif.from_pillow(Image.fromarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB))).save(path, quality=90)
    elif suffix == ".avif":
        Image.fromarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)).save(path, quality=90)
    else:
        path.write_bytes(cv2.imencode(suffix, bgr)[1].tobytes())


def get_image_suffix(path: Path) -> str:
    """Return the suffix for a copy of the image: its own, or that of the image in a LabelMe file."""
    if not _is_embedded(path):
        return path.suffix
    with _open_image(path) as stored:
        return f".{stored.pillow_image.format}".lower() if stored.pillow_image else ".jpg"


def copy_image(source: Path, destination: Path) -> None:
    """Copy an image file, or extract the image of a LabelMe file, without re-encoding it."""
    if _is_embedded(source):
        destination.write_bytes(_read_embedded_image(source))
    else:
        shutil.copyfile(source, destination)


def natural_sort_key(text: str) -> tuple[str, str]:
    """Return a sort key that puts `frame2` before `frame10`."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), text), text


def walk_directory(
    directory: Path, skip: frozenset[str] = frozenset(), sort_key: Callable[[str], Any] = natural_sort_key
) -> Iterator[tuple[Path, list[str]]]:
    """Yield `directory` and each subdirectory with its file names, which `sort_key` orders.

    Directories come in natural order. Hidden entries, `IGNORED_NAMES` and directories whose lower-case name
    is in `skip` are left out.
    """

    def raise_error(error: OSError) -> None:
        raise TomatodetError(f"cannot list {error.filename}: {error.strerror}")

    for parent, subdirectories, names in os.walk(directory, onerror=raise_error, followlinks=True):
        current = Path(parent)
        real_path = os.path.realpath(parent)
        if current != directory and real_path in map(os.path.realpath, current.parents):
            subdirectories.clear()  # a symbolic link to an ancestor
            continue
        visible = (name for name in subdirectories if name[0] != "." and name not in IGNORED_NAMES)
        subdirectories[:] = sorted((n for n in visible if n.lower() not in skip), key=natural_sort_key)
        yield current, sorted((name for name in names if name[0] != "."), key=sort_key)


def find_images(directory: Path | str) -> list[Path]:
    """Return the image files in and below `directory`, in natural order."""
    return [
        parent / name
        for parent, names in walk_directory(Path(directory))
        for name in names
        if os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES
    ]
