import math
from importlib.metadata import version

import pytest
import torch

from tomatodet.stack import prepare
from tomatodet.stack.configs import config_dir


def test_compiled_ops_return_known_values():
    prepare()
    from mmcv.ops import box_iou_rotated, nms

    square, diamond = torch.tensor([[[0, 0, 2, 2, 0]], [[0, 0, 2, 2, math.pi / 4]]])
    assert box_iou_rotated(square, diamond).item() == pytest.approx(1 / math.sqrt(2), abs=1e-5)
    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
    assert nms(boxes, torch.tensor([0.8, 0.9, 0.7]), 0.5)[1].tolist() == [1, 2]


def test_mmyolo_imports_and_mmcv_keeps_its_version():
    prepare()
    import mmcv
    from mmyolo.registry import MODELS

    assert MODELS.get("YOLODetector") is not None
    assert mmcv.__version__ == version("onedl-mmcv")


def test_configs_are_found():
    assert (config_dir() / "_base_" / "models" / "afbf-yolo.py").is_file()
