import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from tomatodet import TomatodetError
from tomatodet.data.video_writer import VideoWriter
from tomatodet.inference.video import VideoReader

# RGB: a green, a turning and a ripe fruit, and gray.
SWATCHES = np.array([[110, 170, 70], [215, 160, 60], [205, 50, 35], [128, 128, 128]])
# CIE xy chromaticities of red, green and blue, by H.273's number.
PRIMARIES = {
    1: [(0.64, 0.33), (0.3, 0.6), (0.15, 0.06)],
    9: [(0.708, 0.292), (0.17, 0.797), (0.131, 0.046)],
    12: [(0.68, 0.32), (0.265, 0.69), (0.15, 0.06)],
}
# The luma weights of red and blue, by H.273's number.
LUMA_WEIGHTS = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}


def write_video(path, frame_count=60):
    """Write noise with a red top left corner."""
    rng = np.random.default_rng(0)
    with VideoWriter(path, 30) as writer:
        for _ in range(frame_count):
            image = rng.integers(0, 60, (47, 64, 3), np.uint8)
            image[:16, :16] = 0, 0, 255
            writer.write(image)
    return path


def encode_frame(path, frame, **codec_attributes):
    with av.open(path, "w") as container:
        options = {"qp": "0"}
        stream = container.add_stream("libx264", 30, options, width=frame.width, height=frame.height)
        stream.codec_context.pix_fmt = frame.format.name
        for name, value in codec_attributes.items():
            setattr(stream.codec_context, name, value)
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def remux(source_path, path, edit_packet=lambda index, packet: packet):
    """Copy to an MP4 whose index comes first, since one without an index cannot be opened."""
    with av.open(source_path) as source, av.open(path, "w", options={"movflags": "faststart"}) as destination:
        stream = destination.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(packet for packet in source.demux() if packet.size):
            packet = edit_packet(index, packet)
            packet.stream = stream
            destination.mux(packet)
    return path


def get_rgb_to_xyz(primaries):
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in PRIMARIES[primaries]]).T
    return columns * np.linalg.solve(columns, [0.3127 / 0.329, 1, 0.3583 / 0.329])


def encode_signal(linear, transfer):
    """The forward formulas of BT.2100, with white at 203 cd/m2, or of BT.1886."""
    if transfer == 16:
        power = (linear * 203 / 10_000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    if transfer == 18:
        display = linear * 0.203
        scene = display * (display @ [0.2627, 0.678, 0.0593])[:, None] ** (-0.2 / 1.2)
        logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-6)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)
    return linear ** (1 / 2.4)


def read_swatches(path, linear_bt709, matrix, full_range, primaries, transfer):
    """Encode colors with the given metadata, and return the RGB that the reader gives for each."""
    linear = linear_bt709 @ np.linalg.solve(get_rgb_to_xyz(primaries), get_rgb_to_xyz(1)).T
    red, green, blue = encode_signal(linear, transfer).T
    red_weight, blue_weight = LUMA_WEIGHTS[matrix]
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    yuv = np.stack([luma, (blue - luma) / (2 - 2 * blue_weight), (red - luma) / (2 - 2 * red_weight)])
    gains, offsets = ([255] * 3, [0, 128, 128]) if full_range else ([219, 224, 224], [16, 128, 128])
    planes = (yuv.T * gains + offsets).T.round().astype(np.uint8)[:, None].repeat(16, 1).repeat(16, 2)
    metadata = {"colorspace": matrix, "color_range": 1 + full_range, "color_primaries": primaries}
    frame = av.VideoFrame.from_ndarray(planes, "yuv444p")
    (image,) = VideoReader(encode_frame(path, frame, color_trc=transfer, **metadata))
    return image[8, 8::16, ::-1].astype(float)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".ts", ".h264"])
def test_complete_video_round_trips(tmp_path, suffix):
    reader = VideoReader(write_video(tmp_path / f"行 a:b{suffix}"))
    frames = list(reader)
    assert (len(frames), reader.truncated, reader.fps) == (60, False, pytest.approx(30))
    np.testing.assert_allclose(frames[-1][8, 8], [0, 0, 255], atol=12)


@pytest.mark.parametrize(
    ("matrix", "full_range", "primaries", "transfer"),
    [
        (1, False, 1, 1),
        (1, True, 1, 1),
        (6, True, 1, 1),
        (1, False, 12, 1),
        (9, False, 9, 18),
        (9, False, 9, 16),
    ],
    ids=["bt709", "bt709-full", "bt601-full", "display-p3", "hlg", "pq"],
)
def test_color_metadata_is_applied(tmp_path, matrix, full_range, primaries, transfer):
    colors = read_swatches(
        tmp_path / "a.mov", (SWATCHES / 255) ** 2.4, matrix, full_range, primaries, transfer
    )
    np.testing.assert_allclose(colors, SWATCHES, atol=7 if transfer == 16 else 4)


def test_hdr_highlight_keeps_its_hue(tmp_path):
    (color,) = read_swatches(tmp_path / "a.mov", 4 * (SWATCHES[1:2] / 255) ** 2.4, 9, False, 9, 18)
    np.testing.assert_allclose(color, SWATCHES[1] * 255 / SWATCHES[1].max(), atol=6)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("x_sign", [1, -1])
@pytest.mark.parametrize("y_sign", [1, -1])
def test_display_matrix_rotates_and_mirrors(tmp_path, transpose, x_sign, y_sign):
    def pack_matrix(a, b, c, d):
        return struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)

    # ISO 14496-12 displays the point (p, q) at (a p + c q, b p + d q).
    a, b, c, d = (0, y_sign, x_sign, 0) if transpose else (x_sign, 0, 0, y_sign)
    path = write_video(tmp_path / "a.mp4", 2)
    head, marker, tail = path.read_bytes().rpartition(b"tkhd")
    path.write_bytes(head + marker + tail.replace(pack_matrix(1, 0, 0, 1), pack_matrix(a, b, c, d), 1))
    frame, _ = VideoReader(path)
    assert frame.shape == ((64, 48, 3) if transpose else (48, 64, 3))
    assert frame[8 * (b + d), 8 * (a + c), 2] > 200


def test_sample_aspect_ratio_is_applied(tmp_path):
    frame = av.VideoFrame.from_ndarray(np.zeros((72, 48), np.uint8), "yuv420p")
    (image,) = VideoReader(encode_frame(tmp_path / "a.mp4", frame, sample_aspect_ratio=Fraction(4, 3)))
    assert image.shape == (48, 64, 3)


def test_interlaced_frame_shows_one_field(tmp_path):
    planes = np.full((96, 64), 128, np.uint8)
    planes[:64:2], planes[1:64:2] = 235, 16
    frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
    path = encode_frame(tmp_path / "a.ts", frame, options={"qp": "1", "flags": "+ildct"})
    (image,) = VideoReader(path)
    assert image.shape == (64, 64, 3) and image.min() > 240


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_truncated_video_gives_its_readable_frames(tmp_path, suffix):
    path = write_video(tmp_path / f"a{suffix}")
    if suffix == ".mp4":
        path = remux(path, tmp_path / "b.mp4")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    reader = VideoReader(path)
    assert 10 < len(list(reader)) < 45 and reader.truncated


def test_undecodable_packet_loses_one_frame(tmp_path):
    def corrupt_packet(index, packet):
        if index == 7:
            packet.update(b"\xff" * packet.size)
        return packet

    reader = VideoReader(remux(write_video(tmp_path / "a.mp4"), tmp_path / "b.mp4", corrupt_packet))
    assert (len(list(reader)), reader.truncated) == (59, True)
    assert "59 of 60 frames" in reader.describe_damage()


@pytest.mark.parametrize("name", ["a.mp4", "a.txt", "missing.mp4"])
def test_non_video_is_refused(tmp_path, name):
    for existing_name in ("a.mp4", "a.txt"):
        (tmp_path / existing_name).write_text("hello\n" * 500)
    with pytest.raises(TomatodetError, match=name):
        list(VideoReader(tmp_path / name))
