import json

import cv2
import numpy as np
import pytest

from tomatodet import Detections, TomatodetError
from tomatodet.harvest.image_assessor import ImageAssessor

PINHOLE = {"fx": 61.5, "fy": 61, "cx": 32, "cy": 24}
DETECTIONS = Detections(("ripe",), 64, 48, [0], [0.9], [[28, 20, 36, 28]])
MILLIMETERS = np.full((48, 64), 500, np.uint16)
EXPECTED_Z = pytest.approx(0.5 / (1 - 4 / 61.4), abs=0.0005)


def write_array(path, depth):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, depth) if path.suffix == ".npy" else path.write_bytes(cv2.imencode(path.suffix, depth)[1])
    return path


def compute_fruit_z(directory, depth, image_path="a.jpg", camera=PINHOLE, **options):
    (directory / "camera.json").write_text(json.dumps(camera))
    if not (image_path := directory / image_path).exists():
        write_array(image_path, np.zeros((48, 64, 3), np.uint8))
    return ImageAssessor([image_path], depth, directory / "camera.json", **options)(
        DETECTIONS, image_path
    ).positions[0, 2]


@pytest.mark.parametrize(
    ("name", "depth", "scale"),
    [
        ("深度.png", MILLIMETERS, None),
        ("a.png", MILLIMETERS * 4, 0.00025),
        ("a.tiff", MILLIMETERS, None),
        ("a.tif", np.float32(MILLIMETERS / 1000), None),
        ("a.npy", MILLIMETERS / 1000, None),
        ("a.npy", np.float16(MILLIMETERS / 1000)[..., None], None),
        ("a.npy", np.asfortranarray(MILLIMETERS.astype(">i4")), None),
        ("a.npy", np.float32(MILLIMETERS), 0.001),
    ],
)
def test_each_kind_of_depth_file_gives_the_same_position(tmp_path, name, depth, scale):
    z = compute_fruit_z(tmp_path, write_array(tmp_path / name, depth), depth_scale=scale)
    assert z == EXPECTED_Z


@pytest.mark.parametrize(
    ("name", "depth", "message"),
    [
        ("a.png", np.zeros((48, 64, 3), np.uint8), "colorized"),
        ("a.png", np.zeros((48, 64), np.uint8), "8-bit"),
        ("a.png", MILLIMETERS[:24, :32], "32x24 but the image is 64x48"),
        ("a.npy", np.float32(MILLIMETERS), "`depth_scale`"),
        ("a.npy", np.array([{}]), "no array of numbers"),
        ("b.jpg", np.zeros((48, 64), np.uint8), "not a depth map"),
    ],
)
def test_invalid_depth_file_error_names_the_cause(tmp_path, name, depth, message):
    with pytest.raises(TomatodetError, match=f"{name}.*{message}"):
        compute_fruit_z(tmp_path, write_array(tmp_path / name, depth))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.npy"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_depth_file_is_refused(tmp_path, name, kept_fraction):
    path = write_array(tmp_path / name, MILLIMETERS)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(TomatodetError, match="damaged"):
        compute_fruit_z(tmp_path, path)


@pytest.mark.parametrize("camera", [PINHOLE | {"width": 128, "height": 72}, PINHOLE | {"cx": 64, "cy": 36}])
def test_intrinsics_of_another_size_are_refused(tmp_path, camera):
    with pytest.raises(TomatodetError, match=r"intrinsics .*64x48"):
        compute_fruit_z(tmp_path, write_array(tmp_path / "a.png", MILLIMETERS), camera=camera)


@pytest.mark.parametrize(
    ("image_path", "matching", "other"),
    [
        ("rgb/1.jpg", "depth/1.npy", "depth/11.npy"),
        ("row_Color.png", "row_Depth.png", "row2_Depth.png"),
        ("rgb_01.jpg", "depth/depth_01.png", "depth/depth_02.png"),
        ("rgb/east/1.jpg", "depth/east/1.png", "depth/west/1.png"),
    ],
)
def test_depth_directory_is_paired_by_name(tmp_path, image_path, matching, other):
    write_array(tmp_path / matching, MILLIMETERS), write_array(tmp_path / other, MILLIMETERS * 2)
    assert compute_fruit_z(tmp_path, tmp_path, image_path) < 0.6


def test_missing_or_ambiguous_depth_map_is_an_error(tmp_path):
    with pytest.raises(TomatodetError, match=r"has no .* named as .*a\.jpg"):
        compute_fruit_z(tmp_path, tmp_path)
    write_array(tmp_path / "a.png", MILLIMETERS), write_array(tmp_path / "a.npy", MILLIMETERS)
    with pytest.raises(TomatodetError, match="both"):
        compute_fruit_z(tmp_path, tmp_path)
    with pytest.raises(TomatodetError, match="one map for one image"):
        ImageAssessor([tmp_path / "a.jpg", tmp_path / "b.jpg"], tmp_path / "a.png", tmp_path / "camera.json")


@pytest.mark.parametrize(
    ("depth", "depth_scale"),
    [(MILLIMETERS * 10, None), (MILLIMETERS * 10.0, None), (MILLIMETERS / 1000, None), (MILLIMETERS, 0.001)],
)
def test_depth_scale_of_the_camera_applies_to_raw_depth_unless_overridden(tmp_path, depth, depth_scale):
    path, camera = write_array(tmp_path / "a.npy", depth), PINHOLE | {"depth_scale": 0.0001}
    assert compute_fruit_z(tmp_path, path, camera=camera, depth_scale=depth_scale) == EXPECTED_Z


def test_rectified_and_diameter_range_take_effect(tmp_path):
    path = write_array(tmp_path / "a.png", MILLIMETERS)
    camera = PINHOLE | {"fx": 40, "fy": 40, "P": [61.5, 0, 32, 0, 0, 61, 24, 0, 0, 0, 1, 0]}
    assert compute_fruit_z(tmp_path, path, camera=camera, rectified=True) == EXPECTED_Z
    with pytest.raises(TomatodetError, match="`diameter_range`"):
        compute_fruit_z(tmp_path, path, diameter_range=(0.005, 0.01))


@pytest.mark.parametrize("option", [{"rectified": True}, {"depth_scale": 1}, {"diameter_range": (0.01, 0.1)}])
def test_depth_option_without_depth_is_refused(option):
    with pytest.raises(TomatodetError, match=f"`{next(iter(option))}` needs"):
        ImageAssessor([], **option)
