"""Converting an Ultralytics YOLO11 or YOLOv8 checkpoint, detection or OBB, of any scale.

Such a file pickles the whole module tree. It arrives here as `unpickling.Placeholder`s, of which only the
class names, the attributes and the tensors are read.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tomatodet.structures.letterbox import PAD_VALUE
from tomatodet.structures.model_card import ModelCard
from tomatodet.utils.errors import TomatodetError

LICENSE = "AGPL-3.0"

_HEAD = "bbox_head.head_module"
# For each top-level layer: its class, and the name of the same module in our detector.
_YOLOV8_LAYERS = (
    ("Conv", "backbone.stem"),
    ("Conv", "backbone.stage1.0"),
    ("C2f", "backbone.stage1.1"),
    *(
        (kind, f"backbone.stage{stage}.{index}")
        for stage in (2, 3, 4)
        for index, kind in enumerate(("Conv", "C2f"))
    ),
    ("SPPF", "backbone.stage4.2"),
    *(("Upsample", ""), ("Concat", ""), ("C2f", "neck.top_down_layers.0")),
    *(("Upsample", ""), ("Concat", ""), ("C2f", "neck.top_down_layers.1")),
    *(("Conv", "neck.downsample_layers.0"), ("Concat", ""), ("C2f", "neck.bottom_up_layers.0")),
    *(("Conv", "neck.downsample_layers.1"), ("Concat", ""), ("C2f", "neck.bottom_up_layers.1")),
)
_YOLO11_LAYERS = (
    ("Conv", "backbone.stem.0"),
    ("Conv", "backbone.stem.1"),
    ("C3k2", "backbone.stage1.0"),
    *(
        (kind, f"backbone.stage{stage}.{index}")
        for stage in (2, 3, 4)
        for index, kind in enumerate(("Conv", "C3k2"))
    ),
    ("SPPF", "backbone.stage4.2"),
    ("C2PSA", "backbone.stage4.3"),
    *(("Upsample", ""), ("Concat", ""), ("C3k2", "neck.top_down.0")),
    *(("Upsample", ""), ("Concat", ""), ("C3k2", "neck.top_down.1")),
    *(("Conv", "neck.downsample.0"), ("Concat", ""), ("C3k2", "neck.bottom_up.0")),
    *(("Conv", "neck.downsample.1"), ("Concat", ""), ("C3k2", "neck.bottom_up.1")),
)
_CSP_CHILDREN = {"cv1": "main_conv", "cv2": "final_conv", "m": "blocks"}
_CONV_CHILDREN = {"cv1": "conv1", "cv2": "conv2"}
_HEAD_CHILDREN = {"cv2": "reg_preds", "cv3": "cls_preds", "cv4": "angle_preds"}
_CHILD_NAMES = {
    "C2f": _CSP_CHILDREN,
    "C3k2": _CSP_CHILDREN,
    "C2PSA": _CSP_CHILDREN,
    "C3k": {**_CSP_CHILDREN, "cv2": "short_conv", "cv3": "final_conv"},
    "Bottleneck": _CONV_CHILDREN,
    "SPPF": _CONV_CHILDREN,
    "PSABlock": {"attn": "attention", "ffn": "feed_forward"},
    "Attention": {"pe": "position", "proj": "project"},
    "Detect": _HEAD_CHILDREN,
    "OBB": _HEAD_CHILDREN,
}
_LINEAR_UNITS = ("qkv", "position", "project", "feed_forward.1")


def is_ultralytics_checkpoint(content: dict[str, Any]) -> bool:
    """Whether a loaded file pickles a module under `ema` or `model`, as Ultralytics does."""
    return hasattr(content.get("ema") or content.get("model"), "_modules")


def convert_ultralytics_checkpoint(
    content: dict[str, Any], path: Path
) -> tuple[ModelCard, dict[str, torch.Tensor]]:
    """Convert a loaded file to a card and a float32 state dict with our key names.

    Args:
        content: The result of `load_torch_file`. Its EMA weights take precedence.
        path: The file, which names the card and the errors.
    """
    model = content.get("ema") or content["model"]
    *layers, head = model._modules["model"]._modules.values()
    layer_classes = [_get_class_name(layer) for layer in layers]
    layouts = (_YOLOV8_LAYERS, _YOLO11_LAYERS)
    layout = next((layout for layout in layouts if [kind for kind, _ in layout] == layer_classes), None)
    is_end_to_end = "one2one_cv2" in head._modules
    if layout is None or _get_class_name(head) not in ("Detect", "OBB") or is_end_to_end:
        raise TomatodetError(
            f"{path} is an Ultralytics model of another architecture ({_get_class_name(head)} head): "
            "only YOLO11 and YOLOv8, detection and OBB, are imported"
        )

    state_dict = {}
    for layer, prefix in zip([*layers, head], [*(name for _, name in layout), _HEAD], strict=True):
        for name, module in _iterate_modules(layer, prefix):
            _check_module(name, module, path)
            for key, tensor in {**module._parameters, **module._buffers}.items():
                if tensor is not None:
                    tensor = tensor.detach()
                    state_dict[f"{name}.{key}"] = tensor.float() if tensor.is_floating_point() else tensor

    names = model.names
    classes = tuple(str(names[index]) for index in range(len(names)))
    oriented = _get_class_name(head) == "OBB"
    describe_network = _describe_yolo11 if layout is _YOLO11_LAYERS else _describe_yolov8
    architecture = _describe_detector(*describe_network(state_dict), len(classes), oriented)
    imgsz = (content.get("train_args") or {}).get("imgsz") or 640
    imgsz = max(imgsz) if isinstance(imgsz, list | tuple) else imgsz
    return ModelCard(path.stem, classes, imgsz, oriented, architecture, licenses=[LICENSE]), state_dict


def _get_class_name(module: Any) -> str:
    return type(module).__name__


def _iterate_modules(module: Any, name: str) -> Iterator[tuple[str, Any]]:
    """A module and its descendants, each with its name in our detector."""
    yield name, module
    child_names = _CHILD_NAMES.get(_get_class_name(module), {})
    children = module._modules
    if re.search(r"cls_preds\.\d+$", name):
        # YOLO11 nests each depthwise and pointwise pair in a Sequential; our class branch is flat.
        groups = (
            child._modules.values() if _get_class_name(child) == "Sequential" else [child]
            for child in children.values()
        )
        children = {str(index): unit for index, unit in enumerate(unit for group in groups for unit in group)}
    for key, child in children.items():
        if key != "dfl":  # a constant
            yield from _iterate_modules(child, f"{name}.{child_names.get(key, key)}")


def _check_module(name: str, module: Any, path: Path) -> None:
    """Refuse the differences that no tensor's shape reveals."""
    if _get_class_name(module) not in ("Conv", "DWConv"):
        return
    if "bn" not in module._modules:
        raise TomatodetError(f"{path} has fused batch norms: import the checkpoint that training wrote")
    activation = _get_class_name(module._modules["act"])
    expected = "Identity" if name.endswith(_LINEAR_UNITS) else "SiLU"
    if activation != expected:
        raise TomatodetError(f"{path} cannot be imported: {name} has activation {activation}, not {expected}")


Modules = tuple[dict[str, Any], dict[str, Any], dict[str, Any]]  # backbone, neck and head module configs


def _get_scale(state_dict: dict[str, torch.Tensor], stem: str, stage: str) -> tuple[float, int, int]:
    """The width factor, the last stage's channels before that factor, and the block count of `stage`."""
    widen_factor = len(state_dict[f"backbone.{stem}.conv.weight"]) / 64
    max_channels = round(len(state_dict["backbone.stage4.0.conv.weight"]) / widen_factor)
    prefix = f"backbone.{stage}.blocks."
    blocks = {key.removeprefix(prefix).partition(".")[0] for key in state_dict if key.startswith(prefix)}
    return widen_factor, max_channels, len(blocks)


def _describe_yolov8(state_dict: dict[str, torch.Tensor]) -> Modules:
    widen_factor, max_channels, block_count = _get_scale(state_dict, "stem", "stage1.1")
    scale = {"widen_factor": widen_factor, "deepen_factor": round(block_count / 3, 2)}
    channels = [256, 512, max_channels]
    return (
        {"type": "mmyolo.YOLOv8CSPDarknet", "last_stage_out_channels": max_channels, **scale},
        {"type": "mmyolo.YOLOv8PAFPN", "in_channels": channels, "out_channels": channels, **scale},
        {"type": "mmyolo.YOLOv8HeadModule", "in_channels": channels, "widen_factor": widen_factor},
    )


def _describe_yolo11(state_dict: dict[str, torch.Tensor]) -> Modules:
    widen_factor, max_channels, block_count = _get_scale(state_dict, "stem.0", "stage1.0")
    scale: dict[str, Any] = {"widen_factor": widen_factor, "deepen_factor": block_count / 2}
    if "backbone.stage1.0.blocks.0.short_conv.conv.weight" in state_dict:
        scale["all_nested"] = True
    channels = [256, 512, max_channels]
    return (
        {"type": "mmyolo.YOLO11Backbone", "stage_channels": [256, 512, 512, max_channels], **scale},
        {
            "type": "mmyolo.YOLO11PAFPN",
            "in_channels": [512, 512, max_channels],
            "out_channels": channels,
            **scale,
        },
        {"type": "mmyolo.YOLO11HeadModule", "in_channels": channels, "widen_factor": widen_factor},
    )


def _describe_detector(
    backbone: dict[str, Any],
    neck: dict[str, Any],
    head_module: dict[str, Any],
    class_count: int,
    oriented: bool,
) -> dict[str, Any]:
    head_module = {**head_module, "num_classes": class_count}
    if oriented:
        if head_module["type"] == "mmyolo.YOLO11HeadModule":
            head_module["class_branches_from"] = {"type": head_module["type"]}
        head = {
            "type": "mmyolo.OrientedHead",
            "head_module": {**head_module, "type": "mmyolo.OrientedHeadModule"},
            "loss_bbox": {"type": "mmyolo.ProbIoULoss"},
        }
    else:
        head = {
            "type": "mmyolo.TaskAlignedHead",
            "head_module": head_module,
            "loss_bbox": {"type": "mmyolo.IoULoss"},
        }
    return {
        "type": "mmyolo.YOLODetector",
        "data_preprocessor": {
            "type": "mmdet.DetDataPreprocessor",
            "mean": [0, 0, 0],
            "std": [255, 255, 255],
            "bgr_to_rgb": True,
            "pad_size_divisor": 32,
            "pad_value": PAD_VALUE / 255,
            "boxtype2tensor": not oriented,
        },
        "backbone": backbone,
        "neck": neck,
        "bbox_head": head,
    }
