"""Live sources: a local camera, and skipping to the newest frame."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

import cv2
import numpy as np

from tomatodet.utils.errors import TomatodetError

Frame = TypeVar("Frame")

MAX_CONSECUTIVE_READ_FAILURES = 5
# Long enough to release a camera, without hanging on one that is blocked.
_JOIN_TIMEOUT_SECONDS = 1


def read_camera_frames(index: int = 0) -> Iterator[np.ndarray]:
    """Yield BGR frames from a local camera, indefinitely. Closing the iterator releases the camera."""
    camera = cv2.VideoCapture(int(index))
    try:
        if not camera.isOpened():
            raise TomatodetError(f"cannot open camera {index}: check that it is plugged in and not in use")
        failure_count = 0
        while failure_count < MAX_CONSECUTIVE_READ_FAILURES:
            succeeded, frame = camera.read()
            failure_count = 0 if succeeded else failure_count + 1
            if succeeded:
                yield frame
        raise TomatodetError(f"camera {index} stopped delivering frames")
    finally:
        camera.release()


def latest(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Read `frames` in a thread and yield the newest each time, dropping those that arrived in between.

    No frame is yielded twice, and the last is never dropped. An error of the source is raised after it.
    """
    newest: deque[Frame] = deque(maxlen=1)
    condition, stop_event = threading.Condition(), threading.Event()
    errors: list[BaseException] = []

    def read_frames() -> None:
        try:
            for frame in frames:
                if stop_event.is_set():
                    break
                with condition:
                    newest.append(frame)
                    condition.notify()
        except BaseException as error:
            errors.append(error)
        with condition:
            stop_event.set()
            condition.notify()

    reader = threading.Thread(target=read_frames, name="tomatodet-frames", daemon=True)
    reader.start()
    try:
        while True:
            with condition:
                condition.wait_for(lambda: newest or stop_event.is_set())
                if not newest:
                    break
                frame = newest.pop()
            yield frame
    finally:
        stop_event.set()
        reader.join(_JOIN_TIMEOUT_SECONDS)
    if errors:
        raise errors[0]
