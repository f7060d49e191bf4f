from pathlib import Path

import pytest
from mmengine import Config

from tomatodet.models.box_type import is_oriented


@pytest.mark.parametrize(("name", "expected"), [("afbf-yolo", False), ("sn-yolo", True)])
def test_built_detectors(name, expected, build_detector):
    assert is_oriented(build_detector(name, initialize=False)) == expected


@pytest.mark.parametrize(
    ("package", "path", "expected"),
    [
        ("mmdet", "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", False),
        ("mmyolo", "rtmdet/rtmdet_tiny_syncbn_fast_8xb32-300e_coco.py", False),
        ("mmrotate", "rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py", True),
        ("mmrotate", "rotated_retinanet/rotated-retinanet-rbox-le90_r50_fpn_1x_dota.py", True),
        ("mmrotate", "oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py", True),
    ],
)
def test_stock_configs(package, path, expected):
    package_directory = Path(pytest.importorskip(package).__file__).parent
    cfg = Config.fromfile(package_directory / ".mim" / "configs" / path, import_custom_modules=False)
    assert is_oriented(cfg) == is_oriented(cfg.to_dict()["model"]) == expected
