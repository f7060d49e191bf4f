"""Registration of SN-YOLO's modules under the mmyolo and mmrotate scopes."""

from typing import TypeVar

from mmrotate.registry import MODELS as MMROTATE_MODELS
from mmyolo.registry import MODELS

ModuleClass = TypeVar("ModuleClass", bound=type)


def register_module(module_class: ModuleClass) -> ModuleClass:
    """Register `module_class` so that configs can name it as `mmyolo.Name` or `mmrotate.Name`."""
    for registry in (MODELS, MMROTATE_MODELS):
        registry.register_module(module=module_class)
    return module_class
