import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tomatodet import TomatodetError
from tomatodet.harvest import Intrinsics, read_intrinsics

PINHOLE = {"fx": 61.5, "fy": 61, "cx": 32, "cy": 24}
SIZE = {"width": 64, "height": 48}
MATRIX = np.array([[61.5, 0, 32], [0, 61, 24], [0, 0, 1]])
DISTORTION = (0.1, -0.2, 1e-05, 0, 0)
EXPECTED = Intrinsics(61.5, 61, 32, 24, 64, 48, DISTORTION)
ROS_CALIBRATION = """image_width: 64
image_height: 48
camera_name: 相机
camera_matrix:
  rows: 3
  cols: 3
  data: [61.5, 0, 32, 0, 61, 24, 0, 0, 1]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [0.1, -0.2, 1e-05, 0, 0]
projection_matrix:
  rows: 3
  cols: 4
  data: [54, 0, 33, 0, 0, 57, 23, 0, 0, 0, 1, 0]
"""
ROS_MESSAGE = """header: {frame_id: camera}
height: 48
width: 64
distortion_model: "plumb_bob"
D: [0.1, -0.2, 1e-05, 0.0, 0.0]
K: [61.5, 0.0, 32.0, 0.0, 61.0, 24.0, 0.0, 0.0, 1.0]
binning_x: 0
roi: {x_offset: 0, y_offset: 0, height: 0, width: 0, do_rectify: False}
---
"""
KALIBR = """cam0:
  camera_model: pinhole
  intrinsics: [61.5, 61, 32, 24]
  distortion_model: radtan
  distortion_coeffs: [0.1, -0.2, 1.0e-05, 0]
  resolution: [64, 48]
"""
ORB_SLAM = "# 相机\n%YAML:1.0\n" + "".join(
    f"Camera.{name}: {value}\n"
    for name, value in (PINHOLE | SIZE | {"k1": 0.1, "k2": -0.2, "p1": 1e-5}).items()
)


def read_json(directory, document, **options):
    (directory / "camera.json").write_text(json.dumps(document, default=np.ndarray.tolist))
    return read_intrinsics(directory / "camera.json", **options)


def assert_expected_camera(intrinsics):
    assert not any(intrinsics.distortion[5:])
    assert replace(intrinsics, distortion=(*intrinsics.distortion, 0)[:5]) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("text", [ROS_CALIBRATION, ROS_MESSAGE * 2, KALIBR, ORB_SLAM], ids=range(4))
def test_yaml_layouts(tmp_path, text, encoding):
    (tmp_path / "camera.yaml").write_text(text, encoding, newline="\r\n")
    assert_expected_camera(read_intrinsics(tmp_path / "camera.yaml"))


@pytest.mark.parametrize(
    "document",
    [
        {"fx": 61.5, "fy": 61, "ppx": 32, "ppy": 24, "model": "Brown Conrady", "coeffs": DISTORTION},
        PINHOLE | {"k1": 0.1, "k2": "-0.2", "p1": 1e-5},
        PINHOLE | {"distortion": {"k1": 0.1, "k2": -0.2, "p1": 1e-5, "p2": 0}, "working_distance": 0.5},
        {"camera_matrix": MATRIX, "dist_coeff": [DISTORTION]},
        {"cameraMatrix": MATRIX, "distCoeffs": [[value] for value in DISTORTION]},
        {"mtx": MATRIX, "lens_distortion": DISTORTION},
        {"intrinsic_matrix": MATRIX.T.ravel(), "D": DISTORTION},
        {"IntrinsicMatrix": MATRIX.T, "RadialDistortion": [0.1, -0.2], "TangentialDistortion": [1e-5, 0]},
        {"camera": {"intrinsics": PINHOLE}, "distortion": DISTORTION},
        {"depth": {"K": 2 * MATRIX, "D": [0.5] * 5}, "color": {"K": MATRIX, "D": DISTORTION}},
        {"depth_intrinsics": 2 * MATRIX, "rgb_intrinsics": MATRIX, "rgb_dist": DISTORTION},
    ],
)
def test_json_layouts(tmp_path, document):
    assert_expected_camera(read_json(tmp_path, document | SIZE))


@pytest.mark.parametrize("suffix", [".yml", ".xml", ".json"])
def test_opencv_file_storage(tmp_path, suffix):
    storage = cv2.FileStorage(str(path := tmp_path / f"camera{suffix}"), cv2.FILE_STORAGE_WRITE)
    values = {"image_width": 64, "image_height": 48, "fisheye_model": 0, "camera_matrix": MATRIX}
    for name, value in (values | {"distortion_coefficients": np.array([DISTORTION])}).items():
        storage.write(name, value)
    storage.release()
    assert_expected_camera(read_intrinsics(path))


def test_numpy_files(tmp_path):
    np.savez(tmp_path / "camera.npz", mtx=MATRIX, dist=[DISTORTION], image_shape=(48, 64))
    assert_expected_camera(read_intrinsics(tmp_path / "camera.npz"))
    np.savetxt(tmp_path / "K.txt", MATRIX)
    assert read_intrinsics(tmp_path / "K.txt") == Intrinsics(**PINHOLE)
    np.savez(tmp_path / "pickled.npz", mtx=np.array([{}]))
    with pytest.raises(TomatodetError, match="pickle"):
        read_intrinsics(tmp_path / "pickled.npz")


def test_binning_and_region_of_interest_keep_each_pixel_on_its_ray(tmp_path):
    sensor = {"K": [1230, 0, 643, 0, 1220, 476, 0, 0, 1], "width": 1280, "height": 960}
    roi = {"x_offset": 100, "y_offset": 60, "width": 800, "height": 600}
    binned = read_json(tmp_path, sensor | {"roi": roi, "binning_x": 2, "binning_y": 3})
    assert (binned.width, binned.height) == (400, 200)
    ray = binned.unproject_points(np.array([50.5, 70.5]))
    assert ray == pytest.approx([(100 + 2 * 50 - 643) / 1230, (60 + 3 * 70 - 476) / 1220, 1])


def test_rectified_uses_the_projection_matrix_without_distortion(tmp_path):
    (tmp_path / "camera.yaml").write_text(ROS_CALIBRATION, "utf-8")
    assert read_intrinsics(tmp_path / "camera.yaml", rectified=True) == Intrinsics(54, 57, 33, 23, 64, 48)
    assert read_json(tmp_path, {"K": MATRIX, "D": DISTORTION}, rectified=True) == Intrinsics(**PINHOLE)


def test_fisheye_coefficients_padded_to_five(tmp_path):
    intrinsics = read_json(tmp_path, PINHOLE | {"distortion_model": "equidistant", "D": DISTORTION})
    assert intrinsics.fisheye and intrinsics.distortion == DISTORTION[:4]


@pytest.mark.parametrize(
    "stored", [{"depth_scale": 0.0001}, {"depth_scale": 10000}, {"depth": {"depth_units": 1e-4}}]
)
def test_depth_scale_or_its_reciprocal(tmp_path, stored):
    assert read_json(tmp_path, PINHOLE | stored).depth_scale == pytest.approx(0.0001)


ALIAS_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{l: *a{n}, r: *a{n}}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{fx: 600, fy: 600, cx: 3}", "lacks 'cy'"),
        ("{fx: 3.6, fy: 3.6, cx: 32, cy: 24}", "in pixels"),
        ("{fx: NaN, fy: 600, cx: 32, cy: 24}", "finite"),
        (ROS_CALIBRATION.replace("plumb_bob", "ftheta"), "ftheta"),
        (ROS_CALIBRATION.replace("61.5", "61,5"), "10 numbers"),
        ("K: [61, 61, 32, 24, 0, 0, 0, 0, 1]", "or its transpose"),
        (ROS_CALIBRATION + "xi: 0.8", "xi may hold distortion"),
        (ROS_CALIBRATION + "radial_gain: 0.8", "radial_gain may hold distortion"),
        (ROS_CALIBRATION + "k1: 0.3", "differ"),
        (
            KALIBR + KALIBR.replace("cam0", "cam1").replace("61.5", "70"),
            "cam0.intrinsics and cam1.intrinsics",
        ),
        ("!!python/object/apply:os.getcwd []", "cannot read"),
        ("<opencv_storage>", "cannot read"),
        ("[" * 2000, "cannot read"),
        (ALIAS_BOMB, "too many"),
        ("#" * 200_000, "too many"),
    ],
    ids=range(15),
)
def test_invalid_file_gives_a_one_line_error(tmp_path, text, message):
    (tmp_path / "camera.yaml").write_text(text, "utf-8")
    with pytest.raises(TomatodetError, match=message) as error_info:
        read_intrinsics(tmp_path / "camera.yaml")
    assert "\n" not in str(error_info.value)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    key=st.sampled_from(
        [*PINHOLE, "K", "D", "k1", "width", "model", "binning_x", "resolution", "depth_scale"]
    ),
    value=st.recursive(st.none() | st.floats() | st.integers() | st.text(max_size=3), st.lists, max_leaves=9),
)
def test_any_value_is_read_or_refused(tmp_path_factory, key, value):
    try:
        assert read_json(tmp_path_factory.getbasetemp(), PINHOLE | {"height": 48, key: value}).fx >= 20
    except TomatodetError as error:
        assert "camera.json" in str(error)
