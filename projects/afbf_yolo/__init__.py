"""AFBF-YOLO and its YOLO11 baseline, whose modules importing this package registers with mmyolo."""

from tomatodet.stack import prepare

prepare()

from .acmix import ACmix  # noqa: E402
from .freqfusion import FreqFusion  # noqa: E402
from .freqfusion_bifpn import FreqFusionBiFPN  # noqa: E402
from .inner_focaler_iou import InnerFocalerIoULoss  # noqa: E402
from .weighted_fusion import WeightedFusion  # noqa: E402
from .yolo11_backbone import YOLO11Backbone  # noqa: E402
from .yolo11_head import YOLO11HeadModule  # noqa: E402
from .yolo11_neck import YOLO11PAFPN  # noqa: E402

__all__ = [
    "YOLO11PAFPN",
    "ACmix",
    "FreqFusion",
    "FreqFusionBiFPN",
    "InnerFocalerIoULoss",
    "WeightedFusion",
    "YOLO11Backbone",
    "YOLO11HeadModule",
]
