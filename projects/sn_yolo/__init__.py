"""SN-YOLO and its baseline, YOLOv8-OBB. Importing the package registers their modules."""

from tomatodet.stack import prepare

prepare()

from sn_yolo import backbone, cpsca, losses, neck, oriented_head, starnet  # noqa: E402

__all__ = ["backbone", "cpsca", "losses", "neck", "oriented_head", "starnet"]
