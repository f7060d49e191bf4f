import json
import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from PIL import Image
from tests.inference.fake_backends import RedBlobBackend, draw_red_discs

from tomatodet import TomatodetError, load_dataset, predict
from tomatodet.cli.main import main
from tomatodet.data.image_io import find_images, read_image, write_image
from tomatodet.data.video_writer import VideoWriter
from tomatodet.inference import detector
from tomatodet.inference.video import VideoReader
from tomatodet.utils.output_directory import lock_directory


@pytest.fixture(autouse=True)
def use_fake_backend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(detector, "open_backend", lambda *_: RedBlobBackend(imgsz=160))


@pytest.fixture
def images():
    for index, name in enumerate(["a/1.jpg", "b/1.jpg", "b/1.PNG"]):
        write_image(Path("in", name), draw_red_discs(index + 1))
    return Path("in")


def write_video(path, frame_count):
    with VideoWriter(path, 10) as writer:
        for index in range(frame_count):
            writer.write(draw_red_discs(index % 3 + 1, 160, 120, radius=10))
    return writer.path


def read_records(directory):
    return list(map(json.loads, Path(directory, "predictions.jsonl").read_text("utf-8").splitlines()))


def list_outputs(directory):
    paths = Path(directory).rglob("*")
    return sorted(path.relative_to(directory).as_posix() for path in paths if not path.name.startswith("."))


def test_images_of_one_name_keep_separate_results(images):
    summary = predict([images / "a/1.jpg", images / "b", images / "a"], out="out", save_labels="labelme")
    assert sorted(len(record["detections"]) for record in read_records("out")) == [1, 2, 3]
    assert {"a/1.jpg", "b/1.jpg", "b/1.PNG"} < set(list_outputs("out"))
    samples = load_dataset("out/labels").get_samples()
    assert len(samples) == 3 and sum(len(sample.labels) for sample in samples) == summary.detections == 6


def test_records_do_not_depend_on_pictures():
    write_image("large.jpg", draw_red_discs(3, 1500, 900, radius=130))
    assert predict("large.jpg", out="with").detections == 3
    predict("large.jpg", out="without", pictures=False)
    assert read_records("with") == read_records("without") and list_outputs("without") == [
        "predictions.jsonl"
    ]


def test_user_files_are_not_overwritten(images):
    expected = {path: path.read_bytes() for path in find_images(images)}
    for source, out in [(images, images), (images / "a", images / "b"), (images / "a/1.jpg", images / "a")]:
        with pytest.raises(TomatodetError, match="would overwrite"):
            predict(source, out=out)
    assert {path: path.read_bytes() for path in find_images(images)} == expected


def test_previous_outputs_are_replaced_and_never_read_as_input(images):
    assert [predict(images, out=images / "out", save_labels="yolo").images for _ in range(2)] == [3, 3]
    with pytest.raises(TomatodetError, match="would overwrite"):
        predict(images / "out", out=images / "out")


def test_rerun_removes_stale_images_and_keeps_corrected_labels(images):
    predict(images, out="out", save_labels="labelme")
    Path("out/labels/1.json").write_text("corrected")
    predict(images / "a", out="out", save_labels="labelme")
    outputs = [name for name in list_outputs("out") if not name.startswith("labels")]
    assert outputs == ["1.jpg", "predictions.jsonl"] and Path("out/labels/1.json").read_text() == "corrected"


def test_concurrent_run_is_refused(images):
    predict(images, out="out")
    with lock_directory(Path("out")), pytest.raises(TomatodetError, match="another run"):
        predict(images / "a", out="out")
    assert len(read_records("out")) == 3


def test_unreadable_and_skipped_files_are_named(images, capsys):
    (images / "a/bad.jpg").write_bytes((images / "a/1.jpg").read_bytes()[:300])
    for name in ["raw.cr2", *(f"{index}.txt" for index in range(9))]:
        (images / name).touch()
    with pytest.raises(SystemExit) as exit_info:
        main(["predict", "in", "--out", "out"])
    stderr = capsys.readouterr().err
    assert exit_info.value.code == 1 and len(read_records("out")) == 3
    assert "bad.jpg" in stderr and "raw.cr2" in stderr and "2.txt and 6 more" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("empty", "no images"),
        ("missing", "does not exist"),
        ("in --save-labels x", "--save-labels must be one of"),
        ("in --conf 7", "--conf must be"),
        ("in --class-role ripe", "--class-role expects NAME=ROLE"),
        ("bad.jpg", "^1$"),
    ],
)
def test_user_error_leaves_no_directory(images, arguments, message):
    Path("empty").mkdir()
    Path("bad.jpg").write_text("text")
    with pytest.raises(SystemExit, match=message):
        main(["predict", *arguments.split()])
    assert not Path("runs").exists()


@pytest.mark.parametrize("suffix", [".heic", ".avif"])
def test_heic_and_avif_are_read_and_visualized_as_jpeg(suffix):
    Path("in").mkdir()
    image = Image.fromarray(draw_red_discs()[..., ::-1])
    if suffix == ".heic":
        pytest.importorskip("pillow_heif").from_pillow(image).save("in/a.heic")
    else:
        image.save("in/a.avif")
    assert predict("in", out="out").detections == 3
    assert read_image(f"out/a{suffix}.jpg").shape == (240, 320, 3)


def test_video_gets_one_record_per_frame_and_truncation_is_reported():
    content = write_video("a.mkv", 12).read_bytes()
    Path("cut.mkv").write_bytes(content[: len(content) * 3 // 4])
    summary = predict(["cut.mkv", "a.mkv"], out="out")
    records = read_records("out")[-12:]
    assert [(record["frame"], len(record["detections"])) for record in records] == [
        (i, i % 3 + 1) for i in range(12)
    ]
    assert len(list(VideoReader("out/a.mkv.mp4"))) == 12 and summary.images > 12
    assert len(summary.failures) == 1 and "cut.mkv is cut short" in summary.failures[0]


def test_video_types_are_found_by_suffix_or_content(images):
    for name in ("a.3gp", "a.m2ts", "a.h264"):
        write_video(images / name, 2)
    write_video("b.mkv", 2).rename("capture.dat")
    summary = predict([images, "capture.dat"], out="out", video=False)
    assert (summary.images, summary.failures) == (3 + 4 * 2, [])
    assert not list(Path("out").rglob("*.mp4")) and Path("out/in/a/1.jpg").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_keeps_the_partial_video_and_records(signal_number, monkeypatch):
    write_video("a.mp4", 60)
    call_counter, detect = count(), RedBlobBackend.__call__

    def detect_and_signal(*arguments):
        if next(call_counter) == 30:
            os.kill(os.getpid(), signal_number)
        return detect(*arguments)

    monkeypatch.setattr(RedBlobBackend, "__call__", detect_and_signal)
    # A process that is started in the background inherits an ignored SIGINT.
    sigint_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(SystemExit) as exit_info:
            main(["predict", "a.mp4", "--out", "out"])
    finally:
        signal.signal(signal.SIGINT, sigint_handler)
    assert exit_info.value.code == 128 + signal_number and signal.getsignal(signal.SIGTERM) is sigterm_handler
    record_count, frame_count = len(read_records("out")), len(list(VideoReader("out/a.mp4")))
    assert 10 < record_count < 60 and abs(frame_count - record_count) <= 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
@pytest.mark.parametrize(("option", "max_bytes"), [("--video", 300_000), ("--no-video", 5000)])
def test_write_error_keeps_complete_records_and_a_playable_video(option, max_bytes):
    write_video("a.mp4", 120)
    script = (
        f"import resource, sys; sys.path.insert(0, {str(Path(__file__).parent)!r});"
        "from fake_backends import RedBlobBackend; from tomatodet.inference import detector;"
        "from tomatodet.cli.main import main; detector.open_backend = lambda *_: RedBlobBackend(imgsz=160);"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({max_bytes},) * 2); main()"
    )
    command = [sys.executable, "-B", "-c", script, "predict", "a.mp4", "--out", "out", option]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1 and "error: " in process.stderr and "Traceback" not in process.stderr
    assert 5 < len(read_records("out")) < 120
    if option == "--video":
        assert len(list(VideoReader("out/a.mp4"))) >= len(read_records("out")) - 25 > 0


def test_predict_imports_no_training_or_plotting_library(images):
    script = (
        "import sys; from tomatodet import predict;"
        "assert predict('in', 'afbf-yolo-edge', imgsz=128).images == 3;"
        "heavy = {'torch', 'mmengine', 'matplotlib', 'scipy', 'av', 'openvino_telemetry'};"
        "assert not heavy & set(sys.modules), heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
