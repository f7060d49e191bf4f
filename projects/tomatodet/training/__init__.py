"""Training and testing on mmengine. Importing this package registers its modules with mmyolo."""

from importlib import import_module

import_module("tomatodet.models")

for _module in (
    "datasets",
    "hooks",
    "loops",
    "metric",
    "optimizers",
    "runner",
    "transforms",
    "tta",
    "visualizer",
):
    import_module(f"{__name__}.{_module}")
