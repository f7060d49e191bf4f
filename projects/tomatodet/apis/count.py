"""`tomatodet count`: from a video file to counts, a table of fruit and an annotated video."""

import json
import os
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

import numpy as np

from tomatodet.checkpoint.zoo import DEFAULT_MODEL
from tomatodet.data.image_io import IMAGE_SUFFIXES
from tomatodet.data.video_writer import VideoWriter
from tomatodet.harvest.counter import CountedFruit, FruitCounter
from tomatodet.harvest.drawing import draw_counted_fruit
from tomatodet.inference.detector import Detector
from tomatodet.inference.video import VideoReader
from tomatodet.structures.class_names import FRUIT
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.fileio import atomic_path
from tomatodet.utils.logging import logger
from tomatodet.utils.output_directory import open_output_directory
from tomatodet.utils.progress import track_progress
from tomatodet.utils.tables import write_csv

COUNTS_NAME, TABLE_NAME, VIDEO_NAME = "counts.json", "fruit.csv", "counted.mp4"
RESERVED_BYTES = 2_000_000  # room for the counts and a table of 40,000 fruit
_MAX_LOGGED_RANGES = 5


def count(
    video: Path | str,
    weights: Path | str | Detector = DEFAULT_MODEL,
    out: Path | str | None = None,
    *,
    save_video: bool = True,
) -> dict[str, Any]:
    """Count each fruit and truss of a video once, and write counts.json, fruit.csv and counted.mp4.

    A damaged video or an interrupt gives the counts so far, with `truncated` true. If the annotated video
    fills the disk, counting continues without it. The counts are written before an error is raised.

    Args:
        video: A video taken while moving along a row.
        weights: A zoo name, a weights file, or a `Detector`, which carries options such as `class_roles`.
        out: The output directory; by default a new one in runs/.
        save_video: Whether to write the annotated video.

    Returns:
        The content of counts.json.
    """
    if Path(video).suffix.lower() in IMAGE_SUFFIXES:
        raise TomatodetError(f"{video} is an image, and count takes a video: use predict")
    reader = VideoReader(video)
    detector = weights if isinstance(weights, Detector) else Detector(weights)
    if detector.all_classes:
        raise TomatodetError("count needs one detection per fruit: create the Detector without `all_classes`")
    if FRUIT not in detector.roles:
        raise TomatodetError(
            f"none of the classes {', '.join(detector.card.classes)} is a fruit: "
            "give those to count the role fruit with `class_roles`"
        )
    output_names = [COUNTS_NAME, TABLE_NAME, VIDEO_NAME] if save_video else [COUNTS_NAME, TABLE_NAME]
    counter, is_finished = FruitCounter(detector.card.classes), False
    with (
        open_output_directory(out, "count", output_names, inputs=[video]) as directory,
        _SpaceReservingVideoWriter(directory / VIDEO_NAME, reader.fps) as writer,
    ):
        results = detector.map_images(reader, lambda _source, frame, detections: (frame, detections))
        try:
            for result in track_progress(results, "Counting", reader.frame_count):
                if isinstance(result, TomatodetError):
                    raise TomatodetError(f"{video}, frame {counter.frames}: {result}")
                frame, detections = result
                tracks = counter.update(frame, detections)
                if save_video and writer.error is None:
                    writer.write(draw_counted_fruit(frame, detections, tracks, counter.total))
            is_finished = True
        finally:
            writer.release_reserved_space()
            if counter.frames:
                counts = _write_counts(counter, reader, is_finished, directory)
    return counts


def format_counts(counts: dict[str, Any]) -> str:
    """Return a one-line summary of `count`'s result."""
    stages = ", ".join(f"{fruit_count} {stage}" for stage, fruit_count in counts["stages"].items())
    summary = f"{counts['fruit']} fruit ({stages})"
    if counts["trusses"] is not None:
        summary += f" and {counts['trusses']} trusses"
    if lost_ranges := counts["position_lost"]:
        locations = [
            "{start_seconds:.1f} s (frames {first_frame} to {last_frame})".format(**lost_range)
            for lost_range in lost_ranges[:_MAX_LOGGED_RANGES]
        ]
        if len(lost_ranges) > _MAX_LOGGED_RANGES:
            locations.append(f"{len(lost_ranges) - _MAX_LOGGED_RANGES} more")
        summary += (
            f"; the camera's position was lost at {', '.join(locations)}, so fruit may be miscounted there"
        )
    return summary


def _write_counts(
    counter: FruitCounter, reader: VideoReader, is_finished: bool, directory: Path
) -> dict[str, Any]:
    counts = counter.counts()
    counts.update(frames=counter.frames, truncated=reader.truncated or not is_finished)
    for lost_range in counts["position_lost"]:
        lost_range["start_seconds"] = round(lost_range["first_frame"] / reader.fps, 2)
        lost_range["end_seconds"] = round((lost_range["last_frame"] + 1) / reader.fps, 2)
    try:
        with atomic_path(directory / COUNTS_NAME) as temporary_path:
            temporary_path.write_text(json.dumps(counts, indent=2) + "\n")
        header = [column.name for column in fields(CountedFruit)]
        write_csv(directory / TABLE_NAME, header, map(astuple, counter.list_fruit()))
    except OSError:
        logger.error(
            f"The results could not be written. Counted in {counter.frames} frames: {format_counts(counts)}"
        )
        raise
    if not is_finished:
        logger.warning(f"Stopped after {counter.frames} frames, with {format_counts(counts)}")
    elif reader.truncated:
        logger.warning(reader.describe_damage())
    logger.info(f"Wrote {COUNTS_NAME} and {TABLE_NAME} to {directory}")
    return counts


class _SpaceReservingVideoWriter(VideoWriter):
    """Keeps `RESERVED_BYTES` free for the counts, and defers a write error until it is closed."""

    def __init__(self, path: Path, fps: float) -> None:
        super().__init__(path, fps)
        self.error: OSError | None = None
        self._reservation: ExitStack | None = None

    def write(self, image: np.ndarray) -> None:
        try:
            if self._reservation is None:
                self._reservation = ExitStack()
                file = self._reservation.enter_context(tempfile.TemporaryFile(dir=self.path.parent))  # noqa: SIM115
                file.write(os.urandom(RESERVED_BYTES))  # zeros take no space on a compressing file system
                file.flush()
            super().write(image)
        except OSError as error:
            self.error = OSError(error.errno, error.strerror, str(self.path))
            logger.warning(f"Cannot write {self.path}: {error.strerror}. Counting continues without it.")

    def release_reserved_space(self) -> None:
        if self._reservation is not None:
            with suppress(OSError):  # closing retries a failed flush
                self._reservation.close()

    def close(self) -> None:
        super().close()
        if self.error is not None:
            raise self.error
