"""From detections to trusses, positions and counts."""

from tomatodet.harvest.drawing import draw_harvest
from tomatodet.harvest.localization.calibration_files import read_intrinsics
from tomatodet.harvest.localization.camera import Intrinsics
from tomatodet.harvest.localization.depth_map import read_depth
from tomatodet.harvest.picking import PickTarget, assess, pick_targets
from tomatodet.harvest.ripeness import ReadyRule

__all__ = [
    "Intrinsics",
    "PickTarget",
    "ReadyRule",
    "assess",
    "draw_harvest",
    "pick_targets",
    "read_depth",
    "read_intrinsics",
]
