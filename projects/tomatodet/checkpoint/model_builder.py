"""Building a model from the untrusted architecture in a weights file.

mmengine imports any dotted name that it finds under `type`, and some registered modules load files or
evaluate strings. So an architecture may name only the modules below, and its strings are single words.
"""

import re
from typing import Any

from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from torch import nn

from tomatodet.stack.configs import config_dir
from tomatodet.utils.errors import TomatodetError

_ALLOWED_PYTHON_MODULES = re.compile(
    r"(afbf_yolo|sn_yolo|tomatodet\.models|mmcv\.cnn\.bricks|torch\.nn\.modules|mmengine\.model\.base_model)\."
    r"|mm(yolo|det|rotate)\.models\.(backbones|necks|layers|losses|plugins|data_preprocessors)\."
    r"|mmyolo\.models\.(dense_heads\.yolov8_head|detectors\.yolo_detector)$"
)
_ALLOWED_STRING = re.compile(r"[A-Za-z0-9_.-]*")
_FILE_LOADING_KEY = re.compile(r"pretrain|checkpoint|init_cfg|config|file|path$|import|_scope_|teacher")
# The `type`s in `train_cfg` and `test_cfg`, which are not in the MODELS registry.
_ALLOWED_NON_MODULE_TYPES = ("mmyolo.TaskAlignedAssigner", "nms", "nms_rotated")
_SCOPES = ("", "mmyolo", "mmdet", "mmrotate", "mmengine")


def to_builtin(value: Any) -> Any:
    """Convert a config value to built-in containers, without the initializers that weights replace."""
    if isinstance(value, dict):
        return {key: to_builtin(item) for key, item in value.items() if key not in ("init_cfg", "pretrained")}
    if isinstance(value, list):
        return [to_builtin(item) for item in value]
    if isinstance(value, tuple):
        return tuple(to_builtin(item) for item in value)
    return value if isinstance(value, str | int | float | None) else repr(value)


def _is_allowed_type(name: Any) -> bool:
    if not isinstance(name, str):
        return False
    scope, _, class_name = name.rpartition(".")
    if name in _ALLOWED_NON_MODULE_TYPES:
        return True
    if scope not in _SCOPES:
        return False
    registry = MODELS if scope == "mmengine" else MODELS.children.get(scope or "mmyolo")
    if registry is None:
        return False
    registry.import_from_location()
    module_class = registry.module_dict.get(class_name)
    if module_class is None and not scope:
        module_class = MODELS.module_dict.get(class_name)
    return module_class is not None and bool(_ALLOWED_PYTHON_MODULES.match(module_class.__module__))


def _find_violation(value: Any, key: str = "") -> str | None:
    """Describe the first entry that an untrusted architecture may not have."""
    if key == "type":
        return None if _is_allowed_type(value) else f"the module {value!r}"
    if value and _FILE_LOADING_KEY.search(key) and key != "drop_path":
        return f"the key {key!r}"
    if isinstance(value, dict):
        return next(filter(None, (_find_violation(item, str(name)) for name, item in value.items())), None)
    if isinstance(value, list | tuple):
        return next(filter(None, map(_find_violation, value)), None)
    if isinstance(value, int | float | None) or (isinstance(value, str) and _ALLOWED_STRING.fullmatch(value)):
        return None
    return f"the value {value!r}"


def has_only_known_modules(architecture: dict[str, Any]) -> bool:
    """Whether `check_architecture` would accept a config's `model`, whose modules are registered."""
    return _find_violation(architecture) is None


def check_architecture(architecture: Any, source: object) -> None:
    """Refuse an architecture that names anything but our own and OpenMMLab's network modules.

    Args:
        architecture: The `model` of a config, as stored in a weights file.
        source: The file to name in the error message.
    """
    Config.fromfile(config_dir() / "_base_" / "parts.py")  # its `custom_imports` registers both detectors
    if violation := _find_violation(architecture):
        raise TomatodetError(
            f"{source} names {violation}, which a weights file may not; if you trust it, pass its `config`"
        )


def set_num_classes(architecture: Any, class_count: int) -> None:
    """Set every `num_classes` in a config's `model`, in place. A backbone's counts ImageNet classes."""
    if isinstance(architecture, list | tuple):
        for item in architecture:
            set_num_classes(item, class_count)
    elif isinstance(architecture, dict):
        for key, value in architecture.items():
            if key == "num_classes":
                architecture[key] = class_count
            elif key == "head_module":
                value["num_classes"] = class_count
            elif key not in ("backbone", "rpn_head", "teacher"):
                set_num_classes(value, class_count)


def build_model(architecture: dict[str, Any], class_count: int, scope: str = "mmyolo") -> nn.Module:
    """Build a detector with uninitialized weights.

    Args:
        architecture: The `model` of a config. It is trusted: see `check_architecture`.
        class_count: The number of classes, which replaces every `num_classes`.
        scope: The registry scope of type names that have no prefix.
    """
    model_cfg = Config({"model": architecture}).model
    set_num_classes(model_cfg, class_count)
    with DefaultScope.overwrite_default_scope(scope):
        model = MODELS.build(model_cfg)
    has_sync_norm = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
    return revert_sync_batchnorm(model) if has_sync_norm else model
