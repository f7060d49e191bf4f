from functools import cache

import pytest
import torch
from tests.inference.conftest import scene  # noqa: F401

from tomatodet import export, generate_dataset
from tomatodet.checkpoint.io import save_checkpoint
from tomatodet.checkpoint.model_builder import build_model, to_builtin
from tomatodet.data.synthetic import CLASSES, render_scene
from tomatodet.models.deploy_form import ImagePreprocessor
from tomatodet.stack.config_files import read_config
from tomatodet.structures.letterbox import letterbox
from tomatodet.structures.model_card import ModelCard

IMGSZ = 192


@torch.no_grad()
def write_random_checkpoint(path, architecture, oriented=False):
    """Write a network with random weights, whose norms and biases let a few anchors pass."""
    classes = ("tomato",) if oriented else tuple(CLASSES)
    torch.manual_seed(0)
    model = build_model(architecture, len(classes)).train()
    for norm in (layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
        norm.momentum = 1
        # In SiLU's linear range, a random network does not amplify rounding errors.
        norm.weight.fill_(0.6)
        norm.bias.fill_(0.8)
    image = letterbox(render_scene(1, 320, 240).image, IMGSZ)[0]
    batch = ImagePreprocessor(model.data_preprocessor)(torch.tensor(image[None]))
    model.bbox_head(model.extract_feat(torch.cat([batch, batch.flip(2), batch.flip(3), batch.flip(1)])))
    head = model.eval().bbox_head.head_module
    for class_branch, box_branch, feature in zip(
        head.cls_preds, head.reg_preds, model.extract_feat(batch), strict=True
    ):
        class_branch[-1].bias.zero_()
        class_branch[-1].weight *= 2 / class_branch(feature).std((2, 3)).mean()
        class_branch[-1].bias -= class_branch(feature).amax(1).quantile(0.95)
        box_branch[-1].weight *= 8
        box_branch[-1].bias.copy_(-torch.arange(head.reg_max).repeat(4) * 0.7)
    save_checkpoint(
        path, model.state_dict(), ModelCard(path.stem, classes, IMGSZ, oriented, architecture, 0.5)
    )
    return path


def get_small_architecture():
    """Return YOLOv8 with 8 to 16 channels: quick to trace and to quantize."""
    architecture = to_builtin(read_config("yolo11n").model)
    channels = [8, 8, 16]
    architecture["backbone"] = dict(type="mmyolo.YOLOv8CSPDarknet", deepen_factor=0.1, widen_factor=1 / 64)
    architecture["neck"] = dict(
        type="mmyolo.YOLOv8PAFPN", in_channels=channels, out_channels=channels, num_csp_blocks=1
    )
    architecture["bbox_head"]["head_module"] = dict(type="mmyolo.YOLOv8HeadModule", in_channels=channels)
    return architecture


@pytest.fixture(scope="session")
def get_checkpoint(tmp_path_factory):
    """Return a random checkpoint of `afbf-yolo`, `sn-yolo` or `small`."""

    @cache
    def create_checkpoint(name):
        architecture = get_small_architecture() if name == "small" else to_builtin(read_config(name).model)
        path = tmp_path_factory.mktemp("weights") / f"{name}.pth"
        return write_random_checkpoint(path, architecture, oriented=name == "sn-yolo")

    return create_checkpoint


@pytest.fixture(scope="session")
def get_onnx_file(get_checkpoint):
    return cache(lambda name: export(get_checkpoint(name), get_checkpoint(name).with_suffix(".onnx")).path)


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    return generate_dataset(tmp_path_factory.mktemp("data") / "scenes", 6, 1, 320, 240)
