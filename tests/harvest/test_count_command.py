import csv
import errno
import json
import os
import signal

import av
import cv2
import numpy as np
import pytest

from tomatodet import Detector, TomatodetError, count
from tomatodet.cli.main import main
from tomatodet.data.video_writer import VideoWriter
from tomatodet.inference.video import VideoReader
from tomatodet.utils.output_directory import lock_directory

pytestmark = pytest.mark.usefixtures("red_blob_weights")


def write_video(path, frames, rotation=0):
    with av.open(path, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", 30, {"preset": "ultrafast"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "bgr24")))
        container.mux(stream.encode())
    return path


def run_count(video, out, *options):
    with pytest.raises(SystemExit) as exit_info:
        main(["count", str(video), "--out", str(out), *options])
    return exit_info.value.code


def read_counts(directory):
    return json.loads((directory / "counts.json").read_text())


@pytest.fixture
def frames(wall):
    return [wall[0][:, offset : offset + 320] for offset in range(0, 352, 16)]


@pytest.fixture
def video(tmp_path, frames):
    return write_video(tmp_path / "row.mp4", frames)


def test_rotated_video_gives_counts_a_table_and_an_annotated_video(tmp_path, frames, capsys):
    video = write_video(tmp_path / "row.mp4", [np.rot90(frame) for frame in frames], rotation=-90)
    assert run_count(video, tmp_path) == 0
    assert read_counts(tmp_path) == {
        "fruit": 9,
        "stages": {"green": 0, "ripe": 9},
        "trusses": 0,
        "position_lost": [],
        "frames": 22,
        "truncated": False,
    }
    table = csv.DictReader((tmp_path / "fruit.csv").read_text().splitlines())
    assert [(row["id"], row["stage"], row["truss"]) for row in table] == [
        (str(fruit_id), "ripe", "") for fruit_id in range(1, 10)
    ]
    annotated = list(VideoReader(tmp_path / "counted.mp4"))
    assert len(annotated) == 22 and np.median(cv2.absdiff(annotated[10], frames[10])) < 8
    assert capsys.readouterr().out == "9 fruit (0 green, 9 ripe) and 0 trusses\n"


def test_lost_position_is_in_the_counts_and_the_summary(tmp_path, wall, frames, capsys):
    video = write_video(tmp_path / "row.mp4", frames[:6] + [frames[0] * 0] * 8 + [wall[0][:, -500:-180]] * 4)
    assert run_count(video, tmp_path, "--no-video") == 0
    assert read_counts(tmp_path)["position_lost"] == [
        {"first_frame": 6, "last_frame": 14, "start_seconds": 0.2, "end_seconds": 0.5}
    ]
    assert "position was lost at 0.2 s (frames 6 to 14)" in capsys.readouterr().out
    assert not (tmp_path / "counted.mp4").exists()


def test_class_role_decides_what_is_counted(tmp_path, video):
    assert run_count(video, tmp_path, "--no-video", "--class-role", "ripe=other") == 0
    assert read_counts(tmp_path)["stages"] == {"green": 0} and read_counts(tmp_path)["fruit"] == 0
    assert "--class-role" in run_count(video, tmp_path, "--class-role=ripe=other", "--class-role=green=other")


def test_rgb_detector_counts_the_same(tmp_path, video):
    assert count(video, Detector(channel_order="rgb"), tmp_path, save_video=False)["fruit"] == 9


def test_truncated_video_gives_the_counts_so_far(tmp_path, video, capsys):
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 3 // 4])
    assert run_count(video, tmp_path) == 0
    counts = read_counts(tmp_path)
    assert counts["truncated"] and 0 < counts["frames"] < 22 and 4 <= counts["fruit"] < 9
    assert "damaged" in capsys.readouterr().err


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_keeps_the_counts_and_the_partial_video(tmp_path, video, monkeypatch, signal_number):
    def interrupt_after_ten(items, *_):
        yield from (next(items) for _ in range(10))
        if signal_number == signal.SIGINT:
            raise KeyboardInterrupt  # a background process ignores SIGINT
        signal.raise_signal(signal_number)

    monkeypatch.setattr("tomatodet.apis.count.track_progress", interrupt_after_ten)
    assert run_count(video, tmp_path) == 128 + signal_number
    assert read_counts(tmp_path)["frames"] == 10 and read_counts(tmp_path)["truncated"]
    assert len(list(VideoReader(tmp_path / "counted.mp4"))) == 10


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_video_that_fills_the_disk_leaves_complete_counts(tmp_path, video, monkeypatch):
    writes = iter([VideoWriter.write] * 5 + [raise_disk_full])
    monkeypatch.setattr(VideoWriter, "write", lambda *args: next(writes)(*args))
    assert "disk is full while writing" in run_count(video, tmp_path)
    assert read_counts(tmp_path)["fruit"] == 9 and not read_counts(tmp_path)["truncated"]
    assert len(list(VideoReader(tmp_path / "counted.mp4"))) == 5


def test_unwritable_counts_are_logged_and_leave_no_directory(tmp_path, video, monkeypatch, capsys):
    monkeypatch.setattr("tomatodet.apis.count.atomic_path", raise_disk_full)
    assert "disk is full" in run_count(video, tmp_path / "out", "--no-video")
    assert "9 fruit" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_user_files_and_the_input_are_not_overwritten(tmp_path, video):
    (tmp_path / "fruit.csv").write_text("mine")
    assert "would overwrite" in run_count(video, tmp_path)
    assert (tmp_path / "fruit.csv").read_text() == "mine"
    assert run_count(video, tmp_path / "out") == 0
    assert "would overwrite" in run_count(tmp_path / "out" / "counted.mp4", tmp_path / "out")
    with lock_directory(tmp_path / "out"):
        assert "another run" in run_count(video, tmp_path / "out")
    assert run_count(video, tmp_path / "out", "--no-video") == 0
    assert not (tmp_path / "out" / "counted.mp4").exists()


def test_input_that_is_not_a_video_is_refused(tmp_path):
    cv2.imwrite(str(tmp_path / "row.jpg"), np.zeros((64, 64, 3), np.uint8))
    (tmp_path / "notes.mp4").write_text("not a video")
    for name, cause in (
        ("row.jpg", "is an image"),
        ("", "is a directory"),
        ("notes.mp4", "not a readable video"),
    ):
        with pytest.raises(TomatodetError, match=cause):
            count(tmp_path / name, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
