import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

from tomatodet.backends.torch_backend import TorchBackend
from tomatodet.checkpoint.io import load_model
from tomatodet.checkpoint.model_builder import build_model, to_builtin
from tomatodet.deploy.onnx_export import convert_to_onnx
from tomatodet.stack.config_files import read_config
from tomatodet.utils.errors import TomatodetError

PEER_PYTHON = Path(
    os.environ.get("TOMATODET_PEER_PYTHON", Path(__file__).parents[2] / ".venv-peer/bin/python")
)
MODULE_NAME = "ultralytics.nn.modules"
# For each of our classes: the pickled class, and its children's names by ours.
PICKLED_CLASSES = {
    "ConvModule": ("Conv", {"activate": "act"}),
    "CSPLayerWithTwoConv": ("C2f", {"main_conv": "cv1", "final_conv": "cv2", "blocks": "m"}),
    "DarknetBottleneck": ("Bottleneck", {"conv1": "cv1", "conv2": "cv2"}),
    "SPPFBottleneck": ("SPPF", {"conv1": "cv1", "conv2": "cv2", "poolings": "m"}),
    "OrientedHeadModule": ("OBB", {"reg_preds": "cv2", "cls_preds": "cv3", "angle_preds": "cv4"}),
}


@pytest.fixture(scope="module")
def source_model():
    model = build_model(to_builtin(read_config("yolov8n-obb").model), 2).half().float()
    return model.eval()


@pytest.fixture
def write_pt_file(source_model, tmp_path):
    """Pickle `source_model` in Ultralytics' layout, under class names that cannot be imported afterwards."""
    namespace = ModuleType(MODULE_NAME)

    def create_module(class_name, children=()):
        module_class = vars(namespace).setdefault(
            class_name, type(class_name, (nn.Module,), {"__module__": MODULE_NAME})
        )
        module = module_class()
        module._modules.update(children)
        return module

    def convert_module(module):
        if isinstance(module, nn.Sequential | nn.ModuleList):
            return nn.Sequential(*map(convert_module, module))
        if type(module).__name__ == "Conv2d":
            conv = nn.Conv2d(1, 1, 1, bias=False)
            conv._parameters.update(module._parameters)
            return conv
        if type(module).__name__ not in PICKLED_CLASSES:
            return module
        class_name, names = PICKLED_CLASSES[type(module).__name__]
        return create_module(
            class_name, {names.get(key, key): convert_module(child) for key, child in module._modules.items()}
        )

    def write_file(edit_layers=lambda layers: None):
        backbone, neck = source_model.backbone, source_model.neck
        layers = [backbone.stem, *backbone.stage1, *backbone.stage2, *backbone.stage3, *backbone.stage4]
        for block in neck.top_down_layers:
            layers += [nn.Upsample(), create_module("Concat"), block]
        for conv, block in zip(neck.downsample_layers, neck.bottom_up_layers, strict=True):
            layers += [conv, create_module("Concat"), block]
        layers = convert_module(nn.Sequential(*layers, source_model.bbox_head.head_module))
        edit_layers(layers)
        model = create_module("OBBModel", {"model": layers})
        model.names = {0: "plane", 1: "ship"}
        with pytest.MonkeyPatch.context() as monkeypatch:
            for name in ("ultralytics", "ultralytics.nn", MODULE_NAME):
                monkeypatch.setitem(sys.modules, name, namespace)
            content = {"model": None, "ema": model, "train_args": {"imgsz": 1024, "project": Path("runs")}}
            torch.save(content, tmp_path / "best.pt")
        return tmp_path / "best.pt"

    return write_file


def test_pt_file_is_imported_without_its_classes(source_model, write_pt_file):
    model, card = load_model(write_pt_file())
    assert (card.classes, card.imgsz, card.oriented, card.licenses) == (
        ("plane", "ship"),
        1024,
        True,
        ["AGPL-3.0"],
    )
    torch.testing.assert_close(model.state_dict(), source_model.state_dict(), rtol=0, atol=0)
    assert "ultralytics" not in sys.modules


@pytest.mark.parametrize(
    ("edit_layers", "message"),
    [
        (lambda layers: layers.insert(3, nn.Identity()), "another architecture"),
        (lambda layers: layers[-1].add_module("one2one_cv2", nn.Identity()), "another architecture"),
        (lambda layers: setattr(layers[1], "act", nn.ReLU()), "activation ReLU"),
        (lambda layers: delattr(layers[1], "bn"), "fused"),
    ],
)
def test_other_ultralytics_models_are_refused(write_pt_file, edit_layers, message):
    with pytest.raises(TomatodetError, match=message):
        load_model(write_pt_file(edit_layers))


PEER_MODELS = [
    f"{family}{scale}{task}" for family in ("yolo11", "yolov8") for scale in "nsm" for task in ("", "-obb")
]
PEER_SCRIPT = """
import sys, numpy as np, torch
from ultralytics import YOLO

image = np.load("image.npy")
batch = torch.tensor(image[None, ..., ::-1].copy()).permute(0, 3, 1, 2) / 255
for name in sys.argv[1:]:
    torch.manual_seed(0)
    yolo = YOLO(f"{name}.yaml")
    with torch.no_grad():
        for norm in (module for module in yolo.model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            norm.momentum = 1
            norm.weight.uniform_(0.4, 0.8)
            norm.bias.uniform_(0.5, 1)
        yolo.model.train()(torch.cat([batch, batch.flip(2), batch.flip(3), batch.flip(1)]))
        for branch in yolo.model.model[-1].cv3:
            branch[-1].bias.zero_()
        yolo.save(f"{name}.pt")
        np.save(f"{name}.npy", YOLO(f"{name}.pt").model.eval()(batch)[0][0].T.numpy())
"""


@pytest.fixture(scope="module")
def peer_directory(tmp_path_factory):
    """Checkpoints with random weights that Ultralytics wrote, and its outputs on `image.npy`."""
    if not PEER_PYTHON.exists():
        pytest.skip("needs Ultralytics: make .venv-peer")
    directory = tmp_path_factory.mktemp("peer")
    np.save(directory / "image.npy", np.random.default_rng(0).integers(0, 256, (128, 160, 3), np.uint8))
    environment = {
        **os.environ,
        "YOLO_OFFLINE": "1",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(directory),
    }
    subprocess.run([PEER_PYTHON, "-c", PEER_SCRIPT, *PEER_MODELS], cwd=directory, env=environment, check=True)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("name", PEER_MODELS)
def test_imported_model_equals_ultralytics(peer_directory, name):
    model, card = load_model(peer_directory / f"{name}.pt")
    boxes, scores = TorchBackend(model, card)(np.load(peer_directory / "image.npy"), -1)
    if not card.oriented:
        boxes = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
    expected = np.load(peer_directory / f"{name}.npy")
    assert scores.std(0).min() > 0.01
    np.testing.assert_allclose(
        np.hstack([boxes[:, :4], scores, boxes[:, 4:]]), expected, rtol=1e-4, atol=1e-4
    )
    if name in ("yolo11n-obb", "yolov8n"):
        assert convert_to_onnx(model, card, name)[1].score < 1e-3
