"""Writing H.264 video frame by frame."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import av
import cv2
import numpy as np

# The MP4 is written in one-second fragments, which stay playable if the disk fills or the process is killed,
# and becomes a regular MP4 when it is closed.
_MP4_OPTIONS = {"movflags": "hybrid_fragmented+empty_moov", "frag_duration": "1000000", "flush_packets": "1"}
# What OpenCV's conversion to YUV gives, as FFmpeg numbers them. Untagged, players assume BT.709 for HD sizes.
_BT601_MATRIX, _LIMITED_RANGE = 6, 1


class VideoWriter:
    """A context manager that writes BGR frames as H.264. After an error or Ctrl-C, the written frames stay.

    Args:
        path: The output file, whose suffix selects the container. It is created by the first frame, which
            also sets the size.
        fps: Frames per second.
    """

    def __init__(self, path: Path | str, fps: float) -> None:
        self.path = Path(path)
        self._rate = Fraction(fps).limit_denominator(1001)
        self._container: Any = None
        self._stream: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # An error that is already propagating takes precedence over a failure to close.
        with suppress(OSError) if error_type else nullcontext():
            self.close()

    def write(self, image: np.ndarray) -> None:
        """Append an (H, W, 3) BGR uint8 frame. Raises `OSError` if the disk is full."""
        # Chroma subsampling needs an even width and height.
        image = cv2.copyMakeBorder(image, 0, image.shape[0] % 2, 0, image.shape[1] % 2, cv2.BORDER_REPLICATE)
        planes: np.ndarray = cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420)
        with self._convert_errors():
            if self._stream is None:
                self._open_stream(*image.shape[:2])
            self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))

    def close(self) -> None:
        """Flush the encoder and finalize the file."""
        stream, self._stream = self._stream, None
        if stream is not None:
            with self._convert_errors(), self._container:
                self._container.mux(stream.encode())

    def _open_stream(self, height: int, width: int) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        options = _MP4_OPTIONS if self.path.suffix.lower() in (".mp4", ".mov") else {}
        self._container = av.open(f"file:{self.path}", "w", container_options=dict(options))
        stream = self._container.add_stream(
            "libx264", self._rate, {"preset": "ultrafast"}, width=width, height=height
        )
        stream.codec_context.colorspace, stream.codec_context.color_range = _BT601_MATRIX, _LIMITED_RANGE
        self._stream = stream

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error
