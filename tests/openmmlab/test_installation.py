"""What a wheel, an editable install and the light install contain and can do."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tomatodet import generate_dataset, generate_pan

MAX_LIGHT_INSTALL_BYTES = 600_000_000
STARTUP_SCRIPT = """
import sys
assert type(sys.meta_path[0]).__name__ == "OpenMMLabFinder"
assert not {"tomatodet", "numpy", "mmengine", "torch"} & set(sys.modules)
from mmengine import Config
cfg = Config.fromstring('_base_ = "tomatodet::_base_/stock_schedule.py"', ".py")
assert cfg.optim_wrapper.optimizer.type == "SGD"
from tomatodet.stack.configs import config_dir
print(config_dir())
"""
ROBOT_SCRIPT = """
import sys
import cv2
import tomatodet
from tomatodet import Detector, TomatodetError
from tomatodet.harvest import assess, pick_targets, read_intrinsics

for name in ("afbf-yolo-edge", "sn-yolo"):
    detections = Detector(name)(sys.argv[1])
    depth = cv2.imread(sys.argv[2], cv2.IMREAD_UNCHANGED)
    assessed = assess(detections, depth, read_intrinsics(sys.argv[3]))
    assert pick_targets(assessed, stage=None), name
for call in (lambda: tomatodet.train, lambda: Detector("afbf-yolo", backend="torch")):
    try:
        call()
    except TomatodetError as error:
        assert "training.txt" in str(error), error
    else:
        raise AssertionError(call)
"""


def list_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {path for path in paths if path.suffix != ".pyc" and not path.parts[0].endswith(".egg-info")}


def test_wheel_contains_every_file(wheel, source_copy):
    expected = list_files(source_copy / "projects") | {Path("tomatodet/.mim/model-index.yml")}
    for name in ("configs", "requirements", "tools", "zoo"):
        expected |= {Path("tomatodet/.mim", name, path) for path in list_files(source_copy / name)}
    with zipfile.ZipFile(next(wheel.python.parents[1].glob("*.whl"))) as archive:
        assert expected - set(map(Path, archive.namelist())) == set()
        metadata = archive.read(
            next(name for name in archive.namelist() if name.endswith("/METADATA"))
        ).decode()
    unconditional = [
        line for line in metadata.splitlines() if line.startswith("Requires-Dist") and ";" not in line
    ]
    for name in ("onnxruntime", "openvino", "torch", "mmyolo"):
        assert any(line.startswith(f"Requires-Dist: {name}") for line in unconditional)


@pytest.mark.parametrize("editable", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_import_hook_is_installed_at_startup(editable, wheel, install_tomatodet, tmp_path):
    installation = install_tomatodet(editable=True) if editable else wheel
    output = installation.run("-c", STARTUP_SCRIPT, cwd=tmp_path)
    assert Path(output.splitlines()[-1]).samefile(installation.resource_directory / "configs")


@pytest.mark.slow
def test_light_install(install_tomatodet, source_copy, tmp_path):
    """Downloads requirements/runtime.txt from the package index."""
    light = install_tomatodet(share_dependencies=False)
    requirements = source_copy / "requirements" / "runtime.txt"
    command = [sys.executable, "-m", "pip", "--python", light.python, "install", "-r", requirements]
    subprocess.run(command, env=light.env, check=True)
    paths = (path for path in light.python.parents[1].glob("lib/**/*") if path.is_file())
    assert sum(path.stat().st_size for path in paths) < MAX_LIGHT_INSTALL_BYTES
    assert "No module named 'torch'" in light.run("-c", "import torch", cwd=tmp_path, check=False)

    def run_command(*arguments, check=True):
        return light.run("-m", "tomatodet", *arguments, cwd=tmp_path, check=check)

    scenes = generate_dataset(tmp_path / "scenes", 2, depth=True)
    image, depth = next(scenes.glob("images/val/*")), next(scenes.glob("depth/val/*"))
    intrinsics = scenes / "intrinsics.json"
    run_command("--help")
    assert "afbf-yolo" in run_command("zoo")
    run_command("predict", image, "--depth", depth, "--intrinsics", intrinsics, "--out", "predict")
    result = json.loads((tmp_path / "predict" / "predictions.jsonl").read_text())
    assert any(detection.get("position") for detection in result["detections"])
    light.run("-c", ROBOT_SCRIPT, image, depth, intrinsics, cwd=tmp_path)

    generate_pan(tmp_path / "pan.mp4", frames=20, length=0.1)
    exported = next(light.resource_directory.glob("zoo/afbf-yolo-edge-*.onnx"))
    run_command("count", "pan.mp4", "--weights", exported, "--out", "count")
    assert len((tmp_path / "count" / "fruit.csv").read_text().splitlines()) > 1

    for arguments, expected in [
        (("train", "afbf-yolo", "--data", scenes), "training.txt"),
        (("export", "afbf-yolo", "--out", "model.onnx"), "training.txt"),
        (("explain", image), "training.txt"),
        (("test", "afbf-yolo", "--data", scenes), "optional.txt"),
        (("data", "check", scenes), "optional.txt"),
        (("predict", image, "--backend", "openvino"), "pip install openvino"),
    ]:
        output = run_command(*arguments, check=False)
        assert expected in output and "Traceback" not in output, output
