"""Greenhouse tomato detectors on OpenMMLab."""

from importlib import import_module
from typing import Any

from tomatodet.stack.dependencies import explain_import_errors

# Resolved on first use, so that each command imports only what it needs.
_DEFINING_MODULES = {
    "Detector": "inference.detector",
    "Detections": "structures.detections",
    "TomatodetError": "utils.errors",
    "train": "apis.train",
    "evaluate": "apis.evaluate",
    "compare": "apis.compare",
    "explain_photos": "apis.explain",
    "predict": "apis.predict",
    "export": "apis.export",
    "count": "apis.count",
    "assess": "harvest.picking",
    "pick_targets": "harvest.picking",
    "list_models": "checkpoint.zoo",
    "run_demo": "apis.demo",
    "load_dataset": "data.load",
    "check_dataset": "apis.datasets.check_dataset",
    "convert_dataset": "apis.datasets.convert_dataset",
    "split_dataset": "apis.datasets.split_dataset",
    "augment_dataset": "apis.datasets.augment_dataset",
    "generate_dataset": "data.synthetic",
    "generate_pan": "data.synthetic",
}
__all__ = list(_DEFINING_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explain_import_errors():
        return getattr(import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)
