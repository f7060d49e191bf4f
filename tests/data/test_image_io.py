import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from pillow_heif import from_bytes

from tomatodet.data.image_io import find_images, read_image, read_image_size, write_image
from tomatodet.utils.errors import TomatodetError


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, make_texture, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(make_texture(0)).save(path := tmp_path / f"番茄{suffix}", exif=exif)
    with Image.open(path) as stored:
        expected = np.asarray(ImageOps.exif_transpose(stored))[..., ::-1]
    assert read_image_size(path) == ((200, 100) if orientation < 5 else (100, 200))
    np.testing.assert_allclose(read_image(path), expected, atol=3)


@pytest.mark.parametrize(
    "pixels",
    [
        np.full((8, 9), 100, np.uint8),
        np.full((8, 9), 100 * 257, np.uint16),
        np.full((8, 9, 3), 100 * 257, np.uint16),
        np.full((8, 9, 4), 100, np.uint8),
    ],
)
def test_gray_16_bit_and_alpha_images_become_bgr(tmp_path, pixels):
    write_image(path := tmp_path / "a.png", pixels)
    np.testing.assert_array_equal(read_image(path), np.full((8, 9, 3), 100, np.uint8), strict=True)


def test_reduced_decoding_respects_min_side(tmp_path, make_texture):
    write_image(path := tmp_path / "a.jpg", make_texture(0, 800, 400))
    assert [read_image(path, side).shape[1] for side in (100, 101, 400, 401)] == [100, 200, 400, 800]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".heic", ".avif"])
@pytest.mark.parametrize("fraction", [0, 0.001, 0.5])
def test_truncated_image_is_refused(tmp_path, make_texture, suffix, fraction):
    write_image(path := tmp_path / f"a{suffix}", make_texture(0))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(TomatodetError, match="damaged"):
        read_image(path)


@pytest.mark.parametrize("suffix", [".heic", ".avif"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_heic_and_avif_are_read_with_their_orientation(tmp_path, suffix, orientation):
    stored = np.zeros((64, 128, 3), np.uint8)
    stored[:32, :64] = (200, 40, 40)
    image, path = Image.fromarray(stored), tmp_path / f"a{suffix}"
    exif = image.getexif()
    exif[0x0112] = orientation
    if suffix == ".heic":
        from_bytes("RGB", image.size, image.tobytes()).save(path, exif=exif.tobytes())
    else:
        image.save(path, exif=exif)
    expected = np.rot90(stored, {1: 0, 3: 2, 6: 3, 8: 1}[orientation])[..., ::-1]
    assert read_image_size(path) == expected.shape[1::-1]
    assert np.abs(read_image(path) - expected.astype(int)).mean() < 4
    assert "HEIF" not in Image.OPEN


def test_jpeg_header_with_fill_bytes_and_junk(tmp_path, make_texture):
    content = cv2.imencode(".jpg", make_texture(0), [cv2.IMWRITE_JPEG_PROGRESSIVE, 1])[1].tobytes()
    end = 4 + int.from_bytes(content[4:6])
    (path := tmp_path / "a.png").write_bytes(content[:end] + b"junk\xff\xff" + content[end:])
    assert read_image_size(path) == (200, 100)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_pixel_limit_admits_200_megapixels_without_a_warning(tmp_path, make_texture, suffix):
    def write_with_stated_size(width, height):
        content = bytearray(cv2.imencode(suffix, make_texture(0))[1])
        if suffix == ".png":
            content[16:24] = struct.pack(">II", width, height)
            content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
        else:
            struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, height, width)
        (path := tmp_path / f"a{suffix}").write_bytes(content)
        return path

    assert read_image_size(write_with_stated_size(16320, 12240)) == (16320, 12240)
    with pytest.raises(TomatodetError, match="pixels"):
        read_image(write_with_stated_size(20000, 20000))


def test_import_leaves_pillow_and_warning_filters_unchanged():
    script = (
        "import warnings, cv2, numpy; from PIL import Image\n"
        "before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)\n"
        "import tomatodet.data.load\n"
        "assert before == (Image.MAX_IMAGE_PIXELS, warnings.filters)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_find_images_sorts_and_skips_system_files_and_link_cycles(write_files):
    root = write_files(
        {"10.JPG": None, "2.png": None, "._2.png": b"x", "__MACOSX/a.jpg": None, "b/c.jpg": None}
    )
    (root / "b" / "up").symlink_to(root)
    assert [path.name for path in find_images(root)] == ["2.png", "10.JPG", "c.jpg"]
