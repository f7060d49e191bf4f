import pickle

import cv2
import numpy as np
import pytest
from PIL import Image
from tests.inference.fake_backends import FixedBackend, RedBlobBackend, draw_red_discs

from tomatodet import Detector, TomatodetError
from tomatodet.data.image_io import read_image
from tomatodet.data.video_writer import VideoWriter
from tomatodet.inference import detector as detector_module
from tomatodet.inference import image_source
from tomatodet.inference.video import VideoReader
from tomatodet.structures.nms import nms
from tomatodet.utils import parallel

BLANK = np.zeros((640, 640, 3), np.uint8)


@pytest.fixture(autouse=True)
def use_two_workers(monkeypatch):
    monkeypatch.setattr(parallel, "get_core_count", lambda: 2)


def test_path_array_and_pil_image_give_equal_detections(tmp_path):
    image, exif = draw_red_discs(), Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(image[..., ::-1])).save(path := tmp_path / "照片.png", exif=exif)
    detector = Detector(RedBlobBackend())
    expected = detector(image).to_json()
    assert len(expected["detections"]) == 3
    for source in (path, str(path), Image.open(path), cv2.cvtColor(image, cv2.COLOR_BGR2BGRA)):
        assert detector(source).to_json() == expected


def test_large_jpeg_gives_the_detections_of_its_array(tmp_path):
    cv2.imwrite(path := str(tmp_path / "a.jpg"), draw_red_discs(3, 1601, 999, radius=120))
    detector = Detector(RedBlobBackend(imgsz=160))
    assert len(detector(path)) == 3
    assert detector(path).to_json() == detector(read_image(path)).to_json()


def test_channel_order_applies_to_arrays_only(tmp_path):
    image = draw_red_discs()
    cv2.imwrite(path := str(tmp_path / "a.png"), image)
    with VideoWriter(tmp_path / "a.mp4", 10) as writer:
        writer.write(image)
    bgr_detector, rgb_detector = Detector(RedBlobBackend()), Detector(RedBlobBackend(), channel_order="RGB")
    for source in (image[..., ::-1], cv2.cvtColor(image, cv2.COLOR_BGR2RGBA), path, Image.open(path)):
        assert rgb_detector(source).to_json() == bgr_detector(image).to_json()
    assert len(bgr_detector(image[..., ::-1])) == 0
    assert len(next(rgb_detector.stream([image[..., ::-1]]))) == 3
    assert len(next(rgb_detector.stream(VideoReader(writer.path)))) == 3


@pytest.mark.parametrize(
    "source",
    [None, np.zeros((9, 9, 3)), np.zeros((3, 9, 9), "u1"), np.zeros((0, 9, 3), "u1"), "no.jpg", [None]],
)
def test_invalid_image_is_refused(source):
    with pytest.raises(TomatodetError):
        Detector(RedBlobBackend())(source)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("conf", 25),
        ("conf", np.nan),
        ("imgsz", 0),
        ("imgsz", 10**6),
        ("tile", -1),
        ("tile", 4),
        ("backend", "tpu"),
        ("config", "a.py"),
        ("channel_order", "yuv"),
        ("class_roles", {"leaf": "other"}),
    ],
)
def test_invalid_option_is_named(name, value):
    with pytest.raises(TomatodetError, match=f"`{name}`"):
        Detector(RedBlobBackend(), **{name: value})


@pytest.mark.parametrize(("batch_size", "expected_batches"), [(1, []), (4, [4, 4, 2])])
def test_list_runs_in_batches_and_equals_single_calls(batch_size, expected_batches):
    images = [draw_red_discs(index % 5, 320 + 10 * index) for index in range(10)]
    detector = Detector(RedBlobBackend(batch_size=batch_size))
    assert [result.to_json() for result in detector(images)] == [
        detector(image).to_json() for image in images
    ]
    assert detector.backend.batch_lengths == expected_batches
    assert detector([]) == []


def test_tiles_run_in_batches_with_the_backend_nms():
    backend, nms_calls = RedBlobBackend(imgsz=160, batch_size=4), []
    backend.nms = lambda *arguments: nms_calls.append(1) or nms(*arguments)
    assert len(Detector(backend, tile=160)(draw_red_discs(3, 400, 280, radius=8))) == 3
    assert sorted(backend.batch_lengths) == [2, 4] and len(nms_calls) == 7


def test_huge_file_is_left_out_of_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(image_source, "HUGE_PIXEL_COUNT", 1000)
    cv2.imwrite(path := str(tmp_path / "a.png"), draw_red_discs(2))
    detector = Detector(RedBlobBackend(batch_size=4))
    assert list(map(len, detector([draw_red_discs(1), path, draw_red_discs(3)]))) == [1, 2, 3]
    assert detector.backend.batch_lengths == [2]


def test_pickled_detector_gives_equal_detections(scene):
    detector = Detector("afbf-yolo-edge", conf=0.01, imgsz=192, backend="onnxruntime", channel_order="rgb")
    expected = detector(scene[..., ::-1]).to_json()
    assert expected["detections"]
    assert pickle.loads(pickle.dumps(detector))(scene[..., ::-1]).to_json() == expected


def test_stream_keeps_order_when_the_source_reuses_its_buffer():
    buffer = draw_red_discs()
    frames = (np.copyto(buffer, draw_red_discs(index % 5)) or buffer for index in range(12))
    assert list(map(len, Detector(RedBlobBackend()).stream(frames))) == [index % 5 for index in range(12)]


@pytest.mark.parametrize("batch_size", [1, 4])
def test_stream_continues_after_unreadable_frames(batch_size, capsys):
    detector = Detector(RedBlobBackend(batch_size=batch_size))
    frames = [draw_red_discs(1), None, "missing.jpg", draw_red_discs(2)]
    results = list(detector.stream(frames))
    assert [(len(result), bool(result.error)) for result in results] == [(1, 0), (0, 1), (0, 1), (2, 0)]
    assert "missing.jpg" in results[2].to_json()["error"] and "Frame 2" in capsys.readouterr().err
    with pytest.raises(TomatodetError, match="NoneType"):
        list(detector.stream(frames, strict=True))
    with pytest.raises(TomatodetError, match="NoneType"):
        list(detector.stream([None] * detector_module.MAX_CONSECUTIVE_ERRORS))


def test_fruit_between_two_stages_passes_by_its_total():
    backend = FixedBackend(
        [[10, 10, 60, 60], [90, 10, 140, 60]], [[0.3, 0, 0.3, 0.2, 0], [0.3, 0.3, 0, 0, 0]]
    )
    (entry,) = Detector(backend, conf=0.4)(BLANK).to_json()["detections"]
    assert (entry["label"], entry["score"]) == ("turning", 0.5)
    assert entry["class_probs"] == {"turning": 0.6, "ripe": 0.4}


def test_fruit_gets_one_stage_and_keeps_its_cluster():
    backend = FixedBackend([[10, 10, 60, 60]], [[0.9, 0, 0.7, 0.8, 0]])
    detections = Detector(backend)(BLANK)
    assert detections.names == ["ripe", "cluster"] and detections.scores.tolist() == pytest.approx([1, 0.9])
    assert Detector(backend, all_classes=True)(BLANK).names == ["cluster", "ripe", "turning"]


def test_other_classes_suppress_only_themselves_unless_given_a_role():
    classes = ("red", "bunch", "leaf", "rotten")
    backend = FixedBackend([[10, 10, 60, 60], [11, 10, 61, 60]], [[0.6, 0.5, 0.4, 0.3]] * 2, classes)
    assert Detector(backend)(BLANK).names == list(classes)
    detections = Detector(backend, class_roles={"Rotten": "fruit"})(BLANK)
    assert detections.names == ["red", "bunch", "leaf"] and detections.roles[3] == "fruit"


@pytest.mark.parametrize("oriented", [False, True])
def test_all_of_400_fruit_are_returned(oriented):
    corners = np.indices((20, 20)).reshape(2, -1).T.repeat(10, 0) * 30 + np.arange(4000)[:, None] % 10 / 10
    columns = [corners + 12, np.full((4000, 3), [24, 20, 0.2])] if oriented else [corners, corners + 24]
    assert len(Detector(FixedBackend(np.hstack(columns), np.full((4000, 1), 0.9), ["tomato"]))(BLANK)) == 400


def test_round_fruit_at_two_angles_is_one_detection():
    backend = FixedBackend([[99, 99, 40, 40, 0], [99, 99, 40, 42, np.pi / 4]], [[0.8], [0.9]], ["tomato"])
    detections = Detector(backend)(np.zeros((1280, 1280, 3), np.uint8))
    np.testing.assert_allclose(detections.rboxes, [[198, 198, 84, 80, -np.pi / 4]], rtol=1e-5)
    assert detections.angle_reliable.tolist() == [False]


@pytest.mark.parametrize("options", [{"conf": 0.001, "all_classes": True}, {"conf": 0.99}])
def test_automatic_tiling_does_not_depend_on_conf(options):
    detector = Detector(RedBlobBackend(imgsz=320), **options)
    detector(draw_red_discs(2, 1300, 700, radius=150))
    assert detector.backend.batch_lengths == []
