"""Importing and using tomatodet must not change the global state of the program that hosts it."""

import subprocess
import sys

import pytest

SCRIPT = """
import logging, os, random, signal, sys, warnings
import cv2, matplotlib, numpy as np, PIL.Image, PIL.ImageFile
{host_imports}

def get_state():
    state = dict(
        environment=dict(os.environ),
        working_directory=os.getcwd(),
        sys_path=list(sys.path),
        signal_handlers=[signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        warning_filters=list(warnings.filters),
        root_logger=(logging.root.level, list(logging.root.handlers)),
        pillow=(PIL.Image.MAX_IMAGE_PIXELS, PIL.ImageFile.LOAD_TRUNCATED_IMAGES),
        opencv_threads=cv2.getNumThreads(),
        numpy_errors=np.geterr(),
        random_state=(random.getstate(), np.random.get_state()[1].tolist()),
        matplotlib={{key: value for key, value in dict.items(matplotlib.rcParams) if key != "backend"}},
    )
    if {has_torch}:
        state["torch"] = (
            torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype(),
            torch.backends.cudnn.benchmark, torch.random.get_rng_state().tolist(), mmcv.__version__,
        )
    return state

expected = get_state()
import tomatodet
{usage}
actual = get_state()
changed = {{key: (expected[key], actual[key]) for key in expected if actual[key] != expected[key]}}
for key, (before, after) in changed.items():
    if isinstance(before, dict):
        before, after = before.items(), after.items()
    added = [item for item in after if item not in before] if not isinstance(after, int | str) else after
    print("changed:", key, str(added)[:500])
assert not changed
"""
RUNTIME_USAGE = """
data = tomatodet.generate_dataset("scenes", 2, 0, 320, 256)
for backend in ("onnxruntime", "openvino"):
    tomatodet.Detector("afbf-yolo-edge", backend=backend)(next(data.glob("images/val/*")))
tomatodet.predict([data / "images" / "val"], "afbf-yolo-edge")
tomatodet.evaluate("afbf-yolo-edge", data)
"""
TORCH_USAGE = """
tomatodet.Detector("afbf-yolo-edge", backend="torch")(np.zeros((64, 64, 3), np.uint8))
"""


def run_host(directory, host_imports, usage):
    code = SCRIPT.format(host_imports=host_imports, usage=usage, has_torch="torch" in host_imports)
    result = subprocess.run([sys.executable, "-c", code], cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]


# The host imports the dependencies itself, because their own imports add warning filters and variables.
def test_inference_and_evaluation_leave_the_host_unchanged(tmp_path):
    run_host(tmp_path, "import scipy.sparse.csgraph, scipy.special, scipy.stats", RUNTIME_USAGE)


@pytest.mark.slow
def test_torch_backend_leaves_the_host_unchanged(tmp_path):
    host_imports = "import torch, numba, mmcv.ops, mmdet.models, mmrotate.models, mmyolo.models"
    run_host(tmp_path, host_imports, TORCH_USAGE)
