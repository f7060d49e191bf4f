import threading
from itertools import count

import cv2
import pytest

from tomatodet.inference.live import latest, read_camera_frames
from tomatodet.utils.errors import TomatodetError


def test_frames_that_arrive_during_processing_are_dropped():
    working, delivered = threading.Event(), threading.Event()

    def generate_frames():
        yield 0
        working.wait(10)
        yield from range(1, 10)
        delivered.set()

    frames = latest(generate_frames())
    assert next(frames) == 0
    working.set()
    delivered.wait(10)
    assert list(frames) == [9]


def test_fast_consumer_gets_each_frame_once():
    consumed = threading.Semaphore(0)

    def generate_frames():
        for frame in range(20):
            yield frame
            consumed.acquire(timeout=10)

    received = []
    for frame in latest(generate_frames()):
        received.append(frame)
        consumed.release()
    assert received == list(range(20))


def test_source_error_is_raised_after_the_last_frame():
    def generate_frames():
        yield "last"
        raise OSError("unplugged")

    frames = latest(generate_frames())
    assert next(frames) == "last"
    with pytest.raises(OSError, match="unplugged"):
        next(frames)


class FakeCamera:
    def __init__(self, frames):
        self.frames, self.released = frames, threading.Event()

    def isOpened(self):
        return self.frames is not None

    def read(self):
        frame = next(self.frames, None)
        return frame is not None, frame

    def release(self):
        self.released.set()


def test_failed_camera_read_is_skipped(monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", lambda index: FakeCamera(iter([1, None, 2])))
    frames = read_camera_frames(0)
    assert [next(frames), next(frames)] == [1, 2]


def test_leaving_the_loop_releases_the_camera(monkeypatch):
    camera = FakeCamera(count())
    monkeypatch.setattr(cv2, "VideoCapture", lambda index: camera)
    for _ in latest(read_camera_frames(0)):
        break
    assert camera.released.wait(10)


@pytest.mark.parametrize(("frames", "message"), [(None, "cannot open camera 3"), (iter([1]), "stopped")])
def test_missing_or_disconnected_camera_is_named(monkeypatch, frames, message):
    monkeypatch.setattr(cv2, "VideoCapture", lambda index: FakeCamera(frames))
    with pytest.raises(TomatodetError, match=message):
        list(read_camera_frames(3))
