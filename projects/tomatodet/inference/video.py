"""Reading a video frame by frame, as a player shows it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from tomatodet.inference.video_color import convert_to_bgr
from tomatodet.utils.errors import TomatodetError

_DEFAULT_FPS = 30
# Containers state their duration approximately: a shortfall within this is not damage.
_DURATION_TOLERANCE_SECONDS = 0.25
# FFmpeg renders text files as videos with these demuxers.
_TEXT_FORMATS = frozenset({"tty", "bin", "xbin", "adf", "idf"})
_MAX_SAMPLE_ASPECT_RATIO = 4


@dataclass(frozen=True)
class _DisplayTransform:
    """The steps from stored pixels to displayed ones, in the order of the fields."""

    sample_aspect_ratio: float
    transpose: bool
    flip_x: bool
    flip_y: bool

    @classmethod
    def from_frame(cls, frame: av.VideoFrame, sample_aspect_ratio: float) -> "_DisplayTransform":
        side_data = frame.side_data.get("DISPLAYMATRIX")
        matrix = np.eye(3) if side_data is None else np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
        # The matrix multiplies the row vector (x, y, 1).
        (x_to_x, x_to_y), (y_to_x, y_to_y) = matrix[:2, :2].tolist()
        if abs(x_to_y) > abs(x_to_x):
            return cls(sample_aspect_ratio, True, y_to_x < 0, x_to_y < 0)
        return cls(sample_aspect_ratio, False, x_to_x < 0, y_to_y < 0)

    def apply(self, image: np.ndarray, is_interlaced: bool) -> np.ndarray:
        height, width = image.shape[:2]
        width = max(round(width * self.sample_aspect_ratio), 1)
        if is_interlaced:  # the two fields show different instants
            image = image[::2]
        if image.shape[:2] != (height, width):
            image = cv2.resize(image, (width, height))
        if self.transpose:
            image = cv2.transpose(image)
        if self.flip_x:
            image = cv2.flip(image, 1)
        return cv2.flip(image, 0) if self.flip_y else image


class VideoReader:
    """Iterates over a video's frames as (H, W, 3) BGR uint8 arrays, skipping packets that cannot be decoded.

    Frames follow the file's rotation, mirroring, sample aspect ratio and color metadata; HDR is tone-mapped.

    Attributes:
        fps: Frames per second.
        frame_count: The number of frames that the file states, if any.
        frames_read: The number of frames decoded so far.
        skipped_packet_count: The number of packets that could not be decoded so far.
        truncated: After iteration, whether the file is cut short or damaged.
    """

    channel_order = "bgr"

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.truncated = False
        self.frames_read = self.skipped_packet_count = 0
        with self._open_container() as container:
            stream = container.streams.best("video")
            self._stated_seconds = (container.duration or 0) / av.time_base
            self._stated_frames = stream.frames
            # A raw stream has no duration, and its average rate is a placeholder.
            average_rate = stream.average_rate if self._stated_seconds else None
            self.fps = float(average_rate or stream.guessed_rate or _DEFAULT_FPS)
            self.frame_count: int | None = stream.frames or round(self._stated_seconds * self.fps) or None
            self._sample_aspect_ratio = float(stream.sample_aspect_ratio or 1)
        if not 1 / _MAX_SAMPLE_ASPECT_RATIO <= self._sample_aspect_ratio <= _MAX_SAMPLE_ASPECT_RATIO:
            raise TomatodetError(
                f"{self.path} states an implausible sample aspect ratio of {self._sample_aspect_ratio:g}"
            )

    def __iter__(self) -> Iterator[np.ndarray]:
        self.truncated = False
        self.frames_read = self.skipped_packet_count = 0
        transform = None
        for frame in self._decode_frames():
            transform = transform or _DisplayTransform.from_frame(frame, self._sample_aspect_ratio)
            self.frames_read += 1
            yield transform.apply(convert_to_bgr(frame), frame.interlaced_frame)
        if not self.frames_read:
            raise TomatodetError(f"{self.path} is not a readable video: it has no decodable frame")

    def describe_damage(self) -> str:
        """Return the message for a video that is `truncated`."""
        stated = f" of {self._stated_frames}" if self._stated_frames > self.frames_read else ""
        cause = "is cut short or damaged"
        if self.skipped_packet_count:
            cause = f"is damaged (undecodable packets: {self.skipped_packet_count})"
        return f"{self.path} {cause}: the results cover {self.frames_read}{stated} frames"

    def _open_container(self) -> Any:
        if self.path.is_dir():
            raise TomatodetError(f"{self.path} is a directory, not a video")
        if not self.path.is_file():
            raise TomatodetError(f"{self.path} does not exist")
        try:
            # The prefix keeps FFmpeg from parsing the name, or a playlist inside the file, as a URL.
            container = av.open(f"file:{self.path}")
        except av.FFmpegError as error:
            raise TomatodetError(f"{self.path} is not a readable video: {error.strerror}") from error
        if container.streams.best("video") is None or container.format.name in _TEXT_FORMATS:
            container.close()
            raise TomatodetError(f"{self.path} has no video stream")
        return container

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        packet_count, end_seconds = 0, 0.0
        with self._open_container() as container:
            video_index = container.streams.best("video").index
            try:
                for packet in container.demux():
                    if packet.pts is not None:  # of any stream, since audio may outlast the video
                        packet_end = (packet.pts + (packet.duration or 0)) * packet.time_base
                        end_seconds = max(end_seconds, float(packet_end))
                    if packet.stream.index == video_index:
                        packet_count += packet.size > 0
                        yield from self._decode_packet(packet)
            except av.FFmpegError:
                self.truncated = True
        stated_seconds = max(self._stated_seconds, self._stated_frames / self.fps)
        ends_early = end_seconds < stated_seconds - _DURATION_TOLERANCE_SECONDS
        self.truncated |= packet_count != self._stated_frames and ends_early

    def _decode_packet(self, packet: av.Packet) -> list[Any]:
        self.truncated |= packet.is_corrupt
        try:
            return packet.decode()
        except av.FFmpegError:
            self.truncated = True
            self.skipped_packet_count += 1
            return []
